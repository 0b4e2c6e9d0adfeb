"""The tables of the runs under published conditions."""

from benchmark.common.tables import Cell, Table
from benchmark.reporting.comparison import difference, paired_estimate, verdict
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import estimate
from benchmark.reporting.summaries import scores, task_table

from .baselines import BASELINES, CONTROL, Baseline
from .published_runs import RESULTS, load, mean, percents

# Digests of mtppo_mt.py that differ only in the average of the weights, which `plain` has off.
SAME_TRAINING = {"0c2ab37d", "a81da298"}


def all_seeds(baseline: Baseline) -> Group:
    (group,) = load(baseline.script, baseline.folder, same_training=SAME_TRAINING)
    return Group(group.settings, group.runs, baseline.method)


def published_baselines() -> list[Group]:
    return [all_seeds(each) for each in BASELINES if (RESULTS / each.script / each.folder).is_dir()]


def summary(group: Group) -> list[Cell]:
    return [group.settings["benchmark"].upper(), group.label, estimate(scores(group))]


def cost(group: Group) -> list[Cell]:
    return [f"{mean(group, 'env_steps') / 1e6:.1f}M", round(mean(group, "wall_seconds") / 60)]


def against(group: Group, baseline: Group) -> list[Cell]:
    if group.label == baseline.label or group.tasks != baseline.tasks:
        return [None, None]
    gap = paired_estimate(difference, scores(group), scores(baseline))
    return [gap, verdict(gap, scores(group), scores(baseline))]


def baseline_tables() -> dict[str, Table]:
    groups, control, opening = published_baselines(), all_seeds(CONTROL), ["Benchmark", "Method", "Success (%)"]
    details: list[list[Cell]] = [
        [
            *summary(group),
            percents([result["success"] for result in group.results]),
            *against(group, control),
            ", ".join(f"{count:,}" for count in group.config["run"]["parameters"].values()),
            *cost(group),
        ]
        for group in groups
    ]
    columns = ["By seed (%)", "Over control (points)", "Verdict", "Parameters: policy, critic", "Steps", "Core-minutes"]
    return {
        "plain-headline": Table(
            [*opening, "Seeds", "Steps", "Core-minutes"],
            [[*summary(group), len(group.runs), *cost(group)] for group in groups],
        ),
        "plain-scores": Table([*opening, *columns], details),
        "plain-tasks": task_table([group for group in groups if group.tasks == control.tasks]),
    }
