"""Prints the report, and writes it to a folder."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..common.errors import UserError
from ..common.tables import Cell, Table, readable
from . import summaries
from .comparison import comparison_tables, paired_parts
from .continual import continual_table
from .groups import Group, by_split, choose_group, group_runs
from .runs import LeftOut, Run, cut_at, find_runs

SUFFIXES = {"csv": "csv", "terminal": "txt", "markdown": "md", "latex": "tex"}
TABLE_NAME = re.compile(
    r"(summary|seeds|tasks|episodes|official|continual|comparison|changes|notes|not-counted)\.(csv|txt|md|tex)"
)
FIGURE_NAME = re.compile(r"(mt|ml|cw)(\d+|-custom)-(success|tasks|episodes|differences)\.(png|pdf)")


def begins_like_our_table(path: Path) -> bool:
    if not path.is_file():
        return False
    first_column = {"tasks": "Task", "not-counted": "Not counted"}.get(path.stem, "Experiment")
    with path.open(encoding="utf-8", errors="replace") as file:
        return bool(re.match(rf"(\| |\\begin\{{tabular\}}.*\n\\toprule\n)?{first_column}\b|\Z", file.read(100_000)))


def check_report_folder(out: Path) -> list[Path]:
    """Returns the files of an earlier report, and refuses a folder in which a report would replace any others."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and the report needs a folder; move it, or choose another --out")
    holds_report = begins_like_our_table(out / "not-counted.csv")
    earlier = [path for path in sorted(out.glob("*")) if TABLE_NAME.fullmatch(path.name) or FIGURE_NAME.fullmatch(path.name)]
    for path in earlier:
        if not holds_report or (TABLE_NAME.fullmatch(path.name) and not begins_like_our_table(path)):
            raise UserError(f"{path} is not from a report, and would be replaced; move it, or choose another --out")
    return earlier


def write_tables(tables: dict[str, Table], out: Path) -> None:
    """not-counted.csv marks the folder as a report's, so it is never deleted, and is written first."""
    out.mkdir(parents=True, exist_ok=True)
    for path in set(check_report_folder(out)) - {out / "not-counted.csv"}:
        path.unlink()
    for name, table in reversed(tables.items()):
        for method, suffix in SUFFIXES.items():
            (out / f"{name}.{suffix}").write_text(getattr(table, method)(), encoding="utf-8")


def apply_labels(groups: list[Group], labels: Sequence[tuple[str, str]]) -> None:
    for name, label in labels:
        choose_group(groups, name, "--label").label = readable(label)
    if labels and len({group.label for group in groups}) < len(groups):
        raise UserError("two experiments would have the same label; give each a --label of its own")


def report(
    folders: list[Path],
    out: Path | None,
    style: str = "terminal",
    baseline: str | None = None,
    labels: Sequence[tuple[str, str]] = (),
    at_steps: int | None = None,
    published: bool = True,
    minutes: bool = True,
) -> int:
    """Prints the tables, and writes all formats and the figures to `out`. Returns 1 if a run is damaged or none is done."""
    if out:
        check_report_folder(out)
    if baseline and os.path.isdir(os.path.expanduser(baseline)):
        folders = [*folders, Path(baseline).expanduser()]
    runs = find_runs(folders)
    if at_steps:
        runs = [cut_at(run, at_steps) if isinstance(run, Run) else run for run in runs]
    groups = group_runs(runs)
    apply_labels(groups, labels)
    parts = by_split(groups)
    tables = {"summary": summaries.summary_table(parts), "seeds": summaries.seed_table(parts)}
    tables["tasks"] = summaries.task_table(parts)
    if any(part.split for part in parts):
        tables["episodes"] = summaries.episode_table(parts)
        tables["official"] = summaries.official_table([] if at_steps else parts)
    if any(group.runs[0].result.sequence for group in groups):
        tables["continual"] = continual_table(groups)
    pairs = paired_parts(groups, choose_group(groups, baseline, "--baseline")) if baseline else []
    if baseline:
        tables |= comparison_tables(pairs, logged=bool(at_steps))
    notes: list[list[Cell]] = [[group.label, note] for group in groups for note in summaries.notes_on(group, groups)]
    if at_steps:
        notes.append(["All", f"scored at step {at_steps:,}; a logged evaluation rests on fewer goals than a final one"])
    left_out: list[list[Cell]] = [[str(run.folder), run.problem] for run in runs if run.problem]
    remarks = {"notes": Table(["Experiment", "Note"], notes), "not-counted": Table(["Not counted", "Why"], left_out)}
    if style == "csv":  # one table, so that the output is one valid file
        print(tables["comparison" if baseline else "summary"].csv(), end="")
        print("\n".join(table.terminal() for table in remarks.values() if table.rows), end="", file=sys.stderr)
    else:
        print("\n".join(getattr(table, style)() for table in (tables | remarks).values() if table.rows), end="")
    if out:
        from .figures import save_figures  # matplotlib is slow to import

        write_tables(tables | remarks, out)
        save_figures(groups, pairs, out, published, minutes)
        print(f"\nTables and figures are in {out}", file=sys.stderr)
    damaged = any(isinstance(run, LeftOut) and run.damaged for run in runs)
    return 1 if damaged or not groups else 0
