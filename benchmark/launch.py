"""Runs a script on several seeds, then prints the report. Run it again to resume. The script's own flags go after --.

benchmark/run.sh cleanmeta/mtsac_mt.py --seeds 1 2 3 --out runs/mt10 -- --benchmark mt10
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

from .common.errors import UserError, command, shortened
from .common.flags import parse_flags, split_at_dashes
from .common.scripts import find_script
from .launching.experiment import train_and_report
from .launching.options import LaunchOptions
from .launching.plan import OUTER_COMMA, folder_part, parse_seeds, parse_sweeps, plan_jobs
from .reporting.groups import choose_group, group_runs
from .reporting.runs import find_runs


class Options(LaunchOptions):
    __doc__ = __doc__

    script: Annotated[Positional[str], arg(metavar="SCRIPT")]  # a path, or the name of one of cleanmeta's scripts
    out: Path  # the folder that gets a subfolder for each run, and report/
    seeds: Annotated[tuple[str, ...], arg(metavar="N [N ...]")] = ("1", "2", "3")  # given as 1 2 3, 1,2,3 or 1-3
    sweep: Annotated[UseAppendAction[list[str]], arg(metavar="FLAG=A,B")] = []  # values to try; a list goes in brackets
    baseline: str | None = None  # compare with this point of the sweep, such as architecture=mlp, or with a folder of runs


def find_point(name: str, points: set[Path]) -> Path | None:
    """The folder of the sweep's point that a name such as `gamma=0.9, amp=true` means, in any order."""
    try:
        settings = parse_sweeps([pair.strip() for pair in OUTER_COMMA.split(name)])
    except UserError:
        return None
    parts = {folder_part(flag, values[0]) for flag, values in settings.items()}
    for point in points:
        if set(point.name.split(",")) == parts:
            return point
    return None


def baseline_folder(name: str, points: set[Path]) -> Path:
    """A point of this launch, or a folder that already holds one finished experiment."""
    folder = find_point(name, points) or Path(name).expanduser().absolute()
    if folder in points:
        return folder
    if not folder.is_dir():
        raise UserError(f"--baseline {shortened(name)} is neither a folder nor a point of the sweep, such as FLAG=A")
    choose_group(group_runs(find_runs([folder])), str(folder), "--baseline")
    return folder


def launch(argv: list[str]) -> int:
    """Does what this command line says, and returns the exit code."""
    own_flags, script_flags = split_at_dashes(argv)
    options = parse_flags(Options, own_flags, otherwise="see --help; the script's own flags go after --")
    out = options.out.expanduser().absolute()
    jobs = plan_jobs(find_script(options.script), parse_seeds(options.seeds), options.sweep, script_flags, out)
    points = {job.folder.parent for job in jobs}
    baseline = baseline_folder(options.baseline, points) if options.baseline else None
    return train_and_report(jobs, out, options, baseline)


@command
def main() -> int:
    return launch(sys.argv[1:])


if __name__ == "__main__":
    main()
