"""What all kinds of worker have in common, as the trainer's process sees them.

A worker runs tasks of a job. The job is a `Job`, which is a map's function, or a `Host` of whole
pipelines. It is sent once, and lives in the worker for as long as it does in the trainer.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from ...engine.watch import DrawsError
from ...errors import WorkerError

Task: TypeAlias = tuple[Any, ...]  # The arguments of a job's `run`.
Outcome: TypeAlias = tuple[Any, float]  # What `run` returned, and the seconds that it took.
# What to do about the values that functions read from imported modules. See module_values.py.
ModuleValues: TypeAlias = Literal["send", "check", "leave"]

ATTEMPTS = 3  # How many workers one element may kill.
MOST_LOSSES = 20  # How many may be lost in a row through no fault of the task.
MOST_ELEMENTS = 4096  # In one chunk of a hosted pipeline, or in one task on a cluster.
CLUSTER_BYTES = 8 << 20  # The same in bytes, on a cluster.
_WORK_PER_OVERHEAD = 8
_LEAST_BYTES_TO_TIME = 256 << 10


class Failed:
    """Stands in a list of results for an element that raised."""

    def __init__(self, error: Exception, fatal: bool = False) -> None:
        self.error = error
        self.fatal = fatal or isinstance(error, DrawsError)  # on_error="skip" does not cover it.

    def __reduce__(self) -> Any:
        """Keep the type of any exception, also of one that pickle could not rebuild."""
        import cloudpickle

        error = self.error
        trace = "".join(traceback.format_exception(error)).rstrip() if error.__traceback__ else ""
        whole, attributes = None, {}
        with contextlib.suppress(Exception):
            attributes = pickle.loads(cloudpickle.dumps(vars(error)))
            if str(pickle.loads(data := cloudpickle.dumps(error))) == str(error):
                whole = data
        return _rebuild, (type(error), whole, str(error), attributes, trace, self.fatal)


def _rebuild(kind: Any, whole: Any, text: str, attributes: Any, trace: str, fatal: bool) -> Failed:
    error = pickle.loads(whole) if whole else kind.__new__(kind, text)
    vars(error).update(attributes)
    if trace:
        error.add_note(f"in a worker:\n{trace}")
    return Failed(error, fatal)


class WorkerLost(WorkerError):
    """The worker is gone. If it `died` with the task in hand, the task may be to blame."""

    def __init__(self, text: str, died: bool = True) -> None:
        super().__init__(text)
        self.died = died


class LargeAnswer(NamedTuple):
    """An answer that is ready in a worker, and will take time to arrive."""

    size: int
    fetch: Callable[[], Any]


class Seat(NamedTuple):
    """One of `total` pieces of work that are to be spread evenly over a cluster."""

    number: int
    total: int
    salt: int = 0  # It keeps unrelated work from preferring the same machines.


class Link:
    """What has been measured of the way to a cluster's workers and back."""

    overhead = math.inf  # The least time that a task has spent on the way and in the scheduler.
    seconds_per_byte = 0.0  # Of the latest large reply.

    def record(self, overhead: float, transfer_seconds: float, size: int) -> None:
        self.overhead = min(self.overhead, overhead)
        if size >= _LEAST_BYTES_TO_TIME:
            self.seconds_per_byte = transfer_seconds / size

    @property
    def task_seconds(self) -> float:
        """How long a task has to work, so that its worker spends little time waiting."""
        wanted = _WORK_PER_OVERHEAD * self.overhead if self.overhead < math.inf else 0
        return min(max(wanted, 0.25), 2.0)


def timed(run: Callable[..., Any], task: Task) -> Outcome:
    start = time.perf_counter()
    return run(*task), time.perf_counter() - start


class Worker:
    """A worker that runs each task on the calling thread. The other kinds derive from it."""

    capacity = math.inf  # How many tasks it can run at once.
    shares_memory = True  # If so, nothing has to be pickled.
    is_sticky = True  # Whether each task reaches the same copy of its job as the task before.
    # A hosted pipeline's elements travel in chunks of up to this much work and memory.
    chunk_seconds, chunk_bytes = 0.1, 2 << 20
    chunk_growth = 2  # By what factor a chunk may be longer than the one before.
    module_values: ModuleValues = "check"
    link: Link | None = None  # It is set where the workers are across a network.

    def place(self, seat: Seat) -> Worker:
        """Return the worker that is to do the work of `seat` at present."""
        return self

    def has_started(self, job: Any) -> bool:
        """Return whether a death during the next task could be put down to that task."""
        return True

    def attempt(self, job: Any, task: Task) -> Outcome:
        """Run one task, or raise `WorkerLost`."""
        return timed(job.run, task)

    def run(self, job: Any, task: Task) -> Outcome:
        """Run a map's task, and try again if the worker is lost."""
        return self.attempt(job, task)

    def ask(self, job: Any, *question: Any) -> Any:
        """Return `job.answer(*question)`, even while a task runs, or None if the job is gone.

        It may return a `LargeAnswer` in its place.
        """
        return job.answer(*question)

    def interrupt(self) -> None:
        """Make `attempt` return soon. Called from another thread."""

    def close(self) -> Any:
        """Free what is left. Called from a thread that ran its tasks."""


class RemoteWorker(Worker):
    """A worker in another process, which may be lost."""

    shares_memory = False
    interrupted = False

    def run(self, job: Any, task: Task) -> Outcome:
        items, indices, *rest = task
        deaths = 0
        for _ in range(MOST_LOSSES):
            try:
                return self.attempt(job, task)
            except WorkerLost as lost:
                deaths += lost.died
                text = f"the element at position {indices[0]} killed its worker {deaths} times"
                error: Exception = WorkerError(f"{text}: {lost}" if deaths else str(lost))
                if deaths == (ATTEMPTS if len(items) == 1 else 1):
                    break
            except Exception as failure:
                error = failure
                break
        # A warning that the filters here turn into an error would not come a second time.
        if len(items) <= 1 or self.interrupted or isinstance(error, Warning):
            return [Failed(error, fatal=True)] * len(items), 1.0
        results: list[Any] = []  # Find the element that is to blame.
        for item, index in zip(items, indices, strict=True):
            results += self.run(job, ([item], [index], *rest))[0]
            if type(results[-1]) is Failed and rest[-1]:
                break
        return results, 1.0

    def interrupt(self) -> None:
        self.interrupted = True
