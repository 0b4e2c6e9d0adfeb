"""Finds training scripts, and tells which code trained a run. Nothing here executes one."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import cleanmeta

from .errors import UserError
from .files import DamagedFile, read_launch_record, script_hash

BUNDLED = Path(cleanmeta.__file__).parent
# The scripts that wrote format 1, which has no hash of its own.
FORMAT_1_HASHES = {
    "mtsac_mt.py": "c977476510340f1ec94d645bdfd762bd6fdb790f4ed7a0af7376ac34e269f0f2",
    "te_ppo_mt50.py": "b3b438f3d60606611af8b5c87af2dc33c9d455f80325f168fa14ae5b5a35e4df",
    "rl2_transformer_ml.py": "39d62fdbcc59e109f681f3921aceca83d1e838a707ea399c18f46f4d23228163",
}


class Code(NamedTuple):
    hashes: tuple[str | None, ...]  # of each version that trained a run, in order; None where nothing tells
    recorded: bool  # while it trained; otherwise inferred from the script as it is now

    def __str__(self) -> str:
        return "+".join(sha256[:8] if sha256 else "unrecorded" for sha256 in self.hashes)


def bundled_scripts() -> list[Path]:
    return sorted(BUNDLED.glob("[!_]*.py"))


def find_script(name: str) -> Path:
    """A path, or one of cleanmeta's own scripts as `mtsac_mt` or `cleanmeta/mtsac_mt.py`, from any folder."""
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path.absolute()
    if str(path.parent) in (".", "cleanmeta") and (bundled := BUNDLED / f"{path.stem}.py").is_file():
        return bundled
    choices = ", ".join(script.stem for script in bundled_scripts())
    raise UserError(f"there is no script {name}; give a Python file's path, or one of: {choices}")


def recorded_script(config: dict[str, Any]) -> Path:
    """Relative to the run folder, on whichever system it was written."""
    return Path(PureWindowsPath(config["run"].get("script") or f"{config.get('exp_name')}.py").as_posix())


def inferred_hash(folder: Path, config: dict[str, Any]) -> str | None:
    path = folder / recorded_script(config)
    if os.path.isfile(path) and path.resolve().parent != BUNDLED.resolve():
        try:
            return script_hash(path)
        except (DamagedFile, OSError):
            return None
    is_ours = os.path.isfile(path) or recorded_script(config).parent.name == BUNDLED.name  # even if the run has moved
    return FORMAT_1_HASHES.get(path.name) if is_ours else None


def code_of(folder: Path, config: dict[str, Any]) -> Code:
    about = config["run"]
    if about["format"] > 1:
        hashes = [version.get("sha256") for version in about.get("code", [])] or [about.get("script_sha256")]
    else:
        hashes = read_launch_record(folder).get("code", [])
    if not hashes:
        return Code((inferred_hash(folder, config),), recorded=False)
    return Code(tuple(dict.fromkeys(hashes)), recorded=True)
