"""Chooses the script that loads a run. Only cleanmeta's own are executed, unless --script names another."""

import importlib
import inspect
import os
import shlex
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

from cleanmeta.template import POLICY, SCRIPT

from ..common.errors import UserError, shortened
from ..common.files import script_hash
from ..common.scripts import BUNDLED, FORMAT_1_HASHES, bundled_scripts, code_of, find_script, recorded_script


def import_bundled(path: Path) -> ModuleType:
    return importlib.import_module(f"cleanmeta.{path.stem}")


def import_script(path: Path, run_folder: Path) -> ModuleType:
    """From its source, since a run folder's __pycache__ may hold something else."""
    if path.resolve().parent == BUNDLED.resolve():
        return import_bundled(path)
    module = ModuleType(f"trained_with_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if path.parent.resolve() != run_folder.resolve():  # it may import its neighbours, as it did in training
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"cannot import {path} ({shortened(repr(error), 300)}); give --script a training script") from None
    if not hasattr(module, "load_agent"):
        raise UserError(f"{path} has no load_agent; give --script a training script")
    return module


def how_to_load(folder: Path, config: dict[str, Any]) -> str:
    original = recorded_script(config)
    path = folder / (SCRIPT if config["run"]["format"] > 1 else original)
    if not os.path.isfile(path):
        return f"give --script the path of the {shortened(original.name)} that trained it"
    return f"if you trust that code, give --script {shlex.quote(str(path if path.name == SCRIPT else path.resolve()))}"


def choose_bundled(folder: Path, config: dict[str, Any]) -> Path:
    """The script with the run's settings; among equals, the one with the recorded name."""

    def distance(path: Path) -> tuple[int, bool]:
        settings = {field.name for field in fields(import_bundled(path).Args)}
        return len(settings ^ config.keys()), path.name != recorded_script(config).name

    script, trained_by = min(bundled_scripts(), key=distance), code_of(folder, config).hashes[-1]
    if trained_by == script_hash(script):
        return script
    # Format 1 has no probe actions, by which load_agent would notice other code.
    if config["run"]["format"] == 1 and trained_by not in FORMAT_1_HASHES.values():
        raise UserError(f"{folder} was not trained by one of cleanmeta's own scripts; {how_to_load(folder, config)}")
    if config["run"].get("environment"):
        raise UserError(f"{folder} was trained with a changed make_env; {how_to_load(folder, config)}")
    return script


def script_of(folder: Path, config: dict[str, Any], script_name: str | None) -> ModuleType:
    if not (folder / POLICY).is_file():
        raise UserError(f"{folder} has no {POLICY} yet; let the run reach its first checkpoint")
    path = find_script(script_name) if script_name else choose_bundled(folder, config)
    print(f"Loading {folder} with {path}", file=sys.stderr)
    return import_script(path, folder)


def load_agent(script: ModuleType, folder: Path, config: dict[str, Any], finetune: bool = False) -> Any:
    name = Path(str(script.__file__)).name
    if finetune and "finetune" not in inspect.signature(script.load_agent).parameters:
        raise UserError(f"the load_agent of {name} cannot fine-tune; leave --finetune out")
    try:
        return script.load_agent(folder, finetune=True) if finetune else script.load_agent(folder)
    except Exception as error:
        remedy = "" if "--script" in str(error) else f"\nIf other code trained it: {how_to_load(folder, config)}"
        raise UserError(f"{name} cannot load {folder}: {shortened(error, 700)}{remedy}") from None
