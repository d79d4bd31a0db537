"""CSV and its relatives. Values stay text.

`find_layout` finds a file's delimiter, its header and its first row from a sample of its first
lines. `Rows` then cuts it into rows with the standard library, safely where quotes do not match.
`csv.reader` holds four bytes for each character of an open field and cannot go back. So it gets
one block of lines at a time, and a row that spans blocks is parsed once its end is found.
"""

import contextlib
import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, filterfalse, islice, repeat, takewhile
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from ...errors import quoted
from ..files.file import Damage, File
from . import text
from .reader import Bad, Page, Reader, log, too_large

UNDECODED = re.compile("[\udc80-\udcff]")  # What "surrogateescape" makes of invalid bytes.
_PAGE_ROWS = 512
_PLAIN_QUOTES = "If quotes are plain characters in this file, give quoting=False"
_UNCLOSED = Bad(f"a quote is opened and never closed. {_PLAIN_QUOTES}")

# The number of the line after a row, or a Bad if its quotes are wrong, or None while one is open.
RowEnd: TypeAlias = int | Bad | None

_SAMPLE_LINES, _SAMPLE_BYTES = 200, 16 << 20
_BLANK_BYTES = 1 << 20  # This many bytes of blank lines are allowed, whatever the limit.
_UNNAMED_ROWS = 10_000  # This many rows are read to see if unnamed columns are in use.
# This stands for a line above the limit. Its bytes are valid UTF-8, so decoding never gives it.
_TOO_LARGE = "\udcc3\udca9"
_SEP_LINE = re.compile('"?sep=([^"\r\n\udc80-\udcff])"?[\r\n]*', re.IGNORECASE)
_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_NUMBER_LIKE = re.compile(r"\W*\d[\W\deET]*")  # A number, a price, a date or a time.


def check_settings(header: bool, delimiter: str | None, quoting: bool | None) -> dict[str, Any]:
    if not isinstance(header, bool):
        raise TypeError(f"header must be True or False, not {header!r}")
    if not isinstance(quoting, bool | None):
        raise TypeError(f"quoting must be True, False or None, not {quoting!r}")
    is_character = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'
    if delimiter is not None and not is_character:
        raise ValueError(f"delimiter must be one character, no quote or line end: {delimiter!r}")
    settings = {"header": header, "delimiter": delimiter}
    # Settings are part of a disk cache's key, so one that was left out must not appear.
    return settings if quoting is None else settings | {"quoting": quoting}


class Layout(NamedTuple):
    """How to read the rows of one file. Saved states hold it. `names` is None without a header."""

    delimiter: str
    names: list[str] | None
    width: int  # This counts the unused columns at the right, which `names` leaves out.
    first_line: int


class Csv(Reader):
    """A cursor is a text cursor and the file's layout, with the line of the next row in it."""

    kind, unit = "read_csv", "line"

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        # The module's own limit is 128 KiB a field, and cannot be set for one reader alone.
        field_limit = min(2 * self.limit + (1 << 17), 2**31 - 1)
        csv.field_size_limit(max(csv.field_size_limit(), field_limit))
        if cursor is None:
            start = text.start_of(file, self.config["encoding"], self.limit)
            layout = find_layout(file, start, self.limit, self.config)
        else:
            start, layout = text.Cursor(*cursor[0]), Layout(*cursor[1])
        if not layout:
            return
        self.names = layout.names and name_columns(layout.names, layout.width)
        width = len(layout.names) if layout.names else layout.width
        rows = Rows(file, self.limit, Dialect(layout.delimiter, self.config.get("quoting")), width)
        for (block, line), records, places, clean, _ in rows.pages(start, layout.first_line):
            if not clean:
                records = [_decoded(row, start.encoding) for row in records]
            if not (clean and _all_regular(records, width)):
                fitted = [_fitted(row, width, layout) for row in records]
                records, places = list(filter(None, fitted)), list(compress(places, fitted))
                clean = Bad not in map(type, records)
            if records:
                yield Page((tuple(block), (*layout[:3], line)), records, places, clean)

    def parse(self, records: list[Any]) -> list[Any]:
        if self.names is None:
            return records
        return list(map(dict, map(zip, repeat(self.names), records)))


def _all_regular(rows: list[list[str]], width: int) -> bool:
    """Say quickly that no row is ragged or empty."""
    return set(map(len, rows)) == {width} and all(map(str.strip, map(itemgetter(0), rows)))


def _decoded(row: list[str] | Bad, encoding: str) -> list[str] | Bad:
    if isinstance(row, list) and UNDECODED.search("".join(row)):
        return text.undecodable(encoding)
    return row


