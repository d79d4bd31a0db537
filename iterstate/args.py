"""Checks of users' arguments, which report a mistake at the call that made it.

Each takes the argument's name, for the message, and returns the checked value.
"""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def whole(name: str, value: Any, least: int | None = 0) -> int:
    """Return `value` as an int of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def whole_or_none(name: str, value: Any, least: int | None = 0) -> int | None:
    return None if value is None else whole(name, value, least)


def amount(name: str, value: Any) -> float:
    """Return `value` as a finite number of at least 0, which is an int if it is whole."""
    if hasattr(value, "__index__") and not isinstance(value, bool):
        return whole(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= (number := float(value)) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return int(number) if number.is_integer() else number


def seconds(name: str, value: float | None) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return value


def member(name: str, index: Any, count_name: str, count: Any) -> tuple[int, int]:
    """Check an index and a count, such as a rank and a world size: `0 <= index < count`."""
    index, count = whole(name, index), whole(count_name, count, 1)
    if index >= count:
        raise ValueError(f"{name} must be below {count_name}={count}, not {index}")
    return index, count


def function(name: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    return value


def choice(name: str, value: T, *choices: T) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def names(name: str, value: Iterable[str], known: Iterable[str]) -> frozenset[str]:
    """Return a set of names out of `known`. A lone string counts as one name."""
    given, known = frozenset([value] if isinstance(value, str) else value), list(known)
    if unknown := given.difference(known):
        raise ValueError(f"{name} has {sorted(unknown, key=str)}, but the choices are {known}")
    return given
