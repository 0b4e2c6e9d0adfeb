"""The tables of the published meta-RL runs."""

from dataclasses import replace

from benchmark.baselines import META_SCRIPTS
from benchmark.common.tables import Cell, Table
from benchmark.reporting.groups import by_split
from benchmark.reporting.intervals import mean
from benchmark.reporting.official import official_groups
from benchmark.reporting.summaries import by_seed, official_table, task_table

from .published_runs import load, millions, minutes

SUITES = "ml10", "ml45"
BASELINES = {f"{script}/plain-ml10": f"ML10, {method}, plain" for method, script in META_SCRIPTS.items()}
BASELINES |= {f"{META_SCRIPTS[method]}/ml1-reach-v3": f"ML1 reach, {method}, fast" for method in ("PEARL", "MAML-TRPO")}
RECIPES = {
    "ml1-reach-v3": "ML1 reach, default",
    "ff/ml1-reach-v3": "ML1 reach, feed-forward",
    "mamba/ml1-reach-v3": "ML1 reach, Mamba",
    "reference/ml1-reach-v3": "ML1 reach, small reference",
    "summary/ml1-reach-v3": "ML1 reach, summary",
    "summary-hide-rl2s/ml1-reach-v3": "ML1 reach, summary without action or reward",
    "ml1-push-v3": "ML1 push, default",
    "ml10": "ML10, default",
    "ff/ml10": "ML10, feed-forward",
    "summary/ml10": "ML10, summary",
    "ml45": "ML45, default",
    "summary/ml45": "ML45, summary",
}


def baseline_table() -> Table:
    table = Table(["Experiment", "Adapted (%)", "By seed (%)", "No adaptation (%)", "Goals per task", "Steps", "Minutes"], [])
    for part in by_split([load(folder, label) for folder, label in BASELINES.items()]):
        adapted, control = (official_groups(part)[agent] for agent in ("adapted", "no adaptation"))
        scores: list[Cell] = [mean(adapted.scores()), by_seed(adapted), mean(control.scores())]
        table.rows.append([part.label, *scores, control.settings["goals per task"], millions(part), minutes(part)])
    return table


def meta_tables() -> dict[str, Table]:
    groups = {folder: load(f"rl2_transformer_ml/{folder}", label) for folder, label in RECIPES.items()}
    parts = by_split(list(groups.values()))
    rows: list = [[part.label, mean(part.scores()), by_seed(part), millions(part), minutes(part)] for part in parts]
    header = ["Experiment", "Third episode, with rewards (%)", "By seed (%)", "Steps", "Minutes"]
    tables = {"rl2-scores": Table(header, rows), "rl2-official": official_table(parts), "meta-baselines": baseline_table()}
    for suite in SUITES:
        for part in groups[suite].parts():
            columns = [replace(part, label="Third episode, with rewards (%)")]
            columns += [replace(group, label=f"Official, {agent} (%)") for agent, group in official_groups(part).items()]
            tables[f"rl2-{part.split}-tasks-{suite}"] = task_table(columns)
    return tables
