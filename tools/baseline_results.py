"""The tables of the plain preset."""

from benchmark.baselines import LONGER_BASELINES, SAC_BASELINES
from benchmark.common.tables import Cell, Table
from benchmark.reporting.comparison import verdict
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import difference, mean
from benchmark.reporting.summaries import by_seed, task_table

from .published_runs import load, millions, minutes

COLUMNS = ["Method", "Success (%)", "By seed (%)", "Steps", "Core-minutes", "Parameters: policy, critic"]


def cells(group: Group) -> list[Cell]:
    parameters = ", ".join(f"{count:,}" for count in dict(group.config.run)["parameters"].values())
    return [group.label, mean(group.scores()), by_seed(group), millions(group), minutes(group), parameters]


def baseline_tables() -> dict[str, Table]:
    sac = {each.method: load(f"{each.script}/{each.folder}", each.method) for each in SAC_BASELINES}
    others = {each.method: load(f"{each.script}/{each.folder}", each.method) for each in LONGER_BASELINES}
    pairs = [(sac[each.method], sac[each.control]) for each in SAC_BASELINES if each.control]
    differences: list[list[Cell]] = [[a.label, b.label, difference(a.scores(), b.scores()), verdict(a, b)] for a, b in pairs]
    return {
        "plain-scores": Table(COLUMNS, list(map(cells, sac.values()))),
        "plain-differences": Table(["Method", "Control", "Difference (points)", "Verdict"], differences),
        "plain-other-budgets": Table(COLUMNS, list(map(cells, others.values()))),
        "plain-tasks": task_table([*sac.values(), others["MT-PPO on MT10"]]),
    }
