"""Pools. `submit(job, task)` gives a future of the results and the seconds that they took."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

from ..errors import WorkerError
from .job import Failed, Job, without_frames
from .pickling import Portable
from .thread import Thread, join

Task: TypeAlias = tuple[Any, ...]  # The arguments of Job.run.
Outcome: TypeAlias = tuple[list[Any], float]


def timed(run: Callable[..., list[Any]], task: Task) -> Outcome:
    start = time.perf_counter()
    return run(*task), time.perf_counter() - start


class ThreadWorker:
    """A worker that runs each task on its pool thread."""

    def run(self, job: Job, task: Task) -> Outcome:
        return timed(job.run, task)

    def interrupt(self) -> None:
        """Make `run` return soon. Called from another thread."""

    def close(self) -> None:
        """Free what is left. Called from its own thread."""


class PendingTask:
    """A task and, in time, its outcome. A Future has locks that Ctrl-C could leave held."""

    def __init__(self, job: Job, task: Task) -> None:
        self.job, self.task, self.cancelled = job, task, False
        self.outcome: SimpleQueue[Outcome | BaseException] = SimpleQueue()

    def result(self) -> Outcome:
        if isinstance(outcome := self.outcome.get(), BaseException):
            raise outcome
        return outcome

    def cancel(self) -> None:
        self.cancelled = True
        self.outcome.put(CancelledError())


class Pool:
    """One daemon thread for each worker. ThreadPoolExecutor's would hold up the program's exit."""

    def __init__(self, kind: type[ThreadWorker], size: int) -> None:
        self.queue: SimpleQueue[PendingTask | None] = SimpleQueue()
        self.closed = False
        self.workers = [kind() for _ in range(size)]
        self.threads = [Thread(partial(self.serve, w), "iterstate-worker") for w in self.workers]
        self.unstarted = self.threads[:]

    def submit(self, job: Job, task: Task) -> PendingTask:
        self.queue.put(pending := PendingTask(job, task))
        with contextlib.suppress(IndexError):  # Several prefetch threads may share the pool.
            while self.unstarted:
                self.unstarted.pop().start()
        if self.closed:  # The workers may have left before the task came.
            pending.cancel()
        return pending

    def serve(self, worker: ThreadWorker) -> None:
        with contextlib.closing(worker):
            while pending := self.queue.get():
                try:
                    if self.closed or pending.cancelled:
                        raise CancelledError
                    pending.outcome.put(worker.run(pending.job, pending.task))
                except BaseException as error:
                    pending.outcome.put(error)
                del pending
            self.queue.put(None)  # For the next worker.

    def close(self) -> None:
        self.closed = True
        self.queue.put(None)
        for worker in self.workers:
            worker.interrupt()
        join(self.threads)


def run_now(job: Job, task: Task) -> PendingTask:
    """Submit a task where there are no workers."""
    pending = PendingTask(job, task)
    pending.outcome.put(outcome := timed(job.run, task))
    for result in outcome[0]:
        if type(result) is Failed:
            without_frames(result.error)
    return pending


class ExecutorTask:
    """A task on the user's own executor, which stays theirs to shut down."""

    def __init__(self, executor: Any, job: Job, task: Task) -> None:
        self.future = _guarded(executor.submit, _run_on_executor, Portable(job), task)
        self.cancel = self.future.cancel

    def result(self) -> Any:
        return _guarded(self.future.result)


def _guarded(action: Callable[..., Any], *args: Any) -> Any:
    try:
        return action(*args)
    except BrokenExecutor as error:
        raise WorkerError(f"the executor broke, and only you can replace it: {error}") from error


def _run_on_executor(job: Portable | Job, task: Task) -> Outcome:
    return timed((job.value if isinstance(job, Portable) else job).run_on_executor, task)
