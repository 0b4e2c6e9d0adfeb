"""Tables and figures from run folders, with the seeds of each experiment pooled.

python benchmark/report.py runs/mt10 runs/my-change --out report
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from .common.errors import UserError, command
from .common.flags import parse_flags
from .reporting.output import report


@dataclass
class Options:
    __doc__ = __doc__

    folders: Annotated[Positional[list[Path]], arg(metavar="DIR [DIR ...]")]
    """run folders, or folders that hold some"""
    format: Literal["terminal", "markdown", "csv", "latex"] = "terminal"
    """what to print; csv prints the summary alone, or with --baseline the comparison"""
    out: Path | None = None
    """write every table in every format, and the figures, to this folder"""
    baseline: str | None = None
    """compare every other experiment with this one: its folder, or its name in the report"""


@command
def main() -> int:
    options = parse_flags(Options, sys.argv[1:])
    if not options.folders:
        raise UserError("give at least one run folder, or a folder that holds some")
    return report(options.folders, options.out, options.format, options.baseline)


if __name__ == "__main__":
    main()
