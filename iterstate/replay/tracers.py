"""The tracers of the built-in stages and sources. The table at the end says which has which.

Each keeps origins in step with what its stage holds, so the stage itself does no work for tracing.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..engine.stage import IndexedSource, Origin, Tracer, Unknown
from ..sources.changes.older_pass import OlderOrder
from ..sources.files.paths import Files
from ..sources.files.source import FileSource
from ..sources.formats.indexed import IndexedReader
from ..sources.formats.reader import Reader
from ..sources.memory.iterable import FromIterable
from ..stages.batch import Batch
from ..stages.bucket import Bucket
from ..stages.cache import ReadOnlyCache
from ..stages.concat import Concat
from ..stages.dynamic_batch import DynamicBatch
from ..stages.enumerate import Enumerate
from ..stages.filter import Filter
from ..stages.flat_map import FlatMap, Unbatch
from ..stages.interleave import Interleave
from ..stages.lanes import Lanes
from ..stages.map import Map
from ..stages.mix import Mix
from ..stages.mix_sized import SizedMix
from ..stages.pack import BestFitPack, Pack
from ..stages.read_ahead import Direct
from ..stages.repeat import Repeat
from ..stages.scan import Scan
from ..stages.shard import Shard
from ..stages.shuffle import Shuffle
from ..stages.shuffle_buffer import StoredBuffer, drain, swap
from ..stages.shuffle_replay import ReplayedBuffer
from ..stages.split_indexed import IndexedSplit
from ..stages.take_skip import SizedTake, Skip, Take
from ..stages.to_device import ToDevice
from ..stages.zip import Zip
from ..store import codec


class Record(NamedTuple):
    file: str | None
    number: int


class WholeFile(Record):
    """A path, which is one record until a stage takes the file apart."""

    __slots__ = ()


class Rows(tuple[Origin, ...]):
    """The origins of a batch, where it is certain that each belongs to the row at its place."""

    __slots__ = ()


def leaves(origin: Origin) -> Iterator[Any]:
    """Yield each Record and Unknown of an origin. An audit has integers in place of records."""
    if isinstance(origin, (int, Record, Unknown)):
        yield origin
    else:
        for part in [origin()] if callable(origin) else origin:
            yield from leaves(part)


class Selected(Tracer):
    """For a stage that hands on the input that it read last, or else an element of no record."""

    last: Origin = ()

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        self.last = origin

    def take(self, position: int) -> Origin:
        last, self.last = self.last, ()
        return last


class Mapped(Selected):
    """For a stage that gives a function of the input that it read last."""

    def take(self, position: int) -> Origin:
        last = super().take(position)
        return [last] if type(last) is Rows else last  # The function may have moved the rows.


class Numbered(Tracer):
    """For a source without files, whose records are numbered by their positions."""

    def take(self, position: int) -> Origin:
        return Record(None, position)


class Untraceable(Tracer):
    def __init__(self, stage: Any) -> None:
        self.origin = Unknown(f"{stage._iterstate_node.recipe.label}, has no tracer")

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        pass

    def take(self, position: int) -> Origin:
        return self.origin


class FileTracer(Tracer):
    """For an indexed source of files, whose inventory has the position at which each one starts."""

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.inventory = stage.node.recipe.plan.inventory

    def record_at(self, position: int) -> tuple[int, Record]:
        index, path, number = self.inventory.record_at(position)
        return index, Record(path, number)

    def take(self, position: int) -> Origin:
        return self.record_at(position)[1]


class PathTracer(FileTracer):
    def take(self, position: int) -> Origin:
        return WholeFile(*super().take(position))


class ReaderTracer(FileTracer):
    def take(self, position: int) -> Origin:
        reader = self.stage
        return Record(reader.listing.public_paths[reader.index], reader.before + reader.used - 1)

    def _take_at(self, position: int) -> Origin:
        return super().take(position)


class IndexedTracer(FileTracer):
    """An index leaves out bad records. They are counted all the same, as a reader counts them."""

    def take(self, position: int) -> Origin:
        index, (file, number) = self.record_at(position)
        files = self.stage.files
        if not files.headers[index].skipped:
            return Record(file, number)
        return lambda: Record(file, number + bisect_right(files.gaps(index), number))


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


class DynamicBatchTracer(Tracer):
    """The stage numbers its elements as they arrive, those of a restored state first."""

    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.count = stage.arrivals
        self.held: dict[int, Origin] = dict.fromkeys(range(self.count), self.restored)

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        self.held[self.count] = origin
        self.count += 1

    def take(self, position: int) -> Origin:
        origins = [self.held.pop(entry.number) for entry in self.stage.last_given()]
        return origins if self.stage.collator.function else Rows(origins)

    def dropped(self) -> list[Origin]:
        """Return the origins of the elements that `drop_remainder` has left out."""
        return [self.held[entry.number] for entry in self.stage.dropped]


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


class BufferTracer(Tracer):
    """Moves origins through a buffer of its own, with the draws of its stage."""

    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.held = [self.restored] * len(stage.held)

    def take(self, position: int) -> Origin:
        return self.take_many(position, 1, super().take(position))[0]

    def take_many(self, position: int, count: int, arrived: list[Origin]) -> list[Origin]:
        """Return the origins of `count` elements, for which the stage has read `arrived`."""
        stage, held = self.stage, self.held
        if (free := stage.size - 1 - len(held)) > 0:
            held += arrived[:free]
            arrived = arrived[free:]
        out = swap(held, arrived, stage.slots.take(position, len(arrived)), []) if arrived else []
        if len(out) < count:
            out += drain(held, stage.fractions.take(position + len(out), count - len(out)))
        return out


class ReplayTracer(BufferTracer):
    """A restore has read the held elements again, so their origins are the first to be added."""

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        inputs = stage.inputs_held(stage.upstream.position, len(stage.held), stage.node.position)
        self.empty_slots = np.argsort(inputs)[::-1].tolist()  # The next to be filled is the last.

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        if self.empty_slots:
            self.held[self.empty_slots.pop()] = origin
        else:
            self.arrived.append(origin)


class PackTracer(Tracer):
    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.arrived = [self.restored for held in stage.held() if stage.has_place(held)]

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        if self.stage.node.call(upstream.position - 1, self.stage.has_place, element):
            self.arrived.append(origin)

    def take(self, position: int) -> Origin:
        origins = super().take(position)
        if self.stage.rest:
            self.arrived.append(origins[-1] if self.stage.split else origins.pop())
        return origins


class BestFitTracer(PackTracer):
    """The window numbers its sequences from 1, those of a restored state first."""

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.waiting: dict[int, Origin] = dict.fromkeys(stage.window.held, self.restored)
        self.arrived, self.count = [], stage.window.added
        self.taken: list[int] = []
        window, take = stage.window, stage.window.take

        def take_and_note(size: int) -> Any:
            self.taken.append(window.numbers[size][0])
            return take(size)

        window.take = take_and_note

    def take(self, position: int) -> Origin:
        self.waiting.update(enumerate(self.arrived, self.count + 1))
        self.arrived, self.count = [], self.count + len(self.arrived)
        taken, self.taken = self.taken, []
        return list(map(self.waiting.pop, taken))


class CacheTracer(Selected):
    """A cache has no origins, so each stored element is computed again, and compared."""

    has_failed = False  # Whether the upstream has raised for an element that is stored.

    def take(self, position: int) -> Origin:
        stored = self.stage.stored_at(position)
        is_stale = stored and (self.has_failed or not self.agrees(position, stored))
        origin, label = super().take(position), self.stage.node.recipe.label
        if is_stale:
            return Unknown(f"{label}, holds an element that its upstream does not give")
        return origin

    def agrees(self, position: int, stored: list[Any]) -> bool:
        try:
            return codec.fingerprint(stored) == codec.fingerprint(self.stage.computed_at(position))
        except Exception:  # The run has not met this error, as it read from the cache.
            self.has_failed = True
            self.stage.close()
            return False


_TRACERS: dict[type, type[Tracer]] = {
    **dict.fromkeys([Concat, Direct, Filter, Interleave, Lanes, Mix, OlderOrder], Selected),
    **dict.fromkeys([Repeat, Shard, Shuffle, SizedTake, Skip, Take], Selected),
    **dict.fromkeys([Enumerate, Map, Scan, ToDevice], Mapped),
    **dict.fromkeys([FromIterable, IndexedSource], Numbered),
    IndexedSplit: Selected,
    FileSource: FileTracer,
    Files: PathTracer,
    Reader: ReaderTracer,
    IndexedReader: IndexedTracer,
    Batch: BatchTracer,
    Bucket: BucketTracer,
    DynamicBatch: DynamicBatchTracer,
    Zip: ZipTracer,
    FlatMap: FlatMapTracer,
    Unbatch: UnbatchTracer,
    SizedMix: SizedMixTracer,
    StoredBuffer: BufferTracer,
    ReplayedBuffer: ReplayTracer,
    Pack: PackTracer,
    BestFitPack: BestFitTracer,
    ReadOnlyCache: CacheTracer,
}


def tracer_for(stage: Any) -> Tracer:
    """Return a new tracer for a running stage: its class's own, or that of its nearest base."""
    own = type(stage).tracer  # A user's stage may have put the name to another use.
    if isinstance(own, type) and issubclass(own, Tracer):
        return own(stage)
    found = (_TRACERS[cls] for cls in type(stage).__mro__ if cls in _TRACERS)
    return next(found, Untraceable)(stage)
