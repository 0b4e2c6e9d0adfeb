"""Prints the report, and writes it to a folder."""

import itertools
import os
import re
import sys
from pathlib import Path

from ..common.errors import UserError
from ..common.tables import Table
from .comparison import choose_baseline, comparison_tables
from .groups import Group, by_split, group_runs
from .runs import find_runs
from .summaries import episode_table, left_out_table, notes_table, seed_table, summary_table, task_table

SUFFIXES = {"csv": "csv", "terminal": "txt", "markdown": "md", "latex": "tex"}
FIRST_COLUMNS = dict.fromkeys(("summary", "seeds", "episodes", "comparison", "changes", "notes"), "Experiment")
FIRST_COLUMNS |= {"tasks": "Task", "not-counted": "Not counted"}
FIGURE_NAME = re.compile(r"m[tl](\d+|-custom)-(success|tasks|episodes)\.(png|pdf)")


def begins_like_our_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        opening = file.read(100_000)
    return re.match(rf"(\| |\\begin\{{tabular\}}.*\n\\toprule\n)?{FIRST_COLUMNS[path.stem]}\b", opening) is not None


def check_report_folder(out: Path) -> None:
    """Refuses a folder in which a report would replace anything but an earlier report."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file, and the report needs a folder; move it, or choose another --out")
    holds_report = begins_like_our_table(out / "not-counted.csv")
    for path in sorted(out.iterdir()):
        is_table = path.stem in FIRST_COLUMNS and path.suffix[1:] in SUFFIXES.values()
        if is_table or FIGURE_NAME.fullmatch(path.name):
            is_ours = holds_report and (not is_table or begins_like_our_table(path) or path.stat().st_size == 0)
            if not is_ours:
                raise UserError(f"{path} is not from a report, and would be replaced; move it, or choose another --out")


def write_report(tables: dict[str, Table], groups: list[Group], out: Path) -> None:
    from .figures import save_figures  # matplotlib is slow to import

    out.mkdir(parents=True, exist_ok=True)
    for name, table in reversed(tables.items()):  # not-counted.csv goes first, because it marks the folder as a report's
        for method, suffix in SUFFIXES.items():
            (out / f"{name}.{suffix}").write_text(getattr(table, method)(), encoding="utf-8")
    for name, suffix in itertools.product(FIRST_COLUMNS.keys() - tables.keys(), SUFFIXES.values()):
        (out / f"{name}.{suffix}").unlink(missing_ok=True)  # an earlier report's, which would pass for this one's
    save_figures(groups, out)
    print(f"\nTables and figures are in {out}", file=sys.stderr)


def report(folders: list[Path], out: Path | None, style: str = "terminal", baseline: str | None = None) -> int:
    """Prints the tables, and writes all formats and the figures to `out`. Returns 1 if a run is damaged or none is done."""
    if out:
        check_report_folder(out)
    baseline_folder = Path(os.path.expanduser(baseline or ""))
    runs = find_runs([*folders, baseline_folder] if baseline and os.path.isdir(baseline_folder) else folders)
    groups = group_runs(runs)
    parts = by_split(groups)
    tables = {"summary": summary_table(parts), "seeds": seed_table(parts), "tasks": task_table(parts)}
    if any(group.has_splits for group in groups):
        tables["episodes"] = episode_table(parts)
    if baseline:
        tables |= comparison_tables(groups, choose_baseline(groups, baseline))
    remarks = {"notes": notes_table(groups), "not-counted": left_out_table(runs)}
    if style == "csv":  # one table, so that the output is one valid file
        print(tables["comparison" if baseline else "summary"].csv(), end="")
        print("\n".join(table.terminal() for table in remarks.values() if table.rows), end="", file=sys.stderr)
    else:
        print("\n".join(getattr(table, style)() for table in (tables | remarks).values() if table.rows), end="")
    if out:
        write_report(tables | remarks, groups, out)
    return int(not groups or any(run.damaged for run in runs))
