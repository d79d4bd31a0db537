"""Work that runs on a thread, which Ctrl-C in the caller can neither lose nor start twice."""

import _thread
import logging
import threading
from collections.abc import Callable
from typing import Any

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
