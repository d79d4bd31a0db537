"""A worker process, from the inside."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from . import forwarding
from .channel import Channel
from .job import Failed
from .worker import timed

_PR_SET_PDEATHSIG = 1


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
    notices = forwarding.collect_for_ever()
    try:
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
    except (EOFError, ConnectionError):
        os._exit(0)


def _answer(connection: Connection, jobs: dict[int, Any]) -> None:
    """Serve requests for states. This has its own thread, so that no stalled task holds it up."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (number, question), answer = connection.recv(), None
            with contextlib.suppress(Exception):  # The trainer can do without an answer.
                answer = jobs[number].answer(*question)
            connection.send_bytes(answer or b"")


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
