"""Tables and figures from run folders, with the seeds of each experiment pooled.

python benchmark/report.py runs/mt10 runs/my-change --out report
"""

if not __package__:
    from _checkout import run_as_module

    run_as_module(__file__)

import argparse
import sys
from pathlib import Path

import numpy as np

from .common.errors import command
from .common.runs import Group, Run, by_split, find_runs, group_runs
from .common.tables import Cell, Table
from .reporting.intervals import Estimate, estimate, interquartile_mean

SUFFIXES = {"terminal": "txt", "markdown": "md", "csv": "csv", "latex": "tex"}


def scores(group: Group) -> np.ndarray:
    return np.array([[result["by_task"][task] for task in group.tasks] for result in group.results])  # (seeds, tasks)


def summary_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [
            group.label,
            len(group.runs),
            estimate(scores(group)),
            estimate(scores(group), interquartile_mean),
            round(np.mean([result["env_steps"] for result in group.results])),
            round(float(np.mean([result["wall_seconds"] for result in group.results])) / 60, 2),
            str(group.settings["protocol"] or "not recorded"),
        ]
        for group in groups
    ]
    return Table(["Experiment", "Seeds", "Mean success (%)", "IQM (%)", "Steps", "Minutes", "Protocol"], rows)


def task_table(groups: list[Group]) -> Table:
    means = [dict(zip(group.tasks, map(Estimate, scores(group).mean(0).tolist()), strict=True)) for group in groups]
    tasks = dict.fromkeys(task for group in groups for task in group.tasks)
    return Table(["Task", *(group.label for group in groups)], [[task, *(mean.get(task) for mean in means)] for task in tasks])


def episode_table(groups: list[Group]) -> Table:
    """Success in each episode of a meta-RL trial."""
    rows: list[list[Cell]] = []
    for group in groups:
        if group.has_splits:
            rows.append([group.label, *map(Estimate, np.mean([result["by_episode"] for result in group.results], 0).tolist())])
    width = max(map(len, rows), default=1)
    padded = [row + [None] * (width - len(row)) for row in rows]
    return Table(["Experiment", *(f"Episode {episode} (%)" for episode in range(1, width))], padded)


def seed_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [group.label, run.config.get("seed"), Estimate(result["success"]), round(result["wall_seconds"] / 60, 2)]
        for group in groups
        for run, result in zip(group.runs, group.results, strict=True)
    ]
    return Table(["Experiment", "Seed", "Success (%)", "Minutes"], rows)


def left_out_table(runs: list[Run]) -> Table:
    return Table(["Not counted", "Why"], [[str(run.folder), run.problem] for run in runs if run.problem])


def report(folders: list[Path], out: Path | None, style: str = "terminal") -> int:
    """Prints the tables, and writes all formats and the figures to `out`. Returns 1 if a run is damaged or none is done."""
    runs = find_runs(folders)
    groups = group_runs(runs)
    parts = by_split(groups)
    tables = {"summary": summary_table(parts), "seeds": seed_table(parts), "tasks": task_table(parts)}
    if any(group.has_splits for group in groups):
        tables["episodes"] = episode_table(parts)
    tables["not-counted"] = left_out_table(runs)
    if style == "csv":  # one table, so that the output is one valid file
        print(tables["summary"].csv(), end="")
        print(tables["not-counted"].terminal() if tables["not-counted"].rows else "", end="", file=sys.stderr)
    else:
        print("\n".join(getattr(table, style)() for table in tables.values() if table.rows), end="")
    if out:
        from .reporting.figures import save_figures  # matplotlib is slow to import

        out.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            for method, suffix in SUFFIXES.items():
                (out / f"{name}.{suffix}").write_text(getattr(table, method)(), encoding="utf-8")
        save_figures(groups, out)
        print(f"\nTables and figures are in {out}", file=sys.stderr)
    return int(not groups or any(run.damaged for run in runs))


@command
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="run folders, or folders that hold some")
    parser.add_argument("--format", choices=SUFFIXES, default="terminal", help="what to print; csv prints the summary alone")
    parser.add_argument("--out", type=Path, help="write every table in every format, and the figures, to this folder")
    args = parser.parse_args()
    return report(args.folders, args.out, args.format)


if __name__ == "__main__":
    main()
