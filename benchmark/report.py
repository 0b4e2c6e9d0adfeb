"""Makes tables and figures from run folders, with the seeds of each experiment pooled.

python benchmark/report.py runs/mt10 runs/my-change --out report
"""

if not __package__:
    import _checkout  # noqa: F401  # which runs this file anew, within its package

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, UseAppendAction, arg

from .common.errors import UserError, command
from .common.flags import parse_flags, whole
from .reporting.output import report


@dataclass
class Options:
    __doc__ = __doc__

    folders: Annotated[Positional[list[Path]], arg(metavar="DIR [DIR ...]")]
    """Run folders, or folders that hold some."""
    format: Literal["terminal", "markdown", "csv", "latex"] = "terminal"
    """How to print the tables. csv prints the summary alone, or with --baseline the comparison."""
    out: Path | None = None
    """Write every table in every format, and the figures, to this folder."""
    baseline: str | None = None
    """Compare every other experiment with this one. Give its folder, or its name in the report."""
    label: Annotated[UseAppendAction[list[tuple[str, str]]], arg(metavar="DIR LABEL")] = field(default_factory=list)
    """Show the experiment with this folder or name under a short label. Repeat the flag for each experiment."""
    at_steps: Annotated[int, whole(1, 10**13)] | None = None
    """Score every run by the evaluation that it logged at this step, to compare runs with different budgets."""
    published: bool = True
    """Draw the published scores as horizontal lines."""
    minutes: bool = True
    """Draw success against minutes as well as against steps."""


@command
def main() -> int:
    flags = parse_flags(Options, sys.argv[1:])
    if not flags.folders:
        raise UserError("give at least one run folder, or a folder that holds some")
    return report(
        flags.folders, flags.out, flags.format, flags.baseline, flags.label, flags.at_steps, flags.published, flags.minutes
    )


if __name__ == "__main__":
    main()
