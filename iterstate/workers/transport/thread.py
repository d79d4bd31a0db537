"""A daemon thread that Ctrl-C cannot leave half started."""

import _thread
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue

_JOIN_SECONDS = 0.5  # A thread that takes longer is in a user's function, and ends after it.


class Thread(threading.Thread):
    """`threading.Thread.start` takes locks in Python code, and an interrupt may leave one held.

    Only the main thread gets interrupts, so it has a short-lived thread make that call. `start` may
    be called again, after an interrupt or from another thread.
    """

    def __init__(self, target: Callable[[], None], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)
        self.starting = threading.Lock()
        self.cancelled = False

    def start(self) -> None:
        outcome: SimpleQueue[Exception | None] = SimpleQueue()
        if threading.current_thread() is threading.main_thread():
            _thread.start_new_thread(self.launch, (outcome,))
        else:
            self.launch(outcome)
        if error := outcome.get():
            raise error

    def launch(self, outcome: SimpleQueue[Exception | None]) -> None:
        try:
            with self.starting:
                if not self.cancelled and self.ident is None:
                    super().start()
            outcome.put(None)
        except Exception as error:
            outcome.put(error)


def join(threads: Iterable[Thread]) -> None:
    """Wait briefly for threads that were told to stop. One that has not started never will."""
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            with thread.starting:
                thread.cancelled = True
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
