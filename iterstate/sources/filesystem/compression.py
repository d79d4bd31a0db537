"""Recognising and unpacking compressed files."""

import contextlib
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

CHUNK_BYTES = 1 << 17
HEAD_BYTES = 512  # How much of a file `detect` needs.

_SIGNATURES = {
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}
# These signatures are short enough to occur by chance, so the extension has to agree.
_NAMED_SIGNATURES = {
    "lzma": b"\x5d\0\0",
    "zip": b"PK\3\4",
    "lz4": b"\4\x22\x4d\x18",
    "7z": b"7z\xbc",
}
UNSUPPORTED = ("zip", "lz4", "7z")


class BadDataError(Exception):
    """The compressed data is wrong. The message says how."""


def detect(head: bytes, path: str) -> str | None:
    """The compression of a file that starts with `head`, or None."""
    name = path.lower()
    for kind, signature in _SIGNATURES.items():
        if signature.match(head):
            return kind
    for kind, start in _NAMED_SIGNATURES.items():
        if head.startswith(start) and name.endswith(f".{kind}"):
            return kind
    if head[:2] == b"\x1f\x8b"[: len(head) or 2] and name.endswith("gz"):
        return "gzip"
    # Binary records may start like gzip by chance, so some of the file has to unpack as well.
    return "gzip" if head[:3] == b"\x1f\x8b\x08" and inflates(head, 31) else None


def inflates(head: bytes, wbits: int = zlib.MAX_WBITS) -> bool:
    with contextlib.suppress(zlib.error):
        zlib.decompressobj(wbits).decompress(head, 1 << 16)
        return True
    return False


def unpack(kind: str, source: Any) -> Iterator[bytes]:
    """The content of `source`, in chunks. What precedes an error is delivered before it."""
    pieces, size = [], 0
    try:
        for piece in _inflate(source) if kind == "zlib" else _read_all(kind, source):
            pieces.append(piece)
            size += len(piece)
            if size >= CHUNK_BYTES // 2:
                yield b"".join(pieces)
                pieces, size = [], 0
        # bz2 and lzma take a damaged second stream for padding, and stop without an error.
        problem = "" if source.exhausted else "damaged (more bytes follow its end)"
    except EOFError:
        problem = "cut short"
    except Exception as error:
        if error is source.failure or isinstance(error, MemoryError | ImportError):
            raise
        if "allocation error" in str(error).lower():  # This is how zstd reports it.
            raise MemoryError(str(error)) from None
        problem = f"damaged ({error})"
    if size:
        yield b"".join(pieces)
    if problem:
        raise BadDataError(f"the {kind} data is {problem}")


def _read_all(kind: str, source: Any) -> Iterator[bytes]:
    with _open(kind, source) as file:
        while piece := file.read1(CHUNK_BYTES):
            yield piece


def _open(kind: str, source: Any) -> Any:
    if kind == "gzip":
        import gzip

        return gzip.open(source)
    if kind == "bzip2":
        import bz2

        return bz2.open(source)
    if kind in ("xz", "lzma"):
        import lzma

        return lzma.open(source)
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(source, options={zstd.DecompressionParameter.window_log_max: 31})


def _inflate(source: Any) -> Iterator[bytes]:
    """Unpack zlib streams, for which the standard library has no file object."""
    data = source.read(CHUNK_BYTES)
    while data:
        stream = zlib.decompressobj()
        while not stream.eof:
            yield (piece := stream.decompress(data, CHUNK_BYTES))
            if not (data or piece or stream.eof):
                raise EOFError
            data = stream.unused_data or stream.unconsumed_tail or source.read(CHUNK_BYTES)
