"""What happens when the program is told to end, or ends.

`Signals` catches the signals that announce a preemption, so that the loop can save before it exits.
The exit hooks finish background saves, and set the exit code.
"""

import _thread
import atexit
import contextlib
import gc
import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from ..errors import quoted
from ..store.storage import Folder
from .folder.write import unfinished

log = logging.getLogger("iterstate")

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_GRACE_SECONDS = 0.5  # After a signal, a pipeline gets this long to deliver its element.
_GIVE_UP_SECONDS = 25.0  # If the wait cannot be interrupted, the process exits after this long.
_SLOWEST_RATE = 1 << 20  # A request to the store also gets a second for each this many bytes.

# The signal handlers of loops that have not ended, and that the program may have left.
_listening: set["Signals"] = set()
_registered = _exiting = False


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
            _listening.add(self)  # The program exits with the code of a signal that is still held.
            finish_saves_at_exit()
            for number in _SIGNALS:
                if (handler := signal.getsignal(number)) != self._handle:
                    self._previous_handlers[number] = handler
                    signal.signal(number, self._handle)

    def uninstall(self) -> None:
        """Restore the previous handlers, and resend a signal that the loop has not acted on."""
        with self._lock:
            self._installed = False
        _listening.discard(self)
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
        _exit_now(128 + number)

    def _watch_store(self, number: int) -> None:
        """After a signal, report a slow request to a remote store, and exit if it has stalled."""
        began, reported, root = time.monotonic(), False, quoted(self._store.root)
        while self.received:
            for since, size in list(self._store.requests.values()):
                waited = time.monotonic() - max(since, began)
                limit = _GIVE_UP_SECONDS + size // _SLOWEST_RATE
                if waited > limit:
                    log.error("%s did not answer for %g s. Exiting without waiting", root, limit)
                    _exit_now(128 + number)
                if waited > _GIVE_UP_SECONDS / 10 and not reported:
                    log.warning("got a signal, and waiting up to %g s for %s", limit, root)
                    reported = True
            time.sleep(_GRACE_SECONDS / 2)


def _after_fork() -> None:
    """A process that a training step forks, such as a Pool's worker, must still end on SIGTERM."""
    unfinished.clear()
    _listening.clear()
    for number in _SIGNALS:
        if isinstance(signals := getattr(signal.getsignal(number), "__self__", None), Signals):
            signals.received, signals._lock = 0, threading.RLock()
            signals._restore_handlers()


os.register_at_fork(after_in_child=_after_fork)


def finish_saves_at_exit() -> bool:
    """Register the exit hook. Return False if the program is already exiting."""
    global _registered
    if not _registered:
        # s3fs needs concurrent.futures, which refuses work once its own exit hook has run. That is
        # before atexit's hooks, so ours must be of the same kind. They run in reverse order.
        try:
            import concurrent.futures.thread  # noqa: F401

            threading._register_atexit(_finish)  # type: ignore[attr-defined]
        except RuntimeError:
            return False
        _registered = True
    return not _exiting


def _finish() -> None:
    global _exiting
    _exiting = True
    atexit.unregister(_set_exit_code)
    atexit.register(_set_exit_code)  # Hooks run in reverse, so this one is now the first.
    for save in list(unfinished):
        save.finish_writing()
    for save in list(unfinished):
        save.finish_committing()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # A child process may skip atexit.
        _set_exit_code(run_hooks=False)


def _set_exit_code(run_hooks: bool = True) -> None:
    """After a failed save or a held signal, run the other exit hooks, flush open files, and exit.

    An exit hook cannot change the exit code in any other way than by ending the process.
    """
    atexit.unregister(_set_exit_code)
    code = max((128 + one.received for one in _listening if one.received), default=0)
    for signals in list(_listening):
        signals.call_previous_handler()
        signals.uninstall()
    for save in list(unfinished):
        log.error("%s", save.failure_message())
        code = 1
    if code:
        if run_hooks:
            atexit._run_exitfuncs()
        for file in gc.get_objects():
            if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    file.flush()
        _exit_now(code)


def _exit_now(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
