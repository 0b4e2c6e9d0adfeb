"""The tables of MT10 and MT50, and the README's."""

from typing import NamedTuple

from benchmark.baselines import SAC_BASELINES
from benchmark.common.files import CONFIG, read_object
from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import difference, mean
from benchmark.reporting.published import PUBLISHED, Published

from .committed_runs import COST_COLUMNS, SUCCESS_COLUMNS, cost_cells, load, steps_cell, success_cells

# Each benchmark's folders in benchmark/results/, with their methods.
FAST = {
    "mt10": {"mtsac_mt/mt10": "MT-SAC", "te_ppo_mt50/mt10": "TE-PPO", "mtppo_mt/mt10": "MT-PPO"},
    "mt50": {"mtsac_mt/mt50": "MT-SAC", "te_ppo_mt50/mt50": "TE-PPO"},
}
PLAIN_SAC = {f"{baseline.script}/{baseline.folder}": baseline.method for baseline in SAC_BASELINES}
PLAIN = {
    "mt10": PLAIN_SAC | {"mtppo_mt/plain-mt10": "MT-PPO"},
    "mt50": {"mtsac_mt/plain-mt50": "MT-SAC"},
}

# The published scores of MT-SAC's variants, which the reports' figures have no room for.
PUBLISHED_VARIANTS = {
    "mt10": [
        Published("Soft Modules", 0.812, "interquartile mean", "20M"),
        Published("MOORE", 0.810, "interquartile mean", "20M"),
        Published("Multi-head SAC", 0.748, "interquartile mean", "20M"),
        Published("PaCo", 0.738, "interquartile mean", "20M"),
    ],
}


def published_label(score: Published) -> str:
    return f"Published: {score.method} ({score.statistic})"


def benchmark_table(benchmark: str) -> Table:
    """Our runs, and then the papers' scores from the best down."""
    table = Table(["Method", "Preset", "Seeds", *SUCCESS_COLUMNS, *COST_COLUMNS], [])
    for folder, method in (FAST[benchmark] | PLAIN[benchmark]).items():
        group = load(folder)
        table.rows.append([method, group.config.preset, len(group.runs), *success_cells(group), *cost_cells(group)])

    published = PUBLISHED[benchmark] + PUBLISHED_VARIANTS.get(benchmark, [])
    for score in sorted(published, key=lambda score: score.success, reverse=True):
        table.rows.append([published_label(score), None, None, Estimate(score.success), None, None, score.steps, None])
    return table


def headline_table() -> Table:
    """MT-SAC with and without its aids, beside the best published score."""
    table = Table(["Benchmark", "Method", "Seeds", "Success (%)", "Steps"], [])
    for benchmark in ("mt10", "mt50"):
        for folder in (f"mtsac_mt/{benchmark}", f"mtsac_mt/plain-{benchmark}"):
            group = load(folder)
            method = f"MT-SAC, {group.config.preset}"
            table.rows.append([benchmark.upper(), method, len(group.runs), mean(group.scores()), steps_cell(group)])
        best = max(PUBLISHED[benchmark], key=lambda score: score.success)
        table.rows.append([benchmark.upper(), published_label(best), None, Estimate(best.success), best.steps])
    return table


def plain_score() -> str:
    """For the README's first screen."""
    group = load("mtsac_mt/plain-mt10")
    return f"{group.mean('success'):.0%} after {steps_cell(group)} steps"


class VariantPair(NamedTuple):
    """A variant of plain SAC, with the method that lacks only its one change."""

    variant: Group
    control: Group


def variant_pairs() -> list[VariantPair]:
    groups = {method: load(folder, method) for folder, method in PLAIN_SAC.items()}
    variants = [baseline for baseline in SAC_BASELINES if baseline.control]
    return [VariantPair(groups[variant.method], groups[variant.control]) for variant in variants]


def difference_table() -> Table:
    table = Table(["Method", "Control", "Difference (points)", "Policy's parameters", "Critic's parameters"], [])
    for variant, control in variant_pairs():
        gap = difference(variant.scores(), control.scores(variant.tasks))
        parameters = read_object(variant.runs[0].folder / CONFIG)["run"]["parameters"]
        table.rows.append([variant.label, control.label, gap, parameters["actor"], parameters["critics"]])
    return table


def fresh_goals_table() -> Table:
    """MT-SAC's fast policies, on goals that training never saw."""
    table = Table(["Benchmark", "Fresh goals (%)", "Lowest seed", "Highest seed"], [])
    for benchmark in ("mt10", "mt50"):
        runs = load(f"mtsac_mt/{benchmark}").runs
        by_seed = [read_object(run.folder / "fresh-goals.json")["policy"]["success"] for run in runs]
        cells: list[Cell] = [Estimate(sum(by_seed) / len(by_seed)), Estimate(min(by_seed)), Estimate(max(by_seed))]
        table.rows.append([benchmark.upper(), *cells])
    return table


def multi_task_tables() -> dict[str, Table]:
    return {
        "headline": headline_table(),
        "mt10": benchmark_table("mt10"),
        "mt50": benchmark_table("mt50"),
        "variant-differences": difference_table(),
        "fresh-goals": fresh_goals_table(),
    }
