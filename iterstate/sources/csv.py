"""CSV and its relatives, parsed by the standard library. Values stay text."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

from . import text
from .csv_layout import SAMPLE_LINES, Layout, find_layout, is_empty
from .file import Damage, File
from .reader import Bad, Page, Reader, too_large

_UNDECODED = re.compile("[\udc80-\udcff]")
_TOO_LARGE = "\udcc3\udca9"  # Stands for a refused line. No decoding gives it: its bytes are valid.


def check_delimiter(delimiter: str | None) -> str | None:
    if delimiter is not None and (
        not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'
    ):
        raise ValueError(f"delimiter must be one character, no quote or line end: {delimiter!r}")
    return delimiter


class Feed:
    """A file's lines, and the cursor of the run that holds any recent one."""

    def __init__(self, file: File, cursor: text.Cursor, limit: int) -> None:
        self.runs, self.limit = text.runs(file, cursor, limit), limit
        self.recent: deque[tuple[text.Cursor, int]] = deque()  # Each with its size.
        self.end = cursor.line  # The line after the last one that was fed.
        self.row_line = cursor.line  # Where the row that is being parsed began.
        self.suspect = False  # Whether any line so far did not decode.

    def lines(self) -> Iterator[list[str]]:
        for cursor, data in self.runs:
            self.cursor_of(self.row_line)
            if sum(size for _, size in islice(self.recent, 1, None)) > self.limit:
                raise Damage(f"line {self.row_line}: {too_large(self.limit).why}. Is a quote open?")
            if isinstance(data, Bad):
                lines, size, self.suspect = [_TOO_LARGE], 0, True
            else:
                size = sum(map(len, data))
                try:
                    lines = list(map(bytes.decode, data))
                except UnicodeDecodeError:
                    lines = [line.decode(errors="surrogateescape") for line in data]
                    self.suspect = True
            self.recent.append((cursor, size))
            self.end = cursor.line + len(lines)
            yield lines

    def cursor_of(self, line: int) -> Any:
        while len(self.recent) > 1 and self.recent[1][0].line <= line:
            self.recent.popleft()
        return tuple(self.recent[0][0]) if self.recent else None


class Csv(Reader):
    kind, unit = "read_csv", "line"

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        # The module's own limit is 128 KiB a field, and cannot be set for one reader alone.
        csv.field_size_limit(
            max(csv.field_size_limit(), min(2 * self.limit + (1 << 17), 2**31 - 1))
        )
        if cursor is None:
            start = text.start_of(file, self.node.settings["encoding"], self.limit)
            layout = self.layout(file, start)
        else:
            start, layout = text.Cursor(*cursor[0]), Layout(*cursor[1])
        if layout:
            self.names = layout.names
            yield from self.rows(Feed(file, start, self.limit), start, layout)

    def layout(self, file: File, start: text.Cursor) -> Layout | None:
        sample, filled = list[str](), 0
        try:
            for lines in Feed(file, start, self.limit).lines():
                sample += lines
                filled += sum(not line.isspace() for line in lines)
                if filled >= SAMPLE_LINES:
                    break
        except Damage:
            if not filled:
                raise
        extra = max(0, filled - SAMPLE_LINES)
        settings = self.node.settings
        layout = find_layout(
            sample[: len(sample) - extra], settings["header"], settings["delimiter"], file.path
        )
        if layout and layout.names:
            head = sample[: layout.first_line - 1]
            if bad := [i for i, line in enumerate(head, 1) if _UNDECODED.search(line)]:
                why = self.fault([head[bad[0] - 1]], start.encoding).why
                raise Damage(f"line {bad[0]}: {why}")
            try:
                list(csv.reader(head or sample[:1], delimiter=layout.delimiter, strict=True))
            except csv.Error as error:
                raise Damage(f"line 1: in the header, {_explain(error).why}") from None
        return layout

    def rows(self, feed: Feed, start: text.Cursor, layout: Layout) -> Iterator[Page]:
        first = feed.row_line = line = layout.first_line
        lines = islice(chain.from_iterable(feed.lines()), first - start.line, None)
        reader: Any = csv.reader(lines, delimiter=layout.delimiter, strict=True)
        width = len(layout.names or ()) or layout.width
        rows, places, clean = list[Any](), list[int](), True
        failure: Exception | None = None
        more = True
        while more:
            cursor = None
            try:
                for row in reader:
                    cursor = cursor or (feed.cursor_of(line), line)
                    if len(row) != width or feed.suspect or not row[0].strip():
                        row = self.checked(row, layout, start.encoding)
                        clean = clean and type(row) is not Bad
                    if row:
                        rows.append(row)
                        places.append(line)
                    feed.row_line = line = first + reader.line_num
                    if line >= feed.end or len(rows) >= 512:
                        break
                else:
                    more = False
            except csv.Error as error:
                cursor = cursor or (feed.cursor_of(line), line)
                fault, last = _explain(error), first + reader.line_num - 1
                fault.why += f" (the record runs to line {last})" * (last > line)
                rows, places, clean = [*rows, fault], [*places, line], False
                feed.row_line = line = first + reader.line_num
            except Exception as error:  # The rows before it come first.
                failure, more = error, False
            if cursor and rows:
                yield Page((cursor[0], (*layout[:3], cursor[1])), rows, places, clean)
            rows, places, clean = [], [], True
        if failure:
            raise failure

    def checked(self, row: list[str], layout: Layout, encoding: str) -> list[str] | Bad:
        """A row that is not plainly right: trimmed, empty or Bad."""
        width = len(layout.names or ()) or layout.width
        if is_empty(row):
            return []
        if any(map(_UNDECODED.search, row)):
            return self.fault(row, encoding)
        if len(row) == width or (len(row) == layout.width and not any(row[width:])):
            return row[:width]
        first = "the header" if layout.names else "the first row"
        return Bad(
            f"the row has {len(row)} fields, but {first} has {width} "
            f"(with the delimiter {layout.delimiter!r})"
        )

    def fault(self, cells: list[str], encoding: str) -> Bad:
        refused = any(_TOO_LARGE in cell for cell in cells)
        return too_large(self.limit) if refused else text.undecodable(encoding)

    def parse(self, records: list[Any]) -> list[Any]:
        if self.names is None:
            return records
        return list(map(dict, map(zip, repeat(self.names), records)))


def _explain(error: csv.Error) -> Bad:
    if "end of data" in str(error):
        return Bad("a quote is opened and never closed")
    if "expected after" in str(error):
        return Bad("a quote is not closed where its field ends")
    return Bad(f"this is not CSV ({error})")
