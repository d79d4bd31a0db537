"""A thread that reads ahead. Each element is queued with the snapshot that belongs to it."""

from collections import deque
from queue import Empty, SimpleQueue
from typing import Any

from ..engine import Context, Node, Plan, Recipe, Role, Snapshot
from ..engine.blocks import Block, Offsets
from ..engine.context import CLOSED
from ..workers import random_salt
from ..workers.hosting import Bundle
from ..workers.transport.thread import Thread, join
from ..workers.transport.worker import Seat
from .hosted import Hosted, Hosting, needs_callers_thread
from .read_ahead import ReadAhead, plan_prefetch

_FULL_QUEUE_SECONDS = 0.003


class Prefetch(ReadAhead):
    one_to_one = True

    def __init__(self, upstream: Node, capacity: int) -> None:
        self.upstream, self.capacity = upstream, capacity
        self.reset()

    def reset(self) -> None:
        self.thread: Thread | None = None
        self.elements: deque[Any] = deque()
        # The snapshot after each of those, and then that of the end, or an error. One queue of
        # pairs would give the garbage collector one more object to track for each element.
        self.outcomes: deque[Snapshot | BaseException] = deque()
        self.wake_consumer: SimpleQueue[None] = SimpleQueue()
        self.free_slots: SimpleQueue[None] = SimpleQueue()  # One token for each element taken.
        self.stopped = self.consumer_starves = False

    def start(self) -> None:
        self.last_snapshot = self.upstream.snapshot()
        self.thread = Thread(self.produce, "iterstate-prefetch")
        self.node.inputs.clear()  # From here on, only the thread reads and closes the upstream.
        self.node.context.run.resource(self, lambda: self)
        self.thread.start()

    def produce(self) -> None:
        upstream, reader, slots = self.upstream, self.shard or self.upstream, self.capacity
        if self.shard:  # Other shards' places in the queue do not count.
            slots = slots * self.shard.selected.period // self.shard.selected.width
        # A snapshot may be the last to hold a buffer's old elements. They should be freed on this
        # thread, in whose CPU cache they are, and not on the trainer's.
        recent: deque[Snapshot] = deque()
        clock = upstream.meter.clock
        try:
            while not self.stopped:
                if upstream.position >= clock.due:
                    clock.tick(upstream.position)
                while len(recent) > len(self.outcomes) + 2:
                    recent.popleft()
                block = reader.read(1)
                recent.append(upstream.snapshot())
                self.elements.extend(block)
                self.outcomes.append(recent[-1])
                if not block:
                    break
                slots -= 1
                full = not slots and self.free_slots.empty()
                if (full or self.consumer_starves) and self.wake_consumer.empty():
                    self.wake_consumer.put(None)
                if not slots:
                    self.free_slots.get()
                    slots = 1
        except BaseException as error:
            self.outcomes.append(error)
        finally:
            self.wake_consumer.put(None)
            upstream.close()

    def read(self, n: int) -> Block:
        if self.shard and self.shard.lacks(n):
            self.rewind()
        out: list[Any] = []
        while len(out) < n:
            self.free_slots.put(None)  # The element that is asked for no longer counts as ahead.
            if self.thread is None:  # Only now, so that it need not be woken for that slot.
                self.start()
            if not self.outcomes:
                with self.node.meter.waiting():
                    self.wait()
            outcome = self.outcomes.popleft()
            if isinstance(outcome, BaseException):
                raise outcome
            self.last_snapshot = outcome
            if not self.elements:
                break
            out.append(self.elements.popleft())
        return out

    @classmethod
    def plan(cls, upstream: Recipe, n: int, executor: Any = "thread") -> Plan:
        if executor != "thread":
            hosting = Hosting(executor, 1, Bundle({0: upstream}), Seat(0, 1, random_salt()), 0, n)
            return Hosted.plan(upstream, hosting)._replace(stage=Hosted, arguments=(hosting,))
        if needs_callers_thread(upstream):
            raise ValueError(
                "a map with global_seed cannot run on prefetch's thread, which shares the global "
                'generators with the training loop. Give that map workers and executor="process"'
            )
        return plan_prefetch(upstream, {"n": n}, arguments=(n,))

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(in_background=True)

    def wait(self) -> None:
        """Being woken costs more than a quick element, so first wait briefly for a full queue."""
        try:
            while not self.outcomes:
                self.wake_consumer.get(timeout=_FULL_QUEUE_SECONDS)
        except Empty:
            self.consumer_starves = True
            while not self.outcomes:
                self.wake_consumer.get()
            self.consumer_starves = False

    def read_directly(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        """The requests of a `skip`, and of a buffer that reads its past again, go upstream."""
        if offsets and not self.node.context.is_reread:
            return None
        with self.node.meter.waiting():  # The upstream has a clock of its own.
            return self.upstream.read_selected(n, offsets)

    def close(self) -> None:
        """Stop the thread. The iterator's Run may call this too, from any thread."""
        if self.thread:
            self.stopped = True
            self.free_slots.put(None)
            self.outcomes.append(RuntimeError(CLOSED))
            self.wake_consumer.put(None)
            join([self.thread])
            if not self.thread.ident:  # It never started.
                self.upstream.close()
            self.node.context.run.resources.pop(self, None)


class _PrefetchRole(Role, kinds=["prefetch"]):
    prefetches = True
