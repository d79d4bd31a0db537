"""A mix whose weights are shares of a summed size, such as tokens: `mix(..., size=)`."""

import math
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import islice
from typing import Any, NamedTuple

from .. import args
from ..engine import Node, Plan, RestoreRules, SavedStage, Snapshot
from ..engine.blocks import Block
from ..engine.draws import Draws
from ..errors import quoted
from .measure import Measure
from .mix import ScheduledMix

_MAX_EMPTY_ELEMENTS = 10_000


class _Ahead(NamedTuple):
    """What a source gives next: an element, an error, or with neither, its end."""

    before: Snapshot
    block: Block
    size: float = 0
    error: Exception | None = None


class SizedMix(ScheduledMix):
    """Weighs the summed size of the elements, and keeps that sum for each source.

    It reads one element ahead in each source in use, as an element's turn depends on its size. The
    state has the source as it was before that, so a restore reads the element again.
    """

    def __init__(self, upstream: dict[str, Node], is_weighted: bool) -> None:
        super().__init__(upstream, is_weighted)
        size, self.balance = self.node.recipe.plan.options["size"], Balance()
        self.measures = {name: Measure("size", size, quoted(name)) for name in upstream}
        self.draws = Draws(self.key)
        self.given: float = 0
        self.sizes: dict[str, float] = dict.fromkeys(upstream, 0)
        self.empty_in_a_row = 0
        self.ahead: dict[str, _Ahead] = {}

    def next_draw(self) -> float:
        self.drawn += 1
        return float(self.draws.take(self.drawn - 1, 1)[0])

    def generate(self) -> Iterator[Any]:
        position = self.node.position
        while True:
            if self.given >= self.until:
                self.follow_schedule(self.given)
                weights = {name: self.weights[name] for name in self.live}
                self.balance.set_weights(weights, self.next_draw)
            if not self.live:
                return
            name = self.balance.next_source(self.size_of_next)
            _, block, size, error = self.ahead.pop(name)
            if error is not None:
                raise self.node.annotate(error, position)
            if block:
                self.node.call(position, self.count, name, size)
                position += 1
                yield block[0]
            else:
                self.end_source(name)
                self.until = 0

    def size_of_next(self, name: str) -> float:
        if name not in self.ahead:
            before = self.upstream[name].snapshot()
            try:
                block = [*islice(self.sources[name], 1)]
                ahead = _Ahead(before, block, self.measures[name](block[0]) if block else 0)
            except Exception as error:
                # With size 0 it is due no later than the element, so a retry keeps the order.
                ahead = _Ahead(before, [], error=error)
            self.ahead[name] = ahead
        return self.ahead[name].size

    def count(self, name: str, size: float) -> None:
        self.empty_in_a_row = 0 if size else self.empty_in_a_row + 1
        if self.empty_in_a_row >= _MAX_EMPTY_ELEMENTS and self.upstream[name].recipe.endless:
            raise ValueError(
                f"{_MAX_EMPTY_ELEMENTS} elements in a row had size 0, so the endless source "
                f"{quoted(name)} may never get to its share. Filter them out, or give them a size"
            )
        self.given += size
        self.sizes[name] += size
        self.balance.charge(name, size, self.next_draw())

    def save(self) -> Any:
        counts = {"given": self.given, "sizes": self.sizes.copy(), "balance": self.balance.save()}
        return super().save() | counts

    @classmethod
    def plan(cls, _: None, *arguments: Any, size: Any = None) -> Plan:
        plan = super().plan(None, *arguments)
        settings = {**plan.settings, "size": True}
        options = {"size": args.function("size", size), **plan.options}
        return plan._replace(settings=settings, options=options, stage=cls, passes_holes=False)

    def save_upstream(self) -> list[Snapshot]:
        ahead, sources = self.ahead, self.upstream.items()
        before = [ahead[name].before if name in ahead else one.snapshot() for name, one in sources]
        return [*before, *self.dropped.values()]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules)
        if saved.settings.get("size"):
            self.given, self.balance = saved.state["given"], Balance(**saved.state["balance"])
            self.sizes |= saved.state["sizes"]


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
