"""One open input file, local or remote, plain or compressed, watched for changes."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import xxhash

from ...errors import DataError, MissingFileError, StorageError, quoted
from ...store import remote
from . import compression
from .access import Stamp, open_access
from .compression import CHUNK_BYTES
from .listing import Listing

_REQUEST_BYTES = 4 << 20
_SAMPLE_BYTES = 4096


class Damage(Exception):
    """The rest of a file cannot be read. The message starts with the line or offset."""


class File:
    """`seen` has the stamps that files had earlier in this run. Any other stamp is an error."""

    def __init__(self, listing: Listing, index: int, seen: dict[str, Any]) -> None:
        self.path, self.location = listing.public_paths[index], listing.locations[index]
        self.remote, self.seen = remote.is_url(self.location), seen
        self.stamp = Stamp(*seen.get(self.location, (listing.sizes[index], None)))
        self.size = self.stamp.size
        # Of a remote file, the first bytes and the latest block are kept: both are read again.
        self.head, self.block, self.block_offset = b"", b"", 0
        self.detect = compression.detect  # A format may know better.
        try:
            self.access = open_access(self.location, listing.options)
            try:
                self.check(self.access.stamp() or self.stamp._replace(size=listing.sizes[index]))
            except BaseException:
                self.close()
                raise
        except FileNotFoundError:
            raise self.gone() from None

    def check(self, stamp: Stamp, offset: int | None = None) -> None:
        if stamp != self.stamp:
            if stamp.size != self.size or self.stamp.version is not None:
                raise self.changed(stamp.size, offset)
            self.stamp = self.seen[self.location] = stamp

    def gone(self) -> MissingFileError:
        return MissingFileError(f"{quoted(self.path)} is gone")

    def changed(self, size: int, offset: int | None) -> DataError:
        resized = f"went from {self.size} to {size} bytes"
        how = "was rewritten, or touched," if size == self.size else resized
        where = "" if offset is None else f" (seen at offset {offset})"
        return DataError(
            f"{quoted(self.path)} {how} during this run{where}. Put it back and restore, or start "
            'again and restore with allow={"data"}'
        )

    def read(self, offset: int, size: int) -> bytes:
        """Stored bytes; fewer only at the end of the file."""
        size = max(0, min(size, self.size - offset))
        if not self.remote:
            return self.fetch(offset, size)
        for start, kept in ((0, self.head), (self.block_offset, self.block)):
            if not size or start <= offset <= start + len(kept) - size:
                return kept[offset - start : offset - start + size]
        data = self.fetch(offset, size)
        if not offset:
            self.head = data[: 16 * _SAMPLE_BYTES]
        return data

    def fetch(self, offset: int, size: int) -> bytes:
        try:
            data, stamp = self.access.read(offset, size)
        except FileNotFoundError:
            if self.stamp.version is None:
                raise self.gone() from None
            raise self.changed(self.size, offset) from None
        except OSError as error:
            if remote.http_status(error) in (412, 416) or " 416, " in str(error):
                raise self.changed(self.size, offset) from None
            if not self.remote or isinstance(error, PermissionError):
                error.add_note(f"while reading {quoted(self.path)} at offset {offset}")
                raise
            message = f"could not read {quoted(self.path)} at offset {offset}: {error}"
            raise StorageError(message) from error
        self.check(stamp, offset)
        if len(data) != size:
            raise self.changed(self.size, offset)
        return data

    def preload(self) -> None:
        """Get a small remote file with one request. Call this if all of it is going to be read."""
        if self.remote and self.size <= _REQUEST_BYTES:
            self.block, self.block_offset = self.read(0, self.size), 0

    def read_some(self, offset: int, size: int) -> bytes:
        """Up to `size` stored bytes, for a caller that goes on to read what follows them."""
        if not self.remote:
            return self.read(offset, size)
        if offset >= self.size:
            return b""
        if not 0 <= offset - self.block_offset < len(self.block):
            self.block, self.block_offset = self.read(offset, _REQUEST_BYTES), offset
        start = offset - self.block_offset
        return self.block[start : start + size]

    def sample(self) -> str:
        """A digest of the start, the middle and the end, or of all of a small file."""
        if self.size <= 16 * _SAMPLE_BYTES:
            return xxhash.xxh3_64_hexdigest(self.read(0, self.size))
        starts = 0, self.size // 2, self.size - _SAMPLE_BYTES
        return xxhash.xxh3_64_hexdigest(b"".join(self.read(at, _SAMPLE_BYTES) for at in starts))

    def compression(self) -> str | None:
        kind = self.detect(self.read(0, compression.HEAD_BYTES), self.path)
        if kind in compression.UNSUPPORTED:
            advice = f", or name its members: {quoted('zip://*::' + self.path)}"
            raise DataError(
                f"{quoted(self.path)} is a {kind} file, which cannot be read as it is. "
                f"Unpack it{advice if kind == 'zip' else ''}"
            )
        return kind

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        """The content from `offset` on. A compressed file is unpacked from its start."""
        kind = self.compression()
        if kind is None:
            while chunk := self.read_some(offset, CHUNK_BYTES):
                offset += len(chunk)
                yield chunk
            return
        at = 0
        try:
            for chunk in compression.unpack(kind, _Sequential(self)):
                at += len(chunk)
                if at > offset:
                    yield chunk[max(0, offset - at + len(chunk)) :]
        except compression.BadDataError as error:
            raise Damage(f"offset {at}: {error}") from None

    def stream(self, offset: int = 0) -> io.BufferedReader:
        return io.BufferedReader(_Chunks(self.chunks(offset)), CHUNK_BYTES)

    def close(self) -> None:
        self.head = self.block = b""
        self.access.close()


def samples(listing: Listing, count: int) -> list[str]:
    """The samples of up to `count` evenly spaced files."""
    found = []
    for index in range(0, len(listing.paths), -(-len(listing.paths) // count)):
        with contextlib.closing(File(listing, index, {})) as file:
            found.append(file.sample())
    return found


class _Sequential:
    """The stored bytes as a file object, which tells its own errors from those of its reader."""

    def __init__(self, file: File) -> None:
        self.file, self.offset, self.buffer = file, 0, io.BytesIO()
        self.exhausted = False
        self.failure: Exception | None = None

    def read(self, size: int) -> bytes:
        data = self.buffer.read(size)
        while len(data) < size and not self.exhausted:
            try:
                more = self.file.read_some(self.offset, CHUNK_BYTES)
            except Exception as error:
                self.failure = error
                raise
            if data and not more:
                break
            self.offset += len(more)
            self.buffer, self.exhausted = io.BytesIO(more), not more
            data += self.buffer.read(size - len(data))
        return data


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or memoryview(next(self.chunks, b""))
        size = min(len(buffer), len(self.rest))
        buffer[:size], self.rest = self.rest[:size], self.rest[size:]
        return size
