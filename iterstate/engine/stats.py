"""The elements and the time of each stage, summed over its lanes, passes and workers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from operator import length_hint, sub
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .blocks import LazyBlock
from .clock import Clock
from .counts import COUNTERS, Counts

if TYPE_CHECKING:
    from .node import Node

# Where a stage stands: for each stage from the last one to it, the key under which that is read,
# and its kind. The key of a lone input is None, and the kind is empty if the plan is `implicit`.
Path: TypeAlias = tuple[tuple[str | None, str], ...]


class Figures(NamedTuple):
    elements: int = 0
    seconds: float = 0.0  # On the thread that reads the stage.
    worker_seconds: float = 0.0  # In the stage's own workers.
    waited: float = 0.0  # For those, or for an upstream that runs elsewhere.

    def minus(self, other: Figures) -> Figures:
        return Figures(*map(sub, self, other))

    def at_least(self, other: Figures) -> Figures:
        highest: Iterable[Any] = map(max, self, other)
        return Figures(*highest)


class Row:
    """The running totals of one stage. Its open nodes have more elements to add."""

    __slots__ = Figures._fields

    def __init__(self) -> None:
        self.elements = 0
        self.seconds = self.worker_seconds = self.waited = 0.0


class Stats:
    """The rows of one iterator, or of one pipeline in a worker.

    It takes no lock. Writers order their steps so that a reader on another thread may find too
    little but never too much, and `figures` keeps the highest that it has found.
    """

    def __init__(self) -> None:
        self.rows: dict[Path, Row] = {}
        self.nodes: set[Node] = set()  # The open ones.
        self.highest: dict[Path, Figures] = {}
        self.is_paused = False

    def row(self, path: Path) -> Row:
        return self.rows.get(path) or self.rows.setdefault(path, Row())

    def figures(self) -> dict[Path, Figures]:
        was_paused, found = self.is_paused, self.measure()
        if not was_paused and not self.is_paused:
            known = self.highest
            self.highest = {p: f.at_least(known.get(p, f)) for p, f in found.items()}
        return self.highest

    def measure(self) -> dict[Path, Figures]:
        rows = self.rows.copy()
        elements = {row: row.elements for row in rows.values()}
        for node in self.nodes.copy():
            if (meter := node.meter).row in elements and meter.counts:
                elements[meter.row] += meter.elements(node)
        return {
            path: Figures(elements[row], row.seconds, row.worker_seconds, row.waited)
            for path, row in rows.items()
        }

    def add(self, figures: dict[Path, Figures], below: Path = ()) -> None:
        for path, more in figures.items():
            row = self.row(below + path)
            row.elements += more.elements
            row.seconds += more.seconds
            row.worker_seconds += more.worker_seconds
            row.waited += more.waited

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what a restore reads again."""
        before, self.is_paused = self.figures(), True
        try:
            yield
        finally:
            self.add({p: before.get(p, Figures()).minus(f) for p, f in self.measure().items()})
            self.is_paused = False

    def report(self, counts: Counts) -> list[dict[str, Any]]:
        """Return what `Iterator.stats` does."""
        figures, report = self.figures(), list[dict[str, Any]]()
        seconds = {path: own.seconds + own.worker_seconds for path, own in figures.items()}
        for path in upstream_first(figures):
            if not (kind := path[-1][1]):
                seconds[path[:-1]] += seconds[path]
                continue
            row = {"stage": kind, "elements": figures[path].elements, "seconds": seconds[path]}
            if kind in COUNTERS and COUNTERS[kind].has_sources:
                row["sources"] = counts.get(tuple(k for k, _ in path if k is not None), {})
            report.append(row)
        return report


def upstream_first(paths: Iterable[Path]) -> list[Path]:
    """Put each stage after its inputs. The paths come in the order in which they were made."""
    number = {path: i for i, path in enumerate(paths)}
    return sorted(number, key=lambda p: [number[p[: i + 1]] for i in range(len(p))] + [sys.maxsize])


