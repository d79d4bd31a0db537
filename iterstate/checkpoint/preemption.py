"""The signals that announce a preemption, held until the loop can act on them."""

import _thread
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from .shutdown import exit_now

log = logging.getLogger("iterstate")

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_GRACE_SECONDS = 0.5  # After a signal, a wait for our own pipeline is cut off at this age.
_GIVE_UP_SECONDS = 25.0  # A wait for data that cannot be cut off then ends the process.


class Stalled(BaseException):
    """Breaks out of a wait for data that has outlasted a signal."""


class Signals:
    """Catches SIGTERM and SIGUSR1 between `hold` and `release`. Only the main thread can."""

    def __init__(self, finish_writing: Callable[[], None]) -> None:
        self.received = 0
        self.fetching_since: float | None = None  # Set while the loop waits for any rank's data.
        self.may_interrupt = False  # Set while that wait can be broken by raising Stalled.
        self._finish_writing = finish_writing
        self._holding = False
        self._frame: FrameType | None = None
        self._earlier: dict[int, Any] = {}
        self._lock = threading.RLock()

    def hold(self) -> None:
        if not self._holding and threading.current_thread() is threading.main_thread():
            self._holding = True
            for number in _SIGNALS:
                if (handler := signal.getsignal(number)) != self._handle:
                    self._earlier[number] = handler
                    signal.signal(number, self._handle)

    def release(self) -> None:
        """Give the signals back, along with one that the loop has not acted on."""
        with self._lock:
            self._holding = False
        if threading.current_thread() is threading.main_thread():
            self._restore_handlers()
        number, self.received = self.received, 0
        if number:
            self._finish_writing()
            os.kill(os.getpid(), number)

    def call_earlier_handler(self) -> None:
        """Call the handler that was there before, if this process got a signal."""
        number, self.received = self.received, 0
        if callable(handler := self._earlier.get(number)):
            handler(number, self._frame)

    def _restore_handlers(self) -> None:
        for number, handler in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _waited(self) -> float:
        since = self.fetching_since
        return 0.0 if since is None else time.monotonic() - since

    def _stalled(self) -> bool:
        return self.may_interrupt and self._waited() > _GRACE_SECONDS

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._holding:  # Released on another thread, or put back by a loop that came later.
            if callable(handler := self._earlier[number]):
                handler(number, frame)
            elif handler != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not self.received:
            self.received, self._frame = number, frame
            _thread.start_new_thread(self._watch, (number,))  # `threading` would take locks.
        elif self._stalled():
            self.may_interrupt = False
            raise Stalled

    def _watch(self, number: int) -> None:
        """Leave a source that answers soon to finish, and break or end the wait for any other."""
        began = time.monotonic()
        while min(self._waited(), time.monotonic() - began) < _GIVE_UP_SECONDS:
            time.sleep(_GRACE_SECONDS / 2)
            with self._lock:
                if not self._holding or not self.received:
                    return
                if self._stalled():
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
        log.error(
            "no data came for %g s after the signal, as the source of this rank or another has "
            "stalled. Exiting without a new checkpoint",
            _GIVE_UP_SECONDS,
        )
        self._finish_writing()
        exit_now(128 + number)


def _after_fork() -> None:
    """A process that a training step forks, such as a Pool's worker, must still end on SIGTERM."""
    for number in _SIGNALS:
        if isinstance(signals := getattr(signal.getsignal(number), "__self__", None), Signals):
            signals.received, signals._lock = 0, threading.RLock()
            signals._restore_handlers()


os.register_at_fork(after_in_child=_after_fork)
