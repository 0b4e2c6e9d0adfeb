"""The tables of skill search, and of its rules."""

from typing import NamedTuple

from benchmark.common.files import read_object
from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import mean
from benchmark.reporting.published import BEST, PUBLISHED
from benchmark.reporting.skill_search import CONTROLS, SEARCH, search_groups
from benchmark.reporting.summaries import by_seed

from .committed_runs import RESULTS, load, steps_cell

POLICIES = {
    "ML1 reach": "mtsac_mt/mt1/reach-v3",
    "ML1 push": "mtsac_mt/mt1/push-v3",
    "ML1 pick-place": "mtsac_mt/mt1/pick-place-v3",
    "ML10": "mtsac_mt/ml10-train",
    "ML45": "mtsac_mt/ml45-train",
}


class Ablation(NamedTuple):
    """Files in the scores/ of a run in mtsac_mt/development: one with every rule, and one without each of these."""

    tasks: str
    skills: int
    prefix: str
    rules: list[str]


ABLATIONS = [
    Ablation(
        "Development",
        10,
        "",
        ["goal-fitting", "mirrored-scenes", "moved-scenes", "persistence", "shortening", "near-skills", "retries"],
    ),
    Ablation("Development", 35, "", ["near-skills"]),
    Ablation("ML10 train", 10, "train-", ["familiar-skills"]),
]
ABLATION_COLUMNS = {
    "after 1 episode": "After 1 episode (%)",
    "after 5 episodes": "After 5 (%)",
    SEARCH: "After 10 (%)",
    "disturbed actions": "Disturbed (%)",
}


def control_cell(agents: dict[str, Group], name: str) -> Cell:
    return Estimate(agents[name].mean("success")) if name in agents else None


def score_table() -> Table:
    header = ["Benchmark", "Split", "Success (%)", "By seed", *(name.capitalize() for name in CONTROLS), "Goals", "Steps"]
    table = Table(header, [])
    for benchmark, folder in POLICIES.items():
        policies = load(folder)
        for setting, agents in search_groups(policies).items():
            search = agents[SEARCH]
            if len(search.runs) != len(policies.runs):
                raise ValueError(f"some seeds in {folder} lack the search's scores on the {setting.split} split")
            controls = [control_cell(agents, name) for name in CONTROLS]
            row: list[Cell] = [benchmark, setting.split, mean(search.scores()), by_seed(search), *controls]
            table.rows.append([*row, setting.goals_per_task, steps_cell(policies)])
    return table


def on_test_split(policies: Group) -> dict[str, Group]:
    (agents,) = [agents for setting, agents in search_groups(policies).items() if setting.split == "test"]
    return agents


def task_table() -> Table:
    """The test tasks of ML10 and ML45."""
    table = Table(["Benchmark", "Task", "Success (%)", "No adaptation"], [])
    for benchmark in ("ML10", "ML45"):
        agents = on_test_split(load(POLICIES[benchmark]))
        for task in agents[SEARCH].tasks:
            cells = [Estimate(agents[name].scores([task]).mean()) for name in (SEARCH, "no adaptation")]
            table.rows.append([benchmark, task, *cells])
    return table


def ablation_table() -> Table:
    table = Table(["Tasks", "Skills", "Left out", *ABLATION_COLUMNS.values()], [])
    for ablation in ABLATIONS:
        folder = RESULTS / f"mtsac_mt/development/{ablation.skills}-skills/scores"
        files = {"Nothing": "all-rules"} | {rule: f"without-{rule}" for rule in ablation.rules}
        for left_out, name in files.items():
            entries = read_object(folder / f"{ablation.prefix}{name}.json").values()
            success = {entry["skill_search"]["agent"]: entry["success"] for entry in entries}
            table.rows.append(
                [ablation.tasks, ablation.skills, left_out, *(Estimate(success[key]) for key in ABLATION_COLUMNS)]
            )
    return table


def headline_rows() -> list[list[Cell]]:
    """For the README: the test splits, beside their control and the best published score."""
    rows: list[list[Cell]] = []
    for benchmark in ("ML10", "ML45"):
        policies = load(POLICIES[benchmark])
        agents = on_test_split(policies)
        for name, method in {SEARCH: "Skill search", "no adaptation": "The same, with no adaptation"}.items():
            rows.append(
                [f"{benchmark} test", method, len(agents[name].runs), mean(agents[name].scores()), steps_cell(policies)]
            )
        best = max(PUBLISHED[benchmark.lower()], key=lambda score: score.success)
        rows.append([f"{benchmark} test", f"Published: {best.method} ({BEST})", None, Estimate(best.success), best.steps])
    return rows


def skill_search_tables() -> dict[str, Table]:
    return {"skill-search": score_table(), "skill-search-tasks": task_table(), "skill-search-rules": ablation_table()}
