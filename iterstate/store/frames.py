"""The file format of everything that is stored: named entries, in checksummed, compressed frames.

A sequence of frames is called a document. docs/reference/format.md describes the bytes.
"""

import contextlib
import operator
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard

from ..errors import CorruptError, Error, OutOfMemoryError, quoted
from . import codec
from .codec import Packed

VERSION = 3
MAGIC = b"ITST"
HEADER = struct.Struct("<4sB?II")  # magic, version, compressed, stored size, unpacked size
_UINT64 = struct.Struct("<Q")
_FRAME_BYTES = 4 << 20
SMALL_BYTES = 64 << 10  # Entries below this size may share a frame.
_SAMPLE_BYTES = 8 << 10
_MAX_RATIO = 1 << 16  # No frame unpacks to more than this many times its stored size.


class Entry(NamedTuple):
    """One encoded value in a document, and the kind of object that it came from."""

    kind: str
    packed: Packed


Entries = dict[str, Entry]


class Frame(NamedTuple):
    header: bytes
    payload: Any
    checksum: bytes


def write(entries: Entries) -> Iterator[Frame]:
    """Frame the entries lazily. Each checksum also covers all the frames before it."""
    rows, buffers, numbers = [], list[Any](), dict[int, int]()
    cuts, shared = set(), 0  # A cut ends a frame, so that an entry can be read without the others.
    for name, entry in entries.items():
        shared += entry.packed.size
        if shared >= SMALL_BYTES and len(entries) > 1:
            cuts.add(len(buffers))
            shared = entry.packed.size
        sizes = [len(entry.packed.head)]
        buffers.append(entry.packed.head)
        for blob in entry.packed.blobs:
            if id(blob) in numbers:  # Tied weights: the index refers to the earlier buffer.
                sizes.append(~numbers[id(blob)])
            else:
                numbers[id(blob)] = len(buffers)
                sizes.append(len(blob))
                buffers.append(blob)
        rows.append([name, entry.kind, sizes])
    index = msgpack.packb(rows, unicode_errors="surrogatepass")
    pieces: list[Any] = [_UINT64.pack(len(index)), index]
    for number, buffer in enumerate(buffers):
        pieces += [None, buffer] if number in cuts else [buffer]
    compressor, seed = zstandard.ZstdCompressor(level=1), 0
    for chunk in _chunks(pieces):
        compressed = _worth_compressing(compressor, chunk)
        # zstandard's result keeps its worst-case allocation, so copy it to free that.
        payload = bytearray(compressor.compress(chunk)) if compressed else chunk
        header = HEADER.pack(MAGIC, VERSION, compressed, len(payload), len(chunk))
        seed = _checksum(header, payload, seed)
        yield Frame(header, payload, _UINT64.pack(seed))


def read(files: Iterable[bytes], stored: int, only: Iterable[str] | None = None) -> Entries:
    """Verify a document and return its entries. `files` are its pieces, of `stored` bytes in all.

    If `only` is given, the other entries are verified and returned with their kind but no content.
    """
    return assemble(payloads(files), stored, only)


def assemble(
    chunks: Iterator[Any],
    stored: int,
    only: Iterable[str] | None,
    plan: Callable[[list[range]], None] | None = None,
) -> Entries:
    """Make entries from a document's payloads. `plan` is told which bytes of those are needed."""
    stream = _Stream(chunks, stored * _MAX_RATIO)
    index = stream.take(_UINT64.unpack(stream.take(_UINT64.size))[0])
    rows = _parse_index(index)
    wanted = {name for name, _, _ in rows} if only is None else set(only)
    repeated = {~size for name, _, sizes in rows if name in wanted for size in sizes if size < 0}
    if plan:
        owned = [(name, size) for name, _, sizes in rows for size in sizes if size >= 0]
        at = list(accumulate((size for _, size in owned), initial=_UINT64.size + len(index)))
        kept = [n for n, (name, _) in enumerate(owned) if name in wanted or n in repeated]
        plan([range(at[number], at[number + 1]) for number in kept])
    entries, buffers = {}, list[Any]()
    totals = {name: sum(size for size in sizes if size > 0) for name, _, sizes in rows}
    needed = sum(size for name, size in totals.items() if name in wanted)
    for name, kind, sizes in rows:
        own = []
        with naming_memory(name, totals[name], needed):
            for size in sizes:
                if size >= 0:
                    buffers.append(stream.take(size, name in wanted or len(buffers) in repeated))
                    own.append(buffers[-1])
                elif ~size >= len(buffers):
                    raise CorruptError(f"it states an impossible size, {size}")
                elif name in wanted:
                    own.append(buffers[~size].copy())
        entries[name] = Entry(kind, Packed(own[0], own[1:]) if name in wanted else Packed(b"", []))
    if stream.rest or next(stream.chunks, None) is not None:
        raise CorruptError("it unpacks to more than its stated size")
    return entries