def _fitted(row: list[str] | Bad, width: int, layout: Layout) -> list[str] | Bad:
    """Return a row without its unused columns, nothing for an empty row, or Bad if it is ragged."""
    if isinstance(row, Bad) or (len(row) == width and row[0].strip()):
        return row
    if is_empty(row):
        return []
    if len(row) in (width, layout.width):
        return row if any(row[width:]) else row[:width]
    model = "the header" if layout.names else "the first row"
    given = f"with delimiter={layout.delimiter!r}"
    return Bad(f"the row has {len(row)} fields, but {model} has {width} ({given})")


# Cutting a file into rows


class Dialect(NamedTuple):
    delimiter: str
    quoting: bool | None

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        quoting: Any = csv.QUOTE_NONE if self.quoting is False else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, strict=strict)

    def suspects_stray_quotes(self) -> bool:
        """Say whether to check that stray quotes have not joined several rows into one.

        Quoted prose is full of commas and semicolons, so with those the check would often be wrong.
        """
        return self.quoting is None and self.delimiter not in ",;"

    def joins_rows(self, row: list[str], lines: list[str], width: int) -> bool:
        """Say whether the first and last lines of a quoted row would each pass for a row."""
        fewest = min(lines[0].count(self.delimiter), lines[-1].count(self.delimiter))
        if fewest < width - 1 or not self.suspects_stray_quotes():
            return False
        return len(row) == 1 or any(self.delimiter in cell and lines[0][-1] in cell for cell in row)


class Block(NamedTuple):
    """Some whole lines of the file, in UTF-8."""

    cursor: text.Cursor
    data: bytes
    end: int  # The number of the line after its last.
    too_large: bool  # If so, the block replaces one line above the limit with an empty line.

    def decode(self) -> tuple[list[str], bool]:
        """Return the lines, and whether all are valid. `UNDECODED` finds the invalid bytes."""
        lines = text.split(self.data, self.cursor.newline)
        try:
            return list(map(bytes.decode, lines)), True
        except UnicodeDecodeError:
            return [line.decode(errors="surrogateescape") for line in lines], False

    def lines(self) -> list[str]:
        return self.decode()[0]


def blocks(file: File, cursor: text.Cursor, limit: int) -> Iterator[Block]:
    line, newline = cursor.line, cursor.newline.encode()
    for offset, content in text.stored_blocks(file, cursor, limit):
        data = newline if isinstance(content, Bad) else text.to_utf8(content, cursor)
        end = line + data.count(newline, 0, -1) + 1
        yield Block(cursor._replace(offset=offset, line=line), data, end, isinstance(content, Bad))
        line = end


def is_empty(cells: list[str]) -> bool:
    """Say whether this is an empty line or a spreadsheet's empty row. `""` alone is a value."""
    return cells != [""] and not "".join(cells).strip()


def explain_error(error: csv.Error) -> Bad:
    if "end of data" in str(error):
        return _UNCLOSED
    if "expected after" in str(error):
        return Bad(f"a quote is not closed where its field ends. {_PLAIN_QUOTES}")
    return Bad(f"this is not CSV ({error})")


def _size(lines: list[str]) -> int:
    return len("".join(lines).encode(errors="surrogateescape"))


