"""One open input file, local or remote, plain or compressed, watched for changes."""

import contextlib
import io
import os
import zlib
from collections.abc import Iterator
from typing import Any

import xxhash
import zstandard

from ..core import storage
from ..core.errors import DataError, MissingFileError, quoted
from .listing import Listing

_LOCAL_BYTES, _REMOTE_BYTES = 1 << 17, 4 << 20
_SAMPLE_BYTES = 4096
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Damage(Exception):
    """The rest of a file cannot be read. The message starts with the line or offset."""


class File:
    def __init__(self, listing: Listing, index: int, seen: dict[str, Any]) -> None:
        self.path, location = listing.paths[index], listing.locations[index]
        self.remote = storage.is_url(location)
        self.handle: Any = None
        try:
            if self.remote:
                self.fs, self.key = storage.filesystem(location, listing.options)
                info = storage.patiently(lambda: self.fs.info(self.key))
                self.stamp = info["size"], info.get("ETag") or info.get("mtime")
            else:
                self.handle = io.FileIO(location)
                self.stamp = self.local_stamp()
        except FileNotFoundError:
            raise MissingFileError(f"{quoted(self.path)} is gone") from None
        self.size: int = self.stamp[0]
        size, version = seen.get(location, (listing.sizes[index], None))
        if size != self.size or version not in (None, self.stamp[1]):
            self.close()
            raise self.changed(size, self.size)
        seen[location] = self.stamp

    def local_stamp(self) -> tuple[int, Any]:
        status = os.fstat(self.handle.fileno())
        return status.st_size, status.st_mtime_ns

    def changed(self, before: int, now: int | None, at: int | None = None) -> DataError:
        how = (
            "was rewritten, or touched,"
            if now in (before, None)
            else f"went from {before} to {now} bytes"
        )
        where = "" if at is None else f" (seen at offset {at})"
        return DataError(
            f"{quoted(self.path)} {how} during this run{where}. Put it back and restore, or start "
            'again and restore with allow={"data"}'
        )

    def read(self, offset: int, size: int) -> bytes:
        """Stored bytes; fewer only at the end of the file."""
        size = min(size, self.size - offset)
        if self.remote:
            data = storage.patiently(lambda: self.read_remote(offset, size)) if size > 0 else b""
            if data is None or len(data) < size:
                raise self.changed(self.size, None, offset)
            return data
        data = os.pread(self.handle.fileno(), max(size, 0), offset)
        while len(data) < size and (
            more := os.pread(self.handle.fileno(), size - len(data), offset + len(data))
        ):
            data += more
        if (stamp := self.local_stamp()) != self.stamp:
            raise self.changed(self.size, stamp[0], offset)
        return data

    def read_remote(self, offset: int, size: int) -> bytes | None:
        """None if the object is no longer the one that was opened."""
        try:
            if self.handle is None:
                self.handle = self.fs.open(self.key, "rb", cache_type="none")
            self.handle.seek(offset)
            return bytes(self.handle.read(size))
        except OSError as error:
            if isinstance(error, FileNotFoundError) or type(error).__name__ == "FileExpired":
                return None
            raise

    def sample(self) -> str:
        """A digest of the start, the middle and the end, or of all of a small file."""
        if self.size <= 16 * _SAMPLE_BYTES:
            return xxhash.xxh3_64_hexdigest(self.read(0, self.size))
        starts = 0, self.size // 2, self.size - _SAMPLE_BYTES
        return xxhash.xxh3_64_hexdigest(b"".join(self.read(at, _SAMPLE_BYTES) for at in starts))

    def compression(self) -> str | None:
        """Told by the content. Binary records may start like gzip by chance, so that is tried."""
        head = self.read(0, 512)
        if head[:4] == _ZSTD_MAGIC or (head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5):
            return "zstd"
        if head[:2] == b"\x1f\x8b"[: len(head) or 2] and self.path.lower().endswith("gz"):
            return "gzip"
        if head[:3] == b"\x1f\x8b\x08":
            with contextlib.suppress(zlib.error):
                zlib.decompressobj(31).decompress(head, 1 << 16)
                return "gzip"
        return None

    def stored(self, offset: int) -> Iterator[bytes]:
        size = _REMOTE_BYTES if self.remote else _LOCAL_BYTES
        while data := self.read(offset, size):
            offset += len(data)
            for at in range(0, len(data), _LOCAL_BYTES):
                yield data[at : at + _LOCAL_BYTES]

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        """The content from `offset` on. A compressed file is unpacked from its start."""
        kind = self.compression()
        if kind is None:
            yield from self.stored(offset)
            return
        at = 0
        try:
            for chunk in (_gunzip if kind == "gzip" else _unzstd)(self.stored(0)):
                at += len(chunk)
                if chunk and at > offset:
                    yield chunk[max(0, offset - at + len(chunk)) :]
        except EOFError:
            raise Damage(f"offset {at}: the {kind} data is cut short") from None
        except (zlib.error, zstandard.ZstdError) as error:
            raise Damage(f"offset {at}: the {kind} data is damaged ({error})") from None

    def stream(self, offset: int = 0) -> io.BufferedReader:
        return io.BufferedReader(_Chunks(self.chunks(offset)), _LOCAL_BYTES)

    def close(self) -> None:
        if self.handle is not None:
            self.handle.close()


def samples(listing: Listing, count: int) -> list[str]:
    """The samples of up to `count` evenly spaced files."""
    found = []
    for index in range(0, len(listing.paths), -(-len(listing.paths) // count)):
        with contextlib.closing(File(listing, index, {})) as file:
            found.append(file.sample())
    return found


def _gunzip(stored: Iterator[bytes]) -> Iterator[bytes]:
    member = None
    for data in stored:
        full = False
        while data or full:
            if member is None:
                if not (data := data.lstrip(b"\0")):  # Tapes pad with zeros.
                    break
                member = zlib.decompressobj(31)
            chunk = member.decompress(data, _LOCAL_BYTES)
            yield chunk
            data, full = member.unconsumed_tail, len(chunk) == _LOCAL_BYTES
            if member.eof:
                data, full, member = member.unused_data, False, None
    if member is not None:
        raise EOFError


def _unzstd(stored: Iterator[bytes]) -> Iterator[bytes]:
    # Only this interface tells a whole frame from a cut one. It has no limit on its output, so it
    # is fed a kilobyte at a time, which unpacks to 32 MiB at the most.
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    for chunk in stored:
        for at in range(0, len(chunk), 1024):
            data = chunk[at : at + 1024]
            while data:
                frame = frame or decompressor.decompressobj()
                out = frame.decompress(data)
                yield from (out[i : i + _LOCAL_BYTES] for i in range(0, len(out), _LOCAL_BYTES))
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError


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
