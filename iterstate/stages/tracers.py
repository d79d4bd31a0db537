"""The tracers of the stages that hold elements or make batches.

Each keeps origins in step with what its stage holds, so the stage itself does no work for tracing.
"""

from bisect import bisect_right
from functools import partial
from typing import Any

from ..engine.tracers import Origin, Rows, Selected, Tracer, Unknown, WholeFile, leaves


class BatchTracer(Tracer):
    def take(self, position: int) -> Origin:
        origins = super().take(position)
        return origins if self.stage.collator.function else Rows(origins)


class ZipTracer(Tracer):
    def take(self, position: int) -> Origin:
        origins = super().take(position)
        if all(type(one) is Rows and len(one) == len(origins[0]) for one in origins):
            return Rows(zip(*origins, strict=True))
        return origins


class BucketTracer(Tracer):
    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.buckets = [[self.restored] * len(bucket) for bucket in stage.buckets]

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        size = self.stage.node.call(upstream.position - 1, self.stage.length, element)
        self.buckets[bisect_right(self.stage.boundaries, size)].append(origin)

    def take(self, position: int) -> Origin:
        pairs = enumerate(zip(self.buckets, self.stage.buckets, strict=True))
        (index,) = [index for index, (origins, elements) in pairs if origins and not elements]
        origins, self.buckets[index] = self.buckets[index], []
        return origins if self.stage.collator.function else Rows(origins)


class FlatMapTracer(Selected):
    holds_origins, last = True, Tracer.restored

    def take(self, position: int) -> Origin:
        return partial(_part_of, self.last)


class UnbatchTracer(FlatMapTracer):
    def take(self, position: int) -> Origin:
        if type(self.last) is Rows:
            return self.last[self.stage.used - 1]
        return super().take(position)


def _part_of(origin: Origin) -> Origin:
    """Return the origin of a part of an element. Of a whole file, that part's number is unknown."""
    reason = "a function has read the file. For record numbers, use interleave with a reader"
    return [Unknown(reason, x.file) if type(x) is WholeFile else x for x in leaves(origin)]


class SizedMixTracer(Tracer):
    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.names = {node: name for name, node in stage.upstream.items()}
        self.ahead: dict[str, Origin] = {}

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        self.ahead[self.names[upstream]] = origin

    def take(self, position: int) -> Origin:
        (name,) = self.ahead.keys() - self.stage.ahead.keys()
        return self.ahead.pop(name)
