"""What the first lines of a CSV file say: the delimiter, the header, and where the rows begin."""

import csv
import logging
import re
from collections import Counter
from typing import NamedTuple

from ..core.errors import quoted
from .file import Damage

log = logging.getLogger("iterstate")

SAMPLE_LINES = 200
_DELIMITERS = "\t,;|"
_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")


class Layout(NamedTuple):
    delimiter: str
    names: list[str] | None
    width: int
    first_line: int


class Row(NamedTuple):
    cells: list[str]
    line: int
    after: int


def is_empty(cells: list[str]) -> bool:
    """An empty line, or a spreadsheet's empty row. `""` alone is a value."""
    return cells != [""] and not "".join(cells).strip()


def find_layout(lines: list[str], header: bool, delimiter: str | None, path: str) -> Layout | None:
    """None for a file without rows."""
    skipped = 0
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?[\r\n]*', lines[0], re.IGNORECASE)):
        delimiter, skipped = delimiter or stated[1], 1
    delimiter = delimiter or _find_delimiter(lines)
    rows = _rows(lines, delimiter, skipped)
    if not rows:
        return None
    if not header:
        return Layout(delimiter, None, len(rows[0].cells), rows[0].line)
    row = _header(rows)
    if row is not rows[0]:
        log.warning("%s: the header is on line %d, below a title", quoted(path), row.line)
    names = [cell.strip() for cell in row.cells]
    while (
        not names[-1]
        and names[1:]
        and not any("".join(r.cells[len(names) - 1 :]) for r in rows[rows.index(row) :])
    ):
        names.pop()  # An empty column, as spreadsheets save them.
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise Damage(
            f"line {row.line}: the header has the name {quoted(name)} {count} times "
            "(if the file has no header, give header=False)"
        )
    return Layout(delimiter, names, len(row.cells), row.after)


def _rows(lines: list[str], delimiter: str, skipped: int = 0) -> list[Row]:
    reader = csv.reader(lines[skipped:], delimiter=delimiter)
    rows, line = [], skipped + 1
    try:
        for cells in reader:
            after = skipped + reader.line_num + 1
            if not is_empty(cells):
                rows.append(Row(cells, line, after))
            line = after
    except csv.Error:  # Reading the rows reports it, with its line.
        rows = rows or [Row(lines[line - 1].split(delimiter), line, line)]
    return rows


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _find_delimiter(lines: list[str]) -> str:
    """The one that splits the header, and most rows into as many cells."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _rows(lines, delimiter)
        width = len(_header(rows).cells) if rows else 1
        if width > 1:
            scores[delimiter] = sum(len(row.cells) == width for row in rows) / len(rows)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] != "\t":
        # Quotes that only one of them accounts for settle it.
        best = [delimiter for delimiter in best if _is_strict(lines, delimiter)] or best
        if len(best) > 1:
            raise Damage(f"line 1: the delimiter may be any of {best}. Give delimiter=")
    return best[0] if best else ","


def _is_strict(lines: list[str], delimiter: str) -> bool:
    return not any('"' in cell for row in _rows(lines, delimiter)[:2] for cell in row.cells)


def _header(rows: list[Row]) -> Row:
    """The first row, unless that is plainly a title: short lines above a full row of names."""
    width, count = _usual_width(rows)
    if count < 2:
        return rows[0]
    for index, row in enumerate(rows[:10]):
        filled = sum(bool(cell.strip()) for cell in row.cells)
        if len(row.cells) == width and (filled > 1 or not row.cells[0].strip()):
            above = rows[:index]
            short = all(not "".join(title.cells[1:]).strip() for title in above)
            set_off = bool(above) and above[-1].after < row.line
            # A lone lower-case word straight above the rows is the header of one column.
            short = short and not (len(above) == 1 and _NAME.fullmatch(",".join(above[0].cells)))
            named = not any(map(_NUMBER.fullmatch, row.cells))
            table = 2 * count > len(rows) - index
            return row if (short or set_off) and named and table else rows[0]
    return rows[0]
