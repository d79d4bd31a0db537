"""Which positions belong to a part of a split without a key. This is part of the format.

A part keeps its input's order, and any of its positions is found without a list of them. The first
part is divided from the others, so that it does not depend on them, and those are halved until one
is left. Each division deals out every run of 64 positions in proportion, and hashes decide which
positions of the run go to which side.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..engine.blocks import Positions
from ..engine.draws import Key, make_key, words

_RUN = 64
_AT_ONCE = 1024  # The runs of so many positions fit into the CPU's cache.
_TABLE_UP_TO = 1 << 21  # The positions are listed, which changes only the speed.


class _Side(NamedTuple):
    """The `size` positions out of `length` that one side of a halving gets."""

    key: Key
    length: int
    size: int
    is_first: bool

    @property
    def phase(self) -> int:
        """It gives each position the same chance, however the shares of the runs are rounded."""
        phase = self.key[0] % self.length
        return phase if self.is_first else self.length - 1 - phase

    def position(self, index: int) -> int:
        """Do as `positions` does for one index, with less of NumPy's overhead."""
        length, size, phase = self.length, self.size, self.phase
        start = ((index + 1) * length - phase - 1) // size // _RUN * _RUN
        stop = min(start + _RUN, length)
        before, after = (start * size + phase) // length, (stop * size + phase) // length
        order = words(self.key, np.arange(start, stop, dtype=np.uint64)).argsort().tolist()
        chosen = order[: after - before] if self.is_first else order[before - after :]
        return start + int(sorted(chosen)[index - before])

    def positions(self, indices: Positions) -> Positions:
        if len(indices) <= 4:
            return np.array(list(map(self.position, indices.tolist())), np.int64)
        length, size, phase = self.length, self.size, self.phase
        wide: Any = np.int64 if length < 1 << 31 else object  # Products reach length squared.
        slots = ((indices.astype(wide) + 1) * length - phase - 1) // size
        starts, run = np.unique(slots.astype(np.int64) // _RUN * _RUN, return_inverse=True)
        sizes = np.minimum(length - starts, _RUN)
        before = ((starts.astype(wide) * size + phase) // length).astype(np.int64)
        counts = (((starts + sizes).astype(wide) * size + phase) // length).astype(
            np.int64
        ) - before

        offsets = np.arange(_RUN, dtype=np.uint64)
        hashes = words(self.key, starts.astype(np.uint64)[:, None] + offsets)
        hashes = hashes if self.is_first else ~hashes  # The second side takes the highest.
        is_inside = offsets < sizes.astype(np.uint64)[:, None]
        hashes[~is_inside] = np.iinfo(np.uint64).max
        limits = np.sort(hashes)[np.arange(len(starts)), counts - 1]
        chosen = np.flatnonzero((hashes <= limits[:, None]) & is_inside) % _RUN
        return np.asarray(
            starts[run] + chosen[(np.cumsum(counts) - counts - before)[run] + indices]
        )


class PartOrder:
    """Gives the input's position for each position of a part, in ascending order."""

    def __init__(self, seed: int, edges: list[int], number: int) -> None:
        self.length, self.input_length = edges[number + 1] - edges[number], edges[-1]
        sides, low, high = [], 0, len(edges) - 1
        while high - low > 1:
            middle, length = (low + high) // 2 if low else 1, edges[high] - edges[low]
            key, is_first = make_key("split", seed, length, low, middle), number < middle
            low, high = (low, middle) if is_first else (middle, high)
            sides.append(_Side(key, length, edges[high] - edges[low], is_first))
        self.sides = tuple(reversed(sides))
        self.start, self.last, self.window = 0, 0, np.empty(0, np.int64)

    def __getitem__(self, indices: Positions) -> Positions:
        if not len(indices):
            return indices
        if self.input_length <= _TABLE_UP_TO:
            if not len(self.window):
                self.window = _table(self.sides, self.length)
            return np.asarray(self.window[indices])
        first, last = int(indices.min()), int(indices.max())
        step, self.last = first - self.last, last
        if first < self.start or last >= self.start + len(self.window):
            # A window pays only for a reader that moves forward.
            if last - first >= _AT_ONCE or not 0 <= step < _AT_ONCE // 8:
                return _look_up(self.sides, indices)
            window = np.arange(first, min(first + 4 * _AT_ONCE, self.length))
            self.start, self.window = first, _look_up(self.sides, window)
        return np.asarray(self.window[indices - self.start])

    def count_before(self, positions: Positions) -> Positions:
        """Return how many of the part's elements lie before each of the input's positions."""
        low, high = np.zeros_like(positions), np.full_like(positions, self.length)
        while len(at := np.flatnonzero(low < high)):
            middle = low[at] + (high[at] - low[at]) // 2
            is_before = self[middle] < positions[at]
            low[at[is_before]], high[at[~is_before]] = middle[is_before] + 1, middle[~is_before]
        return low


def _look_up(sides: tuple[_Side, ...], indices: Positions) -> Positions:
    for side in sides:
        starts = range(0, len(indices), _AT_ONCE)
        indices = np.concatenate([side.positions(indices[i : i + _AT_ONCE]) for i in starts])
    return indices


@functools.lru_cache(4)  # All lanes and epochs share it.
def _table(sides: tuple[_Side, ...], length: int) -> Positions:
    return _look_up(sides, np.arange(length))
