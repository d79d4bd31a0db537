"""A worker process, from the inside."""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time

from .channel import Channel
from .job import Failed, Job
from .pool import timed

_PR_SET_PDEATHSIG = 1


def serve(socket: int, memory: int, parent: int) -> None:
    # Slurm signals every process of a job. The parent needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # This works even while native code holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    for descriptor in (socket, memory):
        os.set_inheritable(descriptor, False)
    channel, jobs = Channel(socket, memory), dict[int, Job]()
    try:
        while True:
            message = channel.connection.recv_bytes()
            try:
                number, code, alive, task = channel.decode(message)
                jobs = {key: jobs[key] for key in alive}
                if code:
                    jobs[number] = pickle.loads(code)
                reply = channel.encode(timed(jobs[number].run, task))
            except Exception as error:
                error.add_note("while a task or its result was being passed to or from a worker")
                reply = channel.encode(Failed(error))
            sys.stdout.flush()
            channel.connection.send_bytes(reply)
    except (EOFError, ConnectionError):
        os._exit(0)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
