"""Recognising and unpacking compressed files."""

import contextlib
import importlib
import re
import sys
import zlib
from collections.abc import Generator, Iterator
from typing import Any

CHUNK_BYTES = 1 << 17
HEAD_BYTES = 512  # How much of a file `detect` needs.

_SIGNATURES = {
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "lzma": re.compile(rb"\x5d\0\0"),
    "zip": re.compile(rb"PK\x03\x04"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "7z": re.compile(rb"7z\xbc"),
}
UNSUPPORTED = ("zip", "lz4", "7z")
_NEEDS_EXTENSION = ("lzma", *UNSUPPORTED)  # Their signatures are short enough to occur by chance.
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_LIBRARIES = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma", "lzma": "lzma", "zstd": _ZSTD}


def detect(head: bytes, path: str) -> str | None:
    """Return the compression of a file that starts with `head`, or None."""
    name = path.lower()
    for kind, signature in _SIGNATURES.items():
        if signature.match(head) and (kind not in _NEEDS_EXTENSION or name.endswith(f".{kind}")):
            return kind
    if head[:2] == b"\x1f\x8b"[: len(head) or 2] and name.endswith("gz"):
        return "gzip"
    # Binary records may start like gzip by chance, so some of the file has to unpack as well.
    return "gzip" if head[:3] == b"\x1f\x8b\x08" and inflates(head, 31) else None


def inflates(head: bytes, wbits: int = zlib.MAX_WBITS) -> bool:
    """Say whether `head` unpacks as the start of a zlib stream, or of gzip if `wbits` is 31."""
    with contextlib.suppress(zlib.error):
        zlib.decompressobj(wbits).decompress(head, 1 << 16)
        return True
    return False


def unpack(kind: str, source: Any) -> Iterator[bytes]:
    """Yield the unpacked content of the file object `source`, up to `CHUNK_BYTES` at a time."""
    if kind == "zlib":
        yield from _inflate(source)
        return
    library = importlib.import_module(_LIBRARIES[kind])
    settings = {}
    if kind == "zstd":  # By default it refuses files that were packed with `--long=31`.
        settings["options"] = {library.DecompressionParameter.window_log_max: 31}
    with library.open(source, **settings) as file:
        while piece := file.read1(CHUNK_BYTES):
            yield piece


def unpack_gzip_quickly(source: Any, offset: int) -> Generator[bytes, None, int | None]:
    """Yield gzip content from `offset` on with ISA-L, which is three times as fast as zlib.

    At damage, ISA-L drops good bytes and may name the wrong cause. So this returns the offset from
    which `unpack` has to go on, or None if the file was whole.
    """
    try:
        igzip, isal_zlib = map(importlib.import_module, ["isal.igzip", "isal.isal_zlib"])
    except ImportError:  # It has no wheel for some processors.
        return offset
    held, end = b"", 0  # One piece is held back, so as not to get further into damage than zlib.
    try:
        with igzip.IGzipFile(fileobj=source, mode="rb") as file:
            while (piece := file.read1(CHUNK_BYTES)) or held:
                if (end := end + len(held)) > offset:
                    yield held[offset - end :]
                    offset = end
                held = piece
    except (EOFError, igzip.BadGzipFile, isal_zlib.error):
        return offset
    return None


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
