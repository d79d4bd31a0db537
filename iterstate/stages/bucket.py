"""Batches of elements of similar length."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from .. import args
from ..engine.recipe import Node
from ..engine.stage import Block, Unary
from ..store import trees
from .batch import collated, collating


def plan(
    upstream: Node,
    length: Callable[[Any], int],
    boundaries: Sequence[int],
    batch_sizes: Sequence[int],
    pad: Any,
    collate: Callable[..., Any] | None,
) -> Node:
    edges = [args.whole("each boundary", edge) for edge in boundaries]
    sizes = [args.whole("each batch size", size, 1) for size in batch_sizes]
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"boundaries must rise, not {edges}")
    if len(sizes) != len(edges) + 1:
        raise ValueError(
            f"{len(edges)} boundaries make {len(edges) + 1} buckets, "
            f"but there are {len(sizes)} batch_sizes"
        )
    settings = {"boundaries": edges, "batch_sizes": sizes}
    options = {"length": args.function("length", length), **collating(pad, collate)}
    return Node("bucket", Bucket, (upstream,), settings, options).keeping()


class Bucket(Unary):
    """A bucket's list is only appended to, or replaced, so a snapshot is the lists and lengths."""

    def setup(self) -> None:
        self.buckets: list[list[Any]] = [[] for _ in self.node.settings["batch_sizes"]]

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and (index := self.next_bucket()) is not None:
            block, self.buckets[index] = self.buckets[index], []
            out.append(collated(self, trees.copy_each(block), self.position + len(out)))
        return out

    def next_bucket(self) -> int | None:
        """Read until a bucket is full. At the end, give those that are left in order."""
        settings, length = self.node.settings, self.node.options["length"]
        while block := self.upstream.read(1):
            element = block[0]
            size = self.call(self.upstream.position - 1, length, element)
            index = bisect_right(settings["boundaries"], size)
            self.buckets[index].append(element)
            if len(self.buckets[index]) == settings["batch_sizes"][index]:
                return index
        return next((index for index, bucket in enumerate(self.buckets) if bucket), None)

    def save(self) -> Any:
        marks = [(bucket, len(bucket)) for bucket in self.buckets]
        return lambda: {"buckets": [bucket[:count] for bucket, count in marks]}

    def restore(self, state: Any) -> None:
        self.buckets = [list(bucket) for bucket in state["buckets"]]