class Meter:
    """Measures one node."""

    unread: Iterator[Any] = iter(())  # Its length is what `read_available` has not yet given.
    is_steady = True  # It is False while the terms of `elements` are changed together.

    def __init__(self, stats: Stats, clock: Clock | None, path: Path, counts: bool = True) -> None:
        self.stats, self.path, self.row = stats, path, stats.row(path)
        self.clock, self.owns_clock = clock or Clock(), clock is None
        self.counts = counts  # If not, the node works for its reader, whose row it shares.
        self.offset = 0  # By how much the node's elements exceed its position.

    def elements(self, node: Node) -> int:
        """Return how many the node has made."""
        return self.offset + node.position - length_hint(self.unread) if self.is_steady else 0

    def open(self, node: Node) -> None:
        self.stats.nodes.add(node)
        self.clock.nodes.add(node)

    def close(self, node: Node) -> None:
        if node in self.stats.nodes:
            self.stats.nodes.discard(node)
            self.clock.nodes.discard(node)
            self.row.elements += self.counts and self.elements(node)
            self.unread = Meter.unread
            if self.owns_clock:
                self.clock.estimate()

    def move(self, node: Node, by: int, made: int = 0, unread: Iterator[Any] = unread) -> None:
        """Move the node on, past `made` elements of its own, of which `unread` are yet to come."""
        self.is_steady = False
        node.position += by
        self.offset += made - by
        self.unread, self.is_steady = unread, True

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Leave time that is spent waiting for a thread or a worker out of the stage's own."""
        running, start = self.clock.switch(None), perf_counter()
        try:
            yield
        finally:
            self.row.waited += perf_counter() - start
            self.clock.switch(running)

    def timed_block(self, block: LazyBlock) -> LazyBlock:
        """Charge this stage for making the elements, unless the block is from further upstream."""
        if type(block.make) is _Timed:
            return block
        return LazyBlock(
            block.items, _Timed(self, block.make), block.stack and _Timed(self, block.stack)
        )

    def counted(self, node: Node, elements: Iterable[Any]) -> tuple[Iterable[Any], Any]:
        """Return the `items` and `make` of an available block that counts what is taken of it."""
        if type(elements) is list:
            self.move(node, len(elements), len(elements), unread := iter(elements))
            return elements, lambda _: unread
        # `compress` counts the elements as they go by, at the speed of C.
        start, counter, rest = node.position, iter(range(1, _MANY + 1)), iter(elements)
        self.move(node, 0, _MANY, counter)

        def finish() -> Iterator[Any]:
            self.move(node, count := _MANY - length_hint(counter), count - _MANY)
            yield from ()

        rest = chain(self.while_timing(rest, start), rest) if self.clock.is_on else rest
        return chain(compress(rest, counter), finish()), iter

    def while_timing(self, elements: Iterator[Any], position: int | None = None) -> Iterator[Any]:
        """Give elements until the clock is turned off. With a `position`, it may do the ticking."""
        clock = self.clock
        while clock.is_on:
            running = clock.switch(self.row)
            try:
                element = next(elements, _END)
            finally:
                clock.switch(running)
            if element is _END:
                return
            yield element
            if self.owns_clock and position is not None:
                clock.tick(position := position + 1)


class _Timed:
    """The `make` or `stack` of a lazy block."""

    __slots__ = ("function", "meter")

    def __init__(self, meter: Meter, function: Callable[[Any], Any]) -> None:
        self.meter, self.function = meter, function

    def __call__(self, items: Any) -> Any:
        meter = self.meter
        running = meter.clock.switch(meter.row)
        try:
            made = self.function(items)
        finally:
            meter.clock.switch(running)
        return chain(meter.while_timing(made), made) if hasattr(made, "__next__") else made


_MANY = 1 << 29  # More than a block has, and within the range of Python's quickest integers.
_END: Any = object()
