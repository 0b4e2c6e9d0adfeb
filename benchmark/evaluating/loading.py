"""Opens a run with the script that can load it. Only cleanmeta's own are executed, unless --script names another."""

import importlib
import shlex
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..common.errors import UserError, shortened
from ..common.files import CONFIG, POLICY, SCRIPT, script_hash
from ..common.runs import Config, read_config
from ..common.scripts import BUNDLED, find_script
from .problem import Problem

CONFIG_BEFORE_UPGRADE = "config-before-upgrade.json"  # which upgrade.py leaves


class Loaded(NamedTuple):
    """A run's agent, and the code that it came from."""

    path: Path
    script: ModuleType
    agent: Any


def execute(path: Path, name: str, may_import_neighbours: bool) -> ModuleType:
    """From the source, since a __pycache__ beside it may hold something else."""
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    if may_import_neighbours:
        sys.path.append(str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def import_script(path: Path, folder: Path) -> ModuleType:
    if path in BUNDLED.values():
        return importlib.import_module(f"cleanmeta.{path.stem}")
    is_in_run_folder = path.parent.resolve() == folder.resolve()  # where nothing else is trusted
    module = execute(path, "named_script", may_import_neighbours=not is_in_run_folder)
    return sys.modules[module.load_agent.__module__]  # the file may only import a script, and replace its make_env


def load_agent(script: ModuleType, folder: Path, options: dict[str, Any]) -> Any:
    """An earlier release's script cannot read an upgraded config.json, so it gets the one that it wrote."""
    try:
        return script.load_agent(folder, **options)
    except Exception:
        if script.__name__.startswith("cleanmeta.") or not (folder / CONFIG_BEFORE_UPGRADE).is_file():
            raise
    with tempfile.TemporaryDirectory() as as_trained:
        shutil.copyfile(folder / CONFIG_BEFORE_UPGRADE, Path(as_trained, CONFIG))
        shutil.copyfile(folder / POLICY, Path(as_trained, POLICY))
        return script.load_agent(Path(as_trained), **options)


def load_with(path: Path, folder: Path, options: dict[str, Any]) -> Loaded:
    try:
        script = import_script(path, folder)
        return Loaded(path, script, load_agent(script, folder, options))
    except Exception as error:  # each script has its own class of refusals
        cause, has_advice, _ = str(error).partition("; use --script ")
        message = f"{path} cannot load {folder}: {shortened(cause, 700)}"
        if has_advice and not is_same_code(path, folder / SCRIPT):
            message += f"; {script_advice(folder)}"
        raise UserError(message) from None


def is_same_code(path: Path, other: Path) -> bool:
    return other.is_file() and script_hash(path) == script_hash(other)


def script_advice(folder: Path) -> str:
    source = shlex.quote(str(folder / SCRIPT)) if (folder / SCRIPT).is_file() else "FILE"
    return f"if you trust the code that trained it, give --script {source}"


def load_with_any(folder: Path, options: dict[str, Any]) -> Loaded:
    """A renamed copy's run goes to any of our scripts that repeats the actions which it stored."""
    for path in BUNDLED.values():
        with suppress(UserError):
            loaded = load_with(path, folder, options)
            if "probe" in torch.load(folder / POLICY, weights_only=True):
                return loaded
    raise UserError(f"none of cleanmeta's own scripts is known to reproduce the policy of {folder}; {script_advice(folder)}")


def problem_of(config: Config, loaded: Loaded, folder: Path, is_named: bool) -> Problem:
    """Notes in `overrides` if its environment may not be the one that the run had."""
    if not hasattr(loaded.script, "make_env"):  # the first release had none, and played the benchmark's
        return Problem(config)
    problem = Problem(config, loaded.script)
    is_own_code = script_hash(loaded.path) == config.run.script_sha256
    was_changed = bool(config.run.environment)
    # An earlier release's lean_env has another fingerprint than today's, so a run's own copy is taken at its record's word.
    if was_changed or not is_own_code or loaded.path in BUNDLED.values():
        problem.environment = problem.describe_change()

    is_changed = bool(problem.environment)
    if was_changed == is_changed and (is_own_code or not is_changed):
        return problem
    if was_changed and not is_named:
        raise UserError(
            f"{folder} was trained with a changed make_env; {script_advice(folder)}, or the file that sets make_env"
        )
    problem.overrides["script"] = str(loaded.path)
    return problem


def load_run(folder: Path, script_name: str | None, **options: Any) -> Loaded:
    """`options` go to the script's `load_agent`."""
    torch.set_num_threads(1)
    if script_name:
        return load_with(find_script(script_name), folder, options)
    recorded = read_config(folder).run.script
    for path in BUNDLED.values():
        if path.name == recorded:
            return load_with(path, folder, options)
    return load_with_any(folder, options)


def open_run(folder: Path, script_name: str | None) -> tuple[Problem, Any]:
    """A run's problem and its agent."""
    config = read_config(folder)
    if config.run.outside is not None:
        raise UserError(
            f"{folder} holds an outside agent's scores, and no policy; play that agent with --agent and --benchmark"
        )
    loaded = load_run(folder, script_name)
    print(f"Loaded {folder} with {loaded.path}", file=sys.stderr)
    return problem_of(config, loaded, folder, is_named=bool(script_name)), loaded.agent
