"""Rebuilds the tables and figures of the README and the docs from benchmark/results/: `make results`.

A table lives between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import json
import re
from pathlib import Path

import numpy as np

from benchmark.figures import save_figures
from benchmark.intervals import Estimate, estimate, interquartile_mean
from benchmark.published import PUBLISHED
from benchmark.report import scores, task_table
from benchmark.runs import Group, Run, find_runs, group_runs
from benchmark.tables import Cell, Table

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark" / "results"
MARKED = re.compile(r"(<!-- begin ([\w-]+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def load(folder: str) -> list[Group]:
    runs = find_runs([RESULTS / "mtsac_mt" / folder])
    groups = group_runs(runs)
    if problems := [f"{run.folder}: {run.problem}" for run in runs if run.problem]:
        raise ValueError("every published run must count:\n" + "\n".join(problems))
    return groups


def mean(group: Group, key: str) -> float:
    return float(np.mean([result[key] for result in group.results]))


def percents(values: list[float]) -> str:
    return ", ".join(f"{100 * value:.1f}" for value in values)


def fresh_success(run: Run) -> float:
    return json.loads((run.folder / "fresh-goals.json").read_bytes())["policy"]["success"]


def headline(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        benchmark, best = group.settings["benchmark"].upper(), PUBLISHED[group.settings["benchmark"]][0]
        cores = max(run.config["run"]["hardware"]["cores"] for run in group.runs)
        cost = f"{mean(group, 'wall_seconds') / 60:.0f} minutes on {cores} CPU core{'s' * (cores > 1)}"
        steps, published = f"{mean(group, 'env_steps') / 1e6:.1f}M", f"{100 * best.success:.1f} at {best.steps} steps"
        rows.append(
            [benchmark, Estimate(mean(group, "success")), len(group.runs), steps, cost, f"{published} ({best.method})"]
        )
    return Table(["Benchmark", "Success (%)", "Seeds", "Steps", "One run", "Best published (%)"], rows)


def score_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [
            group.settings["benchmark"].upper(),
            estimate(scores(group)),
            estimate(scores(group), interquartile_mean),
            percents([result["success"] for result in group.results]),
            percents([fresh_success(run) for run in group.runs]),
            round(mean(group, "env_steps")),
            mean(group, "wall_seconds") / 60,
        ]
        for group in groups
    ]
    return Table(["Benchmark", "Mean (%)", "IQM (%)", "By seed (%)", "On fresh goals (%)", "Steps", "Minutes"], rows)


def weak_tasks(group: Group) -> Table:
    columns = [Group(group.settings, [run], f"Seed {run.config['seed']} (%)") for run in group.runs]
    table, lowest = task_table(columns), scores(group).min(0)
    return Table(table.header, [row for row, success in zip(table.rows, lowest, strict=True) if success < 0.9])


def ablation_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        during = [np.mean([row["success"] for row in run.evals[:-1]]) for run in group.runs]
        stuck = [task for task, success in zip(group.tasks, scores(group).min(0), strict=True) if success < 0.5]
        rows.append(
            [group.label, percents([result["success"] for result in group.results]), percents(during), ", ".join(stuck)]
        )
    return Table(["Variant", "Final success (%)", "Mean during training (%)", "Tasks that a seed left below 50%"], rows)


def ablation_groups() -> list[Group]:
    (full,) = load("mt10")
    groups = [Group(full.settings | {"exp_name": "default"}, full.runs[:2]), *load("ablation")]
    for group in groups:
        group.label = group.settings["exp_name"]
    return groups


def tables() -> dict[str, Table]:
    groups, speed = load("mt10") + load("mt50"), json.loads((RESULTS / "speed.json").read_bytes())
    return {
        "headline": headline(groups),
        "scores": score_table(groups),
        "weak-tasks": weak_tasks(groups[1]),
        "ablation": ablation_table(ablation_groups()),
        "speed": Table(speed["header"], speed["rows"]),
    }


def stale_pages() -> dict[Path, str]:
    """The pages whose tables differ from the results, each with its corrected text."""
    current, stale = tables(), {}
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        if (rebuilt := MARKED.sub(lambda match: match[1] + current[match[2]].markdown() + match[3], text)) != text:
            stale[page] = rebuilt
    return stale


if __name__ == "__main__":
    for path, corrected in stale_pages().items():
        path.write_text(corrected, encoding="utf-8")
        print(f"Updated {path.relative_to(ROOT)}")
    figures = ROOT / "docs" / "figures"
    save_figures(load("mt10") + load("mt50"), figures, formats=("png",))
    save_figures(ablation_groups(), figures, formats=("png",), prefix="ablation-")
