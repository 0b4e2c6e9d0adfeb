"""The tables of speed and memory, from the files that `benchmark/speed.py --json` wrote."""

from benchmark.common.files import Json, read_object
from benchmark.common.tables import Table
from benchmark.timing.rows import Row, quantity

from .committed_runs import RESULTS

STOCK = "stock Meta-World"
BASELINE_NAMES = {"another version": "version 0.3.0"}  # what speed-against.json was measured against


def measurements() -> list[Json]:
    """speed.json comes first."""
    paths = sorted(RESULTS.glob("speed*.json"), key=lambda path: path.stem)
    return [read_object(path) for path in paths]


def measured_rows() -> list[Row]:
    return [Row(**row) for measurement in measurements() for row in measurement["rows"]]


def whole_commands(rows: list[Row]) -> dict[str, float]:
    """The seconds of each command that ran alone, by its subject."""
    return {row.subject: row.value for row in rows if row.unit == "s" and row.baseline is None}


def beside_stock_table(rows: list[Row]) -> Table:
    table = Table(["Measure", "Of", "Steps a second", "Stock Meta-World's", "Ratio"], [])
    for row in rows:
        if row.baseline == STOCK and row.baseline_value:
            table.rows.append([row.measure, row.subject, round(row.value), round(row.baseline_value), f"{row.ratio:.2f}"])
    return table


def command_table(rows: list[Row]) -> Table:
    table = Table(["Default command", "Minutes"], [])
    for subject, seconds in whole_commands(rows).items():
        table.rows.append([subject, seconds / 60])
    return table


def in_turns_table(rows: list[Row]) -> Table:
    table = Table(["Measure", "Of", "Value", "Baseline", "Its value", "Ratio"], [])
    for row in rows:
        if row.baseline and row.baseline != STOCK:
            baseline = BASELINE_NAMES.get(row.baseline, row.baseline)
            ours = quantity(row.value, row.unit)
            theirs = quantity(row.baseline_value, row.unit)
            table.rows.append([row.measure, row.subject, ours, baseline, theirs, f"{row.ratio:.2f}"])
    return table


def memory_table(rows: list[Row]) -> Table:
    table = Table(["Of", "Run", "Peak (GB)"], [])
    for row in rows:
        if row.unit == "GB" and row.baseline is None:
            length = "the default command" if row.measure.endswith("whole command") else "short"
            table.rows.append([row.subject, length, f"{row.value:.2f}"])
    return table


def speed_tables() -> dict[str, Table]:
    rows = measured_rows()
    return {
        "speed": beside_stock_table(rows),
        "speed-commands": command_table(rows),
        "speed-in-turns": in_turns_table(rows),
        "memory": memory_table(rows),
    }


def speed_phrases() -> dict[str, str]:
    machines = {"{cpu}, {cores} cores".format(**measurement["hardware"]) for measurement in measurements()}
    mt10_seconds = whole_commands(measured_rows())["MT-SAC, MT10"]
    return {"machine": "; ".join(sorted(machines)), "minutes": str(round(mt10_seconds / 60))}
