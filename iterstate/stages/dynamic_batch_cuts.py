"""Which elements `dynamic_batch` puts together, and in what order the batches come.

All of this is frozen, as a seed keeps its order. It uses only stable sorts, integers, and single
IEEE operations. `sum` is not used on floats, as its rounding differs between versions of Python.
"""

import heapq
import math
from bisect import bisect_left
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from ..engine import draws

FULL = 1 << 62  # Parts of a batch are counted in units of 1 / FULL, so that they add up exactly.
_BISECTIONS = 30


class Entry(NamedTuple):
    """An element that is held. Entries sort by size, and then by age."""

    size: float
    number: int  # It rises in the order of arrival.
    capacity: int  # How many elements a batch may have if this is its largest.
    element: Any


Group: TypeAlias = list[Entry]  # The entries of one batch, the smallest first.

by_age = attrgetter("number")


def capacity(size: float, budget: float, max_count: int) -> int:
    """Return how many elements of `size` fit in a batch."""
    if max_count * size <= budget:
        return max_count
    count = int(budget / size)
    return count - (count * size > budget)


def cost(group: Group) -> float:
    return len(group) * group[-1].size


def around_oldest(window: list[Entry], count: int) -> tuple[list[Group], list[Entry]]:
    """Cut `count` batches out of a window that is in the order of age. Return them, and the rest.

    Each has the oldest entry that is left, so nothing waits for long. That also keeps the padding
    low, as the sizes that have waited longest have gathered the most neighbors.
    """
    ranked, groups, taken = sorted(window), list[Group](), set[int]()
    for oldest in window:
        if len(groups) == count:
            break
        if oldest.number not in taken:
            part = _tightest_around(ranked, bisect_left(ranked, oldest[:2]))
            groups.append(ranked[part])
            taken.update(map(by_age, ranked[part]))
            del ranked[part]
    return groups, [entry for entry in window if entry.number not in taken]


def _tightest_around(ranked: list[Entry], index: int) -> slice:
    """Return the full batch of neighbors that has the entry at `index`, and the least padding."""
    reach = ranked[index].capacity
    near = ranked[(offset := max(0, index + 1 - reach)) : index + reach]
    totals = [0.0, *accumulate([entry.size for entry in near])]
    index -= offset
    best, least = (0, 0), math.inf
    for stop, largest in enumerate(near[index:], index + 1):
        if (start := max(0, stop - largest.capacity)) > index:
            break
        padding = (stop - start) * largest.size - (totals[stop] - totals[start])
        if padding < least or not start:  # If it starts at 0, the one before it was not full.
            best, least = (start, stop), padding
    return slice(best[0] + offset, best[1] + offset)


def fewest_batches(window: list[Entry], budget: float) -> int:
    return len(_from_largest(sorted(window), budget))


def evenly(window: list[Entry], count: int, budget: float) -> list[Group]:
    """Cut all of a window into `count` batches, which is from `fewest_batches` to one an entry.

    It takes the lowest budget that needs no more batches, and then halves the costliest ones.
    """
    ranked, low, high = sorted(window), 0.0, budget
    for _ in range(_BISECTIONS):
        middle = low + (high - low) / 2
        low, high = (low, middle) if len(_from_largest(ranked, middle)) <= count else (middle, high)

    def costliest_first(group: Group) -> tuple[bool, float, int, Group]:
        return len(group) == 1, -cost(group), -len(group), group

    heap = sorted(costliest_first(ranked[part]) for part in _from_largest(ranked, high))
    while len(heap) < count:
        group = heapq.heappop(heap)[-1]
        half = (len(group) + 1) // 2
        heapq.heappush(heap, costliest_first(group[:half]))
        heapq.heappush(heap, costliest_first(group[half:]))
    return [item[-1] for item in heap]


def _from_largest(ranked: list[Entry], budget: float) -> list[slice]:
    """Fill one batch after another, the largest entries first. One over `budget` stays alone."""
    parts, stop = [], len(ranked)
    while stop:
        largest = ranked[stop - 1]
        start = max(0, stop - max(1, capacity(largest.size, budget, largest.capacity)))
        parts.append(slice(start, stop))
        stop = start
    return parts


def in_runs(groups: list[Group], length: int, key: draws.Key, position: int) -> list[Group]:
    """Order batches in runs of like cost. The runs are shuffled, and so is each one within.

    A run that is short of `length` comes first, as it completes one that has begun.
    """
    groups = sorted(groups, key=lambda group: (cost(group), group[0].number))
    count, short = len(groups), len(groups) % length
    words = draws.words(key, range(2 * position, 2 * (position + count))).tolist()

    def place(index: int) -> tuple[int, int]:
        run = -1 if index < short else words[count + (index - short) // length]
        return run, words[index]

    return [groups[index] for index in sorted(range(count), key=place)]
