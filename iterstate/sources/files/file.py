"""One open input file, local or remote, plain or compressed, watched for changes."""

import contextlib
import io
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import xxhash

from ...errors import DataError, MissingFileError, StorageError, quoted
from ...store import remote
from . import compression
from .access import open_access
from .access.base import Stamp
from .cache import cached
from .compression import CHUNK_BYTES
from .listing import Listing
from .prefetcher import Prefetcher, Request, hurry
from .remote_bytes import RemoteBytes

_SAMPLE_BYTES = 4096
# Ranges are read together if that wastes no more than this many bytes on each.
LOCAL_GAP = 2 << 10

_ADVICE = 'Put it back and restore, or start again and restore with allow={"data"}'


class Damage(Exception):
    """The rest of a file cannot be read. The message starts with the line or offset."""


class File(contextlib.AbstractContextManager["File"]):
    """One file of a listing, which raises a `DataError` if it changes while it is in use.

    `seen` maps locations to the stamps (size and version) that their files had earlier in this run.
    This file's stamp is added to it, so that a change between two openings is noticed too.
    `detect` recognises the compression, and a format may replace it with a function of its own.

    A remote file is fetched ahead, within the share of `prefetcher`: in order under `chunks`, and
    otherwise as far as `expect` has named the ranges. For a local file those methods do nothing.
    """

    def __init__(
        self,
        listing: Listing,
        index: int,
        seen: dict[str, Any],
        prefetcher: Prefetcher | None = None,
    ) -> None:
        self.path, self.location = listing.public_paths[index], listing.locations[index]
        self.remote, self.seen = remote.is_url(self.location), seen
        self.stamp = Stamp(*seen.get(self.location, (listing.sizes[index], None)))
        self.size = self.stamp.size
        self.ahead: RemoteBytes | None = None
        self.detect = compression.detect
        listed = self.stamp._replace(size=listing.sizes[index])
        try:
            self.access = access = cached(
                open_access(self.location, listing.options), listing, index
            )
            try:
                self.check(listed if access.stamps_reads else access.stamp())
            except BaseException:
                self.close()
                raise
        except FileNotFoundError:
            raise MissingFileError(f"{quoted(self.path)} is gone") from None
        if self.remote:
            self.ahead = RemoteBytes(self.size, access.read, self.take, prefetcher)

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, stamp: Stamp, offset: int | None = None) -> None:
        """Raise if the file has changed. The first version that is seen becomes the right one."""
        if stamp != self.stamp:
            if stamp.size != self.size or self.stamp.version is not None:
                raise self.changed_error(stamp.size, offset)
            self.stamp = self.seen[self.location] = stamp

    def changed_error(self, size: int, offset: int | None) -> DataError:
        resized = f"went from {self.size} to {size} bytes"
        how = "was rewritten, or touched," if size == self.size else resized
        where = "" if offset is None else f" (seen at offset {offset})"
        return DataError(f"{quoted(self.path)} {how} during this run{where}. {_ADVICE}")

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes as they are stored, or fewer at the end of the file."""
        size = max(0, min(size, self.size - offset))
        return bytes(self.view(offset, size)) if self.ahead else self.fetch(offset, size)

    def view(self, offset: int, size: int) -> memoryview:
        """Do as `read` does, without a copy of what was fetched ahead."""
        if not self.ahead:
            return memoryview(self.read(offset, size))
        stop = min(offset + size, self.size)
        return self.ahead.read(offset, stop) if offset < stop else memoryview(b"")

    def expect(self, ranges: Iterable[range], gap: int = 0) -> None:
        """Name ranges that will each be read once. Those at most `gap` apart share a request."""
        if self.ahead:
            self.ahead.expect(ranges, gap)

    def expect_later(self, upcoming: Iterator[Iterable[range]], gap: int = 0) -> None:
        """Expect each item of `upcoming` in turn, when there is room for it."""
        if self.ahead:
            self.ahead.expect_later(upcoming, gap)

    def hurry(self, ranges: Iterable[range]) -> None:
        """Start to fetch expected ranges now, as they are about to be read."""
        if self.ahead:
            for one in ranges:
                self.ahead.hurry(one.start, one.stop)

    def forget(self, before: int) -> None:
        """Drop the expected ranges that end by an offset."""
        if self.ahead:
            self.ahead.forget(before)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Return what `read` does for each range, with few calls and few looks for a change."""
        start, last = min(offsets), max(offsets)
        span = last + sizes[offsets.index(last)] - start
        if span <= sum(sizes) + len(sizes) * LOCAL_GAP:
            data, pairs = self.read(start, span), zip(offsets, sizes, strict=True)
            return [data[at - start : at - start + size] for at, size in pairs]
        if self.access.file and not self.remote:
            with contextlib.suppress(OSError):  # `read` tries again, and explains any error.
                found = list(map(os.pread, repeat(self.access.file.fileno()), sizes, offsets))
                if sum(map(len, found)) == sum(sizes):
                    self.check(self.access.stamp(), offsets[0])
                    return found
        return list(map(self.read, offsets, sizes))

    def take(self, request: Request) -> bytes:
        return self.fetch(request.start, request.stop - request.start, request)

    def fetch(self, offset: int, size: int, request: Request | None = None) -> bytes:
        """Read from the store, or wait for a request, and check that the file has not changed."""
        try:
            data, stamp = request.get() if request else self.access.read(offset, size)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            if missing and self.stamp.version is None:
                raise MissingFileError(f"{quoted(self.path)} is gone") from None
            if missing:
                raise DataError(
                    f"{quoted(self.path)} was removed or replaced during this run. {_ADVICE}"
                ) from None
            if remote.http_status(error) in (412, 416) or " 416, " in str(error):
                raise self.changed_error(self.size, offset) from None
            if not self.remote or isinstance(error, PermissionError):
                error.add_note(f"while reading {quoted(self.path)} at offset {offset}")
                raise
            message = f"could not read {quoted(self.path)} at offset {offset}: {error}"
            raise StorageError(message) from error
        self.check(stamp, offset)
        if len(data) != size:
            raise self.changed_error(self.size, offset)
        return data

    def preload(self) -> None:
        """Request a small remote file whole. Call this if most of it is going to be read."""
        if self.ahead:
            self.ahead.keep_if_small()

    def expect_sample(self, size: int | None = None) -> list[Request]:
        """Request the parts that `sample` reads. They are kept, and also tell the compression."""
        parts, ahead = _sampled(self.size if size is None else min(size, self.size)), self.ahead
        return [ahead.keep(part.start, part.stop) for part in parts if part] if ahead else []

    def sample(self, size: int | None = None) -> str:
        """Return a digest of the start, the middle and the end, or of all of a small file.

        With `size`, it is the digest that the file had at that size, if it has only grown since.
        """
        for request in self.expect_sample(size)[1:]:
            hurry(request)
        parts = _sampled(self.size if size is None else size)
        return xxhash.xxh3_64_hexdigest(b"".join(self.read(one.start, len(one)) for one in parts))

    def compression(self) -> str | None:
        kind = self.detect(self.read(0, compression.HEAD_BYTES), self.path)
        if kind in compression.UNSUPPORTED:
            text = f"{quoted(self.path)} is a {kind} file, which cannot be read as it is. Unpack it"
            advice = f", or name its members: {quoted('zip://*::' + self.path)}"
            raise DataError(text + advice if kind == "zip" else text)
        return kind

    def chunks(self, offset: int = 0, unpack: bool = True) -> Iterator[bytes]:
        """Yield the content from `offset` on. A compressed file is unpacked from its start."""
        return map(bytes, self.buffers(offset, unpack))

    def buffers(self, offset: int = 0, unpack: bool = True) -> Iterator[bytes | memoryview]:
        """Do as `chunks` does, without a copy of what was fetched ahead."""
        if unpack and (kind := self.compression()):
            rest: int | None = offset
            if kind == "gzip":
                source = RawStream(self, unpack=False)
                rest = yield from compression.unpack_gzip_quickly(source, offset)
            if rest is not None:
                yield from _unpacked(kind, _WatchedStream(RawStream(self, unpack=False)), rest)
            return
        read = self.ahead.read_on if self.ahead else self.read
        while (offset < self.size or not self.ahead) and (chunk := read(offset, CHUNK_BYTES)):
            offset += len(chunk)
            yield chunk

    def stream(self, offset: int = 0) -> io.BufferedReader:
        return io.BufferedReader(RawStream(self, offset), CHUNK_BYTES)

    def close(self) -> None:
        if self.ahead:
            self.ahead.close()
        self.access.close()


