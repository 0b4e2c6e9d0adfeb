"""Trains each task of some Continual World runs alone, with the run's seed and budget, and adds the forward transfer to them.

python benchmark/forward_transfer.py runs/cw10
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import functools
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel
from tyro.conf import Positional, arg

from .common.errors import UserError, command, shortened
from .common.files import CONFIG, RESULT, SCRIPT, read_bytes, read_object
from .common.flags import parse_flags
from .common.runs import Record, read_config
from .common.scripts import find_script
from .launch import launch
from .launching.folders import write_atomically
from .reporting.continual import forward_transfer
from .reporting.output import report
from .reporting.runs import Run, find_runs

METHOD_FLAGS = {"penalty", "memory_size", "retrain_updates"}  # a single task does not use them, so methods share controls
SIMULATOR_LIBRARIES = ["mujoco", "metaworld"]
SETTINGS_FILE = "settings.json"
LONGEST_START = 600  # seconds that a script may take to write its config.json
POLL_SECONDS = 0.1


class Options(BaseModel):
    __doc__ = __doc__

    folders: Annotated[Positional[list[Path]], arg(metavar="DIR [DIR ...]")]  # run folders, or folders that hold some
    out: Path = Path("runs", "alone")  # the folder for the single-task runs; those that are there already are reused
    script: str = "sac_cw"  # the file that trained the runs: the script, a copy of it, or a file that imports it


class Environment(NamedTuple):
    """What a run records of its `make_env` and `training_env`. Each field is None for the benchmark's own."""

    scored: str | None
    in_training: str | None
    fingerprint: str | None

    def __str__(self) -> str:
        return shortened(self.in_training or self.scored or "the stock environment", 200)


class Controls(NamedTuple):
    """The runs of SAC on each task alone. Sequences that have all this in common share them, seed by seed."""

    folder: Path
    settings: str  # as JSON
    tasks: tuple[str, ...]


def environment_of(record: Record) -> Environment:
    return Environment(record.environment, record.training_environment, record.environment_sha256)


def control_settings(run: Run) -> str:
    """The run's own choices, without its continual learning method, as JSON."""
    names = {"preset", "goal_seed", "steps_per_task", *run.config.run.departures} - METHOD_FLAGS
    settings = {name: value for name, value in run.config.settings.items() if name in names}
    return json.dumps({**settings, "method": "finetune"}, sort_keys=True)


def wait_for_config(process: subprocess.Popen, folder: Path) -> None:
    """Returns early if the process ends."""
    deadline = time.monotonic() + LONGEST_START
    while process.poll() is None and not (folder / CONFIG).exists() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


@functools.cache
def trial_record(script: Path, settings: str, sequence: tuple[str, ...], seed: int) -> Record:
    """What `script` records about such a run. A file may import its code from anywhere, so only starting it can tell."""
    with tempfile.TemporaryDirectory() as temporary:
        settings_file = Path(temporary, SETTINGS_FILE)
        settings_file.write_text(settings, encoding="utf-8")
        folder = Path(temporary, "run")
        log = Path(temporary, "output.log")
        flags = ["--config", str(settings_file), "--tasks", *sequence, "--seed", str(seed), "--num-workers", "0"]
        words = [sys.executable, str(script), *flags, "--run-dir", str(folder)]
        with (
            log.open("wb") as output,
            subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as trial,
        ):
            try:
                wait_for_config(trial, folder)
            finally:
                trial.kill()

        if not (folder / CONFIG).exists():
            last_line = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            cause = f"{script} started no run with these runs' settings ({shortened(last_line or 'it printed nothing', 300)})"
            remedy = "give the file that trained them as --script. If it imports the script, it must call the script's main()"
            raise UserError(f"{cause}; {remedy}")
        return read_config(folder).run


