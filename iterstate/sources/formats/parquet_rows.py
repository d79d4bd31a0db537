"""An Arrow batch that stays in columns until its rows are needed."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import need

# The Arrow types that `stack` takes, with their dtype and the one that `batch` gives their values.
_NUMBERS = {
    **{name: (name, "int64") for name in ("int8", "int16", "int32", "int64")},
    **{name: (name, "int64") for name in ("uint8", "uint16", "uint32")},
    "float": ("float32", "float64"),
    "double": ("float64", "float64"),
}
_TEXTS = ("string", "large_string", "binary", "large_binary")
_MANY_ROWS = 16  # To make fewer rows by themselves costs more than to make their neighbours too.


class Rows:
    """Makes the dicts of `to_pylist`, but only for the rows that are asked for.

    `constants` are added to each row, whose keys then follow `order`.
    """

    def __init__(self, batch: Any, constants: dict[str, Any], order: list[str] | None) -> None:
        self.batch, self.constants, self.order = batch, constants, order or []
        self.ahead, self.made = range(0), list[Any]()  # Rows that were made early, to the end.

    def get(self, indices: Sequence[int], step: int) -> list[Any]:
        """Return rows that come after all earlier ones. Every `step`-th row may be wanted next."""
        if not indices:
            return []
        first, ahead = indices[0], self.ahead
        if first not in ahead:
            if len(indices) >= _MANY_ROWS:
                return self.make(indices)
            ahead = range(first, len(self.batch), step)
            self.ahead, self.made = ahead, self.make(ahead)
        if len(indices) == 1:
            return [self.made[ahead.index(first)]]
        if ahead.step == 1 and type(indices) is range:
            return self.made[first - ahead.start : indices.stop - ahead.start : indices.step]
        if all(map(ahead.__contains__, indices)):
            return [self.made[ahead.index(index)] for index in indices]
        return self.make(indices)

    def make(self, indices: Sequence[int]) -> list[Any]:
        rows: list[Any] = self.select(indices).to_pylist()
        if not self.constants:
            return rows
        rows = [row | self.constants for row in rows]
        return [{name: row[name] for name in self.order if name in row} | row for row in rows]

    def select(self, indices: Sequence[int]) -> Any:
        if not indices or indices[-1] - indices[0] == len(indices) - 1:
            return self.batch.slice(indices[0] if indices else 0, len(indices))
        arrow = need("pyarrow", "parquet")
        buffers = [None, arrow.py_buffer(np.array(indices, np.int64))]  # `array` imports pandas.
        try:
            return self.batch.take(arrow.Array.from_buffers(arrow.int64(), len(indices), buffers))
        except NotImplementedError:  # Some types, such as string_view, can only be sliced.
            return arrow.Table.from_batches([self.batch.slice(index, 1) for index in indices])

    @functools.cached_property
    def can_be_stacked(self) -> bool:
        """Whether all values are plain numbers or valid text, so that `stack` cannot fail."""
        columns = self.batch.columns
        if self.constants or any(column.null_count for column in columns):
            return False
        if not all(str(column.type) in (*_NUMBERS, *_TEXTS, "bool") for column in columns):
            return False
        try:
            self.batch.validate(full=True)
        except ValueError:
            return False
        return True

    def stack(self, indices: Sequence[int]) -> dict[str, Any]:
        """Return what `batch` would make of these rows."""
        columns = map(_stacked, self.select(indices).columns)
        return dict(zip(self.batch.schema.names, columns, strict=True))


def _stacked(column: Any) -> Any:
    if (kind := str(column.type)) in _NUMBERS:
        stored, stacked = _NUMBERS[kind]
        start, stop = column.offset, column.offset + len(column)
        return np.frombuffer(column.buffers()[1], stored, stop)[start:].astype(stacked)
    return np.array(column.to_pylist()) if kind == "bool" else column.to_pylist()
