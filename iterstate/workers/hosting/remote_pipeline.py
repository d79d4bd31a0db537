"""A pipeline that runs in a worker, as the trainer's process sees it.

Its elements come in chunks. Now and then a chunk brings an anchor: the pipeline's encoded state at
one position. A pipeline whose worker is lost is rebuilt from the latest anchor and a count.
The threads of a `Dispatcher` fetch the chunks.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeAlias

from ...engine import Context, SavedStage, Snapshot
from ...engine.blocks import Pattern
from ...engine.context import CLOSED
from ...engine.saved import RemoteSnapshot, catch_up
from ...errors import WorkerError
from ..transport import pickling
from ..transport.thread import Thread, join
from ..transport.worker import (
    ATTEMPTS,
    MOST_ELEMENTS,
    MOST_LOSSES,
    LargeAnswer,
    Seat,
    Worker,
    WorkerLost,
)
from . import Bundle, host
from .host import Origin, Reply, Request

_CHUNKS_AHEAD = 8  # For all the pipelines of one dispatcher, but each gets at least two.
_ANSWER_SECONDS = 5.0  # A worker that takes longer to begin encoding a state counts as gone.
_ANCHORS_PER_ANSWER = 10  # The encoding may take as long as this many of its anchors did.
_SLOWEST_RATE = 1 << 20  # In bytes a second. An answer that arrives more slowly counts as lost.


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


@dataclass(eq=False)
class Chunk:
    """Gives the states within a chunk. Its worker keeps their snapshots while this object lives."""

    source: Source
    earlier_anchor: Any
    anchors: dict[int, Any]
    worker: Worker | None = None
    anchor_seconds: float = 0.0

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
        self.source, self.selected, self.add_stats = source, selected, add_stats
        with pickling.sending():
            shares_memory = source.dispatcher.worker.shares_memory
            self.anchor = snapshot if shares_memory else host.encode(snapshot)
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
        return Chunk(self.source, self.anchor, {self.fetched: self.anchor})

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
        size, chunk = 1 if is_suspect else self.size, Chunk(self.source, self.anchor, {}, worker)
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
            if end := reply.end_anchor:
                chunk = Chunk(self.source, end, {self.fetched: end})
            self.is_over = True
            self.deliveries.put(([], chunk))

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


class Dispatcher:
    """The threads of the trainer's process that keep hosted pipelines read ahead.

    They give the chunks of some pipelines to `worker`, or to those that it places them on. The
    trainer's own thread only puts to queues and gets from them. It takes no lock, because Ctrl-C
    could leave one held.

    Args:
        worker: One thread or process, an executor or a cluster.
        size: How many chunks may be in flight at once.
    """

    def __init__(self, worker: Worker, size: int) -> None:
        self.worker, self.host = worker, host.Host(is_remote=not worker.shares_memory)
        self.pipelines: set[RemotePipeline] = set()  # The open ones.
        # A pipeline that may be due, and the worker that has just fetched for it, if one has.
        self.events: SimpleQueue[tuple[RemotePipeline, Worker | None] | None] = SimpleQueue()
        self.choosing = threading.Lock()  # It guards the next three.
        self.waiting: set[RemotePipeline] = set()
        self.fetching: set[RemotePipeline] = set()
        self.load = Counter[Worker]()

        self.questions: SimpleQueue[tuple[Worker, Any, SimpleQueue[Any]] | None] = SimpleQueue()
        self.overdue: SimpleQueue[Any] | None = None  # For an answer that did not come in time.
        self.answered: SimpleQueue[Any] | None = None  # For the latest one that is complete.
        self.ids: dict[weakref.ref[Any], int] = {}
        self.counter = itertools.count()

        self.threads = [Thread(self.fetch_chunks, "iterstate-worker") for _ in range(size)]
        if not worker.shares_memory:
            self.threads.append(Thread(self.ask_workers, "iterstate-state"))
        self.pid, self.started, self.closed = os.getpid(), False, False

    def id_of(self, value: Any) -> int:
        """Return a number under which workers may keep something for as long as `value` lives."""
        return self.ids.setdefault(weakref.ref(value, self.ids.pop), next(self.counter))

    def live_ids(self) -> list[int]:
        return list(self.ids.copy().values())

    def add(self, pipeline: RemotePipeline) -> None:
        self.pipelines.add(pipeline)
        if self.closed:
            raise RuntimeError(CLOSED)
        self.wake(pipeline)
        if not self.started:
            for thread in self.threads:
                thread.start()
            self.started = True

    def wake(self, pipeline: RemotePipeline) -> None:
        self.events.put((pipeline, None))

    def fetch_chunks(self) -> None:
        try:
            while chosen := self.choose():
                try:
                    chosen[0].fetch(chosen[1])
                except BaseException as error:
                    chosen[0].fail(error)
                self.events.put(chosen)
                del chosen
        finally:
            self.events.put(None)  # For the next thread.
            self.worker.close()
            self.host.close()

    def choose(self) -> tuple[RemotePipeline, Worker] | None:
        """Wait for a pipeline that is due and whose worker is free. Return None once closed."""
        with self.choosing:
            while not self.closed:
                if self.events.empty() and (chosen := self.most_urgent()):
                    self.waiting.remove(chosen[0])
                    self.fetching.add(chosen[0])
                    self.load[chosen[1]] += 1
                    return chosen
                self.handle(self.events.get())
        return None

    def handle(self, event: tuple[RemotePipeline, Worker | None] | None) -> None:
        if event:
            pipeline, worker = event
            if worker:
                self.fetching.remove(pipeline)
                self.load -= Counter([worker])
            if pipeline not in self.fetching and pipeline.is_due():
                self.waiting.add(pipeline)

    def most_urgent(self) -> tuple[RemotePipeline, Worker] | None:
        """Lanes are read in turn, so the one that is furthest behind is needed first."""
        for pipeline in sorted(self.waiting, key=attrgetter("fetched")):
            try:
                if pipeline.is_over:
                    self.waiting.remove(pipeline)
                    continue
                worker = self.worker.place(pipeline.source.seat)
            except Exception as error:
                pipeline.fail(error)
                continue
            if self.load[worker] < worker.capacity:
                return pipeline, worker
        return None

    def ask(self, worker: Worker, question: Any, seconds: float) -> Any:
        """Return the answer of the host in `worker`, or None if it is not ready within `seconds`.

        The time that a large answer takes to cross the network comes on top of that.
        """
        is_stuck = self.overdue is not None and self.overdue is not self.answered
        if self.closed or is_stuck or os.getpid() != self.pid:
            return None
        answer = SimpleQueue[Any]()
        self.questions.put((worker, question, answer))
        try:
            if isinstance(found := answer.get(timeout=seconds), LargeAnswer):
                return answer.get(timeout=seconds + found.size / _SLOWEST_RATE)
            return found
        except Empty:
            self.overdue = answer
            return None

    def ask_workers(self) -> None:
        while asked := self.questions.get():
            worker, question, answer = asked
            try:
                if isinstance(found := worker.ask(self.host, *question), LargeAnswer):
                    answer.put(found)
                    found = found.fetch()
            except Exception:  # The asker can do without, whatever went wrong.
                found = None
            self.answered = answer
            answer.put(found)
            del asked, worker, question, answer, found

    def close(self) -> None:
        self.closed = True
        self.events.put(None)
        self.questions.put(None)
        for pipeline in self.pipelines.copy():
            pipeline.fail(RuntimeError(CLOSED))
        self.worker.interrupt()
        self.host.shared.close()
        join(self.threads)
