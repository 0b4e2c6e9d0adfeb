"""The rows of the speed table."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..common.tables import Table

Unit = Literal["steps/s", "s", "GB"]


class Row(NamedTuple):
    """One measurement, and that of its baseline in the same run. speed.py writes these fields to --json."""

    section: str
    measure: str
    subject: str
    unit: Unit
    value: float
    baseline: str | None = None
    baseline_value: float | None = None
    ratio: float | None = None

    def beside(self, baseline: str, baseline_value: float) -> "Row":
        return self._replace(baseline=baseline, baseline_value=baseline_value, ratio=self.value / baseline_value)


def quantity(value: float | None, unit: Unit) -> str:
    if value is None:
        return ""
    decimals = 2 if unit == "GB" else 0
    return f"{value:,.{decimals}f} {unit}"


def table(rows: Iterable[Row]) -> Table:
    result = Table(["Measure", "Of", "cleanmeta", "Baseline", "Its value", "Ratio"], [])
    for row in rows:
        ours = quantity(row.value, row.unit)
        theirs = quantity(row.baseline_value, row.unit)
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        result.rows.append([row.measure, row.subject, ours, row.baseline or "", theirs, ratio])
    return result
