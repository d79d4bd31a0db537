"""A function of each element, computed here or ahead of time by workers."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures  # It loads ThreadPoolExecutor only when that is named.
from typing import Any

from .. import args
from ..engine.draws import Positions, make_key
from ..engine.recipe import Node
from ..engine.restore import Snapshot
from ..engine.stage import CHUNK, Block, Unary
from ..workers import pool_for
from ..workers.job import Failed, Job, detached

log = logging.getLogger("iterstate")

_TASK_SECONDS = 0.02  # Long enough to hide the cost of a task, short enough to share out evenly.
_TASK_ELEMENTS = 128
_TASKS_PER_WORKER = 3
_NEEDS_PROCESSES = (
    "global_seed cannot work on a background thread, which shares the global generators with "
    'the training loop. Use workers with executor="process"'
)


def plan(
    upstream: Node,
    fn: Callable[..., Any],
    workers: int,
    executor: str | futures.Executor,
    on_error: str,
    *,
    seed: int | None = None,
    batch_size: int | None = None,
    global_seed: int | None = None,
) -> Node:
    """Plan `map`, or `random_map` if there is a seed."""
    options = {"fn": args.function("fn", fn)}
    settings: dict[str, Any] = {"on_error": args.choice("on_error", on_error, "raise", "skip")}
    workers, batch_size = (
        args.whole("workers", workers),
        args.whole_or_none("batch_size", batch_size, 1),
    )
    if isinstance(executor, futures.Executor):
        workers = workers or os.cpu_count() or 1
    else:
        args.choice("executor", executor, "thread", "process")
    if seed is not None:
        settings["seed"] = args.whole("seed", seed, None)
    if global_seed is not None:
        settings["global_seed"] = args.whole("global_seed", global_seed, None)
        if batch_size:
            raise ValueError("global_seed seeds each element, so it cannot go with batch_size")
        if workers and (executor == "thread" or isinstance(executor, futures.ThreadPoolExecutor)):
            raise ValueError(_NEEDS_PROCESSES)
    speed: dict[str, Any] = {"workers": workers, "executor": executor} if workers else {}
    speed |= {"batch_size": batch_size} if batch_size else {}
    kind = "map" if seed is None else "random_map"
    node = Node(kind, MapAhead if speed else Map, (upstream,), settings, options | speed)
    node.payload = Job(fn, seed is not None, global_seed is not None, batch_size)
    random, keeps_all = seed is not None or global_seed is not None, on_error == "raise"
    node.length = upstream.length if keeps_all else None
    node.indexed = upstream.indexed and keeps_all and not workers
    node.share, node.passive = upstream.share, seed is None
    node.reshards = keeps_all and (not random or upstream.share is not None)
    node.ahead |= bool(speed)
    node.foreground |= global_seed is not None and not workers
    return node.random() if random else node


class Map(Unary):
    """`place` is the input's position; after a shard, its position in the stream of all ranks."""

    def setup(self) -> None:
        node, context = self.node, self.context
        self.job: Job = node.payload
        if self.job.seeds_globals and context.background and "workers" not in node.options:
            raise ValueError(_NEEDS_PROCESSES)
        self.offset, self.stride = node.share or (0, 1)
        self.place = 0
        seed = node.settings.get("seed", node.settings.get("global_seed", 0))
        self.key = context.key(node, seed, shared=node.share is not None)
        # Format 1 named a map without its path, which made it one with its twins in other inputs.
        old_name = self.key[0] ^ sum(not stage.transparent for stage in node.walk())
        self.name = make_key(old_name, context.path)[0] if context.path else old_name
        self.excused = {place for name, place in context.excused if name in (self.name, old_name)}
        self.skips = node.settings["on_error"] == "skip"
        self.drops = self.skips or bool(self.excused)
        self.simple = not (self.drops or self.job.takes_rng or self.job.seeds_globals)

    def places(self, start: int, count: int) -> range:
        return range(start + self.offset, start + self.offset + count * self.stride, self.stride)

    def compute(self, block: Block, places: Sequence[int]) -> list[Any]:
        return self.kept(self.job.run(block, places, self.key, not self.drops), places)

    def kept(self, results: list[Any], places: Sequence[int]) -> list[Any]:
        pairs = zip(results, places, strict=False)
        return [x for x, place in pairs if type(x) is not Failed or not self.drop(x, place)]

    def drop(self, failed: Failed, place: int) -> bool:
        """Log a failure that may be passed over; raise any other."""
        error: Any = self.blame(failed.error, place)
        if (self.skips and not failed.fatal) or place in self.excused:
            log.warning("%s, skipped the element at position %d: %r", self.node.label, place, error)
            return True
        if not self.context.aligned:  # Else leaving it out would shift all later pairs or shards.
            vars(error)["_iterstate_failure"] = (self.name, place)  # For Iterator.skip.
        raise error

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        if self.simple:
            fn, block = self.job.fn, self.upstream.read(n)
            try:
                for element in block:
                    out.append(fn(element))
            except Exception as error:
                self.drop(Failed(error), self.places(self.place, n)[len(out)])
            self.place += len(out) * self.stride
            return out
        while asked := n - len(out):
            block = self.upstream.read(asked)
            count = len(block)
            out += self.compute(block, self.places(self.place, count))
            self.place += count * self.stride
            if count < asked:
                break
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        if self.drops:
            return super().pick(n, wanted)
        block, passed = self.upstream.pick(n, wanted)
        first = self.place + self.offset
        out = self.compute(block, [first + i * self.stride for i in wanted[: len(block)]])
        self.place += passed * self.stride
        self.position += passed
        return out, passed

    def fetch(self, positions: Positions) -> Block:
        places = (positions * self.stride + self.offset).tolist()
        return self.compute(self.upstream.fetch(positions), places)

    def save(self) -> Any:
        return self.place

    def restore(self, state: Any) -> None:
        self.place = state


