"""Finds out whether a stage holds the GIL, computes outside it, or waits.

The pipeline runs again, on one thread and with no workers. A second thread wakes every millisecond
and notes whether it had to wait for the GIL, and how much CPU time has been used.
"""

import contextlib
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, TypeAlias

from ..engine import Context, Node, Recipe
from ..engine.stats.table import Path, Row
from ..stages.read_ahead import Direct

Behavior: TypeAlias = Literal["holds the GIL", "computes outside the GIL", "waits"]

_PERIOD = 0.001  # The seconds between two samples, and Python's switch interval meanwhile.
_LEAST_SAMPLES, _ENOUGH_SAMPLES = 10, 150
_LEAST_GIL_SHARE = 0.5  # From here on, threads could at most double its speed.
_LEAST_CPU_SHARE = 0.2  # It is low, as a busy machine gives even a busy thread only part of a core.


class _UncachedNode(Node):
    """Computes what a cache would give."""

    def __init__(self, recipe: Recipe, *more: Any) -> None:
        if recipe.role.caches:
            recipe = recipe._replace(plan=recipe.plan._replace(inline_stage=Direct))
        super().__init__(recipe, *more)


class _Sampler(threading.Thread):
    def __init__(self, node: Node, path: Path) -> None:
        super().__init__(name="iterstate-profile", daemon=True)
        self.clock, self.rows, self.path = node.meter.clock, node.meter.stats.rows, path
        self.is_done = False
        self.samples = self.held = 0
        self.seconds = self.cpu_seconds = 0.0

    def run(self) -> None:
        while not self.is_done:
            start, cpu, sleeps = time.perf_counter(), _cpu_of_others(), _sleeps()
            time.sleep(_PERIOD)
            running: Row | None = self.clock.running
            seconds, sleeps = time.perf_counter() - start, _sleeps() - sleeps
            if running and running is self.rows.get(self.path):
                # Waiting for the GIL is a second sleep. Where sleeps are not counted, the delay has
                # to tell, although a busy machine causes delays too.
                self.held += sleeps > 1 if sleeps else seconds > 2 * _PERIOD
                self.samples, self.seconds = self.samples + 1, self.seconds + seconds
                self.cpu_seconds += _cpu_of_others() - cpu
                self.is_done |= self.samples >= _ENOUGH_SAMPLES

    def behavior(self) -> Behavior | None:
        if self.samples < _LEAST_SAMPLES:
            return None
        if self.held >= _LEAST_GIL_SHARE * self.samples:
            return "holds the GIL"
        computes = self.cpu_seconds >= _LEAST_CPU_SHARE * self.seconds
        return "computes outside the GIL" if computes else "waits"


def behavior_of(recipe: Recipe, path: Path, seconds: float) -> Behavior | None:
    """Return what the stage at `path` does with its time, or None if too little was seen of it."""
    context = Context.at_start(0, is_inline=True)
    node, interval = _UncachedNode(recipe, context), sys.getswitchinterval()
    sampler = _Sampler(node, path)
    sys.setswitchinterval(_PERIOD)
    sampler.start()
    try:
        # A function may work only in its worker. The clock gets no ticks, and so stays on.
        with contextlib.suppress(Exception), time_limit(seconds):
            while not sampler.is_done and node.read(1):
                pass
    finally:
        sampler.is_done = True
        sampler.join()
        sys.setswitchinterval(interval)
        context.run.close()
        node.close()
    return sampler.behavior()


def _cpu_of_others() -> float:
    return time.process_time() - time.thread_time()


def _sleeps() -> int:
    """Return how often this thread has blocked, or 0 if the system does not tell."""
    who = getattr(resource, "RUSAGE_THREAD", None)
    return 0 if who is None else resource.getrusage(who).ru_nvcsw


class _TimeIsUp(BaseException):
    """Like Ctrl-C, it passes through `except Exception`."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Leave the block, with no error, once `seconds` have passed. It needs the main thread.

    It also ends a read that never returns.
    """

    def interrupt(*_: Any) -> NoReturn:
        raise _TimeIsUp

    # SIGALRM is left alone, as users' functions may have their own time limits.
    arguments = threading.get_ident(), signal.SIGUSR2
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), signal.pthread_kill, arguments)
    previous = signal.signal(signal.SIGUSR2, interrupt)
    try:
        with contextlib.suppress(_TimeIsUp):
            try:
                timer.start()
                yield
            finally:
                timer.cancel()
                timer.join()
    finally:
        signal.signal(signal.SIGUSR2, previous)
