"""Telling a decimal point from a separator of thousands, which `1.234` alone does not."""

import re
from itertools import chain

# The three digits after a point, where the number ends with them.
LAST_GROUP = re.compile(rb"\.[0-9]{3}(?![0-9])")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_WITH_POINT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WITH_COMMA = re.compile(r"[-+]?[0-9.]+,([0-9]{1,2}|[0-9]{4,})|[-+]?0,[0-9]+")


class AmbiguousPointError(ValueError):
    """A number's point may mark decimals or thousands."""


def may_be_thousands(text: str) -> bool:
    return _THOUSANDS.fullmatch(text) is not None


def shows_decimal_point(rows: list[list[str]], columns: list[int]) -> bool:
    """Say whether one of these columns has a sure decimal point, and no column a decimal comma."""
    texts = (row[i].strip() for row in rows for i in columns)
    if not any(_WITH_POINT.fullmatch(text) and not may_be_thousands(text) for text in texts):
        return False
    with_commas = (field.strip() for field in chain.from_iterable(rows) if "," in field)
    return not any(map(_WITH_COMMA.fullmatch, with_commas))