class Rows:
    """Reads a file's rows as pages: lists of rows with the cursor from which to read them again.

    A page's cursor is the cursor of its block and the number of its first line. A page is clean if
    it holds no `Bad` and no invalid bytes. A row whose quotes are wrong becomes a `Bad` that covers
    only its first line, so the next line starts a new row.
    """

    def __init__(self, file: File, limit: int, dialect: Dialect, width: int) -> None:
        self.file, self.limit, self.dialect, self.width = file, limit, dialect, width
        self.read_ahead: deque[Block] = deque()

    def pages(self, start: text.Cursor, line: int) -> Iterator[Page]:
        """Yield the rows from `line` on, which is at `start` or after it."""
        self.source = blocks(self.file, start, self.limit)
        self.line = line  # Where the next row begins.
        while block := self.next_block():
            if self.line < block.end and block.too_large:
                yield self.page_of_one(block, too_large(self.limit))
            elif self.line < block.end and not block.data.isspace():
                yield from self.pages_in(block)
            self.line = max(self.line, block.end)

    def rows_before_error(self, start: text.Cursor, line: int) -> Iterator[list[str]]:
        """Yield the rows that are not empty, up to the first error. The reader reports that."""
        rows = chain.from_iterable(page.records for page in self.pages(start, line))
        with contextlib.suppress(Damage):
            yield from filterfalse(is_empty, takewhile(lambda row: type(row) is not Bad, rows))

    def next_block(self) -> Block | None:
        return self.read_ahead.popleft() if self.read_ahead else next(self.source, None)

    def page_of_one(self, block: Block, row: list[str] | Bad) -> Page:
        return Page((block.cursor, self.line), [row], [self.line], clean=False)

    def pages_in(self, block: Block) -> Iterator[Page]:
        """Yield the rows that begin in `block`. Those that need checks go to `multiline_row`."""
        (lines, clean), base = block.decode(), block.cursor.line
        may_be_large, dialect = len(block.data) > self.limit, self.dialect
        checks_multiline = may_be_large or dialect.suspects_stray_quotes()
        unquoted = b'"' not in block.data  # Then each line is one row, and needs no check.
        while self.line < block.end:
            first = line = self.line
            reader = dialect.reader(islice(lines, first - base, None))
            rows, places = list[list[str]](), list[int]()
            fault, needs_checks = None, False
            try:
                rows.extend(islice(reader, _PAGE_ROWS if unquoted else 0))
                for row in islice(reader, 0 if unquoted else _PAGE_ROWS):
                    after = first + reader.line_num
                    if checks_multiline and after > line + 1:
                        own = lines[line - base : after - base]
                        if needs_checks := may_be_large or dialect.joins_rows(row, own, self.width):
                            break
                    rows.append(row)
                    places.append(line)
                    line = after
            except csv.Error as error:
                fault = explain_error(error)
            line = first + len(rows) if unquoted else line
            yield Page((block.cursor, first), rows, places or range(first, line), clean)
            self.line = line
            if needs_checks or fault is _UNCLOSED:
                yield from self.multiline_row(block, lines[line - base :])
            elif fault:
                yield self.page_of_one(block, fault)
                self.line += 1

    def multiline_row(self, block: Block, lines: list[str]) -> Iterator[Page]:
        """Yield the row that begins with `lines`, the rest of `block`, and move past it."""
        end, size = self.find_end(lines, self.line, inside_quotes=False)
        later_blocks: list[Block] = []
        while end is None and size <= self.limit:
            end, more = self.follow_quote(later_blocks)
            size += more
        if size > self.limit and not isinstance(end, Bad):
            yield self.page_of_one(block, Bad(f"{too_large(self.limit).why}. Is a quote open?"))
            while end is None:  # Only a reader that skips the row gets here.
                later_blocks.clear()
                end, _ = self.follow_quote(later_blocks)
            if isinstance(end, Bad):  # The lines that were dropped are rows of their own.
                self.source, later_blocks = blocks(self.file, block.cursor, self.limit), []
                self.read_ahead.clear()
        else:
            if isinstance(end, int):
                all_lines = chain(lines, chain.from_iterable(map(Block.lines, later_blocks)))
                row = self.parse(list(islice(all_lines, end - self.line)))
            else:
                row = end or _UNCLOSED
            yield self.page_of_one(block, row)
            end = row if isinstance(row, Bad) else end
        self.read_ahead.extendleft(reversed(later_blocks))
        self.line = end if isinstance(end, int) else self.line + 1

    def follow_quote(self, later_blocks: list[Block]) -> tuple[RowEnd, int]:
        """Add the next block to `later_blocks`, and look for the end of the open row in it."""
        if not (block := self.next_block()):
            return _UNCLOSED, 0
        later_blocks.append(block)
        if b'"' in block.data:
            return self.find_end(block.lines(), block.cursor.line, inside_quotes=True)
        return None, self.limit + 1 if block.too_large else len(block.data)

    def find_end(self, lines: list[str], first: int, inside_quotes: bool) -> tuple[RowEnd, int]:
        """Return where a row ends, and its bytes among `lines`, which start at line `first`."""
        reader = self.dialect.reader(chain('"' * inside_quotes, lines))
        try:
            next(reader)
        except csv.Error as error:
            fault = explain_error(error)
            return (None, _size(lines)) if fault is _UNCLOSED else (fault, 0)
        count = reader.line_num - inside_quotes
        return first + count, _size(lines[:count])

    def parse(self, lines: list[str]) -> list[str] | Bad:
        row: list[str] = next(self.dialect.reader(lines))
        if self.dialect.joins_rows(row, lines, self.width):
            problem = f"a quote joins {len(lines)} lines that look like rows"
            return Bad(f"{problem}. {_PLAIN_QUOTES}. If the lines are one row, give quoting=True")
        return row


# Finding the layout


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
    dialect = Dialect(delimiter or _find_delimiter(lines, quoting), quoting)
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


def _find_delimiter(lines: dict[int, str], quoting: bool | None) -> str:
    """Return the delimiter with which the most rows have as many cells as the header.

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
    return best[0] if best else ","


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
