"""The choice of the next source in a mix whose weights are shares of a summed size."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any


class Balance:
    """Weighted fair queueing, which keeps each source within about one element of its share.

    Each source has a clock, which an element moves on by its size over the source's weight. The
    element is due at a random fraction of that step, and the one that is due first goes next. So by
    any time on the clocks, a source has given its share on average, however large its elements are.
    Nor has the order a fixed period, which could leave a `shard` with one source.
    """

    def __init__(self, weights: Any = (), clocks: Any = (), fractions: Any = ()) -> None:
        self.weights: dict[str, float] = dict(weights)
        self.clocks: dict[str, float] = dict(clocks)
        self.fractions: dict[str, float] = dict(fractions)
        self.queue: list[tuple[float, str]] = []  # A heap of the sources by when they are due.
        self.unqueued = list(self.weights)

    def next_source(self, size_of_next: Callable[[str], float]) -> str:
        for name in self.unqueued:
            step = size_of_next(name) / self.weights[name]
            heappush(self.queue, (self.clocks[name] + self.fractions[name] * step, name))
        _, name = heappop(self.queue)
        self.unqueued = [name]
        return name

    def charge(self, name: str, size: float, next_fraction: float) -> None:
        self.clocks[name] += size / self.weights[name]
        self.fractions[name] = next_fraction

    def set_weights(self, weights: dict[str, float], draw: Callable[[], float]) -> None:
        """Go on with these sources. Each stays as far ahead of its share, or behind, as it is."""
        old, clocks, fractions = self.weights, {}, {}
        if weights == old:
            return
        total = math.fsum(old.values()) or 1
        now = math.fsum(self.clocks[name] * weight for name, weight in old.items()) / total
        for name, weight in weights.items():
            if name in old:
                clocks[name] = (self.clocks[name] - now) * old[name] / weight
                fractions[name] = self.fractions[name]
            else:
                clocks[name], fractions[name] = 0.0, draw()
        self.weights, self.clocks, self.fractions = weights, clocks, fractions
        self.queue, self.unqueued = [], list(weights)

    def save(self) -> dict[str, Any]:
        clocks, fractions = self.clocks.copy(), self.fractions.copy()
        return {"weights": self.weights, "clocks": clocks, "fractions": fractions}
