"""Parsing many rows at once with pyarrow, wherever that gives what `rows` and `values` would.

pyarrow is more lenient than they are, and names no line. So it gets only blocks in which each line
is one plain row, and its result is dropped at any doubt. The block is then read row by row.
"""

import codecs
import re
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from ....engine.blocks import LazyBlock, as_indices
from ....errors import need
from ...files.file import File
from .. import text
from ..parquet.columns import arrow_indices
from ..reader import Page
from .decimals import LAST_GROUP
from .rows import Block, Dialect, Rows, is_empty
from .values import Parser

# A call of pyarrow has a cost for each column, so it gets several blocks at once.
_JOINED_BLOCKS, _JOINED_BYTES = 8, 1 << 20
_MAX_BYTES = 1 << 30  # pyarrow counts the bytes of a block in 32 bits.
_QUOTE, _CR, _LF = b'"\r\n'
_NAN_WITH_PAYLOAD = re.compile(rb"nan\(", re.IGNORECASE)
_ARROW_TYPES = {"f": "float64", "M": "date32"}


class Columns:
    """Some rows, as a NumPy array for each typed column and an Arrow array for each of text."""

    stacked_types = None  # `Runs` takes a `RowSource`, but only makes rows.

    def __init__(self, names: list[str] | None, arrays: list[Any]) -> None:
        self.names, self.arrays = names, arrays

    def __len__(self) -> int:
        return len(self.arrays[0])

    def block(self, rows: Any) -> LazyBlock:
        return LazyBlock(rows, self.make, self.stack, None, self.detach)

    def detach(self, rows: Any) -> LazyBlock:
        """Return a block of some rows that, if they are few, does not keep the others in memory."""
        if 4 * len(rows) > len(self):
            return self.block(rows)
        return Columns(self.names, self.taken(rows)).block(range(len(rows)))

    def taken(self, rows: Any) -> list[Any]:
        chosen = as_indices(rows)
        in_arrow = arrow_indices(chosen)
        return [one.take(chosen if type(one) is np.ndarray else in_arrow) for one in self.arrays]

    def values(self, rows: Any) -> list[Any]:
        """Return a new array for each typed column, and a list for each of text."""
        if type(rows) is range and rows.step == 1:
            parts = [array[rows.start : rows.stop] for array in self.arrays]
            return [part.copy() if type(part) is np.ndarray else part.to_pylist() for part in parts]
        return [part if type(part) is np.ndarray else part.to_pylist() for part in self.taken(rows)]

    def make(self, rows: Any) -> list[Any]:
        cells = zip(*self.values(rows), strict=True)
        if self.names is None:
            return list(map(list, cells))
        return list(map(dict, map(zip, repeat(self.names), cells)))

    def stack(self, rows: Any) -> Any:
        """Return what `batch` would make of these rows, or None to leave that to it."""
        if self.names is not None:
            return dict(zip(self.names, self.values(rows), strict=True))
        if all(
            type(one) is np.ndarray and one.dtype == self.arrays[0].dtype for one in self.arrays
        ):
            return np.stack(self.values(rows), axis=1)
        return None


