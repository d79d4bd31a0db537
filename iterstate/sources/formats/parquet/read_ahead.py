"""Which bytes of a remote Parquet file are fetched ahead for a reader that goes in order."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...files.file import File
from ...files.prefetcher import Prefetcher, Request
from . import footer
from .footer import GAP_BYTES
from .table import WHOLE_BYTES, ByteSource

_SPAN_BYTES = 4 << 20  # Small row groups are requested together, up to about this many bytes.


def expect_early(file: File, columns: list[str] | None, cursor: Any) -> None:
    """Name what will be read of a file whose footer has not come yet."""
    if not (ahead := file.ahead) or not file.size or ahead.keep_if_small():
        return
    tail = footer.tail_of(file)
    request = ahead.keep(tail.start, tail.stop)
    file.expect_sample()
    if cursor is None and columns is None:
        file.expect_later(_from_start(tail.start, ahead.prefetcher))
    elif cursor is None:
        file.expect_later(_after_footer(file, request, columns), GAP_BYTES)


def _from_start(end: int, prefetcher: Prefetcher) -> Iterator[list[range]]:
    at = 0
    while at < end:
        yield [range(at, at := min(at + prefetcher.request_bytes(at_start=True), end))]


def _after_footer(file: File, tail: Request, columns: list[str] | None) -> Iterator[list[range]]:
    """Yield nothing until the tail has come, and then the chunks, if it has the whole footer."""
    while tail.result is None:
        yield []
    with contextlib.suppress(Exception):  # The reader meets any error again in its turn.
        data = tail.result[0]  # type: ignore[index]
        if (size := footer.ending_size(file, data)) > len(data):
            yield [range(file.size - size, tail.start)]
        else:
            yield from _Upcoming(footer.parse(data), columns, 0, tail.start)


class _Upcoming(Iterator[list[range]]):
    """The bytes before `end` that the row groups from `first` on need, a list at a time."""

    def __init__(self, metadata: Any, columns: list[str] | None, first: int, end: int) -> None:
        self.metadata, self.leaves, self.end = metadata, footer.leaves_of(metadata, columns), end
        self.groups = range(first, first)  # Those that were taken up last.
        self.rounds = list[list[range]]()  # What is left of their bytes.

    def chunks(self, group: int) -> list[range]:
        return footer.clipped(footer.chunks_of(self.metadata, group, self.leaves), self.end)

    def has_given(self, group: int) -> bool:
        return group < (self.groups.start if self.rounds else self.groups.stop)

    def __next__(self) -> list[range]:
        if not self.rounds:
            chunks, total, stop = list[range](), 0, self.groups.stop
            while total < _SPAN_BYTES and stop < self.metadata.num_row_groups:
                with contextlib.suppress(OSError, ValueError):  # Decoding reports a damaged footer.
                    chunks += (more := self.chunks(stop))
                    total += sum(map(len, more))
                stop += 1
            self.groups, self.rounds = range(self.groups.stop, stop), [*footer.in_rounds(chunks)]
        if not self.rounds:
            raise StopIteration
        return self.rounds.pop(0)


class ChunkReader:
    """The footer of a plain file and a `source` of its bytes, which fetches none of them twice."""

    def __init__(self, file: File, columns: list[str] | None) -> None:
        self.file, self.columns = file, columns
        ending = footer.read_ending(file)
        self.metadata = footer.parse(ending)
        # The end of the last row group has come with the footer.
        tail = footer.tail_of(file)
        self.ending = ending if len(ending) >= len(tail) else file.read(tail.start, len(tail))
        self.end = file.size - len(self.ending)
        self.source = ByteSource(self.view, file.size)
        self.upcoming: _Upcoming | None = None

    def view(self, offset: int, size: int) -> Any:
        if offset + size <= self.end or not self.file.remote:
            return self.file.view(offset, size)
        last = memoryview(self.ending)[max(0, offset - self.end) : offset + size - self.end]
        if offset >= self.end:
            return last
        return b"".join([self.file.view(offset, self.end - offset), last])

    def move_to(self, group: int) -> bool:
        """Note that a row group is decoded next. Say whether its chunks are to be read whole."""
        file, is_first = self.file, self.upcoming is None
        upcoming = self.upcoming or _Upcoming(self.metadata, self.columns, group, self.end)
        self.upcoming, chunks = upcoming, upcoming.chunks(group)
        if chunks:
            file.forget(min(chunk.start for chunk in chunks))
        # The prefetcher may have had no room to come this far.
        while not upcoming.has_given(group) and (more := next(upcoming, [])):
            file.expect(more, GAP_BYTES)
        if is_first:
            file.expect_later(upcoming, GAP_BYTES)
        if is_whole := sum(map(len, chunks)) <= WHOLE_BYTES:
            file.hurry(chunks)
        return is_whole
