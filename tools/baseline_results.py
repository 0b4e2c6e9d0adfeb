"""The tables of the plain preset."""

from benchmark.common.tables import Cell, Table
from benchmark.reporting.comparison import verdict
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import difference, mean
from benchmark.reporting.summaries import by_seed, task_table

from .published_runs import load, millions, minutes

VARIANTS = "mtsac_variants_mt/plain-mt10"
SAC_ROWS = {  # each one's folder, and the row that differs from it in one thing
    "MT-SAC": ("mtsac_mt/plain-mt10", None),
    "Multi-head SAC": (f"{VARIANTS}/multihead", "MT-SAC"),
    "Soft Modules": (f"{VARIANTS}/soft-modules", "MT-SAC"),
    "PaCo": (f"{VARIANTS}/paco", "MT-SAC"),
    "MOORE": (f"{VARIANTS}/moore", "MT-SAC"),
    "Multi-head SAC with PCGrad": (f"{VARIANTS}/pcgrad", "Multi-head SAC"),
    "MT-SAC, twice the updates": ("mtsac_mt/plain-mt10-double-updates", "MT-SAC"),
}
OTHER_ROWS = {"MT-PPO on MT10": "mtppo_mt/plain-mt10", "MT-SAC on MT50": "mtsac_mt/plain-mt50"}
COLUMNS = ["Method", "Success (%)", "By seed (%)", "Steps", "Core-minutes", "Parameters: policy, critic"]


def cells(group: Group) -> list[Cell]:
    parameters = ", ".join(f"{count:,}" for count in dict(group.config.run)["parameters"].values())
    return [group.label, mean(group.scores()), by_seed(group), millions(group), minutes(group), parameters]


def baseline_tables() -> dict[str, Table]:
    sac = {label: load(folder, label) for label, (folder, _) in SAC_ROWS.items()}
    others = {label: load(folder, label) for label, folder in OTHER_ROWS.items()}
    differences: list[list[Cell]] = [
        [label, control, difference(sac[label].scores(), sac[control].scores()), verdict(sac[label], sac[control])]
        for label, (_, control) in SAC_ROWS.items()
        if control
    ]
    return {
        "plain-scores": Table(COLUMNS, list(map(cells, sac.values()))),
        "plain-differences": Table(["Method", "Control", "Difference (points)", "Verdict"], differences),
        "plain-other-budgets": Table(COLUMNS, list(map(cells, others.values()))),
        "plain-tasks": task_table([*sac.values(), others["MT-PPO on MT10"]]),
    }
