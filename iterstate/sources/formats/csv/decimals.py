"""Telling a decimal point from a separator of thousands, which `1.234` alone does not."""

import re
from collections.abc import Iterable

# The three digits after a point, where the number ends with them.
LAST_GROUP = re.compile(rb"\.[0-9]{3}(?![0-9])")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_WITH_POINT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def may_be_thousands(text: str) -> bool:
    return _THOUSANDS.fullmatch(text) is not None


def shows_decimal_point(fields: Iterable[str]) -> bool:
    """Say whether one of these fields is a number whose point can only be a decimal point."""
    texts = map(str.strip, fields)
    return any(_WITH_POINT.fullmatch(text) and not may_be_thousands(text) for text in texts)
