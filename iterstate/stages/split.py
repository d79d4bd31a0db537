"""What both kinds of `split` share: the fractions, and the refusal to move records at a restore.

split_keyed.py has the parts that a key decides, and split_indexed.py those of exact sizes.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from ..engine import Change, Recipe, RestoreRules
from ..errors import MismatchError

Fractions: TypeAlias = list[float] | dict[str, float]

_TOLERANCE = 1e-6  # Enough for fractions in single precision.
MOVES = "That would move records between the parts, so that held-out ones are trained on"


def checked_fractions(given: Any) -> Fractions:
    """Return the fractions as floats. A dict is sorted by name, so that its order is no matter."""
    is_list = isinstance(given, Sequence | np.ndarray) and not isinstance(given, str | bytes)
    if not (is_list or isinstance(given, Mapping)):
        raise TypeError(f"fractions must be a list or a dict, such as [0.9, 0.1], not {given!r}")
    if not is_list and not all(isinstance(name, str) for name in given):
        raise TypeError(f"the names of the fractions must be strings, not {list(given)!r}")
    values = list(given if is_list else given.values())
    for value in values:
        if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
            raise TypeError(f"fractions must be numbers, not {value!r}")
        if not float(value) >= 0:
            raise ValueError(f"fractions must be at least 0, not {value}")
    if not abs((total := math.fsum(values)) - 1) <= _TOLERANCE:
        raise ValueError(
            f"fractions must add up to 1, as [0.9, 0.1] does, but these add up to {total:.9g}"
        )
    if is_list:
        return list(map(float, values))
    return {str.__str__(name): float(given[name]) for name in sorted(given)}


def edges_of(fractions: Fractions, size: int) -> list[int]:
    """Cut `range(size)` by the fractions, in exact arithmetic. This is part of the format."""
    values = (Fraction(fraction) for _, fraction in _largest_first(fractions))
    sums = list(accumulate(values, initial=Fraction(0)))
    return [math.floor(size * one / sums[-1] + Fraction(1, 2)) for one in sums]


def number_of(fractions: Fractions, part: Any) -> int:
    """Return the place of a part among the edges. It is given by its index or its name."""
    return [name for name, _ in _largest_first(fractions)].index(part)


def _largest_first(fractions: Fractions) -> list[tuple[Any, float]]:
    """Order the parts by size, so that another script may name or list them in another way."""
    pairs = fractions.items() if isinstance(fractions, dict) else enumerate(fractions)
    return sorted(pairs, key=lambda pair: -pair[1])


def refusal(recipe: Recipe, change: Change, rules: RestoreRules) -> MismatchError:
    """Return the error for a setting that differs, which no `allow` accepts."""
    found, undo = str(change), f"Set {change.name}={change.saved!r}"
    if change.name in ("_nesting", "_length"):
        had_key = (change.saved is None) == (change.name == "_length")
        found, undo = f"was saved {'with' if had_key else 'without'} a key", "Put that back"
        if None not in (change.saved, change.present):
            found = f"followed {change.saved} splits with its seed, and now {change.present}"
    elif change.name == "part":
        undo = "Give it the saved part"
    return leaking(MismatchError(f"{rules.name(recipe)} {found}. {MOVES}. {undo} to resume"))


def leaking(error: MismatchError) -> MismatchError:
    """Mark an error, so that its advice is not to keep the model and start the data again."""
    error.affects_other_items = True
    return error
