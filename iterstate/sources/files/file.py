"""One open input file, local or remote, plain or compressed, watched for changes."""

import contextlib
import io
import operator
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import xxhash

from ...errors import DataError, MissingFileError, StorageError, quoted
from ...store import remote
from ...store.ranges import join_ranges
from . import compression
from .access import Stamp, open_access
from .compression import CHUNK_BYTES
from .listing import Listing

_REQUEST_BYTES = 4 << 20
_SAMPLE_BYTES = 4096
# Ranges are read together if that wastes no more than this many bytes on each.
LOCAL_GAP, _REMOTE_GAP = 2 << 10, 256 << 10


class Damage(Exception):
    """The rest of a file cannot be read. The message starts with the line or offset."""


class File(contextlib.AbstractContextManager["File"]):
    """One file of a listing, which raises a `DataError` if it changes while it is in use.

    `seen` maps locations to the stamps (size and version) that their files had earlier in this run.
    This file's stamp is added to it, so that a change between two openings is noticed too.
    `detect` recognises the compression, and a format may replace it with a function of its own.
    """

    def __init__(self, listing: Listing, index: int, seen: dict[str, Any]) -> None:
        self.path, self.location = listing.public_paths[index], listing.locations[index]
        self.remote, self.seen = remote.is_url(self.location), seen
        self.stamp = Stamp(*seen.get(self.location, (listing.sizes[index], None)))
        self.size = self.stamp.size
        # Of a remote file, the first bytes and the latest block are kept: both are read again.
        self.head, self.block, self.block_offset = b"", b"", 0
        self.expected, self.fetched = list[range](), dict[range, bytes]()  # See `expect`.
        self.detect = compression.detect
        listed = self.stamp._replace(size=listing.sizes[index])
        try:
            self.access = access = open_access(self.location, listing.options)
            try:
                self.check(listed if access.stamps_reads else access.stamp())
            except BaseException:
                self.close()
                raise
        except FileNotFoundError:
            raise MissingFileError(f"{quoted(self.path)} is gone") from None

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
        advice = 'Put it back and restore, or start again and restore with allow={"data"}'
        return DataError(f"{quoted(self.path)} {how} during this run{where}. {advice}")

    def read(self, offset: int, size: int, ahead: bool = False) -> bytes:
        """Return `size` bytes as they are stored, or fewer at the end of the file.

        With `ahead`, a request to a remote store also fetches what follows, for the next reads.
        Then fewer bytes may also come at the end of what was fetched.
        """
        size = max(0, min(size, self.size - offset))
        if not self.remote:
            return self.fetch(offset, size)
        if ahead and 0 <= (at := offset - self.block_offset) < len(self.block):
            return self.block[at : at + size]
        for start, kept in ((0, self.head), (self.block_offset, self.block)):
            if not size or start <= offset <= start + len(kept) - size:
                return kept[offset - start : offset - start + size]
        index = bisect_right(self.expected, offset, key=operator.attrgetter("start")) - 1
        if index >= 0 and offset + size <= (span := self.expected[index]).stop:
            if span not in self.fetched:
                self.fetched[span] = self.fetch(span.start, len(span))
            return self.fetched[span][offset - span.start : offset - span.start + size]
        data = self.fetch(offset, min(_REQUEST_BYTES, self.size - offset) if ahead else size)
        if ahead:
            self.block, self.block_offset = data, offset
        if not offset:
            self.head = data[: 16 * _SAMPLE_BYTES]
        return data[:size]

    def expect(self, ranges: Iterable[range], gap: int = 0) -> None:
        """Name the ranges of a remote file that will be read next, in place of any earlier ones.

        Those that are at most `gap` apart are joined. Each is then fetched whole, and kept, when a
        part of it is read.
        """
        inside = (range(one.start, min(one.stop, self.size)) for one in ranges if one.start >= 0)
        self.expected, self.fetched = join_ranges(inside, gap), {}

    def read_ranges(
        self, offsets: Sequence[int], sizes: Sequence[int], remote_gap: int = _REMOTE_GAP
    ) -> list[bytes]:
        """Return what `read` does for each range, with few requests and few looks for a change."""
        start, last = min(offsets), max(offsets)
        span = last + sizes[offsets.index(last)] - start
        if span <= sum(sizes) + len(sizes) * (remote_gap if self.remote else LOCAL_GAP):
            data, pairs = self.read(start, span), zip(offsets, sizes, strict=True)
            return [data[at - start : at - start + size] for at, size in pairs]
        if self.remote:
            self.expect(map(range, offsets, map(operator.add, offsets, sizes)), remote_gap)
            found = list(map(self.read, offsets, sizes))
            self.expect(())
            return found
        if self.access.file:
            with contextlib.suppress(OSError):  # `read` tries again, and explains any error.
                found = list(map(os.pread, repeat(self.access.file.fileno()), sizes, offsets))
                if sum(map(len, found)) == sum(sizes):
                    self.check(self.access.stamp(), offsets[0])
                    return found
        return list(map(self.read, offsets, sizes))

    def fetch(self, offset: int, size: int) -> bytes:
        """Read from the store itself, and check that the file has not changed."""
        try:
            data, stamp = self.access.read(offset, size)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            if missing and self.stamp.version is None:
                raise MissingFileError(f"{quoted(self.path)} is gone") from None
            if missing or remote.http_status(error) in (412, 416) or " 416, " in str(error):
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
        """Get a small remote file with one request. Call this if all of it is going to be read."""
        if self.remote and self.size <= _REQUEST_BYTES:
            self.read(0, self.size, ahead=True)

    def sample(self, size: int | None = None) -> str:
        """Return a digest of the start, the middle and the end, or of all of a small file.

        With `size`, it is the digest that the file had at that size, if it has only grown since.
        """
        if (size := self.size if size is None else size) <= 16 * _SAMPLE_BYTES:
            return xxhash.xxh3_64_hexdigest(self.read(0, size))
        starts = 0, size // 2, size - _SAMPLE_BYTES
        return xxhash.xxh3_64_hexdigest(b"".join(self.read(at, _SAMPLE_BYTES) for at in starts))

    def compression(self) -> str | None:
        kind = self.detect(self.read(0, compression.HEAD_BYTES), self.path)
        if kind in compression.UNSUPPORTED:
            text = f"{quoted(self.path)} is a {kind} file, which cannot be read as it is. Unpack it"
            advice = f", or name its members: {quoted('zip://*::' + self.path)}"
            raise DataError(text + advice if kind == "zip" else text)
        return kind

    def chunks(self, offset: int = 0, unpack: bool = True) -> Iterator[bytes]:
        """Yield the content from `offset` on. A compressed file is unpacked from its start."""
        if unpack and (kind := self.compression()):
            rest: int | None = offset
            if kind == "gzip":
                source = RawStream(self, unpack=False)
                rest = yield from compression.unpack_gzip_quickly(source, offset)
            if rest is not None:
                yield from _unpacked(kind, _WatchedStream(RawStream(self, unpack=False)), rest)
            return
        while chunk := self.read(offset, CHUNK_BYTES, ahead=True):
            offset += len(chunk)
            yield chunk

    def stream(self, offset: int = 0) -> io.BufferedReader:
        return io.BufferedReader(RawStream(self, offset), CHUNK_BYTES)

    def close(self) -> None:
        self.head, self.block, self.fetched = b"", b"", {}
        self.access.close()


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
        self.chunks, self.rest = file.chunks(offset, unpack), memoryview(b"")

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
            self.offset, self.chunks, self.rest = offset, file.chunks(offset), memoryview(b"")
        return offset
