"""The tables and figures of the published meta-RL runs."""

from dataclasses import replace

from matplotlib.figure import Figure

from benchmark.common.runs import SPLITS
from benchmark.common.tables import Cell, Table
from benchmark.reporting.figures import benchmark_figures, captioned, draw_trials
from benchmark.reporting.groups import Group, by_split
from benchmark.reporting.intervals import mean
from benchmark.reporting.official import official_groups
from benchmark.reporting.summaries import by_seed, official_table, task_table

from .published_runs import load, millions, minutes

SUITES = "ml10", "ml25", "ml45"
RECIPES = {
    "ml1-reach-v3": "ML1 reach, default",
    "ff/ml1-reach-v3": "ML1 reach, feed-forward",
    "reference/ml1-reach-v3": "ML1 reach, small reference",
    "summary/ml1-reach-v3": "ML1 reach, summary",
    "summary-hide-rl2s/ml1-reach-v3": "ML1 reach, summary without action or reward",
    "ml1-push-v3": "ML1 push, default",
    "ml10": "ML10, default",
    "ff/ml10": "ML10, feed-forward",
    "summary/ml10": "ML10, summary",
    "ml25": "ML25, default",
    "ml45": "ML45, default",
    "summary/ml45": "ML45, summary",
}


def meta_groups() -> dict[str, Group]:
    return {folder: load(f"rl2_transformer_ml/{folder}", label) for folder, label in RECIPES.items()}


def whole_split(group: Group, split: str) -> Group:
    return next(part for part in group.parts() if part.split == split)


def meta_tables() -> dict[str, Table]:
    groups = meta_groups()
    parts = by_split(list(groups.values()))
    rows: list[list[Cell]] = [
        [part.label, mean(part.scores()), by_seed(part), millions(part), minutes(part)] for part in parts
    ]
    header = ["Experiment", "Third episode, with rewards (%)", "By seed (%)", "Steps", "Minutes"]
    tables = {"rl2-scores": Table(header, rows), "rl2-official": official_table(parts)}
    for suite in SUITES:
        for split in SPLITS:
            part = whole_split(groups[suite], split)
            columns = [replace(part, label="Third episode, with rewards (%)")]
            columns += [replace(group, label=f"Official, {agent} (%)") for agent, group in official_groups(part).items()]
            tables[f"rl2-{split}-tasks-{suite}"] = task_table(columns)
    return tables


def official_figure(groups: list[Group]) -> Figure:
    figure = Figure(figsize=(9, 4.8))
    panels = figure.subplots(len(SPLITS), len(groups), sharex=True, sharey=True)
    drawn = []
    for row, split in zip(panels, SPLITS, strict=True):
        for axes, group in zip(row, groups, strict=True):
            axes.axvspan(10.5, 13.5, color="0.92")
            axes.set(title=f"{group.config.benchmark.upper()}, {split} split", xlim=(0.5, 13.5))
            for index, (agent, scored) in enumerate(official_groups(whole_split(group, split)).items()):
                if agent != "memory wiped":
                    draw_trials(axes, scored, index, agent.capitalize())
                    drawn.append(scored)
    figure.supxlabel("Episode", size=9)
    figure.supylabel("Success (%)", size=9)
    captioned(figure, drawn).suptitle("The official protocol. The shaded episodes are scored, and give no rewards.", size=9)
    return figure


def meta_figures() -> dict[str, Figure]:
    groups = meta_groups()
    on_suites = [group for group in groups.values() if group.config.benchmark in SUITES]
    figures = benchmark_figures(on_suites, published=False, minutes=False)  # the published scores have another protocol
    return figures | {"official": official_figure([groups[suite] for suite in SUITES])}
