"""The choice of the next source in a mix whose weights are shares of a summed size."""

import math
from collections.abc import Callable
from typing import Any


class Balance:
    """Weighted fair queueing, which keeps each source within a few elements of its share.

    Each source has a clock, which an element moves on by its size over the source's weight. The
    source that is due first goes next. It is due at its clock, give or take a random half of its
    last step, so that the order has no fixed period, which could leave a `shard` with one source.
    """

    def __init__(self, weights: Any = (), clocks: Any = (), due: Any = ()) -> None:
        self.weights: dict[str, float] = dict(weights)
        self.clocks: dict[str, float] = dict(clocks)
        self.due: dict[str, float] = dict(due)

    def next_source(self) -> str:
        return min(self.due, key=self.due.__getitem__)

    def charge(self, name: str, size: float, fraction: float) -> None:
        step = size / self.weights[name]
        self.clocks[name] = clock = self.clocks[name] + step
        self.due[name] = clock + (fraction - 0.5) * step

    def set_weights(self, weights: dict[str, float], draw: Callable[[], float]) -> None:
        """Go on with these sources. Each stays as far ahead of its share, or behind, as it is."""
        old, clocks, due = self.weights, {}, {}
        if weights == old:
            return
        total = math.fsum(old.values()) or 1
        now = math.fsum(self.clocks[name] * weight for name, weight in old.items()) / total
        for name, weight in weights.items():
            if name in old:
                clocks[name] = (self.clocks[name] - now) * old[name] / weight
                due[name] = (self.due[name] - now) * old[name] / weight
            else:
                clocks[name], due[name] = 0.0, -draw()
        self.weights, self.clocks, self.due = weights, clocks, due

    def save(self) -> dict[str, Any]:
        return {"weights": self.weights, "clocks": self.clocks.copy(), "due": self.due.copy()}
