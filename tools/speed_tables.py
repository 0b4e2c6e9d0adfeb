"""The tables of speed and memory, from the files that speed.py and tool_speed.py wrote with `--json`."""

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


def is_of_the_tools(measurement: Json) -> bool:
    """tool_speed.py records its OpenGL backend, and has rows of another kind."""
    return "backend" in measurement


def script_rows() -> list[Row]:
    rows = []
    for measurement in measurements():
        if not is_of_the_tools(measurement):
            rows += [Row(**row) for row in measurement["rows"]]
    return rows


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
    table = Table(["Run", "Peak (GB)"], [])
    for row in rows:
        if row.unit == "GB" and row.baseline is None:
            is_whole = row.measure.endswith("whole command")
            run = f"{row.subject}, the whole default command" if is_whole else row.subject
            table.rows.append([run, f"{row.value:.2f}"])
    return table


def tools_table() -> Table:
    table = Table(["Measure", "Value", "Baseline", "Ratio"], [])
    for measurement in filter(is_of_the_tools, measurements()):
        for name, *numbers in measurement["rows"]:
            table.rows.append([name, *(f"{number:,.2f}" for number in numbers)])
    return table


def speed_tables() -> dict[str, Table]:
    rows = script_rows()
    return {
        "speed": beside_stock_table(rows),
        "speed-commands": command_table(rows),
        "speed-in-turns": in_turns_table(rows),
        "speed-tools": tools_table(),
        "memory": memory_table(rows),
    }


def speed_phrases() -> dict[str, str]:
    machines = {"{cpu}, {cores} cores".format(**measurement["hardware"]) for measurement in measurements()}
    mt10_seconds = whole_commands(script_rows())["MT-SAC, MT10"]
    return {"machine": "; ".join(sorted(machines)), "minutes": str(round(mt10_seconds / 60))}
