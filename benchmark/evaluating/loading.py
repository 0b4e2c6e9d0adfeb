"""Finds training scripts, and loads a run's agent through the script that trained it."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import cleanmeta

from ..common.errors import UserError

BUNDLED = Path(cleanmeta.__file__).parent


def find_script(name: str) -> Path:
    """A path, or one of cleanmeta's own scripts as `mtsac_mt` or `cleanmeta/mtsac_mt.py`, from any folder."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if str(path.parent) in (".", "cleanmeta") and (bundled := BUNDLED / f"{path.stem}.py").is_file():
        return bundled
    choices = ", ".join(sorted(script.stem for script in BUNDLED.glob("[!_]*.py")))
    raise UserError(f"there is no script {name}; give a Python file's path, or one of: {choices}")


def script_of(folder: Path, config: dict[str, Any]) -> Path:
    recorded = Path(config["run"].get("script") or f"{config.get('exp_name')}.py")  # relative to the run folder
    for path in (folder / recorded, BUNDLED / recorded.name):
        if path.is_file():
            return path.resolve()
    raise UserError(f"cannot find {recorded.name}, which trained {folder}; give its path with --script")


def load_agent(folder: Path, config: dict[str, Any], script_name: str | None) -> Any:
    if not (folder / "policy.pt").is_file():
        raise UserError(f"{folder} has no policy.pt yet; let the run reach its first checkpoint")
    script = find_script(script_name) if script_name else script_of(folder, config)
    print(f"Loading {folder} with {script}", file=sys.stderr)
    spec = importlib.util.spec_from_file_location(f"trained_with_{script.stem}", script)
    if spec is None or spec.loader is None:
        raise UserError(f"{script} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        return module.load_agent(folder)
    except Exception as error:
        raise UserError(f"{script.name} cannot load {folder}: {error}\nIf another script trained it, use --script.") from None
