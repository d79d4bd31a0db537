"""A pipeline that runs in a worker, as the trainer's process sees it.

Its elements come in chunks. Now and then a chunk brings an anchor: the pipeline's encoded state at
one position. A pipeline whose worker is lost is rebuilt from the latest anchor and a count.
"""

from __future__ import annotations

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias

from ...engine import Context, SavedStage, Snapshot
from ...engine.blocks import Pattern
from ...engine.saved import RemoteSnapshot, catch_up
from ...errors import WorkerError
from ..transport import pickling
from ..transport.worker import ATTEMPTS, MOST_ELEMENTS, MOST_LOSSES, Seat, Worker, WorkerLost
from . import Bundle, host
from .dispatcher import Dispatcher
from .host import Origin, Reply, Request

_CHUNKS_AHEAD = 8  # For all the pipelines of one dispatcher, but each gets at least two.
_ANSWER_SECONDS = 5.0  # A worker that takes longer to begin encoding a state counts as gone.
_ANCHORS_PER_ANSWER = 10  # The encoding may take as long as this many of its anchors did.


class Source(NamedTuple):
    """What all the chunks of one pipeline share."""

    dispatcher: Dispatcher
    bundle: Bundle
    seat: Seat
    context: Context
    ahead: int  # The most elements to read ahead, or 0 for a few chunks.

    def origin(self, anchor: Any, with_recipes: bool) -> Origin:
        recipes: Any = self.bundle.recipes
        if not (worker := self.dispatcher.worker).shares_memory:
            recipes = pickling.dumps(recipes, worker.module_values) if with_recipes else None
        bundle_id = self.dispatcher.id_of(self.bundle)
        return Origin(bundle_id, recipes, self.seat.number, self.context, anchor)


class Chunk:
    """Gives the states within a chunk. Its worker keeps their snapshots while this object lives."""

    def __init__(self, source: Source, earlier_anchor: Any, worker: Worker | None = None) -> None:
        self.source, self.earlier_anchor, self.worker = source, earlier_anchor, worker
        self.anchors: dict[int, Any] = {}
        self.anchor_seconds = 0.0

    @classmethod
    def at(cls, source: Source, position: int, anchor: Any) -> Chunk:
        """Make a chunk that has just one state."""
        chunk = cls(source, anchor)
        chunk.anchors[position] = anchor
        return chunk

    def snapshot(self, position: int) -> Snapshot:
        if (source := self.source).dispatcher.worker.shares_memory:
            return self.anchors[position]  # type: ignore[no-any-return]
        return RemoteSnapshot(source.bundle.recipes[source.seat.number], position, self.state_at)

    def anchor_before(self, position: int) -> Any:
        known = [at for at in list(self.anchors) if at <= position]
        return self.anchors[max(known)] if known else self.earlier_anchor

    def state_at(self, position: int) -> SavedStage:
        """Ask the worker for the state. If it is gone, give an earlier state and a count."""
        if position not in self.anchors and (worker := self.worker):
            source, anchor = self.source, self.anchor_before(position)
            origin = None if worker.is_sticky else source.origin(anchor, with_recipes=True)
            question = source.dispatcher.id_of(self), position, origin
            seconds = _ANSWER_SECONDS + _ANCHORS_PER_ANSWER * self.anchor_seconds
            if encoded := source.dispatcher.ask(worker, question, seconds):
                self.anchors[position] = host.Encoded(encoded)
        return catch_up(host.decode(self.anchor_before(position)), position)


Delivery: TypeAlias = tuple[list[Any], Chunk]  # There are no elements only at the end.


