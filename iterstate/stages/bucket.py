"""Batches of elements of similar length."""

import math
import numbers
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from .. import args
from ..engine import Edit, Node, Plan, Recipe, Role, Stage
from ..engine.blocks import Block
from ..store import trees
from .collate import Collator, collate_options
from .measure import Measure


class Bucket(Stage):
    """A bucket's list is only appended to, or replaced. So a snapshot is the lists and lengths."""

    def __init__(self, upstream: Node, length: Callable[[Any], float]) -> None:
        self.upstream, self.length = upstream, Measure("length", length)
        self.elements, self.collator = upstream.read_each(), Collator(self.node)
        self.boundaries, self.batch_sizes = self.node.recipe.plan.settings.values()
        self.buckets: list[list[Any]] = [[] for _ in self.batch_sizes]

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and (index := self.next_bucket()) is not None:
            block, self.buckets[index] = trees.copy_each(self.buckets[index]), []
            out.append(self.node.call(self.node.position + len(out), self.collator.collate, block))
        return out

    def next_bucket(self) -> int | None:
        """Read until a bucket is full. At the end, give those that are left in order."""
        for element in self.elements:
            size = self.node.call(self.upstream.position - 1, self.length, element)
            index = bisect_right(self.boundaries, size)
            self.buckets[index].append(element)
            if len(self.buckets[index]) == self.batch_sizes[index]:
                return index
        return next((index for index, bucket in enumerate(self.buckets) if bucket), None)

    def save(self) -> Any:
        counts = [(bucket, len(bucket)) for bucket in self.buckets]
        return lambda: {"buckets": [bucket[:count] for bucket, count in counts]}

    def restore(self, state: Any) -> None:
        self.buckets = state["buckets"]

    @classmethod
    def plan(cls, upstream: Recipe, length: Any, edges: Any, sizes: Any, *collating: Any) -> Plan:
        edges = list(map(_boundary, edges))
        sizes = [args.whole("each batch size", size, 1) for size in sizes]
        if any(low >= high for low, high in pairwise(edges)):
            raise ValueError(f"boundaries must rise, not {edges}")
        if len(sizes) != len(edges) + 1:
            raise ValueError(
                f"{len(edges)} boundaries make {len(edges) + 1} buckets, "
                f"but there are {len(sizes)} batch_sizes"
            )
        settings, shown = {"boundaries": edges, "batch_sizes": sizes}, collate_options(*collating)
        options = {"length": args.function("length", length), **shown}
        return Plan("bucket", settings, options, arguments=(length,), keeps_elements=True)

    def count_held(self, edit: Edit) -> int:
        return sum(map(len, self.buckets))

    def data_fingerprint(self) -> Any:
        return self.collator.fingerprint


class _BucketRole(Role, kinds=["bucket"]):
    keeps_all = gives_batches = selects_by_value = True

    def summary(self) -> dict[str, Any]:
        return {"held": sum(map(len, self.state["buckets"]))}


def _boundary(edge: Any) -> float:
    if isinstance(edge, bool) or hasattr(edge, "__index__"):
        return args.whole("each boundary", edge)
    if not isinstance(edge, numbers.Real):
        raise TypeError(f"each boundary must be a number, not {edge!r}")
    if not 0 <= (number := float(edge)) < math.inf:
        raise ValueError(f"each boundary must be finite and at least 0, not {edge!r}")
    return int(number) if number.is_integer() else number  # So that 2.0 fits a state with 2.
