"""Writes a report's tables to its folder, in place of an earlier report's files and of nothing else."""

import re
from pathlib import Path

from ..common.errors import UserError
from ..common.tables import Table

SUFFIXES = {"csv": "csv", "terminal": "txt", "markdown": "md", "latex": "tex"}  # by the method of Table
TABLES = (
    "summary|seeds|tasks|episodes|official|adaptation|skill-search|continual|preferences|comparison|changes|notes|not-counted"
)
TABLE_NAME = re.compile(rf"({TABLES})\.(csv|txt|md|tex)")
FIGURE_NAME = re.compile(
    r"(mt|ml|cw)(\d+|-custom)(-train)?-(success|tasks|labels|episodes|adaptation|skill-search|differences)\.(png|pdf)"
)
FIRST_COLUMNS = {"tasks": "Task", "not-counted": "Not counted"}  # that of every other table is Experiment
BEFORE_THE_HEADER = r"(\| |\\begin\{tabular\}.*\n\\toprule\n)?"  # in Markdown, in LaTeX, or in the other formats
LONGEST_HEAD = 100_000  # characters
MARKER = "not-counted.csv"  # tells that a folder holds a report


def begins_like_our_table(path: Path) -> bool:
    """An empty file does too, since a report may have been interrupted."""
    if not path.is_file():
        return False
    first_column = FIRST_COLUMNS.get(path.stem, "Experiment")
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(LONGEST_HEAD)
    return not head or bool(re.match(rf"{BEFORE_THE_HEADER}{first_column}\b", head))


def check_report_folder(out: Path) -> list[Path]:
    """Returns the files of an earlier report, and refuses a folder in which a report would replace any others."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and the report needs a folder; move it, or choose another --out")
    holds_report = begins_like_our_table(out / MARKER)
    earlier = [path for path in sorted(out.glob("*")) if TABLE_NAME.fullmatch(path.name) or FIGURE_NAME.fullmatch(path.name)]
    for path in earlier:
        is_foreign_table = TABLE_NAME.fullmatch(path.name) and not begins_like_our_table(path)
        if is_foreign_table or not holds_report:
            raise UserError(f"{path} is not from a report, and would be replaced; move it, or choose another --out")
    return earlier


def write_tables(tables: dict[str, Table], out: Path) -> None:
    """The marker is never deleted, and is written first, so that an interrupted report can be replaced."""
    out.mkdir(parents=True, exist_ok=True)
    for path in check_report_folder(out):
        if path.name != MARKER:
            path.unlink()
    (out / MARKER).touch()
    for name, table in tables.items():
        for style, suffix in SUFFIXES.items():
            (out / f"{name}.{suffix}").write_text(getattr(table, style)(), encoding="utf-8")
