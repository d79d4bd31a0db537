"""A thread that reads ahead. Each element is queued with the snapshot that belongs to it."""

import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from ..core import args
from ..core.node import Context, Node
from ..core.restore import Snapshot
from ..core.stage import Block, Transparent

_JOIN_SECONDS = 0.5  # After that the thread is stalled, and cleans up whenever it comes back.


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
        self.thread: threading.Thread | None = None
        self.mark: Snapshot = ()
        self.ready: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self.room: SimpleQueue[None] = SimpleQueue()  # One token for each free place.
        self.ended = self.stopped = False

    def start(self) -> None:
        self.mark = self.upstream.snapshot()
        self.thread = threading.Thread(target=self.run, name="iterstate-prefetch", daemon=True)
        self.thread.start()

    def run(self) -> None:
        upstream, places = self.upstream, self.node.options["n"]
        try:
            while not self.stopped:
                block = list(upstream.read(1))
                self.ready.put((block, upstream.snapshot()))
                if not block:
                    break
                places -= 1
                if not places:
                    self.room.get()
                    places = 1
        except BaseException as error:
            self.ready.put((None, error))
        finally:
            upstream.shutdown()

    def produce(self, n: int) -> Block:
        if self.thread is None:
            self.start()
        out: list[Any] = []
        while len(out) < n and not self.ended:
            block, outcome = self.ready.get()
            if block is None:
                raise outcome
            self.room.put(None)
            self.mark, self.ended = outcome, not block
            out += block
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        if self.thread:
            return super().pick(n, wanted)
        block, passed = self.upstream.pick(n, wanted)
        self.position += passed
        return block, passed

    def snapshot(self) -> Snapshot:
        return self.mark or self.upstream.snapshot()

    def shutdown(self) -> None:
        if self.thread is None:
            return self.upstream.shutdown()
        self.stopped = True
        self.room.put(None)
        self.ready.put((None, RuntimeError("the iterator was closed while it was being read")))
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(_JOIN_SECONDS)
        return None
