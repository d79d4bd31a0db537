"""The weights of a `sample`, as a table in which a random word finds its element.

Each element owns a run of tickets, whose number is its weight times a power of two, rounded. There
are about 2**61 in all, so a share is right to within 1e-18, whatever the other weights are. This
arithmetic is exact on every platform, and is frozen: a seed keeps its draws for ever.
"""

import math
import weakref
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..engine.blocks import Positions
from ..store import frameworks

_TICKET_BITS = 62
# These change only the speed.
_CHUNK = 1 << 16  # So many weights are worked on at once, as they fit into the CPU's cache.
_FEW = 128  # For so few draws, a plain search is quicker than NumPy's overhead for the guide.

# The function of `lanes` builds its pipeline once for each lane. They all share one table.
_tables: weakref.WeakValueDictionary[str, "Weights"] = weakref.WeakValueDictionary()


def scaled(words: NDArray[np.uint64], size: int) -> Positions:
    """Return `words * size // 2**64`, which spreads random words evenly over `range(size)`."""
    half, mask = np.uint64(32), np.uint64(0xFFFFFFFF)
    high, low = words >> half, words & mask
    size_high, size_low = np.uint64(size >> 32), np.uint64(size & 0xFFFFFFFF)
    middle = high * size_low + (low * size_low >> half)
    carried = low * size_high + (middle & mask)
    return np.asarray(high * size_high + (middle >> half) + (carried >> half)).view(np.int64)


class Weights:
    """A table that never changes, and shares no memory with what it was made from.

    Attributes:
        ends: For each element, the first ticket after its own.
        digest: What a state stores in place of the weights.
        guide: The owner of every `2**shift`-th ticket. Those between two entries have a few owners
            on average, so a draw costs the same for any number of weights.
    """

    def __init__(self, ends: Positions) -> None:
        self.ends, self.total = ends, int(ends[-1])
        self.digest = xxhash.xxh3_64_hexdigest(ends.astype("<i8", copy=False).data)
        self.shift = _TICKET_BITS - max(len(ends).bit_length() - 4, 1)
        firsts = np.arange((self.total >> self.shift) + 2, dtype=np.int64) << self.shift
        self.guide = ends.searchsorted(firsts, side="right")

    @staticmethod
    def of(weights: Any) -> "Weights":
        """Check a user's weights, and return their table."""
        values = _as_array(weights)
        key = f"{values.dtype.str} {xxhash.xxh3_128_hexdigest(values.view(np.uint8).data)}"
        if (table := _tables.get(key)) is None:
            table = _tables[key] = Weights(_ticket_ends(values))
        return table

    def __len__(self) -> int:
        return len(self.ends)

    def pick(self, words: NDArray[np.uint64]) -> Positions:
        """Return the element that each random word draws."""
        tickets = scaled(words, self.total)
        if len(tickets) <= _FEW:
            return self.ends.searchsorted(tickets, side="right").astype(np.int64, copy=False)
        cells = tickets >> self.shift
        low, high = self.guide.take(cells), self.guide.take(cells + 1)
        owners, places = low.astype(np.int64), np.arange(len(tickets))
        while len(unsettled := np.flatnonzero(low < high)):  # A binary search of all at once.
            low, high, tickets, places = (x.take(unsettled) for x in (low, high, tickets, places))
            middle = (low + high) >> 1
            is_later = self.ends.take(middle) <= tickets
            low, high = np.where(is_later, middle + 1, low), np.where(is_later, high, middle)
            owners[places] = low
        return owners


def _as_array(weights: Any) -> NDArray[Any]:
    given = type(weights).__name__
    if frameworks.is_tensor(weights):
        weights = weights.detach().cpu()
        weights = (weights.double() if weights.is_floating_point() else weights).numpy()
    if np.ma.is_masked(weights):
        raise ValueError("weights has masked entries. Give them a number, as with filled(0)")
    values = np.asarray(weights)
    if values.ndim and values.dtype.kind in "OV":  # Such as fractions, huge integers or bfloat16.
        try:
            values = values.astype(np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"weights must be numbers that a float can hold: {error}") from None
    if not values.ndim or values.dtype.kind not in "biuf":
        given += f" of {values.dtype}" if values.ndim else ""
        raise TypeError(f"weights must be a list, an array or a tensor of numbers, not {given}")
    if values.ndim != 1 or not len(values):
        raise ValueError(
            f"weights needs one number for each element, but has the shape {values.shape}"
        )
    return np.ascontiguousarray(values)


def _ticket_ends(values: NDArray[Any]) -> Positions:
    least, largest = float(values.min()), float(values.max())
    if not (least >= 0 and largest < math.inf):
        index = int(np.argmin((values >= 0) & (values.astype(np.float64) < math.inf)))
        raise ValueError(
            f"weights must be finite and at least 0, but weights[{index}] is {values[index]}"
        )
    if not largest:
        raise ValueError("weights are all 0, so there is nothing to draw")

    def times_power(start: int, exponent: int) -> NDArray[np.float64]:
        part = values[start : start + _CHUNK].astype(np.float64)
        with np.errstate(under="ignore"):  # One factor alone might be too large for a float.
            part *= math.ldexp(1, exponent // 2)
            part *= math.ldexp(1, exponent - exponent // 2)
        return part

    # A sum of floats depends on the order of its additions, so integers give a bound on it.
    starts = range(0, len(values), _CHUNK)
    exponent = _TICKET_BITS - len(values).bit_length() - math.frexp(largest)[1]
    rounded_down = sum(int(times_power(at, exponent).astype(np.int64).sum()) for at in starts)
    exponent += _TICKET_BITS - (rounded_down + len(values)).bit_length()
    ends = np.empty(len(values), np.int64)
    for start in starts:
        ends[start : start + _CHUNK] = np.rint(times_power(start, exponent))
    return np.cumsum(ends, out=ends)
