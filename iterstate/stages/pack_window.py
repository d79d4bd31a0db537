"""The sequences that a `pack` with a lookahead chooses from, and the rule by which it chooses."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any


class Window:
    """Waiting sequences, found by age or by size. The choices depend only on what it holds.

    For snapshots it also lists what has arrived and what has been taken. Those lists are only
    appended to, or replaced, so a snapshot is the lists and their lengths.
    """

    def __init__(self) -> None:
        self.held: OrderedDict[int, tuple[int, Any]] = OrderedDict()  # With sizes, by number.
        self.numbers: dict[int, deque[int]] = {}  # For each size, the oldest first.
        self.sizes: list[int] = []  # The keys of `numbers`, ascending.
        self.added = 0
        self.arrived: list[tuple[int, Any]] = []
        self.taken: list[int] = []

    def add(self, size: int, sequence: Any) -> None:
        self.added = number = self.added + 1
        self.held[number] = size, sequence
        self.arrived.append((number, sequence))
        if size not in self.numbers:
            self.numbers[size] = deque()
            insort(self.sizes, size)
        self.numbers[size].append(number)

    def take(self, size: int) -> Any:
        """Remove and return the oldest sequence of this size."""
        number = self.numbers[size].popleft()
        if not self.numbers[size]:
            del self.numbers[size], self.sizes[bisect_left(self.sizes, size)]
        _, sequence = self.held.pop(number)
        self.taken.append(number)
        if len(self.taken) > len(self.held):  # This bounds the memory, at a constant mean cost.
            self.arrived, self.taken = [(n, kept) for n, (_, kept) in self.held.items()], []
        return sequence

    def oldest_size(self) -> int:
        """Return the size of the sequence that has waited longest, or 0 if there is none."""
        return next(iter(self.held.values()))[0] if self.held else 0

    def best_size(self, free: int, slack: int) -> int:
        """Return the size to put into `free` places next, or 0 if none fits.

        It is the largest that fits. But if that leaves more than `slack` places, and two sequences
        together leave none, it is the larger of those two.
        """
        sizes, numbers = self.sizes, self.numbers
        if not (fitting := bisect_right(sizes, free)):
            return 0
        if free - (largest := sizes[fitting - 1]) <= slack:
            return largest
        for index in reversed(range(bisect_left(sizes, free / 2), fitting)):
            size = sizes[index]
            if free - size in numbers and (2 * size != free or len(numbers[size]) > 1):
                return size
        return largest

    def snapshot(self) -> Callable[[], Any]:
        """Return a function that gives the present sequences, the oldest first."""
        arrived, taken = self.arrived, self.taken
        arrived_count, taken_count = len(arrived), len(taken)

        def state() -> Any:
            gone = set(taken[:taken_count])
            return {"held": [kept for n, kept in arrived[:arrived_count] if n not in gone]}

        return state
