"""Rebuilds the tables and figures of the README and the docs from benchmark/results/: `make results`.

A table lives between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.figures import save_figures
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import estimate, interquartile_mean
from benchmark.reporting.published import PUBLISHED, Published
from benchmark.reporting.runs import Run
from benchmark.reporting.summaries import scores, task_table

from .embedding_figure import save_embedding_figure
from .meta_results import meta_tables, save_meta_figures
from .published_runs import RESULTS, ROOT, load, mean

METHODS = {"mtsac_mt": "MT-SAC", "te_ppo_mt50": "TE-PPO"}
MARKED = re.compile(r"(<!-- begin ([\w-]+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def percents(values: list[float]) -> str:
    return ", ".join(f"{100 * value:.1f}" for value in values)


def fresh_success(run: Run) -> float:
    return json.loads((run.folder / "fresh-goals.json").read_bytes())["policy"]["success"]


def comparison(title: str, groups: list[Group], published: list[Published]) -> list[list[Cell]]:
    """Our runs on one benchmark, then what others have published on it."""
    rows: list[list[Cell]] = []
    for group in groups:
        cores = max(run.config["run"]["hardware"]["cores"] for run in group.runs)
        cost = f"{mean(group, 'wall_seconds') / 3600:.1f} hours on {cores} CPU core{'s' * (cores > 1)}"
        raw = group.settings["features"] == "raw"
        method = f"cleanmeta {METHODS[Path(group.settings['script']).stem]}" + (", raw observations" if raw else "")
        steps = f"{mean(group, 'env_steps') / 1e6:.1f}M"
        rows.append([None if rows else title, method, estimate(scores(group)), len(group.runs), steps, cost])
    for method, success, steps, seeds, cost in published:
        rows.append([None, f"{method}, published", Estimate(success), seeds, steps, cost])
    return rows


def headline(multi_task: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for name in dict.fromkeys(group.settings["benchmark"] for group in multi_task):
        rows += comparison(
            name.upper(), [group for group in multi_task if group.settings["benchmark"] == name], PUBLISHED[name]
        )
    return Table(["Benchmark", "Method", "Success (%)", "Seeds", "Steps", "One run"], rows)


def score_table(groups: list[Group], extra_title: str, extra: Callable[[Run], float]) -> Table:
    rows: list[list[Cell]] = [
        [
            group.settings["benchmark"].upper(),
            estimate(scores(group)),
            estimate(scores(group), interquartile_mean),
            percents([result["success"] for result in group.results]),
            percents([extra(run) for run in group.runs]),
            round(mean(group, "env_steps")),
            mean(group, "wall_seconds") / 60,
        ]
        for group in groups
    ]
    return Table(["Benchmark", "Mean (%)", "IQM (%)", "By seed (%)", extra_title, "Steps", "Minutes"], rows)


def weak_tasks(group: Group, below: float) -> Table:
    columns = [Group(group.settings, [run], f"Seed {run.config['seed']} (%)") for run in group.runs]
    table, lowest = task_table(columns), scores(group).min(0)
    return Table(table.header, [row for row, success in zip(table.rows, lowest, strict=True) if success < below])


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
    (full,) = load("mtsac_mt", "mt10")
    variants = load("mtsac_mt", "ablation")
    for group in variants:
        group.label = group.runs[0].folder.parent.name
    return [Group(full.settings, full.runs[:2], "default"), *variants]


def tables() -> dict[str, Table]:
    sac, ppo = (load(script, "mt10", "mt50") for script in ("mtsac_mt", "te_ppo_mt50"))
    speed, variants = (json.loads((RESULTS / name).read_bytes()) for name in ("speed.json", "speed-variants.json"))
    return {
        "headline": headline(sac + load("mtsac_mt", "ablation/raw-observations") + ppo),
        "scores": score_table(sac, "On fresh goals (%)", fresh_success),
        "weak-tasks": weak_tasks(sac[1], below=0.9),
        "te-ppo-scores": score_table(ppo, "Task inferred (%)", lambda run: run.evals[-1]["inference_accuracy"]),
        "te-ppo-weak-tasks-mt50": weak_tasks(ppo[1], below=0.5),
        "ablation": ablation_table(ablation_groups()),
        "speed": Table(speed["header"], speed["rows"]),
        "speed-variants": Table(variants["header"], variants["rows"]),
    } | meta_tables()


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
    figures.mkdir(exist_ok=True)
    save_figures(load("mtsac_mt", "mt10", "mt50"), figures, formats=("png",))
    save_figures(load("te_ppo_mt50", "mt10", "mt50"), figures, formats=("png",), prefix="te-ppo-")
    save_embedding_figure(load("te_ppo_mt50", "mt10")[0].runs[0], figures / "te-ppo-embeddings.png")
    save_meta_figures(figures)
    # These runs had different processors and loads, so their minutes do not compare.
    save_figures(ablation_groups(), figures, formats=("png",), prefix="ablation-", x_keys=["env_steps"])
