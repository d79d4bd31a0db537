"""When each record came, from an even sample of the deliveries."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...engine.blocks import Positions
from .numbering import LATER_PASS, PIECE, SHIFT, Numbering

Floats: TypeAlias = NDArray[np.float64]

KEPT_ORDER = 0.95  # Above this correlation, records come almost in their stored order.
_MOST_POINTS = 1 << 16
_TELLING, _MOST_AT_ONCE = 8, 1.5  # Points for each file, and files that are read at a time.
_GOLDEN = np.uint32(0x9E3779B9)  # Its multiples are spread evenly, and fall in with no cycle.


class Sample:
    """Some of the ids that came, with their times in steps. It is thinned out as it grows."""

    def __init__(self) -> None:
        self.count, self.bound = 0, 2**32 - 1
        self.keys = np.empty(0, np.uint32)
        self.ids: Positions = np.empty(0, np.int64)
        self.times: Floats = np.empty(0)

    def add(self, ids: Positions, time_of: Callable[[Positions], Floats]) -> None:
        """`time_of` gives the times for some indices into `ids`."""
        keys = (np.arange(len(ids), dtype=np.uint32) + np.uint32(self.count % 2**32)) * _GOLDEN
        self.count += len(ids)
        while (keys <= self.bound).sum() + (self.keys <= self.bound).sum() > _MOST_POINTS:
            self.bound //= 2
        old, new = self.keys <= self.bound, np.flatnonzero(keys <= self.bound)
        self.keys = np.concatenate([self.keys[old], keys[new]])
        self.ids = np.concatenate([self.ids[old], ids[new]])
        self.times = np.concatenate([self.times[old], time_of(new)])


class Points(NamedTuple):
    """Deliveries, each with the index of its record set, its number there, and its time."""

    sets: Positions
    numbers: Positions
    times: Floats
    is_first_pass: NDArray[np.bool_]

    @classmethod
    def of(cls, sample: Sample, numbering: Numbering) -> "Points":
        is_whole = sample.ids & PIECE == 0
        ids, times = sample.ids[is_whole], sample.times[is_whole]
        return cls(*numbering.locate(ids >> SHIFT), times, ids & LATER_PASS == 0)

    def where(self, is_kept: Any) -> "Points":
        return Points(*(column[is_kept] for column in self))

    def come_file_by_file(self) -> bool:
        """Return whether there are several files, and fewer than two of them are read at a time."""
        _, groups, sizes = np.unique(self.sets, return_inverse=True, return_counts=True)
        if len(sizes) < 2 or sizes.mean() < _TELLING:
            return False
        within = self.times - (np.bincount(groups, self.times) / sizes)[groups]
        return bool(len(sizes) * within.std() < _MOST_AT_ONCE * self.times.std())

    def correlation(self) -> float | None:
        """Return the mean over the files of the correlation between a record's number and time."""
        sets, numbers, times, _ = self.where(self.is_first_pass)
        _, groups, sizes = np.unique(sets, return_inverse=True, return_counts=True)
        x, y = (v - (np.bincount(groups, v) / sizes)[groups] for v in (numbers * 1.0, times))
        spread = np.sqrt(np.bincount(groups, x * x) * np.bincount(groups, y * y))
        if not (is_known := spread > 0).any():
            return None
        each = np.bincount(groups, x * y)[is_known] / spread[is_known]
        return float(np.clip(np.average(each, weights=sizes[is_known] - 1), -1, 1))
