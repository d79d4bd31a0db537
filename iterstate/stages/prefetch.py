"""A thread that reads ahead. Each element is queued with the snapshot that belongs to it."""

from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from .. import args
from ..engine.recipe import CLOSED, Context, Node
from ..engine.restore import Snapshot
from ..engine.stage import Block, Transparent
from ..workers.thread import Thread, join

_NAP_SECONDS = 0.003


def plan(upstream: Node, n: int) -> Node:
    if args.whole("n", n) == 0:
        return upstream
    if upstream.foreground:
        raise ValueError(
            "a map with global_seed cannot run on prefetch's thread, which shares the global "
            'generators with the training loop. Give that map workers and executor="process"'
        )
    node = Node("prefetch", Prefetch, (upstream,), options={"n": int(n)})
    node.length, node.share = upstream.length, upstream.share
    node.transparent = node.ahead = True
    return node


class Prefetch(Transparent):
    def upstream_context(self, context: Context) -> Context:
        return context._replace(background=True)

    def setup(self) -> None:
        self.thread: Thread | None = None
        self.mark: Snapshot = ()
        self.elements: deque[Any] = deque()
        # The snapshot after each of those, and then that of the end, or an error. One queue of
        # pairs would give the garbage collector one more object to track for each element.
        self.ready: deque[Snapshot | BaseException] = deque()
        self.bell: SimpleQueue[None] = SimpleQueue()  # It wakes the reader.
        self.room: SimpleQueue[None] = SimpleQueue()  # One token for each free place.
        self.ended = self.stopped = self.urgent = False

    def start(self) -> None:
        self.mark = self.upstream.snapshot()
        self.thread = Thread(self.run, "iterstate-prefetch")
        self.context.run.pool(self, lambda: self)
        self.thread.start()

    def run(self) -> None:
        upstream, places = self.upstream, self.node.options["n"]
        # A snapshot may be the last to hold a buffer's old elements. They should be freed on this
        # thread, in whose cache they are, and not on the trainer's.
        recent: deque[Snapshot] = deque()
        try:
            while not self.stopped:
                while len(recent) > len(self.ready) + 2:
                    recent.popleft()
                block = upstream.read(1)
                recent.append(upstream.snapshot())
                self.elements.extend(block)
                self.ready.append(recent[-1])
                if not block:
                    break
                places -= 1
                full = not places and self.room.empty()
                if (full or self.urgent) and self.bell.empty():
                    self.bell.put(None)
                if not places:
                    self.room.get()
                    places = 1
        except BaseException as error:
            self.ready.append(error)
        finally:
            self.bell.put(None)
            upstream.shutdown()

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and not self.ended:
            self.room.put(None)  # The element that is asked for is no longer ahead.
            if self.thread is None:  # Only now, so that it need not be woken for that place.
                self.start()
            if not self.ready:
                self.wait()
            outcome = self.ready.popleft()
            if isinstance(outcome, BaseException):
                raise outcome
            self.mark, self.ended = outcome, not self.elements
            if not self.ended:
                out.append(self.elements.popleft())
        return out

    def wait(self) -> None:
        """Being woken costs more than a quick element, so first wait briefly for a full queue."""
        try:
            while not self.ready:
                self.bell.get(timeout=_NAP_SECONDS)
        except Empty:
            self.urgent = True
            while not self.ready:
                self.bell.get()
            self.urgent = False

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        if self.thread:
            return super().pick(n, wanted)
        block, passed = self.upstream.pick(n, wanted)
        self.position += passed
        return block, passed

    def seal(self) -> Callable[[Block], Block]:
        return self.upstream.seal()

    def snapshot(self) -> Snapshot:
        return self.mark or self.upstream.snapshot()

    def close(self) -> None:
        """Stop the thread, which then closes the upstream. Any thread may call this."""
        self.stopped = True
        self.room.put(None)
        self.ready.append(RuntimeError(CLOSED))
        self.bell.put(None)
        join([self.thread] if self.thread else [])
        self.context.run.pools.pop(self, None)

    def shutdown(self) -> None:
        self.close()
        if not (self.thread and self.thread.ident):
            self.upstream.shutdown()
