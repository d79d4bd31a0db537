"""The signals that announce a preemption, held until the loop can act on them."""

import _thread
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_GRACE_SECONDS = 0.5


class Stalled(BaseException):
    """Breaks out of a wait for data that has outlasted a signal."""


class Notice:
    """Catches the signals while it is entered. Only the main thread can."""

    def __init__(self) -> None:
        self.signal = 0
        self.waiting_since: float | None = None  # Set while the loop waits for its source.
        self._frame: FrameType | None = None
        self._earlier: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            earlier, self._earlier = self._earlier, {}
        if threading.current_thread() is not threading.main_thread():
            return
        self._put_back(earlier)
        if self.signal and kind in (None, GeneratorExit):  # Nobody acted on it, so pass it on.
            signal.raise_signal(self.signal)

    def _put_back(self, earlier: dict[int, Any]) -> None:
        for number, handler in earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def pass_on(self) -> None:
        """Call the handler that was there before, if this process got a signal."""
        number, self.signal = self.signal, 0
        if callable(handler := self._earlier.get(number)):
            handler(number, self._frame)

    def _stalled(self) -> bool:
        since = self.waiting_since
        return since is not None and time.monotonic() - since > _GRACE_SECONDS

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._frame = number, frame
            _thread.start_new_thread(
                self._watch, (number,)
            )  # `threading` takes locks to start one.
        elif self._stalled():
            self.waiting_since = None
            raise Stalled

    def _watch(self, number: int) -> None:
        """A source that answers soon is left to finish. Any other gets the signal again."""
        while True:
            time.sleep(_GRACE_SECONDS / 2)
            with self._lock:
                if not self._earlier:
                    return
                if self._stalled():
                    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _after_fork() -> None:
    """A child of the loop's body, such as a Pool's worker, must still end on SIGTERM."""
    for number in _SIGNALS:
        if isinstance(notice := getattr(signal.getsignal(number), "__self__", None), Notice):
            notice._put_back(notice._earlier)


os.register_at_fork(after_in_child=_after_fork)
