"""Finds a training script by its path or its name, without executing it."""

from pathlib import Path

import cleanmeta

from .errors import UserError, shortened

BUNDLED = {path.stem: path for path in sorted(Path(cleanmeta.__file__).parent.glob("[!_]*.py"))}


def find_script(name: str) -> Path:
    """A path, or one of cleanmeta's own scripts as `mtsac_mt` or `cleanmeta/mtsac_mt.py`, from any folder."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if str(path.parent) in (".", "cleanmeta") and path.stem in BUNDLED:
        return BUNDLED[path.stem]
    raise UserError(f"there is no script {shortened(name, 200)}; give a Python file's path, or one of: {', '.join(BUNDLED)}")
