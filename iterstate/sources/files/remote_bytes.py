"""The bytes of one remote file that are on their way or at hand, and which to request next."""

import operator
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...store.ranges import join_ranges
from .prefetcher import Prefetcher, Request, hurry

_START = operator.attrgetter("start")
_KEPT_HEAD = 64 << 10
_SMALL_FILE = 4 << 20
_FIRST_AFTER_SEEK = 256 << 10
_REREAD_BYTES = 1 << 20  # Text formats and decompressors go back to the start from within this.


class RemoteBytes:
    """Serves a `File`'s reads from requests that were made ahead, and makes those that were not.

    Args:
        size: The file's size.
        read: Reads a range from the store, on any thread.
        take: Waits for a request, checks it, and returns its bytes.
        prefetcher: That of the stage, or None for a file that is read by itself.
    """

    def __init__(
        self,
        size: int,
        read: Callable[[int, int], Any],
        take: Callable[[Request], bytes],
        prefetcher: Prefetcher | None,
    ) -> None:
        self.size, self.read_range, self.take = size, read, take
        self.prefetcher, self.owns_prefetcher = prefetcher or Prefetcher(), prefetcher is None
        self.expected: list[Request] = []  # They are sorted, and do not overlap.
        self.kept: list[Request] = []  # Small ones that are read again, and stay until the end.
        self.upcoming: Iterator[Iterable[range]] = iter(())
        self.gap = self.seeks = 0
        self.cursor = self.frontier = 0  # How far reading in order has come, and its requests.

    def request(self, start: int, stop: int) -> Request:
        return self.prefetcher.add(Request(self.read_range, start, stop))

    def hand_over(self, prefetcher: Prefetcher) -> None:
        """Let another stage go on with this file."""
        for request in (*self.kept, *self.expected):
            if request.owner:
                prefetcher.add(request)
        self.prefetcher.plans.pop(self, None)
        self.prefetcher, prefetcher.plans[self] = prefetcher, self.queue_more

    def close(self) -> None:
        for request in (*self.kept, *self.expected):
            request.drop()
        self.kept, self.expected, self.upcoming = [], [], iter(())
        self.prefetcher.plans.pop(self, None)
        if self.owns_prefetcher:
            self.prefetcher.close()

    # Naming what will be read

    def keep(self, start: int, stop: int) -> Request:
        if not (request := self.find_kept(start, stop)):
            self.kept.append(request := self.request(start, stop))
        return request

    def keep_if_small(self) -> bool:
        """Request all of a small file at once, and say whether it is one."""
        is_small = self.size <= min(_SMALL_FILE, max(self.prefetcher.share(), _KEPT_HEAD))
        if is_small and self.size:
            self.keep(0, self.size)
        return is_small

    def expect(self, ranges: Iterable[range], gap: int = 0) -> None:
        inside = (range(one.start, min(one.stop, self.size)) for one in ranges if one.start >= 0)
        wanted = [one for one in inside if one and not self.find_kept(one.start, one.stop)]
        for span in join_ranges(wanted, gap):
            self.cover(span.start, span.stop)
        for one in wanted:
            for request in self.overlapping(one.start, one.stop):
                request.unread += min(one.stop, request.stop) - max(one.start, request.start)

    def expect_later(self, upcoming: Iterator[Iterable[range]], gap: int = 0) -> None:
        self.upcoming, self.gap = upcoming, gap
        self.prefetcher.plans[self] = self.queue_more

    def queue_more(self) -> bool:
        ranges = list(next(self.upcoming, ()))
        self.expect(ranges, self.gap)
        return bool(ranges)

    def expect_from(self, offset: int) -> None:
        """Expect the rest of the file, in order, in place of all that was expected."""
        self.forget(self.size)
        if not self.find_kept(0, self.size):
            self.seeks, self.cursor, self.frontier = self.seeks + 1, offset, offset
            self.expect_later(self.in_order(offset))

    def in_order(self, origin: int) -> Iterator[list[range]]:
        while (at := self.frontier) < self.size:
            size = self.prefetcher.request_bytes(at_start=True)
            if self.seeks > 1:  # A parser that jumps about is trusted as far as it has come.
                size = min(size, _FIRST_AFTER_SEEK + self.cursor - origin)
                if at - self.cursor > 4 * (self.cursor - origin):
                    yield []
                    continue
            self.frontier += size
            yield [range(at, at + size)]

    def cover(self, start: int, stop: int) -> None:
        """Request the parts of a range that no request has yet."""
        most = self.prefetcher.request_bytes()
        taken = [(one.start, one.stop) for one in self.overlapping(start, stop)]
        for first, end in [*taken, (stop, stop)]:
            if start < first:
                size = -(-(first - start) // -(-(first - start) // most))
                for at in range(start, first, size):
                    insort(self.expected, self.request(at, min(at + size, first)), key=_START)
            start = end

    def forget(self, before: int) -> None:
        while self.expected and self.expected[0].stop <= before:
            self.expected.pop(0).drop()

    # Reading

    def find_kept(self, start: int, stop: int) -> Request | None:
        return next((one for one in self.kept if one.start <= start and stop <= one.stop), None)

    def overlapping(self, start: int, stop: int) -> list[Request]:
        first = max(0, bisect_right(self.expected, start, key=_START) - 1)
        last = bisect_right(self.expected, stop - 1, key=_START)
        return [one for one in self.expected[first:last] if one.stop > start]

    def hurry(self, start: int, stop: int) -> None:
        for request in self.overlapping(start, stop):
            hurry(request)

    def read(self, start: int, stop: int) -> memoryview:
        """Return a range. A request is dropped once all that was expected of it has been read."""
        kept = self.find_kept(start, stop) or (
            not start and stop <= _KEPT_HEAD and self.keep(0, stop)
        )
        if kept:
            return memoryview(self.take(kept))[start - kept.start : stop - kept.start]
        self.cover(start, stop)
        requests, parts = self.overlapping(start, stop), []
        for request in requests[1:]:
            hurry(request)
        for request in requests:
            data = memoryview(self.take(request))
            parts.append(data[max(0, start - request.start) : stop - request.start])
            request.unread -= len(parts[-1])
            if request.unread <= 0:
                self.expected.remove(request)
                request.drop()
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def read_on(self, offset: int, size: int) -> memoryview:
        """Return up to `size` bytes for a reader that goes through the file in order."""
        if not (request := self.find_kept(offset, self.size)):
            if offset == self.frontier and self.seeks:
                self.cursor = offset
                self.queue_more()
            if not self.overlapping(offset, offset + 1):
                self.expect_from(offset)
                self.queue_more()
            self.cursor = offset
            if offset > _REREAD_BYTES:
                self.forget(offset)
            (request,) = self.overlapping(offset, offset + 1)
        return memoryview(self.take(request))[offset - request.start :][:size]
