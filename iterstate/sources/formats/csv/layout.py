"""Finding a CSV file's delimiter, its header and its first row from a sample of its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ....errors import quoted
from ...files.file import Damage, File
from .. import text
from ..reader import log, too_large
from .rows import UNDECODED, Dialect, Rows, blocks, explain_error, is_empty

_SAMPLE_LINES, _SAMPLE_BYTES = 200, 16 << 20
_BLANK_BYTES = 1 << 20  # This many bytes of blank lines are allowed, whatever the limit.
_UNNAMED_ROWS = 10_000  # This many rows are read to see if unnamed columns are in use.
# This stands for a line above the limit. Its bytes are valid UTF-8, so decoding never gives it.
_TOO_LARGE = "\udcc3\udca9"
_SEP_LINE = re.compile('"?sep=([^"\r\n\udc80-\udcff])"?[\r\n]*', re.IGNORECASE)
_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_NUMBER_LIKE = re.compile(r"\W*\d[\W\deET]*")  # A number, a price, a date or a time.


class Layout(NamedTuple):
    """How to read the rows of one file. Saved states hold it. `names` is None without a header."""

    delimiter: str
    names: list[str] | None
    width: int  # This counts the unused columns at the right, which `names` leaves out.
    first_line: int


class Row(NamedTuple):
    cells: list[str]
    line: int  # The number of the row's first line.
    end: int  # The number of the line after the row.


def find_layout(file: File, start: text.Cursor, limit: int, settings: Any) -> Layout | None:
    """Return the layout of a file, or None if it has no rows. Raise `Damage` if it is unclear."""
    lines = _read_sample(file, start, limit)
    delimiter, quoting = settings["delimiter"], settings.get("quoting")
    if stated := _SEP_LINE.fullmatch(lines.get(1, "")):
        delimiter = delimiter or stated[1]
        del lines[1]
    alone = ";" if settings.get("decimal") == "," else ","  # It is for a file of one column.
    dialect = Dialect(delimiter or _find_delimiter(lines, quoting) or alone, quoting)
    if not (rows := _parse_sample(lines, dialect)):
        return None
    if not settings["header"]:
        cells, line, end = rows[0]
        if end > line + 1:  # A stray quote may have joined it to other rows.
            plain = lines[line].split(dialect.delimiter)
            checked = Rows(file, limit, dialect, len(plain)).rows_before_error(start, line)
            cells = next(checked, plain)
        return Layout(dialect.delimiter, None, len(cells), line)
    index = _header_index(rows)
    if index and _may_be_padded_header(rows, index, quoting):
        if not delimiter and not quoting:
            raise Damage(
                f"line {rows[0].line}: this may be a header with unnamed columns, or a title. Give "
                f"delimiter={quoted(dialect.delimiter)} if it is the header. If it is a title, "
                "remove it or put an empty line below it"
            )
        index = 0
    header = rows[index]
    if index and not delimiter and _may_be_one_column(rows, index, dialect.delimiter):
        raise Damage(
            f"line {rows[0].line}: this may be the header of one column, or a title above a table. "
            f'Give delimiter="\\t" for one column, or delimiter="{dialect.delimiter}" for the table'
        )
    _check_header({n: line for n, line in lines.items() if n < header.end}, dialect, start, limit)
    if index:
        log.warning("%s: the header is on line %d, below a title", quoted(file.path), header.line)
    data_rows = Rows(file, limit, dialect, len(header.cells)).rows_before_error(start, header.end)
    names = _column_names(header, data_rows)
    return Layout(dialect.delimiter, names, len(header.cells), header.end)


def first_rows(file: File, limit: int, encoding: str, dialect: Dialect) -> list[list[str]]:
    """Return the rows from which a file's layout is found, with its header and any title."""
    lines = _read_sample(file, text.start_of(file, encoding, limit), limit)
    return [row.cells for row in _parse_sample(lines, dialect)]


def name_columns(names: list[str], width: int) -> list[str]:
    """Make up names for the columns after `names`."""
    names = names.copy()
    while len(names) < width:
        name = f"Unnamed: {len(names)}"
        while name in names:
            name += "_"
        names.append(name)
    return names


def _read_sample(file: File, start: text.Cursor, limit: int) -> dict[int, str]:
    """Return the first lines by their numbers. Blank ones are kept only near the start."""
    lines, filled, size, blank_size = dict[int, str](), 0, 0, 0
    try:
        for block in blocks(file, start, limit):
            if block.data.isspace() and not block.too_large and block.cursor.line > _SAMPLE_LINES:
                blank_size += len(block.data)
            else:
                size += len(block.data)
                texts = [_TOO_LARGE] if block.too_large else block.lines()
                for number, line in enumerate(texts, block.cursor.line):
                    if filled < _SAMPLE_LINES and (line.strip() or number <= _SAMPLE_LINES):
                        lines[number], filled = line, filled + bool(line.strip())
            if filled == _SAMPLE_LINES or (size > _SAMPLE_BYTES and filled > 2):
                return lines
            if blank_size > max(limit, _BLANK_BYTES):
                break
    except Damage:
        if not filled:  # Otherwise the reader raises it later, after the good rows.
            raise
    if blank_size > max(limit, _BLANK_BYTES):
        raise Damage(f"line {max(lines)}: blank lines go on for more than max_record_bytes={limit}")
    return lines


