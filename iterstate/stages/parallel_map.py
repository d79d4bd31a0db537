"""A function of each element, computed ahead of time by workers, or on whole lists."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..engine import Node, Snapshot, Stage
from ..engine.blocks import Block, Offsets
from ..engine.node import CHUNK
from ..workers import submitter, task_sizer
from ..workers.pool.job import Job, without_frames
from ..workers.transport.worker import Failed
from .map import Map
from .read_ahead import NOT_OURS, ReadAhead

_TASKS_PER_WORKER = 3


class ParallelMap(ReadAhead, Map):
    """Sends inputs off in tasks, and keeps for each input the upstream's snapshot after it.

    Its plan falls back on the plain Map where there are no workers and no `batch_size`.
    """

    read_available, read_each = Stage.read_available, Stage.read_each

    def __init__(self, upstream: Node, job: Job) -> None:
        super().__init__(upstream, job)
        options, depth = self.node.recipe.plan.options, self.node.recipe.depth
        self.workers, executor = options.get("workers", 0), options.get("executor")
        self.submit_task = submitter(self.node.context, self.workers, executor, depth)
        self.sizer = task_sizer(self.node.context, self.workers, executor, depth)
        self.reset()

    def reset(self) -> None:
        # Each task has the snapshots of its inputs, and the offsets of other shards' among those.
        self.tasks: deque[tuple[Any, list[Snapshot], list[int]]] = deque()
        self.results: deque[tuple[Any, Snapshot]] = deque()
        self.next_index = self.in_flight = 0
        self.end: Snapshot | Exception | None = None  # How the upstream ended, once it has.

    def submit(self, block: Block, indices: Sequence[int]) -> Any:
        return self.submit_task(self.job, (block, indices, self.key, not self.may_drop))

    def outcome_of(self, task: Any) -> Any:
        """Wait for a task's results and seconds. Without workers, `submit` has done the work."""
        if not self.workers:
            return task.result()
        with (meter := self.node.meter).waiting():
            outcome = task.result()
        meter.row.seconds += outcome[1]
        return outcome

    def send_task(self) -> None:
        block, snapshots, gaps = list[Any](), list[Snapshot](), list[int]()
        try:
            while len(block) < (self.job.batch_size or self.sizer.size):
                if not (one := (self.shard or self.upstream).read(1)):
                    self.end = self.upstream.snapshot()
                    break
                snapshots.append(self.upstream.snapshot())
                if one[0] is NOT_OURS:
                    gaps.append(len(snapshots) - 1)
                else:
                    block += one
        except Exception as error:
            self.end = without_frames(error)  # It is raised when its turn comes.
        if snapshots:
            indices: Sequence[int] = self.indices(self.next_index, len(snapshots))
            if gaps:
                indices = sorted(set(indices).difference(indices[gap] for gap in gaps))
            self.tasks.append((self.submit(block, indices), snapshots, gaps))
            self.next_index += len(snapshots) * self.stride
            self.in_flight += len(snapshots)

    def receive_task(self) -> None:
        task, snapshots, gaps = self.tasks.popleft()
        results, seconds = self.outcome_of(task)
        self.sizer.update(len(results), seconds)
        for gap in gaps:
            results.insert(gap, NOT_OURS)
        self.in_flight -= len(snapshots)
        self.results.extend(zip(results, snapshots, strict=False))

    def read(self, n: int) -> Block:
        if self.shard and self.shard.lacks(n):
            self.rewind()
        if not self.last_snapshot:
            self.last_snapshot, self.next_index = self.upstream.snapshot(), self.index
        out: list[Any] = []
        while len(out) < n:
            if self.results:
                before = self.last_snapshot
                result, self.last_snapshot = self.results.popleft()
                if type(result) is Failed:
                    where = partial(self.describe, (before, 0), (self.last_snapshot, -1))
                    self.failures.drop(result, self.index + self.rank, where)
                else:
                    out.append(result)
                self.index += self.stride
                continue
            # Keep all workers busy, and once tasks have their size, on the whole of the next read.
            is_sized = self.workers and (self.job.batch_size or not self.sizer.is_growing)
            tasks, elements = self.workers * _TASKS_PER_WORKER, min(n, CHUNK) if is_sized else 1
            while self.end is None and (len(self.tasks) < tasks or self.in_flight < elements):
                self.send_task()
            if self.tasks:
                self.receive_task()
            elif isinstance(self.end, Exception):
                raise self.end
            else:
                self.last_snapshot = self.end or self.last_snapshot
                break
        return out

    def may_select(self) -> bool:
        return not (self.last_snapshot or self.may_drop)

    def read_directly(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        return Map.read_selected(self, n, offsets)

    def compute(self, block: Block, indices: Sequence[int]) -> list[Any]:
        """For `read_selected` and `read_at`, which know all their inputs at once."""
        size = self.job.batch_size or self.sizer.size_within(len(block), self.workers)
        spans = [slice(start, start + size) for start in range(0, len(block), size)]
        tasks = [(self.submit(block[span], indices[span]), indices[span]) for span in spans]
        out: list[Any] = []
        for task, part in tasks:
            out += self.failures.successes(self.outcome_of(task)[0], part)
        return out

    def close(self) -> None:
        for task, *_ in self.tasks:
            task.cancel()
