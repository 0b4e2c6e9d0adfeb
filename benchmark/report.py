"""Makes tables and figures from run folders, with the seeds of each experiment pooled.

python benchmark/report.py runs/mt10 runs/my-change --out report
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel
from tyro.conf import Positional, UseAppendAction, arg

from .common.errors import UserError, command
from .common.flags import parse_flags, whole
from .reporting.output import report


class Options(BaseModel):
    __doc__ = __doc__

    folders: Annotated[Positional[list[Path]], arg(metavar="DIR [DIR ...]")]  # run folders, or folders that hold some
    format: Literal["terminal", "markdown", "csv", "latex"] = "terminal"  # csv prints only the summary, or the comparison
    out: Path | None = None  # write every table in every format, and the figures, to this folder
    baseline: str | None = None  # compare every other experiment with this one, given by its folder or its name
    label: Annotated[UseAppendAction[list[tuple[str, str]]], arg(metavar="DIR LABEL")] = []  # rename an experiment
    at_steps: Annotated[int, whole(1, 10**13)] | None = None  # score every run by the evaluation that it logged at this step
    published: bool = True  # draw the papers' scores as horizontal lines
    minutes: bool = True  # draw success against minutes as well as against steps


@command
def main() -> int:
    flags = parse_flags(Options, sys.argv[1:])
    if not flags.folders:
        raise UserError("give at least one run folder, or a folder that holds some")
    return report(
        folders=[folder.expanduser() for folder in flags.folders],
        out=flags.out.expanduser() if flags.out else None,
        style=flags.format,
        baseline=flags.baseline,
        labels=flags.label,
        at_steps=flags.at_steps,
        published=flags.published,
        minutes=flags.minutes,
    )


if __name__ == "__main__":
    main()
