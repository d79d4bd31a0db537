"""Cutting a CSV file into rows with the standard library, safely where quotes do not match.

`csv.reader` holds four bytes for each character of an open field and cannot go back. So it gets
one block of lines at a time, and a row that spans blocks is parsed once its end is found.
"""

import contextlib
import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, islice, takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...files.file import Damage, File
from .. import text
from ..reader import Bad, Page, too_large

UNDECODED = re.compile("[\udc80-\udcff]")  # What "surrogateescape" makes of invalid bytes.
_PAGE_ROWS = 512
_PLAIN_QUOTES = "If quotes are plain characters in this file, give quoting=False"
_UNCLOSED = Bad(f"a quote is opened and never closed. {_PLAIN_QUOTES}")

# The number of the line after a row, or a Bad if its quotes are wrong, or None while one is open.
RowEnd: TypeAlias = int | Bad | None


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
        # NumPy counts several times as quickly as `bytes.count`.
        end = line + int(np.count_nonzero(np.frombuffer(data, np.uint8)[:-1] == newline[0])) + 1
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
        self.source = self.blocks_from(start)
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

    def blocks_from(self, cursor: text.Cursor) -> Iterator[Block]:
        return blocks(self.file, cursor, self.limit)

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
                self.source, later_blocks = self.blocks_from(block.cursor), []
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