def check_script(script: Path, run: Run) -> None:
    """Refuses a script whose controls would have other code, another simulator or another environment than the run."""
    record = run.config.run
    environments = {(stage.environment, stage.training_environment) for stage in record.code}
    if len(environments) > 1:
        raise UserError(f"{run.folder} resumed in another environment, so no controls fit it; leave it out, or train it anew")

    trial = trial_record(script, control_settings(run), tuple(run.result.sequence), run.config.seed)
    if trial.script_sha256 != record.script_sha256:
        own_script = run.folder / SCRIPT if (run.folder / SCRIPT).exists() else "that code"
        remedy = f"if you trust it, give {own_script} as --script, or a file that imports it"
        raise UserError(f"other code than {script} trained {run.folder}; {remedy}")
    for library in SIMULATOR_LIBRARIES:
        version = record.versions.get(library)
        if version and version != trial.versions.get(library):
            cause = f"{run.folder} trained with {library} {shortened(version)}, and its controls would not"
            raise UserError(f"{cause}; install that version, or train the run anew")
    ours = environment_of(record)
    theirs = environment_of(trial)
    if ours != theirs:
        cause = f"{run.folder} trained in {ours}, and {script} makes another environment ({theirs})"
        raise UserError(f"{cause}; give the file that replaced make_env or training_env as --script, as it was then")


def controls_for(run: Run, script: Path, out: Path) -> Controls:
    """Their folder is named after all that shapes them, so that none is reused for another learner or problem."""
    record = run.config.run
    settings = control_settings(run)
    versions = [record.versions.get(library) for library in SIMULATOR_LIBRARIES]
    identity = json.dumps([settings, record.script_sha256, environment_of(record), versions])
    name = hashlib.sha256(identity.encode() + read_bytes(script)).hexdigest()[:8]
    return Controls(out / name, settings, tasks=tuple(run.result.by_task))


def train_controls(controls: Controls, script: Path, seeds: set[int]) -> int:
    """Returns the launch's exit code."""
    settings_file = controls.folder / SETTINGS_FILE
    controls.folder.mkdir(parents=True, exist_ok=True)
    write_atomically(settings_file, controls.settings.encode())
    seed_words = [str(seed) for seed in sorted(seeds)]
    options = ["--seeds", *seed_words, "--out", str(controls.folder), "--sweep", f"tasks={','.join(controls.tasks)}"]
    return launch([str(script), *options, "--", "--config", str(settings_file)])


def add_transfer(run: Run, controls: Controls) -> None:
    """Adds `curves_alone` and `forward_transfer` to the run's result.json."""
    curve_by_task = {}
    for control in find_runs([controls.folder]):
        if isinstance(control, Run) and control.config.seed == run.config.seed:
            curve_by_task[control.result.sequence[0]] = control.result.learning_curves[0]
    run.result.curves_alone = [curve_by_task[task] for task in run.result.sequence]

    result = read_object(run.folder / RESULT)
    result["curves_alone"] = run.result.curves_alone
    result["forward_transfer"] = forward_transfer([run.result])
    write_atomically(run.folder / RESULT, json.dumps(result, indent=2).encode())


@command
def main() -> int:
    options = parse_flags(Options, sys.argv[1:])
    script = find_script(options.script)
    folders = [folder.expanduser() for folder in options.folders]
    out = options.out.expanduser().absolute()

    runs_by_controls: dict[Controls, list[Run]] = defaultdict(list)
    for run in find_runs(folders):
        if isinstance(run, Run) and len(run.result.sequence) > 1:
            check_script(script, run)  # every run, before any training
            runs_by_controls[controls_for(run, script, out)].append(run)
    if not runs_by_controls:
        raise UserError("give a folder with a finished run of sac_cw.py on two tasks or more")

    for controls, runs in runs_by_controls.items():
        exit_code = train_controls(controls, script, seeds={run.config.seed for run in runs})
        if exit_code:
            return exit_code
        for run in runs:
            add_transfer(run, controls)
    return report(folders, None)


if __name__ == "__main__":
    main()
