"""Trains each task of some Continual World runs alone, with the run's seed and budget, and adds the forward transfer to them.

python benchmark/forward_transfer.py runs/cw10
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import hashlib
import json
import sys
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel
from tyro.conf import Positional, arg

from .common.errors import UserError, command
from .common.files import RESULT, read_object, script_hash
from .common.flags import parse_flags
from .common.scripts import find_script
from .launch import launch
from .launching.folders import write_atomically
from .reporting.continual import forward_transfer
from .reporting.output import report
from .reporting.runs import Run, find_runs

METHOD_FLAGS = {"penalty", "memory_size", "retrain_updates"}  # a single task does not use them, so methods share its runs


class Options(BaseModel):
    __doc__ = __doc__

    folders: Annotated[Positional[list[Path]], arg(metavar="DIR [DIR ...]")]  # run folders, or folders that hold some
    out: Path = Path("runs", "alone")  # the folder for the single-task runs; those that are there already are reused
    script: str = "sac_cw"  # the script that trained the runs


def add_transfer(run: Run, script: Path, out: Path) -> int:
    """Returns the launch's exit code."""
    names = {"preset", "goal_seed", "steps_per_task", *run.config.run.departures} - METHOD_FLAGS
    settings = json.dumps({name: run.config.settings[name] for name in sorted(names)} | {"method": "finetune"}).encode()
    out = out / hashlib.sha256(settings + script.read_bytes()).hexdigest()[:8]
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / "settings.json", settings)
    options = ["--seeds", run.config.seed, "--out", out, "--sweep", f"tasks={','.join(run.result.by_task)}"]
    if exit_code := launch(list(map(str, [script, *options, "--", "--config", out / "settings.json"]))):
        return exit_code
    alone = [each.result for each in find_runs([out]) if isinstance(each, Run) and each.config.seed == run.config.seed]
    curves = {result.sequence[0]: result.learning_curves[0] for result in alone}
    run.result.curves_alone = [curves[task] for task in run.result.sequence]
    added = {"curves_alone": run.result.curves_alone, "forward_transfer": forward_transfer([run.result])}
    write_atomically(run.folder / RESULT, json.dumps(read_object(run.folder / RESULT) | added, indent=2).encode())
    return 0


@command
def main() -> int:
    options = parse_flags(Options, sys.argv[1:])
    script = find_script(options.script)
    runs = [run for run in find_runs(options.folders) if isinstance(run, Run) and len(run.result.sequence) > 1]
    if not runs:
        raise UserError("give a folder with a finished run of sac_cw.py on two tasks or more")
    if others := [run.folder for run in runs if run.config.run.script_sha256 != script_hash(script)]:
        raise UserError(f"other code than {script} trained {others[0]}; if you trust it, give its script.py as --script")
    for run in runs:
        if exit_code := add_transfer(run, script, options.out.expanduser()):
            return exit_code
    return report(options.folders, None)


if __name__ == "__main__":
    main()
