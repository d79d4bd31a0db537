"""Pools. `submit(job, task)` gives a future of the results and the seconds that they took."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from queue import SimpleQueue
from typing import Any, TypeAlias

from ...core.errors import WorkerError
from ..job import Failed, Job, detached

Task: TypeAlias = tuple[Any, ...]  # The arguments of Job.run.
Outcome: TypeAlias = tuple[list[Any], float]

_JOIN_SECONDS = 0.5


def timed(run: Callable[..., list[Any]], task: Task) -> Outcome:
    start = time.perf_counter()
    return run(*task), time.perf_counter() - start


class Threaded:
    """A worker that is its thread."""

    def run(self, job: Job, task: Task) -> Outcome:
        return timed(job.run, task)

    def interrupt(self) -> None:
        """Make `run` return soon. Called from another thread."""

    def close(self) -> None:
        """Free what is left. Called from its own thread."""


class Pool:
    """One daemon thread for each worker. ThreadPoolExecutor's would hold up the program's exit."""

    def __init__(self, kind: type[Threaded], size: int) -> None:
        self.queue: SimpleQueue[tuple[Future[Outcome], Job, Task] | None] = SimpleQueue()
        self.closed = False
        self.workers = [kind() for _ in range(size)]
        self.threads = [
            threading.Thread(target=self.serve, args=[worker], name="iterstate-worker", daemon=True)
            for worker in self.workers
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, job: Job, task: Task) -> Future[Outcome]:
        if self.closed:
            raise CancelledError
        future: Future[Outcome] = Future()
        self.queue.put((future, job, task))
        return future

    def serve(self, worker: Threaded) -> None:
        with contextlib.closing(worker):
            while work := self.queue.get():
                future, job, task = work
                if self.closed:
                    future.cancel()
                elif future.set_running_or_notify_cancel():
                    try:
                        future.set_result(worker.run(job, task))
                    except BaseException as error:
                        future.set_exception(error)
                del work, future, job, task

    def close(self) -> None:
        self.closed = True
        for worker in self.workers:
            self.queue.put(None)
            worker.interrupt()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self.threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


class Inline:
    """No workers: the task runs now."""

    def submit(self, job: Job, task: Task) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(outcome := timed(job.run, task))
        for result in outcome[0]:
            if type(result) is Failed:
                detached(result.error)
        return future


class Borrowed:
    """The user's own executor, which stays theirs to shut down."""

    def __init__(self, executor: Any) -> None:
        self.executor = executor

    def submit(self, job: Job, task: Task) -> "Away":
        return Away(self.executor, job, task)


class Away:
    def __init__(self, executor: Any, job: Job, task: Task) -> None:
        self.future = self.guarded(executor.submit, _run_away, _Parcel(job), task)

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


class _Parcel:
    """A job that survives any pickler, though its function be a lambda."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __reduce__(self) -> Any:
        import cloudpickle

        return _unwrap, (cloudpickle.dumps(self.job),)


def _unwrap(data: bytes) -> _Parcel:
    return _Parcel(pickle.loads(data))


def _run_away(parcel: _Parcel, task: Task) -> Outcome:
    return timed(parcel.job.run_away, task)
