"""Chooses the script that loads a run. Only cleanmeta's own are executed, unless --script names another."""

import importlib
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..common.errors import UserError, shortened
from ..common.files import POLICY, SCRIPT, script_hash
from ..common.runs import read_config
from ..common.scripts import BUNDLED, find_script
from .problem import Problem


def import_script(path: Path, run_folder: Path) -> ModuleType:
    """From its source, since a run folder's __pycache__ may hold something else."""
    if path in BUNDLED.values():
        return importlib.import_module(f"cleanmeta.{path.stem}")
    module = sys.modules["named_script"] = ModuleType("named_script")
    module.__file__ = str(path)
    if path.parent.resolve() != run_folder.resolve():  # it may import its neighbours, as it did in training
        sys.path.append(str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return sys.modules[module.load_agent.__module__]  # the file may only import a script, and replace its make_env


def open_run(folder: Path, script_name: str | None, **options: Any) -> tuple[Problem, Any]:
    """A run's problem and its agent. A renamed copy's run goes to any of our scripts that repeats the actions it stored."""
    torch.set_num_threads(1)
    config = read_config(folder)
    source = shlex.quote(str(folder / SCRIPT)) if (folder / SCRIPT).is_file() else "FILE"
    remedy = f"if you trust the code that trained it, give --script {source}"
    recorded = [path for path in BUNDLED.values() if path.name == config.run.script]
    named = [find_script(script_name)] if script_name else recorded
    for path in named or BUNDLED.values():
        try:
            script = import_script(path, folder)
            agent, problem = script.load_agent(folder, **options), Problem(config, script)
            if named or "probe" in torch.load(folder / POLICY, weights_only=True):
                break
        except Exception as error:
            if named:
                raise UserError(f"{path} cannot load {folder}: {shortened(error, 700)}") from None
    else:
        raise UserError(f"none of cleanmeta's own scripts is known to reproduce the policy of {folder}; {remedy}")
    print(f"Loaded {folder} with {path}", file=sys.stderr)
    is_own_code, was_changed = script_hash(path) == config.run.script_sha256, bool(config.run.environment)
    if is_own_code and "training_env" not in script.__all__:  # an earlier release's lean_env has another fingerprint
        problem.environment = config.run.environment
    if (was_changed or problem.environment) and not (was_changed and problem.environment and is_own_code):
        if was_changed and not script_name:
            raise UserError(f"{folder} was trained with a changed make_env; {remedy}, or the file that sets make_env")
        problem.overrides["script"] = str(path)  # its environment may not be the run's
    return problem, agent
