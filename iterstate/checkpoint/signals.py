"""Catching the signals that announce a preemption, so that the loop can save before it exits."""

import _thread
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..errors import quoted
from ..store.storage import Folder
from . import background

log = logging.getLogger("iterstate")

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_GRACE_SECONDS = 0.5  # After a signal, a pipeline gets this long to deliver its element.
_GIVE_UP_SECONDS = 25.0  # If the wait cannot be interrupted, the process exits after this long.
_SLOWEST_RATE = 1 << 20  # A request to the store also gets a second for each this many bytes.


class FetchInterrupted(BaseException):
    """Raised by the signal handler to stop waiting for a source that has stalled."""


class Signals:
    """Records SIGTERM and SIGUSR1 between `install` and `uninstall`.

    Only the main thread can change handlers. So ours may be left in place after `uninstall`, if
    that ran on another thread, or be put back later by a second loop. It then passes signals on.
    """

    def __init__(self, store: Folder, finish_writing: Callable[[], None]) -> None:
        self.received, self.received_at = 0, 0.0
        self.fetching_since: float | None = None  # Set while the loop waits for any rank's data.
        self.may_interrupt = False  # Set while FetchInterrupted may be raised in that wait.
        self._store, self._finish_writing = store, finish_writing
        self._installed = False
        self._frame: FrameType | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._lock = threading.RLock()

    def install(self) -> None:
        if not self._installed and threading.current_thread() is threading.main_thread():
            self._installed = True
            background.watch(self)
            for number in _SIGNALS:
                if (handler := signal.getsignal(number)) != self._handle:
                    self._previous_handlers[number] = handler
                    signal.signal(number, self._handle)

    def uninstall(self) -> None:
        """Restore the previous handlers, and resend a signal that the loop has not acted on."""
        with self._lock:
            self._installed = False
        background.listening.discard(self)
        if threading.current_thread() is threading.main_thread():
            self._restore_handlers()
        if number := self.received:
            self._finish_writing()
            self.received = 0
            os.kill(os.getpid(), number)

    def call_previous_handler(self) -> None:
        """Call the handler that was there before, if this process got a signal."""
        number, self.received = self.received, 0
        if callable(handler := self._previous_handlers.get(number)):
            handler(number, self._frame)

    def _restore_handlers(self) -> None:
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _waited(self) -> float:
        since = self.fetching_since
        return 0.0 if since is None else time.monotonic() - since

    def _stalled(self) -> bool:
        return self.may_interrupt and self._waited() > _GRACE_SECONDS

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._installed:  # A leftover handler: act as the previous one would.
            if callable(handler := self._previous_handlers[number]):
                handler(number, frame)
            elif handler != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not self.received:
            self.received, self._frame, self.received_at = number, frame, time.monotonic()
            _thread.start_new_thread(self._watchdog, (number,))  # `threading` would take locks.
            _thread.start_new_thread(self._watch_store, (number,))
        elif self._stalled():
            self.may_interrupt = False
            raise FetchInterrupted

    def _watchdog(self, number: int) -> None:
        """After a signal, interrupt a stalled fetch, or exit if it cannot be interrupted."""
        began = time.monotonic()
        while min(self._waited(), time.monotonic() - began) < _GIVE_UP_SECONDS:
            time.sleep(_GRACE_SECONDS / 2)
            with self._lock:
                if not self._installed or not self.received:
                    return
                if self._stalled():
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
        log.error(
            f"no data came for {_GIVE_UP_SECONDS:g} s after the signal, as the source of this rank "
            "or another has stalled. Exiting without a new checkpoint"
        )
        self._finish_writing()
        background.exit_now(128 + number)

    def _watch_store(self, number: int) -> None:
        """After a signal, report a slow request to a remote store, and exit if it has stalled."""
        began, reported, root = time.monotonic(), False, quoted(self._store.root)
        while self.received:
            for since, size in list(self._store.requests.values()):
                waited = time.monotonic() - max(since, began)
                limit = _GIVE_UP_SECONDS + size // _SLOWEST_RATE
                if waited > limit:
                    log.error("%s did not answer for %g s. Exiting without waiting", root, limit)
                    background.exit_now(128 + number)
                if waited > _GIVE_UP_SECONDS / 10 and not reported:
                    log.warning("got a signal, and waiting up to %g s for %s", limit, root)
                    reported = True
            time.sleep(_GRACE_SECONDS / 2)


def _after_fork() -> None:
    """A process that a training step forks, such as a Pool's worker, must still end on SIGTERM."""
    for number in _SIGNALS:
        if isinstance(signals := getattr(signal.getsignal(number), "__self__", None), Signals):
            signals.received, signals._lock = 0, threading.RLock()
            signals._restore_handlers()


os.register_at_fork(after_in_child=_after_fork)
