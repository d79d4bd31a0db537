"""Decoded columns under `format="numpy"`. A column's Arrow type alone decides what it gives.

The values are read from Arrow's buffers, as `to_numpy` turns integers with a null into floats.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ....engine.stacked import Ragged
from ....errors import need
from ....store.trees import ObjectList
from .columns import column_of

Fill: TypeAlias = Callable[[Any], Any]  # From a dtype, what replaces its nulls, or None.
Nulls: TypeAlias = list[tuple[Any, Any]]  # A dtype, and which rows have a null that it cannot hold.

_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_LISTS = "ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType"


class NumpyColumn:
    """`values` gives the rows at a slice or an array of indices, and `stacked` their batch."""

    nulls: Nulls

    def values(self, chosen: Any) -> Any:
        raise NotImplementedError

    def stacked(self, chosen: Any) -> Any:
        return self.values(chosen)


class _Objects(NumpyColumn):
    """Text, bytes and decimals."""

    def __init__(self, array: Any) -> None:
        self.column, self.nulls = column_of(array), []

    def values(self, chosen: Any) -> Any:
        return self.column.values(chosen)


class _Dense(NumpyColumn):
    """Numbers, or lists of them that have a fixed size."""

    def __init__(self, numbers: Any, nulls: Nulls) -> None:
        self.numbers, self.nulls = numbers, nulls

    def values(self, chosen: Any) -> Any:
        part = self.numbers[chosen]
        return list(part) if part.ndim == 1 else list(map(np.ndarray.copy, part))

    def stacked(self, chosen: Any) -> Any:
        numbers = self.numbers
        return numbers[chosen].copy() if type(chosen) is slice else numbers.take(chosen, 0)


class _Lists(NumpyColumn):
    """Lists of any length. A null list is an empty one."""

    def __init__(self, array: Any, fill: Fill) -> None:
        sizes = need("pyarrow.compute", "parquet").list_value_length(array)
        self.lengths = _dense(sizes, lambda _: 0, None).numbers.astype(np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.items, self.nulls = numpy_column(array.flatten(), fill), []
        for dtype, is_null in self.items.nulls:
            before = np.append(0, np.cumsum(is_null))
            self.nulls.append((dtype, before[self.starts + self.lengths] > before[self.starts]))

    def values(self, chosen: Any) -> Any:
        starts, lengths = self.starts[chosen], self.lengths[chosen]
        if isinstance(self.items, _Dense):
            spans = map(slice, starts.tolist(), (starts + lengths).tolist())
            return list(map(np.ndarray.copy, map(self.items.numbers.__getitem__, spans)))
        items, stops = self.items.values(Ragged.indices(starts, lengths)), np.cumsum(lengths)
        spans = map(slice, (stops - lengths).tolist(), stops.tolist())
        return list(map(ObjectList, map(items.__getitem__, spans)))

    def stacked(self, chosen: Any) -> Any:
        if isinstance(self.items, _Dense):
            return Ragged.cut(self.items.numbers, self.starts[chosen], self.lengths[chosen])
        return self.values(chosen)


class _Structs(NumpyColumn):
    """A null struct is one whose fields are all null."""

    def __init__(self, array: Any, fill: Fill) -> None:
        pairs = zip(array.type, array.flatten(), strict=True)
        self.fields = {field.name: numpy_column(part, fill) for field, part in pairs}
        self.nulls = [one for column in self.fields.values() for one in column.nulls]

    def values(self, chosen: Any) -> Any:
        rows = zip(*(column.values(chosen) for column in self.fields.values()), strict=True)
        return [dict(zip(self.fields, row, strict=True)) for row in rows]

    def stacked(self, chosen: Any) -> Any:
        return {name: column.stacked(chosen) for name, column in self.fields.items()}


class _Maps(_Lists):
    """Lists of pairs of a key and a value, as a key may come twice."""

    def __init__(self, array: Any, fill: Fill) -> None:
        arrow = need("pyarrow", "parquet")
        layout = arrow.list_(arrow.field("entries", array.values.type, False))
        own = layout, len(array), array.buffers()[:2], -1, array.offset, [array.values]
        super().__init__(arrow.Array.from_buffers(*own), fill)

    def values(self, chosen: Any) -> Any:
        rows = super().values(chosen)
        return [ObjectList(tuple(entry.values()) for entry in row) for row in rows]


def numpy_column(array: Any, fill: Fill) -> NumpyColumn:
    kind = _plain(array.type)
    if _is_dense(kind):
        return _dense(array, fill, None)
    if _class_of(kind) == "StructType":
        return _Structs(_plain_array(array), fill)
    if _class_of(kind) == "MapType":
        return _Maps(_plain_array(array), fill)
    if _class_of(kind) in _LISTS:
        return _Lists(_plain_array(array), fill)
    return _Objects(getattr(array, "storage", array))


def type_name(kind: Any) -> str:
    """Name what a type gives. Types that differ only in how they are stored have one name."""
    kind = _plain(kind)
    if (dtype := _dtype_of(kind)) is not None:
        return str(dtype) + " in UTC" * bool(getattr(kind, "tz", None))
    if _class_of(kind) == "StructType":
        return f"struct<{', '.join(sorted(f'{one.name}: {type_name(one.type)}' for one in kind))}>"
    if _class_of(kind) == "MapType":
        return f"map<{type_name(kind.key_type)}, {type_name(kind.item_type)}>"
    if _class_of(kind) in _LISTS:
        size = f"[{kind.list_size}]" if _is_dense(kind) else ""
        return f"list<{type_name(kind.value_type)}>{size}"
    # Writers give the type "null" to a column of text that has no value in one file.
    names = {"string": "text", "null": "text", "binary": "bytes", "decimal": "decimal"}
    return next((name for part, name in names.items() if part in str(kind)), str(kind))


def dtypes_in(kind: Any) -> Iterator[Any]:
    """Yield the dtypes of the numbers that a type holds, at any depth."""
    kind = _plain(kind)
    if (dtype := _dtype_of(kind)) is not None and dtype.kind not in "mM":
        yield dtype
    for number in range(kind.num_fields):
        yield from dtypes_in(kind.field(number).type)


def _dense(array: Any, fill: Fill, is_null: Any) -> _Dense:
    """Convert numbers, or fixed-size lists of them. `is_null` marks those in a null list."""
    array = _plain_array(array)
    count, start, kind = len(array), array.offset, array.type
    if array.null_count:
        own = ~_bits(array.buffers()[0], start, count)
        is_null = own if is_null is None else is_null | own
    if (dtype := _dtype_of(kind)) is None:
        size = kind.list_size
        items = array.values.slice(start * size, count * size)
        inner = _dense(items, fill, None if is_null is None else is_null.repeat(size))
        nulls = [(dtype, mask.reshape(count, size).any(1)) for dtype, mask in inner.nulls]
        return _Dense(inner.numbers.reshape(count, size, *inner.numbers.shape[1:]), nulls)
    if not count:
        return _Dense(np.empty(0, dtype), [])
    data = array.buffers()[1]
    if dtype.kind == "b":
        numbers = _bits(data, start, count)
    elif kind.bit_width < 8 * dtype.itemsize:  # Dates and times of 32 bits.
        numbers = np.frombuffer(data, np.int32, start + count)[start:].astype(dtype)
    else:
        numbers = np.frombuffer(data, dtype, start + count)[start:]
    if is_null is None:
        return _Dense(numbers, [])
    if (value := fill(dtype)) is None:
        return _Dense(numbers, [(dtype, is_null)])
    return _Dense(np.where(is_null, np.array(value, dtype), numbers), [])


def _bits(buffer: Any, start: int, count: int) -> Any:
    octets = np.frombuffer(buffer, np.uint8)[start // 8 : (start + count + 7) // 8]
    return np.unpackbits(octets, bitorder="little")[start % 8 :][:count].view(np.bool_)


def _class_of(kind: Any) -> str:
    return type(kind).__name__


def _plain(kind: Any) -> Any:
    """Return the type of a dictionary's values, or the one in which an extension is stored."""
    if _class_of(kind) == "DictionaryType":
        return _plain(kind.value_type)
    return _plain(kind.storage_type) if hasattr(kind, "storage_type") else kind


def _plain_array(array: Any) -> Any:
    if _class_of(array.type) == "DictionaryType":
        return _plain_array(array.dictionary_decode())
    return _plain_array(array.storage) if hasattr(array, "storage") else array


def _is_dense(kind: Any) -> bool:
    if _class_of(kind) == "FixedSizeListType":
        return _is_dense(_plain(kind.value_type))
    return _dtype_of(kind) is not None


def _dtype_of(kind: Any) -> Any:
    return None if kind.num_fields else _dtype_named(str(kind))


@functools.lru_cache(256)
def _dtype_named(text: str) -> Any:
    name, _, details = text.partition("[")
    unit = details.rstrip("]").split(",")[0].replace("day", "D")
    if name in ("timestamp", "date32", "date64"):
        return np.dtype(f"datetime64[{unit}]")
    if name in ("duration", "time32", "time64"):
        return np.dtype(f"timedelta64[{unit}]")
    is_number = name in ("bool", *_FLOATS) or name.removeprefix("u").removeprefix("int").isdigit()
    return np.dtype(_FLOATS.get(name, name)) if is_number else None