class ColumnRows(Rows):
    """Gives the rows of a block as one page whose records are `Columns`, if it can."""

    def __init__(
        self,
        file: File,
        limit: int,
        dialect: Dialect,
        width: int,
        names: list[str] | None,
        parsers: dict[int, Parser],
    ) -> None:
        super().__init__(file, limit, dialect, width)
        self.names, self.parsers = names, parsers
        self.arrow, self.csv = need("pyarrow", "parquet"), need("pyarrow.csv", "parquet")
        self.has_integers = any(parser.dtype.kind in "iu" for parser in parsers.values())
        # Floats are parsed as float64 and then narrowed, so that they round as Python's do.
        self.labels = [str(index) for index in range(self.width)]
        types = dict.fromkeys(self.labels, "string")
        types |= {str(i): _ARROW_TYPES.get(p.dtype.kind, p.dtype.name) for i, p in parsers.items()}
        marks = {parser.decimal for parser in parsers.values() if parser.dtype.kind == "f"}
        self.may_have_thousands = None in marks
        self.conversion = self.csv.ConvertOptions(
            column_types=types, null_values=[""], decimal_point="," if "," in marks else "."
        )

    def blocks_from(self, cursor: text.Cursor) -> Iterator[Block]:
        held, size = list[Block](), 0
        try:
            for block in super().blocks_from(cursor):
                if block.too_large:
                    yield from _take_joined(held)
                    yield block
                    continue
                size = len(block.data) + (size if held else 0)
                held.append(block)
                if len(held) == _JOINED_BLOCKS or size >= _JOINED_BYTES:
                    yield from _take_joined(held)
        except Exception:
            yield from _take_joined(held)  # The rows before an error are delivered before it.
            raise
        yield from _take_joined(held)

    def pages_in(self, block: Block) -> Iterator[Page]:
        data, lines = block.data, range(self.line, block.end)
        if block.cursor.newline == "\n":
            data = data.split(b"\n", self.line - block.cursor.line)[-1]
            if data.endswith((b"\n\n", b"\n\r\n")):  # Many files end with an empty line.
                data, lines = data[: data.rindex(b"\n", 0, -1) + 1], lines[:-1]
            if self.is_plain(data) and (columns := self.parse_block(data, len(lines))):
                return iter([Page((block.cursor, self.line), columns, lines)])
        return super().pages_in(block)

    def is_plain(self, data: bytes) -> bool:
        """Say whether the data has none of the things that pyarrow reads in a way of its own."""
        if not self.dialect.delimiter.isascii() or len(data) > _MAX_BYTES:
            return False
        if b"\0" in data or data.startswith(codecs.BOM_UTF8):
            return False
        # It reads hexadecimal integers, and "nan(1)". A search for one byte is much quicker.
        if self.has_integers and any(x in data and b"0" + x in data for x in (b"x", b"X")):
            return False
        if b"(" in data and _NAN_WITH_PAYLOAD.search(data):
            return False
        if self.may_have_thousands and LAST_GROUP.search(data):
            return False
        codes = np.frombuffer(data, np.uint8)
        if b"\r" in data and (codes[np.flatnonzero(codes[:-1] == _CR) + 1] != _LF).any():
            return False  # It would end a row there.
        quoted = self.dialect.quoting is not False and b'"' in data
        return not quoted or _quotes_whole_fields(data, self.dialect)

    def parse_block(self, data: bytes, count: int) -> Columns | None:
        """Return the columns of `count` lines, or None unless each line is a good row."""
        reading = self.csv.ReadOptions(
            column_names=self.labels, use_threads=False, block_size=len(data) + 1
        )
        try:
            parsing = self.csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char=self.dialect.quoting is not False and '"',
                newlines_in_values=True,
            )
            table = self.csv.read_csv(self.arrow.py_buffer(data), reading, parsing, self.conversion)
        except ValueError:
            return None
        if len(table) != count:  # A line is empty, or a row has several.
            return None
        arrays = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        if self.has_empty_row(arrays):
            return None
        for index, parser in self.parsers.items():
            if (values := _to_numpy(arrays[index], parser)) is None:
                return None
            arrays[index] = values
        return Columns(self.names, arrays)

    def has_empty_row(self, arrays: list[Any]) -> bool:
        if not all(arrays[index].null_count for index in self.parsers):
            return False
        rows = np.arange(len(arrays[0]))
        for index in self.parsers:
            rows = rows[_nulls(arrays[index])[rows]]
        texts = [array for index, array in enumerate(arrays) if index not in self.parsers]
        return any(is_empty(["", "", *(t[row].as_py() for t in texts)]) for row in rows.tolist())


def _take_joined(blocks: list[Block]) -> list[Block]:
    """Empty a list of consecutive blocks, and return them as one."""
    if not blocks:
        return []
    joined = Block(blocks[0].cursor, b"".join(b.data for b in blocks), blocks[-1].end, False)
    blocks.clear()
    return [joined]


def _quotes_whole_fields(data: bytes, dialect: Dialect) -> bool:
    """Say whether each quote opens a field, closes one, or is doubled inside one."""
    codes = np.frombuffer(b"\n%b\n" % data, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE)
    is_edge = np.zeros(256, bool)
    is_edge[[ord(dialect.delimiter), _QUOTE, _CR, _LF]] = True
    outside = np.append(quotes[::2] - 1, quotes[1::2] + 1)
    return len(quotes) % 2 == 0 and bool(is_edge[codes[outside]].all())


def _bits(buffer: Any, array: Any) -> Any:
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(bool)


def _nulls(array: Any) -> Any:
    return ~_bits(array.buffers()[0], array)


def _to_numpy(array: Any, parser: Parser) -> Any:
    """Return a column with its empty values filled, or None if one of its values may be bad.

    It reads the buffers, because pyarrow's own `to_numpy` would import pandas.
    """
    dtype, buffer = parser.dtype, array.buffers()[1]
    if dtype.kind == "b":
        values = _bits(buffer, array)
    else:
        stored = {"f": "float64", "M": "int32"}.get(dtype.kind, dtype.name)
        values = np.frombuffer(buffer, stored, array.offset + len(array))[array.offset :]
        with np.errstate(all="ignore"):
            values = values.astype(dtype, copy=False)
    if dtype.kind == "f" and np.isinf(values).any():  # It may be a number that overflowed.
        return None
    if dtype.kind == "M" and (values < np.datetime64("0001-01-01")).any():
        return None
    if not array.null_count:
        return values
    return None if parser.fill is None else np.where(_nulls(array), parser.fill, values)
