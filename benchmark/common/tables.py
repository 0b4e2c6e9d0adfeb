"""One table in four formats. Whatever a name contains, it stays text."""

import csv
import io
import re
from dataclasses import dataclass
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # of the 95% interval, which needs three seeds
    high: float | None = None


Cell = str | int | float | Estimate | None  # an Estimate is a success rate, shown in percent
LATEX_SPECIALS = {character: "\\" + character for character in "&%$#_{}"}
LATEX_SPECIALS |= {character: "{" + character + "}" for character in "[]*"}  # or a row's \\ takes them as its argument
LATEX_SPECIALS |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_SPECIALS |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def readable(text: str) -> str:
    """One line that can be printed and drawn. A name typed under LC_ALL=C holds its bytes as surrogates."""
    text = re.sub(r"[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]", " ", text)
    return text.encode(errors="surrogateescape").decode(errors="replace")


def cell_text(cell: Cell) -> str:
    match cell:
        case Estimate(value, float(low), float(high)):
            return f"{100 * value:z.1f} [{100 * low:z.1f}, {100 * high:z.1f}]"
        case Estimate(value):
            return f"{100 * value:z.1f}"
        case int():
            return f"{cell:,}"
        case float():
            return f"{cell:,.1f}"
    return readable(cell or "")


def markdown_text(cell: Cell) -> str:
    specials = r"([\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_]))"  # an underscore within a word is safe
    return re.sub(specials, r"\\\1", readable(cell)) if isinstance(cell, str) else cell_text(cell)


def spreadsheet_value(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    is_formula = readable(cell).lstrip().startswith(("=", "+", "-", "@"))
    return "'" + readable(cell) if is_formula else readable(cell)


@dataclass
class Table:
    header: list[str]
    rows: list[list[Cell]]
    intervals: tuple[str, ...] = ()  # columns that keep their low and high in CSV, even when no row has the seeds for them

    def _text(self) -> list[list[str]]:
        return [list(map(readable, self.header)), *(list(map(cell_text, row)) for row in self.rows)]

    def _alignments(self, left: str, right: str) -> list[str]:
        has_text = [any(isinstance(row[column], str) for row in self.rows) for column in range(len(self.header))]
        return [left if is_text else right for is_text in has_text]

    def terminal(self) -> str:
        lines = self._text()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(self._alignments("<", ">"), widths, strict=True))
        return "".join(layout.format(*line).rstrip() + "\n" for line in lines)

    def markdown(self) -> str:
        lines = [list(map(markdown_text, self.header)), self._alignments("---", "---:")]
        lines += [list(map(markdown_text, row)) for row in self.rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """Needs the booktabs package."""
        escapes = str.maketrans(LATEX_SPECIALS)
        header, *rows = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in self._text())
        columns = "".join(self._alignments("l", "r"))
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def csv(self) -> str:
        """Numbers stay numbers, and the ends of an interval get columns of their own."""
        columns: list[list[Cell]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            if not any(isinstance(cell, Estimate) for cell in cells):
                columns.append([name, *cells])
                continue
            parts = zip(*(cell or (None, None, None) for cell in cells), strict=True)
            for suffix, values in zip(("", " low", " high"), parts, strict=True):
                if name in self.intervals or any(value is not None for value in values):
                    columns.append([name + suffix, *(None if value is None else round(100 * value, 3) for value in values)])
        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(map(spreadsheet_value, row) for row in zip(*columns, strict=True))
        return output.getvalue()
