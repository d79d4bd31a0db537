"""What takes the place of a null in a column of numbers, for the readers of tables."""

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

Number: TypeAlias = bool | int | float
FillNull: TypeAlias = Number | dict[str, Number] | None


def check_fill_null(fill_null: Any) -> FillNull:
    """Return the argument as plain values, which a state can hold and compare."""
    if fill_null is None:
        return None
    if not isinstance(fill_null, Mapping):
        return _number(fill_null)
    if not all(isinstance(name, str) for name in fill_null):
        raise TypeError(f"the keys of fill_null must be names of columns, not {list(fill_null)}")
    return {name: _number(fill_null[name]) for name in sorted(fill_null)} or None


def check_fill_columns(fill_null: FillNull, numeric: Collection[str]) -> None:
    """Raise if `fill_null` names a column that is not among the `numeric` ones."""
    if isinstance(fill_null, dict) and (unknown := [n for n in fill_null if n not in numeric]):
        raise ValueError(
            f"fill_null names {unknown}, but the columns that hold numbers are {list(numeric)}"
        )


def fill_for(fill_null: FillNull, column: str, dtype: Any) -> Any:
    """Return the NumPy scalar that replaces a null in a column, or None if a null is an error.

    Floats get NaN unless a dict names their column. Dates and durations always get NaT.
    """
    dtype = np.dtype(dtype)
    if dtype.kind in "mM":
        return np.array("NaT", dtype)[()]
    if isinstance(fill_null, dict):
        value = fill_null.get(column)
    else:
        value = None if dtype.kind == "f" else fill_null
    if value is None:
        return dtype.type("nan") if dtype.kind == "f" else None
    if not _fits(value, dtype):
        raise ValueError(
            f"fill_null={value!r} does not fit the column {column!r}, which is {dtype}. Give each "
            f"column a value that it can hold, as in fill_null={{{column!r}: 0}}"
        )
    return dtype.type(value)


def null_problem(column: str, dtype: Any) -> str:
    """Say what is wrong with a row that has a null for which `fill_for` has no value."""
    return (
        f"the column {column!r} has a null, which {np.dtype(dtype)} cannot hold. Give a value for "
        f"it, as in fill_null={{{column!r}: 0}}"
    )


def _number(value: Any) -> Number:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"fill_null must be a number, or a dict of them by column, not {value!r}")
    if value != value:
        raise ValueError("fill_null cannot be NaN. A null among floats is NaN without it")
    return value


def _fits(value: Number, dtype: Any) -> bool:
    if dtype.kind == "f":
        return abs(value) <= float(np.finfo(dtype).max) or abs(value) == math.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
