"""Telling a source which of its elements will be read next, so that it can fetch them together."""

import functools
import math
import os
from collections import deque

import numpy as np

from .blocks import Offsets, Pattern, Positions, pattern_of
from .node import Node

_BOUND_VARIABLE = "ITERSTATE_READ_AHEAD_MIB"
_MIN_GROUP_BYTES, _MIN_GROUP = 1 << 20, 8
_MAX_GROUPS = 256


def read_ahead_bytes() -> int:
    """Return the bound on the bytes that all readers of this process fetch ahead and hold."""
    return _parse_bound(os.environ.get(_BOUND_VARIABLE) or "256")


@functools.lru_cache(1)
def _parse_bound(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{_BOUND_VARIABLE} must be a whole number of MiB, not {text!r}")
    return int(text) << 20


class Forecast:
    """Announces the next positions of a stage that is read in order, through its `expect`.

    They go in groups of about `size`. The stage's `group_end` says where each one ends. A shard
    downstream wants only some positions, and shows which by the pattern of its offsets, or by
    `Context.dealt`.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        lanes = math.prod(node.context.lane_counts)
        group_bytes = max(read_ahead_bytes() // (4 * lanes), _MIN_GROUP_BYTES)
        self.size = max(int(group_bytes / node.recipe.element_bytes), _MIN_GROUP)
        self.groups: deque[tuple[int, int]] = deque()  # The end of each, and its count.
        self.announced_until = self.group_end = 0
        self.pattern: Pattern | None = None

    def update(self, start: int, offsets: Offsets | None = None) -> None:
        """Take note of a read at `start`, of the elements at `offsets` or of all."""
        first = start + offsets[0] if offsets else start
        if self.pattern and not self.pattern.has(first):
            self.groups.clear()
        elif first < self.group_end:
            return
        pattern = pattern_of(offsets) if offsets else None
        self.pattern = pattern and pattern.shifted(start)
        groups, length = self.groups, self.node.recipe.length
        while groups and groups[0][0] <= first:
            groups.popleft()
        if not groups:
            self.announced_until = first
        ahead = sum(count for _, count in groups) - (groups[0][1] if groups else 0)
        while self.announced_until < length and ahead < 2 * self.size and len(groups) < _MAX_GROUPS:
            positions = self.next_group(first)
            ahead += len(positions) * bool(groups)
            groups.append((self.announced_until, len(positions)))
            self.node.expect(positions)
        self.group_end = groups[0][0] if groups else length

    def next_group(self, first: int) -> Positions:
        """Return the next positions to announce. `first` is the one that is being read."""
        stage, start, length = self.node.stage, self.announced_until, self.node.recipe.length
        if dealt := self.node.context.dealt:
            blocks = stage.blocks(dealt[0])
            ours, number = blocks.numbers(np.array([first, start])).tolist()
            number = min(number + (ours - number) % dealt[1], blocks.count)
            begin, stop = blocks.starts(np.array([number, min(number + 1, blocks.count)])).tolist()
            self.announced_until = stop
            return np.arange(max(begin, start), stop)
        if not self.pattern:
            self.announced_until = min(stage.group_end(start, self.size), length)
            return np.arange(start, self.announced_until)
        origin, width, period = self.pattern
        stop = self.announced_until = min(
            stage.group_end(start, self.size * period // width), length
        )
        runs = np.arange(start - (start - origin) % period, stop, period)
        counts = np.maximum(np.minimum(runs + width, stop) - np.maximum(runs, start), 0)
        shifts = np.maximum(runs, start) - (np.cumsum(counts) - counts)
        return np.asarray(np.arange(counts.sum()) + np.repeat(shifts, counts))
