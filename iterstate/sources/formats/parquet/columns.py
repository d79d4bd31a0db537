"""Taking some values of a decoded column, as Python objects or as a batch.

The values are chosen by a slice, or by an array of int64. A call of pyarrow's `take` is slow and
copies them, so plain numbers and long texts are read straight from the column's buffers.
"""

from itertools import repeat
from typing import Any

import numpy as np

from ....engine.blocks import Positions
from ....errors import need

# The Arrow types of numbers, with their dtype and the one that `batch` gives their values.
_NUMBERS = {
    **{name: (name, "int64") for name in ("int8", "int16", "int32", "int64")},
    **{name: (name, "int64") for name in ("uint8", "uint16", "uint32")},
    "float": ("float32", "float64"),
    "double": ("float64", "float64"),
}
# The Arrow types of text and bytes, with the dtype of their offsets.
_TEXTS = {"string": "int32", "binary": "int32", "large_string": "int64", "large_binary": "int64"}
_LONG_TEXT = 256  # The mean size from which a copy costs more than a step of Python.


class Column:
    """A column of any type. `kind` names that type if `stacked` takes it, and is otherwise None."""

    def __init__(self, array: Any, kind: str | None) -> None:
        self.array, self.kind = array, kind

    def values(self, chosen: Any) -> Any:
        """Return the list that pyarrow's `to_pylist` gives."""
        if type(chosen) is slice:
            is_whole = chosen.stop - chosen.start == len(self.array)
            return (self.array if is_whole else self.array[chosen]).to_pylist()
        try:
            part = self.array.take(arrow_indices(chosen))
        except NotImplementedError:  # Some types, such as string_view, can only be sliced.
            return [self.array[index].as_py() for index in chosen.tolist()]
        return part.to_pylist()

    def stacked(self, chosen: Any) -> Any:
        """Return what `batch` makes of `values`."""
        return np.array(self.values(chosen)) if self.kind == "bool" else self.values(chosen)


class _Numbers(Column):
    def __init__(self, array: Any, kind: str) -> None:
        super().__init__(array, kind)
        stored, self.dtype = _NUMBERS[kind]
        self.numbers = _view(array, stored, len(array))

    def values(self, chosen: Any) -> Any:
        return self.numbers[chosen].tolist()

    def stacked(self, chosen: Any) -> Any:
        if type(chosen) is slice:
            return self.numbers[chosen].astype(self.dtype)
        return self.numbers.take(chosen).astype(self.dtype, copy=False)


class _LongTexts(Column):
    def __init__(self, array: Any, kind: str) -> None:
        super().__init__(array, kind)
        offsets = _view(array, _TEXTS[kind], len(array) + 1)
        self.starts, self.stops = offsets[:-1], offsets[1:]
        self.data, self.is_text = memoryview(array.buffers()[2]), kind.endswith("string")

    def values(self, chosen: Any) -> Any:
        if type(chosen) is slice:
            return super().values(chosen)
        spans = map(slice, self.starts[chosen].tolist(), self.stops[chosen].tolist())
        parts = map(self.data.__getitem__, spans)
        return list(map(str, parts, repeat("utf-8")) if self.is_text else map(bytes, parts))


def column_of(array: Any) -> Column:
    kind = str(array.type)
    if array.null_count or not (kind in _NUMBERS or kind in _TEXTS or kind == "bool"):
        return Column(array, kind if kind in _TEXTS else None)
    if kind in _NUMBERS:
        return _Numbers(array, kind)
    is_long = kind in _TEXTS and array.get_total_buffer_size() > _LONG_TEXT * len(array)
    return _LongTexts(array, kind) if is_long else Column(array, kind)


def arrow_indices(indices: Positions) -> Any:
    arrow = need("pyarrow", "parquet")  # Its function `array` would import pandas.
    buffers = [None, arrow.py_buffer(np.ascontiguousarray(indices, np.int64))]
    return arrow.Array.from_buffers(arrow.int64(), len(indices), buffers)


def _view(array: Any, dtype: str, count: int) -> Any:
    """Return the numbers of an array of numbers, or the offsets of one of texts."""
    return np.frombuffer(array.buffers()[1], dtype, array.offset + count)[array.offset :]
