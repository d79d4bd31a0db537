"""The elements that a function accepts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from functools import partial
from typing import Any

from .. import args
from ..engine import Node, Plan, Recipe, Role, Stage
from ..engine.blocks import Block, LazyBlock
from ..engine.watch import FOR_FILTERS, watch_for


class Filter(Stage):
    # If a reader sets this, `read` adds the positions that it drops.
    dropped: list[int] | None = None

    def __init__(self, upstream: Node, fn: Callable[[Any], object]) -> None:
        self.upstream, self.fn = upstream, fn
        self.watch = watch_for(self.node.context, fn, "the function of a filter", FOR_FILTERS)

    def read(self, n: int) -> Block:
        kept: list[Any] = []
        fn, upstream = self.watch.around(self.fn), self.upstream
        while len(kept) < n and not upstream.ended:
            position, block = upstream.position, upstream.read(n - len(kept))
            try:
                for element in block:
                    if fn(element):
                        kept.append(element)
                    elif self.dropped is not None:
                        self.dropped.append(position)
                    position += 1
            except Exception as error:
                raise self.node.annotate(error, position)
        return kept

    @classmethod
    def plan(cls, upstream: Recipe, fn: Callable[[Any], object]) -> Plan:
        return Plan("filter", options={"fn": args.function("fn", fn)}, optional=True)

    def read_each(self) -> Iterator[Any]:
        return self.kept(self.upstream.read_each(), self.upstream.position, deque(maxlen=0))

    def read_available(self) -> LazyBlock | None:
        start, used = self.upstream.position, [0]
        if (inputs := self.upstream.read_available()) is None:
            return None
        keep, upstream_after = partial(self.kept, start=start, used=used), inputs.save_after
        return LazyBlock(inputs, keep, save_after=lambda n: (None, upstream_after(used[n])))

    def kept(self, inputs: Iterable[Any], start: int, used: MutableSequence[int]) -> Iterator[Any]:
        """Yield what passes. For each, add to `used` how many inputs it has taken so far."""
        fn, unwatched = self.watch.around(self.fn), self.fn
        for count, element in enumerate(inputs, 1):
            try:
                if not fn(element):
                    continue
            except Exception as error:
                raise self.node.annotate(error, start + count - 1)
            if fn is not unwatched:
                fn = self.watch.around(unwatched)
            used.append(count)
            yield element


class _FilterRole(Role, kinds=["filter"]):
    is_stateless = only_drops = selects_by_value = True
