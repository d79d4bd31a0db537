"""A worker process: `ProcessWorker` in the parent, and `serve` in the child.

Each is a fresh interpreter with one task at a time, so a death names its task. In a pool of loky or
multiprocessing, one death breaks every task in flight.
"""

import contextlib
import ctypes
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from multiprocessing.connection import Connection
from typing import Any

from ...errors import WorkerError
from . import forwarding, pickling
from .channel import Channel, new_memory
from .worker import Failed, Outcome, RemoteWorker, Task, WorkerLost, timed

_SERVE = f"from {__name__} import serve; serve(*map(int, sys.argv[1:5]))"
_START = f"import sys; sys.path[:] = sys.argv[5:]; {_SERVE}"
# Idle threads of numerical libraries should sleep, not spin. Their number stays as it is, since it
# can change the last bits of a sum.
_SLEEP_WHEN_IDLE = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# A worker frees all its results after each task. glibc would give that memory back to the kernel,
# and then fault every page in again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_PR_SET_PDEATHSIG = 1
_HUNG_UP = EOFError, ConnectionError


class ProcessWorker(RemoteWorker):
    module_values = "send"

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.known: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.numbers = itertools.count()

    def start(self) -> None:
        ours, theirs = socket.socketpair()
        asking, answering = socket.socketpair()
        with ours, theirs, asking, answering:
            memory = new_memory()
            self.channel = Channel(os.dup(ours.fileno()), memory)
            self.questions = Connection(os.dup(asking.fileno()))  # It closes when it is dropped.
            descriptors = theirs.fileno(), answering.fileno(), memory
            numbers = map(str, (*descriptors, os.getpid()))
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *numbers, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_SLEEP_WHEN_IDLE | _KEEP_FREED_MEMORY | dict(os.environ),
                start_new_session=True,  # Out of reach of signals to the trainer's process group.
            )
        self.known.clear()

    def has_started(self, job: Any) -> bool:
        return self.process is not None and job in self.known

    def attempt(self, job: Any, task: Task) -> Outcome:
        if self.process is None and not self.interrupted:
            self.start()
        if self.interrupted:
            raise WorkerError("the iterator was closed")
        code = None if job in self.known else pickling.dumps(job, self.module_values)
        number = self.known[job] if code is None else next(self.numbers)
        with pickling.sending():
            message = self.channel.encode((number, code, list(self.known.values()), task))
        try:
            self.channel.connection.send_bytes(message)
            reply = self.channel.connection.recv_bytes()
        except (OSError, EOFError):
            raise WorkerLost(self.close()) from None
        outcome = pickling.open_reply(*self.channel.decode(reply))
        self.known[job] = number
        return outcome

    def ask(self, job: Any, *question: Any) -> Any:
        questions = self.questions
        questions.send((self.known.get(job), question))
        return questions.recv_bytes() or None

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


def serve(socket: int, questions: int, memory: int, parent: int) -> None:
    # Slurm signals every process of a job. The parent needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # This works even while native code holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    for descriptor in (socket, questions, memory):
        os.set_inheritable(descriptor, False)
    channel, jobs = Channel(socket, memory), dict[int, Any]()
    threading.Thread(target=_answer, args=[Connection(questions), jobs], daemon=True).start()
    with forwarding.collecting(all_threads=True) as notices, contextlib.suppress(*_HUNG_UP):
        while True:
            message = channel.connection.recv_bytes()
            try:
                number, code, alive, task = channel.decode(message)
                for key in jobs.keys() - alive:
                    del jobs[key]
                if code:
                    jobs[number] = pickle.loads(code)
                outcome = timed(jobs[number].run, task)
                reply = channel.encode((outcome, [notices.pop(0) for _ in range(len(notices))]))
                del outcome, task
            except Exception as error:
                error.add_note("while a task or its result was being passed to or from a worker")
                reply = channel.encode((Failed(error), []))
            sys.stdout.flush()
            channel.connection.send_bytes(reply)
    os._exit(0)


def _answer(connection: Connection, jobs: dict[int, Any]) -> None:
    """Serve requests for states. This has its own thread, so that no stalled task holds it up."""
    with contextlib.suppress(*_HUNG_UP):
        while True:
            (number, question), answer = connection.recv(), None
            with contextlib.suppress(Exception):  # The trainer can do without an answer.
                answer = jobs[number].answer(*question)
            connection.send_bytes(answer or b"")


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
