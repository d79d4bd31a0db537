"""Counts and times one node, for its stage's row of the stats."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from operator import length_hint
from typing import Any

from ..blocks import LazyBlock
from ..context import RunningStage
from ..recipe import Recipe
from .clock import Clock
from .counts import LANE
from .table import Details, Failure, Path, Stats

_MANY = 1 << 29  # More than a block has, and within the range of Python's quickest integers.
_MOST_FAILURES = 1000
_END: Any = object()


class Meter:
    """Measures one node. Its count follows from the node's position, so a read pays nothing."""

    unread: Iterator[Any] = iter(())  # Its length is what `read_available` has not yet given.
    node: RunningStage | None = None  # It is None once the node is closed.
    is_steady = True  # It is False while the terms of `elements` are changed together.

    def __init__(self, stats: Stats, clock: Clock | None, path: Path, counts: bool = True) -> None:
        self.stats, self.path, self.row = stats, path, stats.row(path)
        self.clock, self.owns_clock = clock or Clock(), clock is None
        self.counts = counts  # If not, the node works for its reader, whose row it shares.
        self.offset = 0  # By how much the node's elements exceed its position.

    @classmethod
    def for_last(cls, recipe: Recipe, stats: Stats) -> Meter:
        """Return the meter for the last stage of a pipeline."""
        return cls(stats, None, ((None, recipe.kind),))

    def for_input(self, own: Recipe, recipe: Recipe, key: Any, is_helper: bool = False) -> Meter:
        """Return the meter of an input. All lanes share their rows, and so do all passes."""
        if is_helper or not own.inputs:  # It is no stage of the user's.
            return Meter(self.stats, self.clock, self.path, counts=False)
        key = LANE if own.role.has_lanes else None if key is None else str(key)
        runs_elsewhere = own.plan.speed_only and own.plan.reads_ahead
        path = (*self.path, (key, "" if recipe.plan.implicit else recipe.kind))
        return Meter(self.stats, None if runs_elsewhere else self.clock, path)

    def elements(self) -> int:
        """Return how many the node has made, until it is closed."""
        if (node := self.node) and self.counts and self.is_steady:
            return self.offset + node.position - length_hint(self.unread)
        return 0

    def open(self, recipe: Recipe) -> None:
        if self.counts and self.path not in self.stats.details:
            self.stats.details[self.path] = Details.of(recipe)
        self.stats.gauges.add(self)

    def close(self) -> None:
        if self.node:
            self.stats.gauges.discard(self)
            made = self.elements()
            self.row.elements += made  # With no call in it, so that no other thread comes between.
            self.node, self.unread = None, Meter.unread
            if self.owns_clock:
                self.clock.estimate()

    def count_failure(self, failed: Any, has_given: bool) -> None:
        """Count a skipped element. `has_given` is whether this copy of the stage has given any."""
        row, node = self.row, self.node
        row.skipped += 1
        row.has_given |= has_given
        if row.has_given or node is None:
            return
        context, error = node.context, failed.error
        if row.failure is None:
            # Its frames lead to the iterator, which could then never be freed.
            if error.__traceback__:
                error.add_note("".join(traceback.format_exception(error)).rstrip())
            error.__traceback__ = error.__cause__ = error.__context__ = None
            error.add_note(
                'on_error="skip" does not skip this, the first failure, because the stage has '
                "failed on every element so far. Check its function or its files"
            )
            has_copies = any(context.passes[1:]) or context.opened_as or context.lane_counts
            row.failure = Failure(failed, not has_copies)
        # A later pass may run in a process that has not seen the first. If it can end, wait for it.
        if row.skipped >= _MOST_FAILURES and (node.recipe.endless or not any(context.passes)):
            self.stats.raise_if_all_failed(self.path, exactly=True)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Leave time that is spent waiting for a thread or a worker out of the stage's own."""
        clock = self.clock
        running, start = clock.switch(None), clock.switched_at
        try:
            yield
        finally:
            clock.switch(running)
            clock.leave_out(clock.switched_at - start)

    def timed_block(self, block: LazyBlock) -> LazyBlock:
        """Charge this stage for making the elements, unless the block is from further upstream."""
        if type(block.make) is _Timed:
            return block
        stack = block.stack and _Timed(self, block.stack)
        return LazyBlock(block.items, _Timed(self, block.make), stack, None, block.detach)

    def counted(self, node: RunningStage, elements: Iterable[Any]) -> tuple[Iterable[Any], Any]:
        """Return the `items` and `make` of an available block that counts what is taken of it."""
        if type(elements) is list:
            node.move(len(elements), len(elements), unread := iter(elements))
            return elements, lambda _: unread
        # `compress` counts the elements as they go by, at the speed of C.
        start, counter, rest = node.position, iter(range(1, _MANY + 1)), iter(elements)
        node.move(0, _MANY, counter)

        def finish() -> Iterator[Any]:
            node.move(count := _MANY - length_hint(counter), count - _MANY)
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
