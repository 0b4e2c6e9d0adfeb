"""One table in four formats. Whatever a name contains, it stays text."""

import csv
import io
import itertools
import re
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

CONTROL_CHARACTERS = r"[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]"
MARKDOWN_SPECIALS = r"([\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_]))"  # an underscore within a word is safe
FORMULA_STARTS = ("=", "+", "-", "@")
LATEX_SPECIALS = {character: "\\" + character for character in "&%$#_{}"}
LATEX_SPECIALS |= {character: "{" + character + "}" for character in "[]*"}  # or a row's \\ takes them as its argument
LATEX_SPECIALS |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_SPECIALS |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
PAGE_WIDTH = 90  # characters of 10-point type, between margins of an inch
COLUMN_GAP = 2  # characters
NARROWEST_TEXT = 14  # characters
LONGEST_WORD = 20  # characters; a longer one in a column's name is broken


class Estimate(NamedTuple):
    """A success rate or a difference of two, from -1 to 1. Tables show it in percent."""

    value: float
    low: float | None = None  # of the 95% interval, which needs three seeds
    high: float | None = None


Cell = str | int | float | Estimate | None


def readable(text: str) -> str:
    """One line that can be printed and drawn. A name typed under LC_ALL=C holds its bytes as surrogates."""
    text = re.sub(CONTROL_CHARACTERS, " ", text)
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
    if isinstance(cell, str):
        return re.sub(MARKDOWN_SPECIALS, r"\\\1", readable(cell))
    return cell_text(cell)


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(LATEX_SPECIALS))


def latex_lines(cells: list[str], widths: list[int]) -> list[str]:
    """One row of a table. A cell that is wider than its column goes on in the lines below."""
    wrapped = [textwrap.wrap(cell, width) for cell, width in zip(cells, widths, strict=True)]
    return [" & ".join(map(latex_text, line)) + r" \\" for line in itertools.zip_longest(*wrapped, fillvalue="")]


def spreadsheet_value(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    text = readable(cell)
    is_formula = text.lstrip().startswith(FORMULA_STARTS)
    return "'" + text if is_formula else text


def percent(rate: float | None) -> float | None:
    return None if rate is None else round(100 * rate, 3)


class Column(NamedTuple):
    """A table's column."""

    name: str
    cells: list[Cell]

    def is_text(self) -> bool:
        return any(isinstance(cell, str) for cell in self.cells)

    def narrowest(self) -> int:
        """The characters that it needs. Text can be wrapped, and numbers cannot."""
        if self.is_text():
            return NARROWEST_TEXT
        words = [word[:LONGEST_WORD] for word in self.name.split()]
        texts = [*words, *map(cell_text, self.cells)]
        return max([1, *map(len, texts)])

    def for_spreadsheet(self, keep_interval: bool) -> list["Column"]:
        """Estimates become numbers, and the ends of their intervals get columns of their own."""
        if not any(isinstance(cell, Estimate) for cell in self.cells):
            return [self]
        columns = []
        for field, suffix in {"value": "", "low": " low", "high": " high"}.items():
            numbers: list[Cell] = [percent(getattr(cell, field, None)) for cell in self.cells]
            if keep_interval or any(number is not None for number in numbers):
                columns.append(Column(self.name + suffix, numbers))
        return columns


def latex_tabular(columns: list[Column], footnotes: list[str]) -> str:
    """The rows' names and the other columns of text share the width that the numbers leave."""
    spare = PAGE_WIDTH - sum(column.narrowest() + COLUMN_GAP for column in columns)
    widths = [column.narrowest() for column in columns]
    growing = [index for index, column in enumerate(columns) if column.is_text() or index == 0]
    for index in growing:
        widths[index] += max(0, spare) // len(growing)
    alignments = "".join("l" if column.is_text() else "r" for column in columns)

    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    lines += latex_lines([readable(column.name) for column in columns], widths)
    lines.append(r"\midrule")
    for row in zip(*(column.cells for column in columns), strict=True):
        lines += latex_lines([cell_text(cell) for cell in row], widths)
    lines.append(r"\bottomrule")
    for note in footnotes:
        for line in textwrap.wrap(note, PAGE_WIDTH - COLUMN_GAP):
            lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {latex_text(line)}}} \\")
    lines.append(r"\end{tabular}")
    return "\n".join(lines) + "\n"


@dataclass
class Table:
    """Rows of cells under a header. The first column names the rows."""

    header: list[str]
    rows: list[list[Cell]]
    intervals: tuple[str, ...] = ()  # columns that keep their low and high in CSV, even when no row has the seeds for them
    footnotes: tuple[str, ...] = ()  # columns that LaTeX sets below the table, so that it fits a page

    def columns(self) -> list[Column]:
        return [Column(name, [row[index] for row in self.rows]) for index, name in enumerate(self.header)]

    def terminal(self) -> str:
        padded_columns = []
        for column in self.columns():
            name = readable(column.name)
            texts = [cell_text(cell) for cell in column.cells]
            width = max(map(len, [name, *texts]))
            pad = str.ljust if column.is_text() else str.rjust
            padded_columns.append([pad(text, width) for text in [name, "-" * width, *texts]])
        return "".join("  ".join(line).rstrip() + "\n" for line in zip(*padded_columns, strict=True))

    def markdown(self) -> str:
        lines = [[markdown_text(name) for name in self.header]]
        lines.append(["---" if column.is_text() else "---:" for column in self.columns()])
        lines += [[markdown_text(cell) for cell in row] for row in self.rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """Needs the booktabs package. Columns that do not fit a page go on in further tables, each with the rows' names."""
        names, *others = [column for column in self.columns() if column.name not in self.footnotes]
        parts = [[names]]
        for column in others:
            needed = sum(each.narrowest() + COLUMN_GAP for each in [*parts[-1], column])
            if needed > PAGE_WIDTH and len(parts[-1]) > 1:
                parts.append([names])
            parts[-1].append(column)
        tabulars = [latex_tabular(columns, []) for columns in parts[:-1]]
        tabulars.append(latex_tabular(parts[-1], self.footnote_texts()))
        return "\n".join(tabulars)

    def footnote_texts(self) -> list[str]:
        """One for each value in a footnoted column. It names the rows that have the value, unless all do."""
        notes = []
        for column in self.columns():
            if column.name not in self.footnotes:
                continue
            rows_by_value: dict[str, list[str]] = {}
            for row, cell in zip(self.rows, column.cells, strict=True):
                rows_by_value.setdefault(cell_text(cell), []).append(cell_text(row[0]))
            for value, names in rows_by_value.items():
                if value and len(rows_by_value) == 1:
                    notes.append(f"{column.name}: {value}")
                elif value:
                    notes.append(f"{column.name} for {'; '.join(names)}: {value}")
        return notes

    def csv(self) -> str:
        columns = [part for column in self.columns() for part in column.for_spreadsheet(column.name in self.intervals)]
        output = io.StringIO()
        writer = csv.writer(output, lineterminator="\n")
        writer.writerow([spreadsheet_value(column.name) for column in columns])
        for row in zip(*(column.cells for column in columns), strict=True):
            writer.writerow([spreadsheet_value(cell) for cell in row])
        return output.getvalue()
