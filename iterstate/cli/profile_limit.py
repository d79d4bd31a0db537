"""A time limit that also ends a read which never returns."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn


class _TimeIsUp(BaseException):
    """Like Ctrl-C, it passes through `except Exception`."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Leave the block, with no error, once `seconds` have passed. It needs the main thread."""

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
