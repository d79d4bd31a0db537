"""A job in a process that is not ours: a worker of a Dask cluster or of the user's executor."""

import pickle
import threading
import weakref
from typing import Any

from ...errors import WorkerError
from . import forwarding, pickling
from .worker import Failed, timed

_IDLE_SECONDS = 60.0
_SMALL_ANSWER_BYTES = 256 << 10

_jobs: weakref.WeakValueDictionary[str, "RemoteJob"] = weakref.WeakValueDictionary()
_timers: dict[str, threading.Timer] = {}


class RemoteJob:
    """Keeps a job alive for as long as it is alive itself. Tasks and results are pickled bytes.

    On Dask it is the result of a task. So the cluster frees it when the trainer closes or dies.
    """

    kept: bytes | None = None  # A large answer that the trainer is about to fetch.

    def __init__(self, name: str, *code: bytes) -> None:
        self.name, self.code = name, b"".join(code)
        self.job = pickle.loads(self.code)
        _jobs[name] = self
        weakref.finalize(self, self.job.close)

    def __reduce__(self) -> Any:
        """Dask may spill or move a result. The job then starts empty, as on a new worker."""
        return RemoteJob, (self.name, self.code)

    def run(self, *task: bytes) -> bytes:
        with forwarding.collecting() as notices:
            try:
                outcome = timed(self.job.run_on_executor, pickle.loads(b"".join(task)))
                return pickling.dumps_data((outcome, notices))
            except SystemExit as stop:  # It would end the worker for good.
                failure = WorkerError(f"a function called sys.exit({stop.code!r}) in a worker")
                return pickling.dumps_data((Failed(failure), []))
            except Exception as error:
                error.add_note("while a task or its result was being passed to or from a worker")
                return pickling.dumps_data((Failed(error), []))


def answer(name: str, question: bytes) -> Any:
    remote = _jobs.get(name)
    return remote and remote.job.answer(*pickle.loads(question))


def answer_or_keep(name: str, question: bytes) -> Any:
    """Return a small answer, or the size of a large one, so that the trainer allows it time."""
    remote, found = _jobs.get(name), answer(name, question)
    if not remote or len(found or b"") <= _SMALL_ANSWER_BYTES:
        return found
    remote.kept = found
    return len(found)


def take_kept(name: str) -> bytes | None:
    remote = _jobs[name]
    found, remote.kept = remote.kept, None
    return found


def call_and_linger(name: str, code: bytes, method: str, task: bytes) -> Any:
    """Call `run` or `answer`, and keep the job for a while in case its next task comes here too."""
    remote = _jobs.get(name) or RemoteJob(name, code)
    if timer := _timers.pop(name, None):
        timer.cancel()
    try:
        return remote.run(task) if method == "run" else answer(name, task)
    finally:
        timer = _timers[name] = threading.Timer(_IDLE_SECONDS, _forget, [remote])
        timer.daemon = True
        timer.start()


def _forget(remote: RemoteJob) -> None:
    _timers.pop(remote.name, None)
