"""Rebuilds the tables and figures of the README and the docs from benchmark/results/: `make results`.

A table lives between `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import re
from dataclasses import replace
from pathlib import Path

from matplotlib import rc_context
from PIL import Image

from benchmark.common.files import read_object
from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.continual import continual_table
from benchmark.reporting.figures import STYLE, benchmark_figures, per_task_figure
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import interquartile_mean, mean
from benchmark.reporting.published import PUBLISHED
from benchmark.reporting.runs import cut_at
from benchmark.reporting.summaries import by_seed, percents, task_table

from .baseline_results import baseline_tables
from .meta_results import RECIPES, SUITES, meta_tables
from .published_runs import RESULTS, ROOT, load, millions, minutes
from .reuse_results import reuse_tables

MARKED = re.compile(r"(<!-- begin ([\w-]+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)
FAST = {"mtsac_mt/mt10": "MT-SAC", "mtsac_mt/mt50": "MT-SAC", "te_ppo_mt50/mt10": "TE-PPO", "te_ppo_mt50/mt50": "TE-PPO"}
FAST |= {"mtppo_mt/mt10": "MT-PPO"}
PLAIN = {"mtsac_mt/plain-mt10": "MT-SAC", "mtppo_mt/plain-mt10": "MT-PPO", "mtsac_mt/plain-mt50": "MT-SAC"}
BEST_PUBLISHED = "TOPPO", "Multi-head SAC, 35M parameters"


def headline(groups: list[Group]) -> Table:
    table = Table(["Benchmark", "Method", "Success (%)", "By seed (%)", "Steps", "Core-minutes"], [])
    for benchmark in ("mt10", "mt50"):
        for group in [group for group in groups if group.config.benchmark == benchmark]:
            scores: list[Cell] = [mean(group.scores()), by_seed(group), millions(group), minutes(group)]
            table.rows.append([benchmark.upper(), f"{group.label}, {group.config.preset}", *scores])
        for line in [line for line in PUBLISHED[benchmark] if line.method in BEST_PUBLISHED]:
            method = f"Published: {line.method} ({line.statistic})"
            table.rows.append([benchmark.upper(), method, Estimate(line.success), None, line.steps, None])
    return table


def score_table(groups: list[Group], fresh_goals: bool) -> Table:
    table = Table(["Runs", "Mean (%)", "IQM (%)", "By seed (%)", "Steps", "Minutes"], [])
    for group in groups:
        scores: list[Cell] = [mean(group.scores()), interquartile_mean(group.scores()), by_seed(group)]
        cost = [round(group.mean("env_steps")), group.mean("wall_seconds") / 60]
        table.rows.append([f"{group.config.benchmark.upper()}, {group.label}", *scores, *cost])
    if fresh_goals:
        table.header.append("On fresh goals (%)")
        for row, group in zip(table.rows, groups, strict=True):
            row.append(percents(read_object(run.folder / "fresh-goals.json")["policy"]["success"] for run in group.runs))
    return table


def weak_tasks(columns: list[Group], below: float) -> Table:
    table = task_table(columns)
    return Table(table.header, [row for row in table.rows if any(group.scores([str(row[0])]) < below for group in columns)])


def seed_columns(group: Group) -> list[Group]:
    return [replace(group, runs=[run], label=f"Seed {run.config.seed} (%)") for run in group.runs]


def ablation_table(default: Group) -> Table:
    """The variants end early, so the default's row is what the same seeds logged at that step."""
    variants = [load(f"mtsac_mt/ablation/{path.name}", path.name) for path in sorted(RESULTS.glob("mtsac_mt/ablation/*"))]
    (steps,) = {run.result.env_steps for group in variants for run in group.runs}
    seeds = {run.config.seed for group in variants for run in group.runs}
    early = [replace(run, result=cut_at(run, steps).result or run.result) for run in default.runs if run.config.seed in seeds]
    table = Table(["Variant", "Success by seed (%)", "Tasks that a seed left below 50%"], [])
    for group in [replace(default, runs=early, label="default"), *variants]:
        stuck = [task for task in group.tasks if group.scores([task]).min() < 0.5]
        table.rows.append([group.label, by_seed(group), ", ".join(stuck)])
    return table


def rescue_table() -> Table:
    """The same seed with and without rescue: the tasks that either left below 90%, and the mean."""
    columns = [load("mtsac_mt/mt50/seed1", "With rescue (%)"), load("mtsac_mt/no-rescue/mt50/seed1", "Without (%)")]
    table = weak_tasks(columns, below=0.9)
    table.rows.append(["All 50", *(mean(group.scores()) for group in columns)])
    return table


def tables() -> dict[str, Table]:
    runs = {folder: load(folder, label) for folder, label in (FAST | PLAIN).items()}
    found = {
        "headline": headline(list(runs.values())),
        "scores": score_table([runs["mtsac_mt/mt10"], runs["mtsac_mt/mt50"]], fresh_goals=True),
        "weak-tasks": weak_tasks(seed_columns(runs["mtsac_mt/mt50"]), below=0.95),
        "te-ppo-scores": score_table([runs["te_ppo_mt50/mt10"], runs["mtppo_mt/mt10"], runs["te_ppo_mt50/mt50"]], False),
        "te-ppo-weak-tasks-mt50": weak_tasks(seed_columns(runs["te_ppo_mt50/mt50"]), below=0.7),
        "ablation": ablation_table(runs["mtsac_mt/mt10"]),
        "rescue": rescue_table(),
    }
    continual = [load(f"sac_cw/{path.parent.name}/{path.name}", path.name) for path in sorted(RESULTS.glob("sac_cw/cw*/*"))]
    for suite in ("cw10", "cw20"):
        groups = [group for group in continual if group.config.benchmark == suite]
        found |= {suite: continual_table(groups), f"{suite}-tasks": task_table(groups)}
    for path in RESULTS.glob("speed*.json"):
        found[path.stem] = Table(read_object(path)["header"], read_object(path)["rows"])
    return found | baseline_tables() | meta_tables() | reuse_tables()


def stale_pages() -> dict[Path, str]:
    """The pages whose tables differ from the results, each with its corrected text."""
    current = tables()
    texts = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
    rebuilt = {page: MARKED.sub(lambda mark: mark[1] + current[mark[2]].markdown() + mark[3], texts[page]) for page in texts}
    return {page: text for page, text in rebuilt.items() if text != texts[page]}


@rc_context(STYLE)
def save_figures() -> None:
    on_suites = [folder for folder in RECIPES if Path(folder).name in SUITES]
    sets = {"rl2-": [load(f"rl2_transformer_ml/{folder}", RECIPES[folder]) for folder in on_suites]}
    for script, prefix in {"mtsac_mt": "", "te_ppo_mt50": "te-ppo-"}.items():
        sets[prefix] = [load(folder, f"{label}, fast preset") for folder, label in FAST.items() if folder.startswith(script)]
    figures = {"cw10-tasks": per_task_figure([load(f"sac_cw/cw10/{method}", method) for method in ("clonex", "finetune")])}
    for prefix, groups in sets.items():
        is_multi_task = prefix != "rl2-"  # the published meta-RL scores have another protocol
        figures |= {prefix + name: figure for name, figure in benchmark_figures(groups, is_multi_task, is_multi_task).items()}
    for name, figure in figures.items():
        path = ROOT / "docs" / "figures" / f"{name}.png"
        figure.savefig(path)
        Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)  # smaller


if __name__ == "__main__":
    for path, corrected in stale_pages().items():
        path.write_text(corrected, encoding="utf-8")
        print(f"Updated {path.relative_to(ROOT)}")
    save_figures()
