"""Pools. `submit(job, task)` gives a future of the results and the seconds that they took."""

import contextlib
import pickle
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

from ..errors import WorkerError
from .job import Failed, Job, without_frames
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
        if self.unstarted:
            self.start()
        if self.closed:  # The workers may have left before the task came.
            pending.cancel()
        return pending

    def start(self) -> None:
        with contextlib.suppress(IndexError):  # Several prefetch threads may share the pool.
            while True:
                self.unstarted.pop().start()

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


class CallersThread:
    """No workers: the task runs now."""

    def submit(self, job: Job, task: Task) -> PendingTask:
        pending = PendingTask(job, task)
        pending.outcome.put(outcome := timed(job.run, task))
        for result in outcome[0]:
            if type(result) is Failed:
                without_frames(result.error)
        return pending


class UsersExecutor:
    """The user's own executor, which stays theirs to shut down."""

    def __init__(self, executor: Any) -> None:
        self.executor = executor

    def submit(self, job: Job, task: Task) -> "ExecutorTask":
        return ExecutorTask(self.executor, job, task)


class ExecutorTask:
    def __init__(self, executor: Any, job: Job, task: Task) -> None:
        self.future = self.guarded(executor.submit, _run_on_executor, _PickledJob(job), task)

    def result(self) -> Any:
        return self.guarded(self.future.result)

    def cancel(self) -> None:
        self.future.cancel()

    @staticmethod
    def guarded(action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except BrokenExecutor as error:
            raise WorkerError(
                f"the executor broke, and only you can replace it: {error}"
            ) from error


class _PickledJob:
    """A job that survives any pickler, though its function be a lambda."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __reduce__(self) -> Any:
        from . import pickling

        return _unpickle_job, (pickling.dumps(self.job),)


def _unpickle_job(data: bytes) -> _PickledJob:
    return _PickledJob(pickle.loads(data))


def _run_on_executor(pickled: _PickledJob, task: Task) -> Outcome:
    return timed(pickled.job.run_on_executor, task)
