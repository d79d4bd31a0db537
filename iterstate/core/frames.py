"""The container of every stored thing: named entries, in checksummed and compressed frames.

docs/format.md describes the bytes.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard

from . import codec
from .codec import Packed
from .errors import CorruptError, Error

VERSION = 1
_MAGIC = b"ITST"
_HEADER = struct.Struct("<4sB?II")  # magic, version, compressed, stored size, unpacked size
_NUMBER = struct.Struct("<Q")
_FRAME_BYTES = 4 << 20
_PROBE_BYTES = 8 << 10
_BEST_RATIO = 1 << 16  # No frame unpacks to more than this many times its stored size.


class Entry(NamedTuple):
    kind: str
    packed: Packed


class Frame(NamedTuple):
    header: bytes
    payload: Any
    checksum: bytes


def write(entries: dict[str, Entry]) -> Iterator[Frame]:
    """Frame the entries lazily. Each checksum also covers all the frames before it."""
    buffers = {name: [entry.packed.head, *entry.packed.blobs] for name, entry in entries.items()}
    rows = [[name, entry.kind, list(map(len, buffers[name]))] for name, entry in entries.items()]
    index = msgpack.packb(rows, unicode_errors="surrogatepass")
    pieces = [_NUMBER.pack(len(index)), index, *(b for row in buffers.values() for b in row)]
    compressor, seed = zstandard.ZstdCompressor(level=1), 0
    for chunk in _chunks(pieces):
        compressed = _compresses(compressor, chunk)
        # zstandard's result keeps the memory of the worst case, so it is copied.
        payload = bytearray(compressor.compress(chunk)) if compressed else chunk
        header = _HEADER.pack(_MAGIC, VERSION, compressed, len(payload), len(chunk))
        seed = _checksum(header, payload, seed)
        yield Frame(header, payload, _NUMBER.pack(seed))


def read(
    files: Iterable[bytes], stored: int, only: Iterable[str] | None = None
) -> dict[str, Entry]:
    """Check all `stored` bytes of `files`, which hold whole frames, and keep `only` some entries.

    The others are listed with their kind and no content.
    """
    stream = _Stream(files, stored * _BEST_RATIO)
    entries, wanted = {}, None if only is None else set(only)
    try:
        index = stream.take(_NUMBER.unpack(stream.take(_NUMBER.size))[0])
        for name, kind, sizes in msgpack.unpackb(index, unicode_errors="surrogatepass"):
            head, *blobs = [stream.take(size, wanted is None or name in wanted) for size in sizes]
            entries[name] = Entry(kind, Packed(head, blobs))
    except (ValueError, TypeError) as error:
        raise CorruptError(f"its index does not decode: {error!r}") from error
    if stream.rest or next(stream.chunks, None) is not None:
        raise CorruptError("it unpacks to more than its stated size")
    return entries


def dumps(kind: str, value: Any) -> bytes:
    """One value as a whole document."""
    entries = {"": Entry(kind, codec.pack(value))}
    return b"".join(piece for frame in write(entries) for piece in frame)


def entry_of(data: bytes) -> Entry:
    """The one entry of a document that `dumps` made."""
    entries = read([data], len(data))
    if list(entries) != [""]:
        raise CorruptError("it is another kind of file")
    return entries[""]


def _checksum(header: Any, payload: Any, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(payload, xxhash.xxh3_64_intdigest(header, seed))


def _chunks(pieces: Iterable[Any]) -> Iterator[Any]:
    """Join small pieces and slice large ones, which are never copied."""
    joined = bytearray()
    for piece in pieces:
        large = len(piece) >= _FRAME_BYTES // 8
        if joined and (large or len(joined) + len(piece) > _FRAME_BYTES):
            yield joined
            joined = bytearray()
        if large:
            view = memoryview(piece)
            yield from (view[at : at + _FRAME_BYTES] for at in range(0, len(view), _FRAME_BYTES))
        else:
            joined += memoryview(piece)
    if joined:
        yield joined


def _compresses(compressor: zstandard.ZstdCompressor, chunk: Any) -> bool:
    """Try a sample first: weights barely shrink, and compressing them is slower than a disk."""
    if len(chunk) <= 8 * _PROBE_BYTES:
        return True
    sample = chunk[len(chunk) // 2 : len(chunk) // 2 + _PROBE_BYTES]
    return len(compressor.compress(sample)) < 0.72 * len(sample)


def _unframe(files: Iterable[bytes]) -> Iterator[memoryview]:
    decompressor, seed = zstandard.ZstdDecompressor(), 0
    for file in files:
        rest = memoryview(file)
        while rest:
            if len(rest) < _HEADER.size:
                raise CorruptError("it is cut short")
            magic, version, compressed, stored, size = _HEADER.unpack_from(rest)
            end = _HEADER.size + stored
            if magic != _MAGIC:
                raise CorruptError("it has bytes that iterstate did not write")
            if len(rest) < end + _NUMBER.size:
                raise CorruptError("it is cut short")
            payload: Any = rest[_HEADER.size : end]
            seed = _checksum(rest[: _HEADER.size], payload, seed)
            if seed != _NUMBER.unpack_from(rest, end)[0]:
                raise CorruptError("a checksum is wrong")
            if version > VERSION:
                raise Error(f"this is format {version}, from a later iterstate. Upgrade to read it")
            try:
                # zstandard trusts the size in its own header over any limit that it is given.
                found = zstandard.frame_content_size(payload) if compressed else stored
                if found != size or size > _FRAME_BYTES:
                    raise CorruptError("a frame does not unpack to its stated size")
                if compressed:
                    payload = decompressor.decompress(payload, allow_extra_data=False)
            except zstandard.ZstdError as error:
                raise CorruptError(f"a frame does not unpack: {error}") from error
            yield memoryview(payload)
            rest = rest[end + _NUMBER.size :]


class _Stream:
    def __init__(self, files: Iterable[bytes], limit: int) -> None:
        self.chunks, self.limit, self.rest = _unframe(files), limit, memoryview(b"")

    def take(self, size: int, keep: bool = True) -> Any:
        if not 0 <= size <= self.limit:
            raise CorruptError(f"it states an impossible size, {size}")
        buffer, filled = np.empty(size if keep else 0, np.uint8), 0
        while filled < size:
            if not self.rest:
                chunk = next(self.chunks, None)
                if chunk is None:
                    raise CorruptError("it is cut short")
                self.rest = chunk
            piece, self.rest = self.rest[: size - filled], self.rest[size - filled :]
            if keep:
                buffer.data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return buffer
