"""The elements that a function accepts."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import args
from ..engine import Node, Plan, Recipe, Role, Stage
from ..engine.blocks import Block, LazyBlock
from ..engine.watch import FOR_FILTERS, watch_for


class Filter(Stage):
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
                    position += 1
            except Exception as error:
                raise self.node.annotate(error, position)
        return kept

    @classmethod
    def plan(cls, upstream: Recipe, fn: Callable[[Any], object]) -> Plan:
        return Plan("filter", options={"fn": args.function("fn", fn)}, optional=True)

    def read_available(self) -> LazyBlock | None:
        start, used = self.upstream.position, [0]  # How many inputs each count of outputs took.

        def keep(block: Iterable[Any]) -> Iterator[Any]:
            fn, count = self.watch.around(self.fn), 0
            try:
                for count, element in enumerate(block, 1):
                    if fn(element):
                        used.append(count)
                        yield element
            except Exception as error:
                raise self.node.annotate(error, start + count - 1)

        if (inputs := self.upstream.read_available()) is None:
            return None
        upstream_after = inputs.save_after
        return LazyBlock(inputs, keep, save_after=lambda n: (None, upstream_after(used[n])))


class _FilterRole(Role, kinds=["filter"]):
    is_stateless = only_drops = selects_by_value = True
