"""Helpers that share no code with the package."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("ITERSTATE_TEST_DATA", ROOT.parent / "shared" / "data"))


def plain(value):
    """A form that `==` compares by value and by type."""
    kind = type(value).__name__
    if isinstance(value, dict):
        return kind, [(plain(key), plain(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return kind, [plain(part) for part in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(map(repr, value))
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if hasattr(value, "tolist"):
        return kind, str(value.dtype), tuple(value.shape), repr(value.tolist())
    return kind, repr(value)


def read(pipeline, n=None):
    with pipeline.iterate() as iterator:
        return list(islice(iterator, n))


def take(iterator, n):
    return list(islice(iterator, n))


def state_after(pipeline, n):
    with pipeline.iterate() as iterator:
        take(iterator, n)
        return json.loads(json.dumps(iterator.state_dict()))


def restored(pipeline, state, **options):
    iterator = pipeline.iterate()
    iterator.load_state_dict(state, **options)
    return iterator


def unseen(fn):
    """Return `fn` in a form in which nothing can tell it from another, as if it were in a file."""
    box = queue.SimpleQueue()
    box.put(fn)

    def call(*args):
        box.put(found := box.get())
        return found(*args)

    return call


def assert_exact(make, limit=None, every=1, window=None):
    """Restore at each position into a new pipeline, and compare with an unbroken run."""
    with make().iterate() as iterator:
        states, whole = {0: iterator.state_dict()}, []
        for element in islice(iterator, limit):
            whole.append(plain(element))
            if len(whole) % every == 0:
                states[len(whole)] = iterator.state_dict()
        states[len(whole)] = iterator.state_dict()
    for position, state in states.items():
        stop = min(limit or sys.maxsize, position + (window or sys.maxsize))
        with restored(make(), state) as iterator:
            assert iterator.position == position
            assert list(map(plain, islice(iterator, stop - position))) == whole[position:stop], (
                position
            )
    return len(whole)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def _command(code, args):
    head = "import json, os, signal, sys\nimport numpy as np\nimport iterstate as its\n"
    return [sys.executable, "-c", head + textwrap.dedent(code), *map(str, args)]


def python(code, *args, code_is=0, env=None):
    """Run a program in a new process, and return what it printed."""
    done = subprocess.run(
        _command(code, args), capture_output=True, text=True, cwd=ROOT, env=os.environ | (env or {})
    )
    assert done.returncode == code_is, done.stderr[-3000:]
    return done.stdout


@contextlib.contextmanager
def spawn(code, *args):
    """Start a program in a process group of its own, with pipes."""
    pipe = subprocess.PIPE
    options = {"stdin": pipe, "stdout": pipe, "text": True, "cwd": ROOT, "start_new_session": True}
    with subprocess.Popen(_command(code, args), **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGKILL)


def alive(pid):
    if os.path.isdir("/proc/self"):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        return False
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("iterstate")]


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


class ThreadGroup:
    def __init__(self, rank, world_size, barrier, board):
        self.rank, self.world_size, self.barrier, self.board = rank, world_size, barrier, board
        self.thread = threading.current_thread()

    def all_gather(self, value):
        assert threading.current_thread() is self.thread
        self.board[self.rank] = value
        self.barrier.wait(120)
        values = list(self.board)
        self.barrier.wait(120)
        return values


def on_ranks(world_size, job, errors=False):
    """Run `job(group)` on a thread for each rank. With `errors`, exceptions are results too."""
    barrier, board, results = threading.Barrier(world_size), [None] * world_size, {}

    def run(rank):
        try:
            results[rank] = job(ThreadGroup(rank, world_size, barrier, board))
        except BaseException as error:
            results[rank] = error
            if not errors:
                barrier.abort()

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(world_size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    failures = [result for result in results.values() if isinstance(result, BaseException)]
    for skipped in (error for error in failures if type(error).__name__ == "Skipped"):
        raise skipped  # Child processes use this module too, so it does not import pytest.
    if failures and not errors:
        raise min(failures, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [results[rank] for rank in range(world_size)]


@contextlib.contextmanager
def unless_all_is_bad(good):
    """Let a reader that skips bad records raise, if there are no `good` ones."""
    try:
        yield
    except Exception as error:
        if good or "failed on every element" not in "".join(getattr(error, "__notes__", ())):
            raise
