"""Puts the report together, and prints it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..common.errors import UserError
from ..common.tables import Table, readable
from . import summaries
from .comparison import changes_table, comparison_table, paired_parts
from .continual import continual_table
from .folder import check_report_folder, write_tables
from .groups import Group, by_split, choose_group, group_runs
from .preferences import counts_labels, preference_table
from .runs import LeftOut, Run, cut_at, find_runs
from .skill_search import search_groups, skill_search_table


def apply_labels(groups: list[Group], labels: Sequence[tuple[str, str]]) -> None:
    for name, label in labels:
        choose_group(groups, name, "--label").label = readable(label)
    if labels and len({group.label for group in groups}) < len(groups):
        raise UserError("two experiments would have the same label; give each a --label of its own")


def score_tables(groups: list[Group], logged: bool) -> dict[str, Table]:
    """`logged` scores come from evaluations during training, to which no saved score belongs."""
    parts = by_split(groups)
    tables = {
        "summary": summaries.summary_table(parts),
        "seeds": summaries.seed_table(parts),
        "tasks": summaries.task_table(parts),
    }
    if any(part.split for part in parts):
        final_parts = [] if logged else parts
        tables["episodes"] = summaries.episode_table(parts)
        tables["official"] = summaries.official_table(final_parts)
        adaptation = summaries.adaptation_table(final_parts)
        if adaptation.rows:
            tables["adaptation"] = adaptation
    searches = skill_search_table([] if logged else groups)
    if searches.rows:
        tables["skill-search"] = searches
    if any(group.runs[0].result.sequence for group in groups):
        tables["continual"] = continual_table(groups)
    if any(map(counts_labels, groups)):
        tables["preferences"] = preference_table(groups)
    return tables


def remark_tables(runs: list[Run | LeftOut], groups: list[Group], at_steps: int | None) -> dict[str, Table]:
    notes = summaries.notes_table(groups)
    for group in groups:
        if search_groups(group):
            notes.rows.append(
                [group.label, "its skill search has hand-made rules, and its training saw goals and task labels"]
            )
    if at_steps:
        notes.rows.append(["All", f"scored at step {at_steps:,}; a logged evaluation rests on fewer goals than a final one"])
    not_counted = Table(["Not counted", "Why"], [[str(run.folder), run.problem] for run in runs if run.problem])
    return {"notes": notes, "not-counted": not_counted}


def formatted(tables: dict[str, Table], style: str) -> str:
    return "\n".join(getattr(table, style)() for table in tables.values() if table.rows)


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

    tables = score_tables(groups, logged=bool(at_steps))
    pairs = []
    if baseline:
        pairs = paired_parts(groups, choose_group(groups, baseline, "--baseline"))
        tables["comparison"] = comparison_table(pairs, logged=bool(at_steps))
        tables["changes"] = changes_table(pairs)
    remarks = remark_tables(runs, groups, at_steps)

    if style == "csv":  # one table, so that the output is one valid file
        print(tables["comparison" if baseline else "summary"].csv(), end="")
        print(formatted(remarks, "terminal"), end="", file=sys.stderr)
    else:
        print(formatted(tables | remarks, style), end="")
    if out:
        from .figures import save_figures  # matplotlib is slow to import

        write_tables(tables | remarks, out)
        save_figures(groups, pairs, out, published, minutes)
        print(f"\nTables and figures are in {out}", file=sys.stderr)
    is_damaged = any(isinstance(run, LeftOut) and run.damaged for run in runs)
    return 1 if is_damaged or not groups else 0
