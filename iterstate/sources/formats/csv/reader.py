"""Reading CSV files as rows of text."""

import csv
from collections.abc import Iterator
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

from ....engine import Change, RestoreRules
from ...files.file import File
from .. import text
from ..reader import Bad, Page, Reader
from .layout import Layout, find_layout, name_columns
from .rows import UNDECODED, Dialect, Rows, is_empty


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
        dialect = Dialect(layout.delimiter, self.config.get("quoting"))
        rows = self.open_rows(file, layout, dialect, width)
        for (block, line), records, places, clean, _ in rows.pages(start, layout.first_line):
            if not clean:
                records = [_decoded(row, start.encoding) for row in records]
            if type(records) is list and not (clean and _all_regular(records, width)):
                fitted = [_fitted(row, width, layout) for row in records]
                records, places = list(filter(None, fitted)), list(compress(places, fitted))
                clean = Bad not in map(type, records)
            if records:
                yield Page((tuple(block), (*layout[:3], line)), records, places, clean)

    def open_rows(self, file: File, layout: Layout, dialect: Dialect, width: int) -> Rows:
        return Rows(file, self.limit, dialect, width)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name not in ("dtypes", "fill_null", "decimal"):
            return super().accept_change(change, rules)
        if change == ("decimal", None, "."):  # Every row that was read keeps its values.
            return True
        rules.accept_edit(
            self.node.recipe,
            change,
            shifts=self.skips,  # Whether a row is bad depends on these settings.
            other_keys=change.name == "dtypes",
            other_values=True,
            effect_on_held="will keep the old values and types",
        )
        return True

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
