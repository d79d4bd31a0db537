"""Running a map's function on workers. `Pool.submit(job, task)` gives a future of the outcome.

`job.py` applies the function to a list of elements, and `sizing.py` chooses how long that list is.
"""

import contextlib
from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import partial
from queue import SimpleQueue

from ..transport.thread import Thread, join
from ..transport.worker import Failed, Outcome, Task, Worker, timed
from .job import Job, without_frames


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

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.queue: SimpleQueue[PendingTask | None] = SimpleQueue()
        self.started = self.closed = False
        self.workers = workers
        self.threads = [Thread(partial(self.serve, w), "iterstate-worker") for w in self.workers]

    def submit(self, job: Job, task: Task) -> PendingTask:
        self.queue.put(pending := PendingTask(job, task))
        if not self.started:
            for thread in self.threads:
                thread.start()
            self.started = True
        if self.closed:  # The workers may have left before the task came.
            pending.cancel()
        return pending

    def serve(self, worker: Worker) -> None:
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
