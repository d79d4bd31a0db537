"""What the text of one field means in a column with a dtype."""

import datetime
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from ....errors import quoted
from .decimals import AmbiguousPointError, may_be_thousands

_INTEGER = re.compile(r"([-+]?)0*([0-9]{1,20})")
# Other ways to write a whole number. pandas writes 1.0 in a column with gaps, and R writes 1e+05.
# 1.23457E+11 is not one of them, as that is how a spreadsheet rounds a long id.
_WHOLE = re.compile(r"[-+]?([0-9]{1,20}\.0{1,20}|[1-9]e\+[0-9]{2})")
_SWAP_MARKS = str.maketrans(",.", ".,")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_BOOLS = {"true": True, "1": True, "false": False, "0": False}
# The least number that each dtype rounds to infinity.
_OVERFLOWS = {"float16": 65520.0, "float32": 2.0**128 - 2.0**103, "float64": math.inf}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = [*_INTEGERS, *_OVERFLOWS, "bool", "datetime64[D]", "str"]


def check_dtypes(dtypes: Any, header: bool) -> dict[str, str]:
    """Return the name of each column's dtype."""
    if not isinstance(dtypes, Mapping):
        raise TypeError(f'dtypes must be a dict by column, such as {{"x": "float32"}}: {dtypes!r}')
    names = {}
    for column, dtype in dtypes.items():
        if header and not isinstance(column, str):
            advice = "If the file has no header, give header=False"
            raise TypeError(f"dtypes takes the names in the header, not {column!r}. {advice}")
        is_number = isinstance(column, int | np.integer) and not isinstance(column, bool)
        if not header and not (is_number and column >= 0):
            raise TypeError(f"with header=False, dtypes takes numbers from 0, not {column!r}")
        try:
            name = None if dtype is None else np.dtype(dtype).name
        except TypeError:
            name = None
        if name is None or name not in _DTYPES:
            raise ValueError(f"dtypes[{column!r}] must be one of {_DTYPES}, not {dtype!r}")
        names[str(column)] = name
    return dict(sorted(names.items()))


class Parser:
    """Parses the fields of one column.

    `fill` stands for an empty field, unless it is None. `decimal` is the file's decimal mark, or
    None if that is not known.
    """

    def __init__(self, column: str, dtype: str, fill: Any, decimal: str | None) -> None:
        self.column, self.dtype, self.fill, self.decimal = column, np.dtype(dtype), fill, decimal
        kind = self.dtype.kind
        if kind == "f":
            self.convert, self.limit = self.to_float, _OVERFLOWS[dtype]
            mark = "comma" if decimal == "," else "point"
            self.form = (
                f"a number in its range, with a decimal {mark} and no separator of thousands"
            )
        elif kind == "b":
            self.convert, self.form = self.to_bool, "true, false, 1 or 0"
        elif kind == "M":
            self.convert, self.form = self.to_date, "a date such as 2024-12-31"
        else:
            bounds = np.iinfo(self.dtype)
            self.convert, self.range = self.to_integer, range(bounds.min, bounds.max + 1)
            self.form = f"a whole number in plain digits, from {bounds.min} to {bounds.max}"

    def parse(self, field: str) -> Any:
        """Return a NumPy scalar, or raise a ValueError that says what is wrong."""
        if not (text := field.strip()):
            if self.fill is None:
                problem = f"column {self.column} is empty, which {self.dtype} cannot hold"
                raise ValueError(f"{problem}. Give fill_null=")
            return self.fill
        is_number = self.dtype.kind in "fiu"
        if self.decimal is None and is_number and may_be_thousands(text):
            raise AmbiguousPointError(
                f"column {self.column} has {quoted(text)}, and it is not certain "
                'whether that point marks decimals or thousands. Give decimal="." for decimals. '
                "For thousands, leave the column out of dtypes and convert it in a map"
            )
        try:
            value = self.convert(text)
        except ValueError:
            value = None
        if value is None:
            shown = quoted(text if len(text) <= 40 else text[:40] + "...")
            problem = f"column {self.column} has {shown}, but {self.dtype} needs {self.form}"
            if self.decimal != "," and is_number and "," in text:
                problem += self.advice_on_comma(text)
            raise ValueError(f"{problem}. To convert it in a map, leave the column out of dtypes")
        return self.dtype.type(value)

    def advice_on_comma(self, text: str) -> str:
        if "." in text or text.count(",") > 1:
            return ""
        if not may_be_thousands(text.translate(_SWAP_MARKS)):
            return '. For a decimal comma, give decimal=","'
        only_if = '. Give decimal="," only if you know that it marks decimals'
        return ". That comma may mark thousands" + only_if * (self.dtype.kind == "f")

    def to_float(self, text: str) -> Any:
        if not text.isascii() or "_" in text:  # Python's `float` takes more than a table means.
            return None
        value = float(self.with_point(text))
        return None if abs(value) >= self.limit and "inf" not in text.lower() else value

    def to_integer(self, text: str) -> Any:
        if match := _INTEGER.fullmatch(text):
            value = int(match[1] + match[2])
        elif _WHOLE.fullmatch(text := self.with_point(text)):
            value = int(Decimal(text))
        else:
            return None
        return value if value in self.range else None

    def with_point(self, text: str) -> str:
        """With a decimal comma, swap it and any point, which is then no part of a number."""
        return text.translate(_SWAP_MARKS) if self.decimal == "," else text

    def to_bool(self, text: str) -> Any:
        return _BOOLS.get(text.lower())

    def to_date(self, text: str) -> Any:
        return datetime.date.fromisoformat(text) if _DATE.fullmatch(text) else None
