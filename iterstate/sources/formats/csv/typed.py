"""Reading CSV files with `dtypes`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ....engine.blocks import Block, LazyBlock, Offsets, between, detached, join, scaled
from ....errors import DataError, need, quoted
from ...files.file import File
from ..nulls import check_fill_columns, check_fill_null, fill_for
from ..parquet.rows import MANY_ROWS, Runs
from ..reader import Bad, Page
from .columns import ColumnRows, Columns
from .decimals import AmbiguousPointError, shows_decimal_point
from .layout import Layout, first_rows
from .reader import Csv
from .rows import Dialect, Rows
from .values import Parser, check_dtypes

_RUN_ROWS = 512


def check_settings(dtypes: Any, fill_null: Any, decimal: Any, header: bool) -> dict[str, Any]:
    """Return the settings that were given. A state holds them, so columns are named by text."""
    names = {} if dtypes is None else check_dtypes(dtypes, header)
    if isinstance(fill_null, Mapping) and not header:
        fill_null = {str(column): value for column, value in fill_null.items()}
    fill_null = check_fill_null(fill_null)
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    if decimal and not names:
        raise ValueError("decimal has no effect on text. Name the columns in dtypes")
    if not names:
        if fill_null is not None:
            raise ValueError("fill_null has no effect on text. Name the columns in dtypes")
        return {}
    need("pyarrow.csv", "parquet")
    check_fill_columns(fill_null, [n for n, name in names.items() if np.dtype(name).kind in "biuf"])
    settings = {"dtypes": names} | ({} if fill_null is None else {"fill_null": fill_null})
    _parsers(settings, header)  # This refuses a `fill_null` that does not fit.
    return settings | ({"decimal": decimal} if decimal else {})


def _parsers(
    settings: Mapping[str, Any], header: bool, found_mark: str | None = None
) -> dict[str, Parser]:
    """A decimal mark that was only found holds for floats alone: `1.000` is an odd way to say 1."""
    fill_null, parsers = settings.get("fill_null"), {}
    for name, dtype in settings["dtypes"].items():
        if dtype != "str":
            mark = settings.get("decimal", found_mark if "float" in dtype else None)
            fill = fill_for(fill_null, name, dtype)
            parsers[name] = Parser(quoted(name) if header else name, dtype, fill, mark)
    return parsers


class TypedCsv(Csv):
    """It has the cursors and counts of `Csv`, so either loads the other's state.

    A page's records are rows of text, or else the range of the rows of `columns`.
    """

    columns: Columns
    runs: Runs
    parsers: dict[int, Parser]  # By the place of their column in the present file.
    step = 1  # A shard downstream wants only every so many rows.

    def open_rows(self, file: File, layout: Layout, dialect: Dialect, width: int) -> Rows:
        places = {name: i for i, name in enumerate(layout.names or map(str, range(width)))}
        if missing := [name for name in self.config["dtypes"] if name not in places]:
            path = quoted(self.listing.public_paths[self.index])
            named = missing if layout.names else sorted(map(int, missing))
            found = f"{layout.names or f'0 to {width - 1}'} (with delimiter={layout.delimiter!r})"
            raise DataError(f"{path}: dtypes names {named}, but the columns are {found}")
        floats = [places[n] for n, dtype in self.config["dtypes"].items() if "float" in dtype]
        found_mark = None
        if floats and "decimal" not in self.config:
            rows = first_rows(file, self.limit, self.config["encoding"], dialect)
            if shows_decimal_point([row for row in rows if len(row) >= width], floats):
                found_mark = "."
        parsers = _parsers(self.config, self.config["header"], found_mark)
        self.parsers = {i: parsers[name] for name, i in places.items() if name in parsers}
        return ColumnRows(file, self.limit, dialect, width, layout.names, self.parsers)

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        for page in super().scan(file, cursor):
            if type(page.records) is Columns:
                self.columns, self.runs = page.records, Runs(page.records, _RUN_ROWS)
                page = page._replace(records=range(len(page.records)))
            yield page

    def parse(self, records: Any) -> list[Any]:
        if type(self.records) is range:
            return self.runs.get(records, self.step)
        rows = list(map(list, records))
        for index, parser in self.parsers.items():
            for row in rows:
                row[index] = parser.parse(row[index])
        return super().parse(rows)

    def parse_one(self, record: Any) -> Any:
        try:
            return self.parse([record])[0]
        except ValueError as error:
            return Bad(str(error), may_be_good=isinstance(error, AmbiguousPointError))

    def read(self, n: int) -> Block:
        if n < MANY_ROWS or LazyBlock not in self.node.block_types:
            return super().read(n)
        blocks: list[Block] = []
        while n and self.advance_to_record():
            stop = min(self.used + n, len(self.records))
            block = self.block_of(range(self.used, stop))
            self.used, n = stop, n - len(block)
            blocks.append(detached(block) if n else block)
        return join(blocks)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        self.step = offsets.step if isinstance(offsets, range) else 1
        if self.skips or len(offsets) < MANY_ROWS or LazyBlock not in self.node.block_types:
            return super().read_selected(n, offsets)
        blocks, passed = list[Block](), 0
        while passed < n and self.advance_to_record():
            count = min(n - passed, len(self.records) - self.used)
            wanted = between(offsets, passed, passed + count)
            block = self.block_of(scaled(wanted, 1, self.used - passed))
            self.used, passed = self.used + count, passed + count
            blocks.append(detached(block) if passed < n else block)
        return join(blocks), passed

    def read_available(self) -> LazyBlock | None:
        """Give only a run of rows, as a page in columns may have too many to hold as dicts."""
        if type(self.records) is not range:
            return super().read_available()
        page_start, used = self.page_start, self.used
        if not (block := self.parse(self.records[used : used + _RUN_ROWS])):
            return None
        self.used += len(block)
        return LazyBlock(block, list, save_after=lambda count: ((page_start, used + count),))

    def block_of(self, indices: Sequence[int]) -> Block:
        """Return some rows of this page, still in columns if the page is."""
        if type(self.records) is not range:
            return self.elements(indices, [self.records[index] for index in indices])
        self.has_parsed = True
        return self.columns.block(indices)
