"""The tables of ML1, ML10 and ML45."""

from typing import NamedTuple

from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.groups import Group
from benchmark.reporting.official import official_groups
from benchmark.reporting.published import PUBLISHED

from .committed_runs import COST_COLUMNS, cost_cells, each_seed, load, steps_cell

RL2 = "rl2_transformer_ml"

# The folders in benchmark/results/ that have scores under the official protocol, with their methods.
OFFICIAL = {
    "ml1": {
        f"{RL2}/ml1-reach-v3": "RL²",
        f"{RL2}/ff/ml1-reach-v3": "RL², feed-forward",
        "pearl_ml/ml1-reach-v3": "PEARL",
        "maml_trpo_ml/ml1-reach-v3": "MAML",
        f"{RL2}/ml1-push-v3": "RL²",
        "pearl_ml/ml1-push-v3": "PEARL",
        "maml_trpo_ml/ml1-push-v3": "MAML",
        f"{RL2}/ml1-pick-place-v3": "RL²",
        "pearl_ml/ml1-pick-place-v3": "PEARL",
        "maml_trpo_ml/ml1-pick-place-v3": "MAML",
    },
    "ml10": {
        f"{RL2}/ml10": "RL²",
        f"{RL2}/ff/ml10": "RL², feed-forward",
        f"{RL2}/plain-ml10": "RL²",
        "pearl_ml/plain-ml10": "PEARL",
        "maml_trpo_ml/plain-ml10": "MAML",
    },
    "ml45": {f"{RL2}/ml45": "RL²"},
}

# The published scores on the training split, which go with the test scores in PUBLISHED.
PUBLISHED_TRAIN = {
    "ml10": {"RL², scored with rewards": 0.869, "MAML": 0.444, "PEARL": 0.232},
    "ml45": {"RL², scored with rewards": 0.700, "MAML": 0.407, "PEARL": 0.145},
}


class Variant(NamedTuple):
    """A run of RL² that was scored under its own protocol of three episodes."""

    benchmark: str
    name: str
    folder: str


RL2_VARIANTS = [
    Variant("ML1 reach", "default", "ml1-reach-v3"),
    Variant("ML1 reach", "feed-forward", "ff/ml1-reach-v3"),
    Variant("ML1 reach", "Mamba", "mamba/ml1-reach-v3"),
    Variant("ML1 reach", "small reference", "reference/ml1-reach-v3"),
    Variant("ML1 reach", "summary", "summary/ml1-reach-v3"),
    Variant("ML1 reach", "summary, no action or reward", "summary-hide-rl2s/ml1-reach-v3"),
    Variant("ML1 push", "default", "ml1-push-v3"),
    Variant("ML1 pick-place", "default", "ml1-pick-place-v3"),
    Variant("ML10", "default", "ml10"),
    Variant("ML10", "feed-forward", "ff/ml10"),
    Variant("ML10", "summary", "summary/ml10"),
    Variant("ML45", "default", "ml45"),
    Variant("ML45", "summary", "summary/ml45"),
]


def official_score(split: Group, agent: str) -> Cell:
    """The cell is empty if that agent was not scored on this split."""
    scored = official_groups(split)
    if agent not in scored:
        return None
    return Estimate(scored[agent].mean("success"))


def official_table(benchmark: str) -> Table:
    """A row for each seed, since there are too few for intervals and a control may be missing for one of them."""
    scores_header = ["Train (%)", "Train control", "Test (%)", "Test control"]
    task_header = ["Task"] if benchmark == "ml1" else []
    table = Table([*task_header, "Method", "Preset", "Seed", *scores_header, *COST_COLUMNS], [])
    for folder, method in OFFICIAL[benchmark].items():
        for seed in each_seed(load(folder)):
            row: list[Cell] = [seed.tasks[0].removesuffix("-v3")] if task_header else []
            row += [method, seed.config.preset, seed.config.seed]
            for split in seed.parts():
                row.append(official_score(split, "adapted"))
                row.append(official_score(split, "no adaptation"))
            table.rows.append(row + cost_cells(seed))

    for score in PUBLISHED.get(benchmark, []):
        train = Estimate(PUBLISHED_TRAIN[benchmark][score.method])
        test = Estimate(score.success)
        table.rows.append([f"Published: {score.method}", None, None, train, None, test, None, score.steps, None])
    return table


def fine_tuning_table() -> Table:
    table = Table(["Test split", "Best rehearsal (%)", "With gradient steps (%)"], [])
    for benchmark in ("ml10", "ml45"):
        _, test = load(f"{RL2}/{benchmark}/seed1").parts()
        rehearsed = official_score(test, "best rehearsal")
        fine_tuned = official_score(test, "best rehearsal, with gradient steps")
        table.rows.append([benchmark.upper(), rehearsed, fine_tuned])
    return table


def first_and_last_episode(split: Group) -> list[Cell]:
    trials = [run.result.by_episode for run in split.runs]
    first = sum(trial[0] for trial in trials) / len(trials)
    last = sum(trial[-1] for trial in trials) / len(trials)
    return [Estimate(first), Estimate(last)]


def variant_table() -> Table:
    scores_header = ["Train, first (%)", "Train, third (%)", "Test, first (%)", "Test, third (%)"]
    table = Table(["Benchmark", "Variant", "Seeds", *scores_header, "Steps"], [])
    for variant in RL2_VARIANTS:
        group = load(f"{RL2}/{variant.folder}")
        train, test = group.parts()
        scores = first_and_last_episode(train) + first_and_last_episode(test)
        table.rows.append([variant.benchmark, variant.name, len(group.runs), *scores, steps_cell(group)])
    return table


def meta_rl_tables() -> dict[str, Table]:
    tables = {benchmark: official_table(benchmark) for benchmark in OFFICIAL}
    return tables | {"fine-tuning": fine_tuning_table(), "rl2-variants": variant_table()}
