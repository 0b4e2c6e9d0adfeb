"""The tables of learning from preferences."""

from typing import NamedTuple

from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import mean
from benchmark.reporting.preferences import reward_accuracy
from benchmark.reporting.summaries import by_seed

from .committed_runs import load, minutes_cell


class PublishedScores(NamedTuple):
    """As the authors of PPE measured them, on the v2 task."""

    labels: int
    pebble: float
    best: float


PUBLISHED = {
    "window-open-v3": PublishedScores(400, 0.87, 1.0),
    "door-open-v3": PublishedScores(3_000, 0.72, 1.0),
    "drawer-open-v3": PublishedScores(4_000, 0.2, 0.8),
    "sweep-into-v3": PublishedScores(10_000, 0.75, 1.0),
    "hammer-v3": PublishedScores(10_000, 0.41, 0.96),
}
DRAWER_VARIANTS = {
    "rune": "The default: RUNE",
    "pebble": "--method pebble",
    "qpa": "--method qpa",
    "surf": "--method surf",
    "mistake": "--teacher mistake",
    "plain": "--preset plain",
}


def runs(task: str, variant: str, label: str = "") -> Group:
    return load(f"pebble_mt1/{task}/{variant}", label)


def thousands_of_steps(group: Group) -> str:
    return f"{group.mean('env_steps') / 1000:.0f}k"


def score_table() -> Table:
    header = ["Task", "Labels", "Success (%)", "By seed", "Random labels", "True rewards", "Accuracy (%)", "Steps", "Minutes"]
    table = Table(header, [])
    for task in PUBLISHED:
        group = runs(task, "rune")
        controls = [Estimate(runs(task, variant).mean("success")) for variant in ("random", "true-rewards")]
        row: list[Cell] = [task, round(group.mean("labels")), mean(group.scores()), by_seed(group), *controls]
        table.rows.append([*row, reward_accuracy(group), thousands_of_steps(group), minutes_cell(group)])
    return table


def published_table() -> Table:
    table = Table(["Task", "Labels", "Published PEBBLE (%)", "Best published (%)"], [])
    for task, scores in PUBLISHED.items():
        table.rows.append([task, scores.labels, round(100 * scores.pebble), round(100 * scores.best)])
    return table


def variant_table() -> Table:
    table = Table(["Variant", "By seed (%)", "Accuracy (%)", "Steps", "Minutes"], [])
    for variant, name in DRAWER_VARIANTS.items():
        group = runs("drawer-open-v3", variant)
        table.rows.append([name, by_seed(group), reward_accuracy(group), thousands_of_steps(group), minutes_cell(group)])
    return table


def preference_tables() -> dict[str, Table]:
    return {"preferences": score_table(), "preferences-published": published_table(), "preferences-variants": variant_table()}
