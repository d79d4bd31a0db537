"""The threads of the trainer's process that keep hosted pipelines read ahead.

The trainer's own thread only puts to queues and gets from them. It takes no lock, because Ctrl-C
could leave one held.
"""

import itertools
import os
import threading
import weakref
from collections import Counter
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from ...engine.context import CLOSED
from ..transport.thread import Thread, join
from ..transport.worker import LargeAnswer, Seat, Worker
from .host import Host

_SLOWEST_RATE = 1 << 20  # In bytes a second. An answer that arrives more slowly counts as lost.


class Fetchable(Protocol):
    """What a dispatcher uses of a `RemotePipeline`."""

    seat: Seat
    fetched: int
    is_over: bool

    def is_due(self) -> bool: ...
    def fetch(self, worker: Worker) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Dispatcher:
    """Gives the chunks of some pipelines to `worker`, or to those that it places them on.

    Args:
        worker: One thread or process, an executor or a cluster.
        size: How many chunks may be in flight at once.
    """

    def __init__(self, worker: Worker, size: int) -> None:
        self.worker, self.host = worker, Host(is_remote=not worker.shares_memory)
        self.pipelines: set[Fetchable] = set()  # The open ones.
        # A pipeline that may be due, and the worker that has just fetched for it, if one has.
        self.events: SimpleQueue[tuple[Fetchable, Worker | None] | None] = SimpleQueue()
        self.choosing = threading.Lock()  # It guards the next three.
        self.waiting: set[Fetchable] = set()
        self.fetching: set[Fetchable] = set()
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

    def add(self, pipeline: Fetchable) -> None:
        self.pipelines.add(pipeline)
        if self.closed:
            raise RuntimeError(CLOSED)
        self.wake(pipeline)
        if not self.started:
            for thread in self.threads:
                thread.start()
            self.started = True

    def wake(self, pipeline: Fetchable) -> None:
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

    def choose(self) -> tuple[Fetchable, Worker] | None:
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

    def handle(self, event: tuple[Fetchable, Worker | None] | None) -> None:
        if event:
            pipeline, worker = event
            if worker:
                self.fetching.remove(pipeline)
                self.load -= Counter([worker])
            if pipeline not in self.fetching and pipeline.is_due():
                self.waiting.add(pipeline)

    def most_urgent(self) -> tuple[Fetchable, Worker] | None:
        """Lanes are read in turn, so the one that is furthest behind is needed first."""
        for pipeline in sorted(self.waiting, key=attrgetter("fetched")):
            try:
                if pipeline.is_over:
                    self.waiting.remove(pipeline)
                    continue
                worker = self.worker.place(pipeline.seat)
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
