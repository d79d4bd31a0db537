"""A list of like elements, pickled as a few large arrays and not as many small ones."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

_LEAST_ELEMENTS = 4
_MOST_BYTES = 1 << 16  # A larger array is cheap to send alone, and stacking would only copy it.


class _Call:
    """Unpickling this gives the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> Any:
        return self.call


def by_column(values: list[Any]) -> Any:
    """Return something that unpickles as a list equal to `values`, only more quickly.

    Small arrays of one shape and dtype come out as the rows of one array.
    """
    if len(values) < _LEAST_ELEMENTS or len(kinds := set(map(type, values))) > 1:
        return values
    first = values[0]
    if kinds == {np.ndarray} and first.ndim and 0 < first.nbytes <= _MOST_BYTES:
        forms = {(x.shape, x.dtype, x.flags.c_contiguous) for x in values}
        if forms == {(first.shape, first.dtype, True)} and first.dtype.kind in "biufc":
            return _Call(list, np.array(values, first.dtype))
    elif kinds in ({dict}, {tuple}) and first and _has_arrays(first):
        if kinds == {tuple} and len(set(map(len, values))) == 1:
            return _Call(_tuples, *(by_column(list(part)) for part in zip(*values, strict=True)))
        keys = tuple(first)
        if kinds == {dict} and all(tuple(value) == keys for value in values):
            parts = [by_column([value[key] for value in values]) for key in keys]
            return _Call(_dicts, keys, *parts) if all(type(key) is str for key in keys) else values
    return values


def _has_arrays(element: Any) -> bool:
    return np.ndarray in map(type, element.values() if type(element) is dict else element)


def _tuples(*columns: list[Any]) -> list[Any]:
    return list(zip(*columns, strict=True))


def _dicts(keys: tuple[str, ...], *columns: list[Any]) -> list[Any]:
    return list(map(dict, map(zip, repeat(keys), zip(*columns, strict=True))))