@contextlib.contextmanager
def naming_memory(name: str, size: int, total: int = 0) -> Iterator[None]:
    """Say which entry did not fit into memory. `total` is the size of all that are being read."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation on the CPU as a plain RuntimeError.
        is_memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not name or not is_memory or isinstance(error, Error):
            raise
        others = f", of {total:,} that are read together" if total > size else ""
        raise OutOfMemoryError(
            f"there is not enough memory to read the item {quoted(name)}, which takes {size:,} "
            f"bytes{others}. A restore holds the saved items beside the program's own until all "
            "are checked. The checkpoint is unharmed: give the process that much more memory"
        ) from error


def _parse_index(data: Any) -> list[tuple[str, str, list[int]]]:
    try:
        rows = msgpack.unpackb(data, unicode_errors="surrogatepass")
        return [
            (str(name), kind, [operator.index(size) for size in (head, *blobs)])
            for name, kind, (head, *blobs) in rows
        ]
    except (ValueError, TypeError) as error:
        raise CorruptError(f"its index does not decode: {error!r}") from error


def dumps(kind: str, value: Any) -> bytes:
    """Return a document whose only entry is `value`."""
    return document_of(Entry(kind, codec.pack(value)))


def loads(data: bytes) -> Any:
    """Return the value in a document that `dumps` made."""
    return codec.unpack(entry_of(data).packed)


def document_of(entry: Entry) -> bytes:
    return b"".join(piece for frame in write({"": entry}) for piece in frame)


def entry_of(data: bytes) -> Entry:
    """Return the only entry of a document that `dumps` made."""
    entries = read([data], len(data))
    if list(entries) != [""]:
        raise CorruptError("it is another kind of file")
    return entries[""]


def _checksum(header: Any, payload: Any, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(payload, xxhash.xxh3_64_intdigest(header, seed))


def _chunks(pieces: Iterable[Any]) -> Iterator[Any]:
    """Cut buffers into frame-sized chunks. Small ones are joined, and large ones never copied.

    None stands for the end of a chunk.
    """
    joined = bytearray()
    for piece in pieces:
        large = piece is None or len(piece) >= _FRAME_BYTES // 8
        if joined and (large or len(joined) + len(piece) > _FRAME_BYTES):
            yield joined
            joined = bytearray()
        if large:
            view = memoryview(b"" if piece is None else piece)
            yield from (view[at : at + _FRAME_BYTES] for at in range(0, len(view), _FRAME_BYTES))
        else:
            joined += memoryview(piece)
    if joined:
        yield joined


def _worth_compressing(compressor: zstandard.ZstdCompressor, chunk: Any) -> bool:
    """Try a sample first: weights barely shrink, and compressing them is slower than a disk."""
    if len(chunk) <= 8 * _SAMPLE_BYTES:
        return True
    sample = chunk[len(chunk) // 2 : len(chunk) // 2 + _SAMPLE_BYTES]
    return len(compressor.compress(sample)) < 0.72 * len(sample)


def payloads(files: Iterable[bytes], seed: int = 0) -> Iterator[memoryview]:
    """Verify each frame, and yield its decompressed payload. `seed` is the checksum before them."""
    decompressor = zstandard.ZstdDecompressor()
    for file in files:
        rest = memoryview(file)
        while rest:
            if len(rest) < HEADER.size:
                raise CorruptError("it is cut short")
            magic, version, compressed, stored, size = HEADER.unpack_from(rest)
            end = HEADER.size + stored
            if magic != MAGIC:
                raise CorruptError("it has bytes that iterstate did not write")
            if len(rest) < end + _UINT64.size:
                raise CorruptError("it is cut short")
            payload: Any = rest[HEADER.size : end]
            seed = _checksum(rest[: HEADER.size], payload, seed)
            if seed != _UINT64.unpack_from(rest, end)[0]:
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
                if "not enough memory" in str(error):
                    raise MemoryError(str(error)) from error
                raise CorruptError(f"a frame does not unpack: {error}") from error
            yield memoryview(payload)
            rest = rest[end + _UINT64.size :]


class _Stream:
    """Reads the payloads of a document as one stream of bytes."""

    def __init__(self, chunks: Iterator[Any], limit: int) -> None:
        self.chunks, self.limit, self.rest = chunks, limit, memoryview(b"")

    def take(self, size: int, keep: bool = True) -> Any:
        """Return the next `size` bytes as an array, or skip them if `keep` is False."""
        if not 0 <= size <= self.limit:
            raise CorruptError(f"it states an impossible size, {size}")
        buffer, filled = np.empty(size if keep else 0, np.uint8), 0
        while filled < size:
            if not self.rest:
                if (chunk := next(self.chunks, None)) is None:
                    raise CorruptError("it is cut short")
                self.rest = chunk
            piece, self.rest = self.rest[: size - filled], self.rest[size - filled :]
            if keep:
                buffer.data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return buffer