def _sampled(size: int) -> list[range]:
    if size <= 16 * _SAMPLE_BYTES:
        return [range(size)]
    return [range(at, at + _SAMPLE_BYTES) for at in (0, size // 2, size - _SAMPLE_BYTES)]


def _unpacked(kind: str, source: "_WatchedStream", offset: int) -> Iterator[bytes]:
    """Yield unpacked chunks from `offset` on. All that precedes damage is yielded before it."""
    pieces, end = [], 0
    try:
        for piece in compression.unpack(kind, source):
            if (end := end + len(piece)) > offset:
                pieces.append(piece[offset - end :])
            if end - offset >= CHUNK_BYTES // 2:
                yield b"".join(pieces)
                pieces, offset = [], end
        # bz2 and lzma take a damaged second stream for padding, and stop without an error.
        problem = "" if source.exhausted else "damaged (more bytes follow its end)"
    except Exception as error:
        if error is source.failure or isinstance(error, MemoryError | ImportError):
            raise
        if "allocation error" in str(error).lower():  # This is how zstd reports it.
            raise MemoryError(str(error)) from None
        problem = "cut short" if isinstance(error, EOFError) else f"damaged ({error})"
    if end > offset:
        yield b"".join(pieces)
    if problem:
        raise Damage(f"offset {end}: the {kind} data is {problem}")


class _WatchedStream(io.BufferedReader):
    """Records its end and its errors, so that a fault of the storage is not taken for bad data."""

    exhausted = False
    failure: Exception | None = None

    def read(self, size: int | None = -1) -> bytes:
        try:
            data = super().read(size)
        except Exception as error:
            self.failure = error
            raise
        self.exhausted = size != 0 and not data
        return data


class RawStream(io.RawIOBase):
    """`File.chunks` as a file object. A seek in a compressed file unpacks it from its start."""

    def __init__(self, file: File, offset: int = 0, unpack: bool = True) -> None:
        self.file, self.name, self.offset = file, file.path, offset
        self.chunks, self.rest = file.buffers(offset, unpack), memoryview(b"")

    def readable(self) -> bool:
        return True

    seekable = readable
    # A new BufferedReader calls `tell` and discards any exception from it, even Ctrl-C's. This
    # form returns the offset without running Python code, so no interrupt can land in it.
    tell: Any = property(operator.attrgetter("offset.__index__"))

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or memoryview(next(self.chunks, b""))
        size = min(len(buffer), len(self.rest))
        buffer[:size], self.rest = self.rest[:size], self.rest[size:]
        self.offset += size
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        file = self.file
        if whence == io.SEEK_END:
            offset += sum(map(len, file.chunks())) if file.compression() else file.size
        offset = max(0, offset + self.offset if whence == io.SEEK_CUR else offset)
        if offset != self.offset:
            self.offset, self.chunks, self.rest = offset, file.buffers(offset), memoryview(b"")
        return offset
