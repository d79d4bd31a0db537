"""A worker process, as its parent sees it.

Each is a fresh interpreter with one task at a time, so a death names its task. In a pool of loky or
multiprocessing, one death breaks every task in flight.
"""

import itertools
import os
import signal
import socket
import subprocess
import sys
import weakref
from typing import Any

from ..errors import WorkerError
from . import pickling
from .channel import Channel, new_memory
from .job import Failed, Job
from .pool import Outcome, Task, ThreadWorker

_ATTEMPTS = 3
_SERVE = f"from {__package__}.child import serve; serve(*map(int, sys.argv[1:4]))"
_START = f"import sys; sys.path[:] = sys.argv[4:]; {_SERVE}"
# Idle threads of numerical libraries should sleep, not spin. Their number stays as it is, since it
# can change the last bits of a sum.
_SLEEP_WHEN_IDLE = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# A worker frees all its results after each task. glibc would give that memory back to the kernel,
# and then fault every page in again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class ProcessWorker(ThreadWorker):
    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.known: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()
        self.numbers = itertools.count()
        self.interrupted = False

    def start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            memory = new_memory()
            self.channel = Channel(os.dup(ours.fileno()), memory)
            numbers = map(str, (theirs.fileno(), memory, os.getpid()))
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *numbers, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), memory),
                env=_SLEEP_WHEN_IDLE | _KEEP_FREED_MEMORY | dict(os.environ),
                start_new_session=True,  # Out of reach of signals to the trainer's process group.
            )
        self.known.clear()

    def run(self, job: Job, task: Task) -> Outcome:
        items, indices, *rest = task
        for _ in range(_ATTEMPTS if len(items) == 1 else 1):
            try:
                return self.attempt(job, task)
            except WorkerError as death:
                text = f"the element at position {indices[0]} killed its worker {_ATTEMPTS} times"
                error: Exception = WorkerError(f"{text}: {death}")
            except Exception as failure:
                error = failure
                break
        if len(items) == 1 or self.interrupted:
            return [Failed(error, fatal=True)] * len(items), 1.0
        results: list[Any] = []  # Find the element that is to blame.
        for item, index in zip(items, indices, strict=True):
            results += self.run(job, ([item], [index], *rest))[0]
            if type(results[-1]) is Failed and rest[-1]:
                break
        return results, 1.0

    def attempt(self, job: Job, task: Task) -> Outcome:
        if self.process is None and not self.interrupted:
            self.start()
        if self.interrupted:
            raise WorkerError("the iterator was closed")
        try:
            code = None if job in self.known else pickling.dumps(job)
            number = self.known[job] if code is None else next(self.numbers)
            message = self.channel.encode((number, code, list(self.known.values()), task))
        except Exception as error:
            text = f"the function or an element cannot be sent to a worker process: {error}"
            raise TypeError(f'{text}. Use executor="thread"') from error
        try:
            self.channel.connection.send_bytes(message)
            reply = self.channel.connection.recv_bytes()
        except (OSError, EOFError):
            raise WorkerError(self.close()) from None
        outcome = self.channel.decode(reply)
        if type(outcome) is Failed:
            raise outcome.error
        self.known[job] = number
        return outcome  # type: ignore[no-any-return]

    def interrupt(self) -> None:
        self.interrupted = True
        if process := self.process:
            process.kill()

    def close(self) -> Any:
        """End the process, and say how it ended."""
        process, self.process = self.process, None
        if process is None:
            return None
        self.channel.close()
        try:
            code = process.wait(0 if self.interrupted else 1)
        except subprocess.TimeoutExpired:
            process.kill()
            code = process.wait()
        return f"it ended with {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
