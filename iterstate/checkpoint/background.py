"""Work that outlives its call: a save's thread, and what is due when the program exits."""

import _thread
import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

log = logging.getLogger("iterstate")


class Task:
    """Runs `work` once: on a thread if `background`, and otherwise inside `start`.

    A KeyboardInterrupt inside `Thread.start` or `Thread.join` leaves the thread's own flags wrong,
    so only `done` says whether the work is over. Any method may be called again after one.
    """

    def __init__(self, work: Callable[[], Any], background: bool) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.done = False
        self._work, self._background, self._started = work, background, False
        self._thread: threading.Thread | None = None
        self._claim, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        if self._started or self.done:
            return
        if self._background:
            try:
                _thread.start_new_thread(self._launch, ())  # Ctrl-C cannot split this call.
            except RuntimeError:  # No thread can be started, so do the work here.
                self._launch()
        else:
            try:
                self.value = self._work()
            except Exception as error:
                self.error = error
            self._finish()
        self._started = True

    def join(self) -> None:
        self.start()
        while not self.done:
            self._running.acquire(timeout=0.1)
        if self._thread:
            self._thread.join()

    def result(self) -> Any:
        self.join()
        if self.error:
            raise self.error
        return self.value

    def _launch(self) -> None:
        """Start the worker thread, unless an earlier, interrupted `start` has done so."""
        if self._claim.acquire(blocking=False):
            try:
                self._thread = threading.Thread(None, self._run, "iterstate-save", daemon=False)
                self._thread.start()
            except RuntimeError:
                self._thread = None
                self._run()

    def _run(self) -> None:
        try:
            self.value = self._work()
        except BaseException as error:
            self.error = error
            log.error("a background save failed: %s", error)  # It may be hours until it is raised.
        finally:
            self._finish()
            self._running.release()

    def _finish(self) -> None:
        """Let go of the work. It refers to our owner, and that cycle would keep the items alive."""
        self.done, self._work = True, lambda: None


class UnfinishedSave(Protocol):
    def finish_writing(self) -> None: ...
    def finish_committing(self) -> None: ...
    def failure_message(self) -> str: ...


class SignalHandlers(Protocol):
    received: int

    def call_previous_handler(self) -> None: ...
    def uninstall(self) -> None: ...


unfinished: set[UnfinishedSave] = set()
"""Background saves that are not committed, and whose failure no call has raised."""

listening: set[SignalHandlers] = set()
"""The signal handlers of loops that have not ended, and that the program may have left."""

_registered = _exiting = False
os.register_at_fork(after_in_child=unfinished.clear)
os.register_at_fork(after_in_child=listening.clear)


def watch(signals: SignalHandlers) -> None:
    """Have the program exit with the code of any signal that these handlers hold at its end."""
    listening.add(signals)
    finish_saves_at_exit()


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
    code = max((128 + one.received for one in listening if one.received), default=0)
    for signals in list(listening):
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
        exit_now(code)


def exit_now(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