def _parse_sample(lines: dict[int, str], dialect: Dialect) -> list[Row]:
    """Parse the sample leniently. The reader reports any faults in it later."""
    reader, numbers = dialect.reader(lines.values(), strict=False), list(lines)
    rows, at = [], 0
    try:
        for cells in reader:
            if not is_empty(cells):
                rows.append(Row(cells, numbers[at], numbers[reader.line_num - 1] + 1))
            at = reader.line_num
    except csv.Error:
        line = numbers[at]
        return rows or [Row(lines[line].split(dialect.delimiter), line, line + 1)]
    return rows


def _find_delimiter(lines: dict[int, str], quoting: bool | None) -> str | None:
    """Return the delimiter, if any, with which the most rows have as many cells as the header.

    `csv.Sniffer` cannot stand in for this: it gives up on a title above the header and on ragged
    rows, and it settles a tie silently.
    """
    scores, leaves_quotes = {}, {}
    if "".join(lines.values()).rfind('"') == 0:  # A lone quote at the start hides every delimiter.
        quoting = False
    for delimiter in "\t,;|":
        rows = _parse_sample(lines, Dialect(delimiter, quoting))
        if rows and (width := len(rows[_header_index(rows)].cells)) > 1:
            scores[delimiter] = sum(len(row.cells) == width for row in rows) / len(rows)
            leaves_quotes[delimiter] = any('"' in cell for row in rows[:2] for cell in row.cells)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0] != "\t":
        best = [delimiter for delimiter in best if not leaves_quotes[delimiter]] or best
        if len(best) > 1:
            raise Damage(f"line 1: the delimiter may be any of {best}. Give delimiter=")
    return best[0] if best else None


def _header_index(rows: list[Row]) -> int:
    """Return the header's index: 0, unless short lines of a title stand above a row of names."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    width, count = widths.most_common(1)[0] if widths else (1, 0)
    for index, row in enumerate(rows[:10]):
        filled = sum(bool(cell.strip()) for cell in row.cells)
        if len(row.cells) == width and (filled > 1 or not row.cells[0].strip()):
            short = not any("".join(title.cells[1:]).strip() for title in rows[:index])
            # A lone lower-case word straight above the rows is the header of one column.
            lone_name = index == 1 and _NAME.fullmatch(",".join(rows[0].cells))
            titled = (short and not lone_name) or rows[index - 1].end < row.line
            is_table = count > 1 and 2 * count > len(rows) - index
            named = not any(map(_NUMBER.fullmatch, row.cells))
            return index if titled and is_table and named else 0
    return 0


def _signs_of_title(rows: list[Row], index: int) -> tuple[bool, bool]:
    """Say whether empty lines set a row apart from those above, and whether it names numbers."""
    header, data_rows = rows[index], rows[index + 1 :]
    set_apart = rows[index - 1].end < header.line and header.end == data_rows[0].line
    full = [row.cells for row in data_rows if len(row.cells) == len(header.cells)]
    columns = (list(filter(str.strip, column)) for column in zip(*full, strict=True))
    return set_apart, any(
        cells and all(map(_NUMBER_LIKE.fullmatch, cells)) and not _NUMBER_LIKE.fullmatch(name)
        for name, cells in zip(header.cells, columns, strict=False)
    )


def _may_be_padded_header(rows: list[Row], index: int, quoting: bool | None) -> bool:
    """Say whether a title with as many fields as its table could as well be the header."""
    if len(rows[0].cells) != len(rows[index].cells):
        return False
    if (all if quoting else any)(_signs_of_title(rows, index)):
        return False
    # A header does not leave several columns unnamed that every row uses.
    used = [row.cells[1:] for row in rows[index:]]
    return not (all(map(any, used)) and any(any(cells[1:]) for cells in used))


def _may_be_one_column(rows: list[Row], index: int, delimiter: str) -> bool:
    """Say whether a title and its table could as well be a header and lines of text."""
    title, header, data_rows = rows[0], rows[index], rows[index + 1 :]
    if delimiter == "\t" or len(title.cells) > 1 or any(_signs_of_title(rows, index)):
        return False
    is_ragged = any(len(row.cells) != len(header.cells) for row in data_rows)
    like_prose = header.cells[1].startswith(" ") or is_ragged
    like_tags = delimiter != "," and len(title.cells[0].split()) == 1
    return like_prose or like_tags


def _check_header(lines: dict[int, str], dialect: Dialect, start: text.Cursor, limit: int) -> None:
    for number, line in lines.items():
        if UNDECODED.search(line):
            fault = too_large(limit) if line == _TOO_LARGE else text.undecodable(start.encoding)
            raise Damage(f"line {number}: {fault.why}")
    try:
        list(dialect.reader(lines.values()))
    except csv.Error as error:
        raise Damage(f"line 1: in the header, {explain_error(error).why}") from None


def _column_names(header: Row, data_rows: Iterator[list[str]]) -> list[str]:
    """Return the names, without the unnamed columns at the right if the first rows use none."""
    names = [cell.strip() for cell in header.cells]
    named = max((i for i, name in enumerate(names, 1) if name), default=1)
    if named < len(names):
        extras = (row[named : len(names)] for row in islice(data_rows, _UNNAMED_ROWS))
        used = [max((i for i, cell in enumerate(row, 1) if cell), default=0) for row in extras]
        if max(used, default=0) < 2:  # One unnamed column is called "", wherever it is.
            names = names[: named + any(used)]
        elif len(used) < 3 or not all(used):  # If every row uses them, this line is no header.
            names = name_columns(names[:named], len(names))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        problem = f"line {header.line}: the header has the name {quoted(name)} {count} times"
        raise Damage(f"{problem} (if the file has no header, give header=False)")
    return names
