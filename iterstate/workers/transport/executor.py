"""The user's own `concurrent.futures.Executor`, which stays theirs to shut down."""

import uuid
from collections.abc import Callable
from concurrent import futures  # It loads ThreadPoolExecutor only when that is named.
from functools import partial
from typing import Any

from ...errors import WorkerError
from . import forwarding, pickling, remote_job
from .pickling import Portable
from .worker import Failed, Outcome, Task, Worker, timed


class _Work(Portable):
    """It arrives as a function that loads it, as an error in unpickling would break the pool."""

    def __reduce__(self) -> Any:
        load, arguments = super().__reduce__()
        return partial, (load, *arguments)


class ExecutorTask:
    """One task of a map."""

    def __init__(self, executor: Any, job: Any, task: Task) -> None:
        self.future = _guarded(executor.submit, _run_map_task, _Work((job, task), "check"))
        self.cancel = self.future.cancel

    def result(self) -> Any:
        reply = _guarded(self.future.result)
        return pickling.load_reply(reply) if isinstance(reply, bytes) else reply


class ExecutorWorker(Worker):
    """All the workers of an executor, for one `Host`. There is no telling which gets a task."""

    def __init__(self, executor: Any) -> None:
        self.executor, self.name = executor, uuid.uuid4().hex
        self.shares_memory = self.is_sticky = isinstance(executor, futures.ThreadPoolExecutor)
        if not self.is_sticky:  # Most tasks begin with a restore, which a long chunk makes up for.
            self.chunk_seconds, self.chunk_bytes = 1.0, 16 << 20

    def attempt(self, job: Any, task: Task) -> Outcome:
        if self.shares_memory:
            return self.wait_for(timed, job.run, task)  # type: ignore[no-any-return]
        return pickling.load_reply(self.call(job, "run", task))

    def ask(self, job: Any, *question: Any) -> Any:
        return self.call(job, "answer", question)

    def call(self, job: Any, method: str, arguments: Task) -> Any:
        code, task = pickling.dumps(job), pickling.dumps_task(arguments)
        return self.wait_for(remote_job.call_and_linger, self.name, code, method, task)

    def wait_for(self, *call: Any) -> Any:
        return _guarded(_guarded(self.executor.submit, *call).result)


def _guarded(action: Callable[..., Any], *args: Any) -> Any:
    try:
        return action(*args)
    except futures.BrokenExecutor as error:
        raise WorkerError(f"the executor broke, and only you can replace it: {error}") from error


def _run_map_task(work: _Work | Callable[[], tuple[Any, Task]]) -> Outcome | bytes:
    """Run a task. An executor's own pickling may fail on a class that was defined in a script."""
    if isinstance(work, _Work):  # It was not pickled, so this is the trainer's own process.
        return timed(work.value[0].run_on_executor, work.value[1])
    with forwarding.collecting() as notices:
        job, task = work()
        results, seconds = timed(job.run_on_executor, task)
    try:
        return pickling.dumps_data(((results, seconds), notices))
    except Exception:
        return pickling.dumps_data(((list(map(_sendable, results)), seconds), notices))


def _sendable(result: Any) -> Any:
    try:
        pickling.dumps_task(result)
    except TypeError as error:
        return Failed(error, fatal=True)
    return result
