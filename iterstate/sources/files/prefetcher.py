"""Fetching ranges of remote files ahead of their use, on threads, within one bound on memory.

Each reading stage has a `Prefetcher`, which starts its `Request`s in order while it is within its
share of the bound. Only the stage's own thread touches it. The threads share nothing with that one
but the requests, and they end when there is none to run.
"""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ...engine.forecast import read_ahead_bytes
from .access.base import Stamp

_MAX_THREADS = 64
_MIN_REQUEST, _GOOD_REQUEST, _MAX_REQUEST = 128 << 10, 1 << 20, 8 << 20
_MIN_WEIGHT = 32 << 10  # A smaller request counts as this much, which bounds their number.
# A process reads this far ahead at first, and further by a multiple of all that it has used. So a
# look at the first element fetches little, and the first lane leaves room for the others.
_FIRST_ALLOWANCE, _GROWTH = 4 << 20, 4


class Request:
    """One range of a file. Whichever thread claims it first fetches it."""

    __slots__ = (
        "claim",
        "done",
        "is_started",
        "owner",
        "read",
        "result",
        "start",
        "stop",
        "unread",
    )

    def __init__(self, read: Callable[[int, int], Any], start: int, stop: int) -> None:
        self.read, self.start, self.stop = read, start, stop
        self.unread = 0  # How many more of its bytes are going to be read.
        self.owner: Prefetcher | None = None  # It has none once it is in use, or dropped.
        self.is_started = False
        self.result: tuple[bytes, Stamp] | Exception | None = None
        self.claim, self.done = threading.Lock(), threading.Lock()
        self.done.acquire()

    @property
    def weight(self) -> int:
        return max(self.stop - self.start, _MIN_WEIGHT)

    def run(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                self.result = self.read(self.start, self.stop - self.start)
            except Exception as error:
                self.result = error
            finally:
                self.done.release()

    def get(self) -> tuple[bytes, Stamp]:
        """Wait for the bytes. A failure from before they were needed is tried once more."""
        if self.owner:
            self.owner.use(self)
        if self.result is None:
            self.run()
            # With no time limit, a signal that comes just before the wait would never be handled.
            while not self.done.acquire(timeout=0.5):
                pass
            self.done.release()
            if isinstance(self.result, Exception):
                raise self.result
        if not isinstance(self.result, tuple):
            self.result = self.read(self.start, self.stop - self.start)
        return self.result

    def drop(self) -> None:
        """Free the bytes. If the request has not begun, it never will."""
        if self.owner:
            self.owner.remove(self)
        if self.claim.acquire(blocking=False):
            self.done.release()
        self.result = None


class _Process:
    """What all the prefetchers of a process share. Each operation on it is atomic."""

    def __init__(self) -> None:
        self.prefetchers: dict[int, weakref.ref[Prefetcher]] = {}
        self.used_bytes = 0  # Since there last was no prefetcher.
        self.queue: deque[Request] = deque()
        self.free_threads = [None] * _MAX_THREADS

    @property
    def count(self) -> int:
        return len(self.prefetchers) or 1

    def excess_bytes(self, share: int) -> int:
        """Return what those hold above their share that began when there were fewer."""
        prefetchers = (ref() for ref in list(self.prefetchers.values()))
        return sum(max(0, one.started_bytes - share) for one in prefetchers if one)

    def submit(self, request: Request, is_urgent: bool) -> None:
        (self.queue.appendleft if is_urgent else self.queue.append)(request)
        with contextlib.suppress(IndexError):
            self.free_threads.pop()
            try:
                threading.Thread(target=self.work, name="iterstate-fetch", daemon=True).start()
            except RuntimeError:  # With no thread to be had, each stage runs its own requests.
                self.free_threads.append(None)
                self.queue.clear()

    def work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.queue.popleft().run()
        self.free_threads.append(None)


_process = _Process()


def _after_fork() -> None:
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_after_fork)


class Prefetcher:
    """The requests that one stage has made for bytes that it does not need yet.

    Those that have started may take an equal share of half the bound. The other half is for the
    ranges that are in use, for what a client copies, and for stages that had a larger share before.
    A prefetcher counts from when it is made, so that all lanes do before the first of them reads.

    Attributes:
        plans: Functions that each add some requests, or return False if they have none for now.
            They are called in order whenever there is room.
        last_plan: The same, for when those have none.
    """

    def __init__(self) -> None:
        self.waiting: dict[Request, None] = {}
        self.waiting_bytes = self.started_bytes = 0
        self.plans: dict[Any, Callable[[], bool]] = {}
        self.last_plan: Callable[[], bool] = bool
        self.least_allowance = 0  # For a stage that knows that it will read so far.
        self.is_filling = False
        if not (known := _process.prefetchers):
            _process.used_bytes = 0
        key = id(self)
        known[key] = weakref.ref(self, lambda _: known.pop(key, None))

    def share(self) -> int:
        return read_ahead_bytes() // (2 * _process.count)

    def allowance(self) -> int:
        earned = (_FIRST_ALLOWANCE + _GROWTH * _process.used_bytes) // _process.count
        return min(self.share(), self.least_allowance + earned)

    def request_bytes(self, at_start: bool = False) -> int:
        """Return the size for a request. One `at_start` is smaller while little has been used."""
        room = self.allowance() if at_start else self.share()
        size = max(room // 8, min(room // 2, _GOOD_REQUEST))
        return min(max(size, _MIN_REQUEST), _MAX_REQUEST)

    def add(self, request: Request) -> Request:
        """Queue a request, or take it over from another prefetcher."""
        if request.owner:
            request.owner.remove(request)
        request.owner = self
        if request.is_started:
            self.started_bytes += request.weight
        else:
            self.waiting[request] = None
            self.waiting_bytes += request.weight
        return request

    def remove(self, request: Request) -> None:
        request.owner = None
        if request.is_started:
            self.started_bytes -= request.weight
        else:
            del self.waiting[request]
            self.waiting_bytes -= request.weight

    def start(self, request: Request, is_urgent: bool = False) -> None:
        self.remove(request)
        request.is_started = True
        _process.submit(self.add(request), is_urgent)

    def use(self, request: Request) -> None:
        """Count a request as in use, and give its room to the next ones."""
        self.remove(request)
        _process.used_bytes += request.weight
        if self.started_bytes <= _MAX_REQUEST or request.weight > _MIN_WEIGHT or not self.ticks():
            self.fill()

    def ticks(self) -> int:
        """Small requests are many, so while plenty have started only every 16th makes room."""
        return _process.used_bytes // _MIN_WEIGHT % 16

    def fill(self) -> None:
        """Ask the plans for requests, and start them, as far as there is room."""
        if self.is_filling:
            return
        self.is_filling = True
        try:
            room = read_ahead_bytes() * 5 // 8 - _process.excess_bytes(self.share())
            limit = min(self.allowance(), room // _process.count)
            while self.started_bytes < limit and (self.waiting or self.plan()):
                if request := next(iter(self.waiting), None):
                    if self.started_bytes and self.started_bytes + request.weight > limit:
                        break
                    self.start(request)
        finally:
            self.is_filling = False

    def plan(self) -> bool:
        return any(plan() for plan in list(self.plans.values())) or self.last_plan()

    def close(self) -> None:
        """Give up the share. Whoever made the requests drops them."""
        self.plans, self.last_plan = {}, bool
        _process.prefetchers.pop(id(self), None)


def hurry(request: Request) -> None:
    """Start a request that is needed now, whatever the bound."""
    if request.owner and not request.is_started:
        request.owner.start(request, is_urgent=True)
