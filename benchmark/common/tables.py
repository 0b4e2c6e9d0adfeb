"""One table in four formats. Whatever a name contains, it stays text."""

import csv
import io
import re
from dataclasses import dataclass
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # of the 95% interval, which one seed does not have
    high: float | None = None


Cell = str | int | float | Estimate | None  # an Estimate is a success rate, shown in percent
LATEX_SPECIALS = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\, a bracket or a star would be read as its argument
    "]": "{]}",
    "*": "{*}",
}


def readable(text: str) -> str:
    """One line that can be printed and drawn. A name typed under LC_ALL=C holds its bytes as surrogates."""
    text = re.sub(r"[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]", " ", text)
    return text.encode(errors="surrogateescape").decode(errors="replace")


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Estimate):
        interval = "" if cell.low is None or cell.high is None else f" [{100 * cell.low:.1f}, {100 * cell.high:.1f}]"
        return f"{100 * cell.value:.1f}{interval}"
    if isinstance(cell, int | float):
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.1f}"
    return readable(cell or "")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)  # an underscore within a word is safe


def spreadsheet_text(text: str) -> str:
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


@dataclass
class Table:
    header: list[str]
    rows: list[list[Cell]]

    def _all_rows(self) -> list[list[Cell]]:
        return [[*self.header], *self.rows]

    def _text(self) -> list[list[str]]:
        return [[cell_text(cell) for cell in row] for row in self._all_rows()]

    def _numeric(self) -> list[bool]:
        return [not any(isinstance(row[column], str) for row in self.rows) for column in range(len(self.header))]

    def terminal(self) -> str:
        lines = self._text()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        layout = "  ".join(
            f"{{:{'>' if right else '<'}{width}}}" for right, width in zip(self._numeric(), widths, strict=True)
        )
        return "".join(layout.format(*line).rstrip() + "\n" for line in lines)

    def markdown(self) -> str:
        def escaped(cell: Cell) -> str:
            return markdown_text(cell_text(cell)) if isinstance(cell, str) else cell_text(cell)

        lines = [[escaped(cell) for cell in row] for row in self._all_rows()]
        lines.insert(1, ["---:" if right else "---" for right in self._numeric()])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *rows = (
            " & ".join(cell.translate(str.maketrans(LATEX_SPECIALS)) for cell in row) + r" \\" for row in self._text()
        )
        columns = "".join("r" if right else "l" for right in self._numeric())
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        """Numbers stay numbers, and the ends of an interval get columns of their own."""
        columns: list[list[str | int | float | None]] = []
        for index, name in enumerate(self.header):
            cells = [row[index] for row in self.rows]
            if any(isinstance(cell, Estimate) for cell in cells):
                for part, suffix in enumerate(("", " low", " high")):
                    values = [cell[part] if isinstance(cell, Estimate) else None for cell in cells]
                    if part == 0 or any(value is not None for value in values):
                        columns.append(
                            [name + suffix, *(None if value is None else round(100 * value, 3) for value in values)]
                        )
            else:
                columns.append([name, *(cell for cell in cells if not isinstance(cell, Estimate))])
        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(
            [spreadsheet_text(cell_text(cell)) if isinstance(cell, str) else cell for cell in row]
            for row in zip(*columns, strict=True)
        )
        return output.getvalue()