class RemotePipeline:
    """The consumer calls `receive` and `close`. The dispatcher's threads call the rest."""

    def __init__(
        self,
        source: Source,
        position: int,
        snapshot: Snapshot,
        selected: Pattern | None,
        add_stats: Callable[[Any], None],
    ) -> None:
        self.source, self.seat = source, source.seat
        self.selected, self.add_stats = selected, add_stats
        try:
            shares_memory = source.dispatcher.worker.shares_memory
            self.anchor = snapshot if shares_memory else host.encode(snapshot)
        except Exception as error:
            raise pickling.cannot_send(error) from error
        self.deliveries: SimpleQueue[Delivery | BaseException] = SimpleQueue()
        self.wanted = position  # The start of the chunk that the consumer waits for or has.
        self.fetched = position
        self.size = 1  # Of the next chunk.
        self.worker: Worker | None = None  # The one that has the pipeline running, if any.
        self.instance = _Instance()
        self.is_over = False
        self.deaths = self.losses = 0
        self.suspect_until = 0  # Before this position, each element is fetched alone.

    def first_chunk(self) -> Chunk:
        return Chunk.at(self.source, self.fetched, self.anchor)

    def receive(self, position: int) -> Delivery:
        """Wait for the elements from `position` on."""
        self.wanted = position
        self.source.dispatcher.wake(self)
        if isinstance(delivery := self.deliveries.get(), BaseException):
            raise delivery
        return delivery

    def close(self) -> None:
        self.is_over, self.instance = True, _Instance()
        self.source.dispatcher.pipelines.discard(self)

    def is_due(self) -> bool:
        """Return whether another chunk fits in what may be read ahead."""
        if self.deaths == ATTEMPTS - 1 or self.losses >= MOST_LOSSES // 2:
            # The last attempts wait until they are needed, in case the trouble passes meanwhile.
            return not self.is_over and self.fetched == self.wanted
        chunks = max(2, _CHUNKS_AHEAD // (len(self.source.dispatcher.pipelines) or 1))
        if not self.source.ahead and self.deliveries.qsize() >= chunks:
            return False  # The worker has cut chunks short, for their time or their bytes.
        ahead = self.source.ahead or chunks * self.size
        return not self.is_over and self.fetched + self.size <= self.wanted + 1 + ahead

    def fail(self, error: BaseException) -> None:
        self.is_over = True
        self.deliveries.put(error)

    def fetch(self, worker: Worker) -> None:
        """Have `worker` read the next chunk. After a failure that may pass, it stays due."""
        is_suspect = self.fetched < self.suspect_until
        size, chunk = 1 if is_suspect else self.size, Chunk(self.source, self.anchor, worker)
        has_started = worker.has_started(self.source.dispatcher.host)
        try:
            reply, seconds = self.request(worker, chunk, size, with_recipes=not worker.is_sticky)
            if reply is None:
                self.worker, has_started = None, True
                reply, seconds = self.request(worker, chunk, size, with_recipes=True)
        except WorkerLost as lost:
            self.worker = None
            self.count_loss(lost, lost.died and has_started, size)
        except Exception as error:
            self.worker = None
            if size == 1 or isinstance(error, Warning):  # A worker does not give a warning twice.
                raise
            self.suspect_until = self.fetched + size  # So that the error comes at its own position.
        else:
            self.deliver(reply, chunk)
            if not is_suspect:
                self.resize(reply, seconds)
            # One of the deaths that made these elements suspect counts against each of them.
            self.deaths, self.losses = int(self.fetched < self.suspect_until), 0

    def request(self, worker: Worker, chunk: Chunk, size: int, with_recipes: bool) -> Any:
        dispatcher, origin = self.source.dispatcher, None
        if worker is not self.worker:  # This lets go of what another worker may still have.
            self.instance = _Instance()
        # A worker that has yet to start lacks the recipes, so the anchor would have to go twice.
        if with_recipes or (worker is not self.worker and worker.has_started(dispatcher.host)):
            origin = self.source.origin(self.anchor, with_recipes)
        self.worker, link = worker, dispatcher.worker.link
        request = Request(
            dispatcher.id_of(self.instance),
            dispatcher.id_of(chunk),
            self.fetched,
            size,
            self.chunk_seconds(),
            dispatcher.worker.chunk_bytes if link else None,
            link.seconds_per_byte if link else 0.0,
            self.selected,
            origin,
            worker.is_sticky,
            dispatcher.live_ids(),
        )
        return worker.attempt(dispatcher.host, (request,))

    def count_loss(self, lost: WorkerLost, is_suspect: bool, size: int) -> None:
        """The first death may be chance. After the second, single elements find the culprit."""
        self.deaths, self.losses = self.deaths + is_suspect, self.losses + 1
        if self.deaths == ATTEMPTS:
            lanes = "".join(f" of lane {lane}" for lane in reversed(self.source.context.lane))
            text = f"the element at position {self.fetched}{lanes} killed its worker"
            raise WorkerError(f"{text} {ATTEMPTS} times: {lost}")
        if self.losses == MOST_LOSSES:
            raise WorkerError(f"{MOST_LOSSES} workers in a row were lost: {lost}")
        if is_suspect and self.deaths == ATTEMPTS - 1:
            self.suspect_until = max(self.suspect_until, self.fetched + size)

    def deliver(self, reply: Reply, chunk: Chunk) -> None:
        chunk.anchors, chunk.anchor_seconds = reply.anchors, reply.anchor_seconds
        self.add_stats(reply.stats)
        self.fetched += len(reply.elements)
        self.anchor = chunk.anchor_before(self.fetched)
        if reply.elements:
            self.deliveries.put((reply.elements, chunk))
        if reply.failure:
            self.fail(reply.failure.error)
        elif reply.ended:
            end = reply.end_anchor and Chunk.at(self.source, self.fetched, reply.end_anchor)
            self.is_over = True
            self.deliveries.put(([], end or chunk))

    def chunk_seconds(self) -> float:
        worker = self.source.dispatcher.worker
        return worker.link.task_seconds if worker.link else worker.chunk_seconds

    def resize(self, reply: Reply, seconds: float) -> None:
        """Chunks start small, so that the first element comes soon, and grow to their limits."""
        worker, ahead = self.source.dispatcher.worker, self.source.ahead
        by_time = self.chunk_seconds() * len(reply.elements) / max(seconds, 1e-9)
        by_memory = worker.chunk_bytes / max(reply.element_bytes, 1)
        limit = min(ahead // 2, MOST_ELEMENTS) if ahead else MOST_ELEMENTS
        # A chunk may be slow just once, as after a rebuild. The worker ends a slow one by itself.
        by_time = max(by_time, self.size / 2)
        self.size = max(1, int(min(worker.chunk_growth * self.size, by_time, by_memory, limit)))


class _Instance:
    """Stands for the running pipeline in one worker, which keeps it while this object lives."""