class MapAhead(Map):
    """Sends inputs off in tasks, and keeps for each the upstream's snapshot after it."""

    def setup(self) -> None:
        super().setup()
        self.workers = self.node.options.get("workers", 0)
        self.task_size = self.job.batch_size or 1
        self.tasks: deque[tuple[Any, list[Snapshot]]] = deque()
        self.ready: deque[tuple[Any, Snapshot]] = deque()
        self.mark: Snapshot = ()  # The upstream after the last input that was delivered or dropped.
        self.sent = self.flying = 0
        self.end: Snapshot | Exception | None = None

    def submit(self, block: Block, places: Sequence[int]) -> Any:
        pool = pool_for(self.context, self.node)
        return pool.submit(self.job, (block, places, self.key, not self.drops))

    def send(self) -> None:
        block: list[Any] = []
        marks: list[Snapshot] = []
        try:
            while len(block) < self.task_size:
                if not (one := self.upstream.read(1)):
                    self.end = self.upstream.snapshot()
                    break
                marks.append(self.upstream.snapshot())
                block += one
        except Exception as error:
            self.end = detached(error)  # It is raised when its turn comes.
        if block:
            self.tasks.append((self.submit(block, self.places(self.sent, len(block))), marks))
            self.sent += len(block) * self.stride
            self.flying += len(block)

    def top_up(self, demand: int) -> None:
        """Keep all workers busy, also on the whole of the next read."""
        least = self.workers * _TASKS_PER_WORKER
        while self.end is None and (len(self.tasks) < least or self.flying < demand):
            self.send()

    def receive(self) -> None:
        task, marks = self.tasks.popleft()
        results, seconds = task.result()
        self.flying -= len(marks)
        self.ready.extend(zip(results, marks, strict=False))
        if not self.job.batch_size:
            fitting = int(_TASK_SECONDS * len(marks) / max(seconds, 1e-9))
            self.task_size = max(1, min(fitting, 2 * self.task_size, _TASK_ELEMENTS))

    def produce(self, n: int) -> Block:
        if not self.mark:
            self.mark, self.sent = self.upstream.snapshot(), self.place
        out: list[Any] = []
        while len(out) < n:
            if self.ready:
                result, self.mark = self.ready.popleft()
                if type(result) is not Failed or not self.drop(result, self.place + self.offset):
                    out.append(result)
                self.place += self.stride
                continue
            self.top_up(min(n, CHUNK) if self.workers else 1)
            if self.tasks:
                self.receive()
            elif isinstance(self.end, Exception):
                raise self.end
            else:
                self.mark = self.end or self.mark
                break
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        return Unary.pick(self, n, wanted) if self.mark else super().pick(n, wanted)

    def compute(self, block: Block, places: Sequence[int]) -> list[Any]:
        """For `pick` and `fetch`, which know all their inputs at once."""
        size = self.job.batch_size or max(1, min(len(block) // (self.workers * 4), _TASK_ELEMENTS))
        spans = [slice(start, start + size) for start in range(0, len(block), size)]
        tasks = [(self.submit(list(block[span]), places[span]), places[span]) for span in spans]
        return [result for task, part in tasks for result in self.kept(task.result()[0], part)]

    def snapshot(self) -> Snapshot:
        return (self.node, self.position, self.place, self.mark or self.upstream.snapshot())

    def close(self) -> None:
        for task, _ in list(self.tasks):
            task.cancel()
