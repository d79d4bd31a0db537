"""Samples of every token file, and a summary of them that has one size for any number of files."""

import struct
from collections.abc import Sequence

import xxhash

from ..files.file import File
from .layouts import Column, Layout

_SAMPLE_BYTES = 2048  # The first sample then lies in the bytes that were fetched for the header.
_PRIME = 2**61 - 1


def lengths_of(layout: Layout, windows: bool) -> list[int]:
    """Return the lengths of the arrays that are sampled: the tokens, and some of the index."""
    return [layout.tokens, *(column.length for column in _columns(layout) if not windows)]


def digest_of(files: Sequence[File], layout: Layout, lengths: list[int]) -> int:
    """Return a digest of both ends of the tokens, and of the end of the index.

    The arrays are taken to end at `lengths`, and headers are left out. So a file that has grown
    at its end still gives its old digest for its old lengths.
    """
    digest = xxhash.xxh3_64(f"{layout.dtype.str} {lengths}".encode())
    size = lengths[0] * layout.dtype.itemsize
    digest.update(files[0].read(layout.header_bytes, min(size, _SAMPLE_BYTES)))
    digest.update(_end(files[0], layout.header_bytes, size))
    for column, length in zip(_columns(layout), lengths[1:], strict=False):
        digest.update(_end(files[1], column.offset, length * struct.calcsize(column.code)))
    return digest.intdigest()


def summary_of(digests: Sequence[int]) -> list[int]:
    """Return the sum of the digests, and their sum when each is multiplied by its file's number."""
    weighted = sum(number * digest for number, digest in enumerate(digests))
    return [sum(digests) % _PRIME, weighted % _PRIME]


def only_change(before: Sequence[int], now: Sequence[int], files: int) -> int | None:
    """Return the number of the file in which two summaries differ, if it is just one."""
    plain, weighted = now[0] - before[0], now[1] - before[1]
    return next((n for n in range(files) if (n * plain - weighted) % _PRIME == 0), None)


def _columns(layout: Layout) -> tuple[Column, ...]:
    return layout.columns[::2]  # Megatron's pointers are left out, as they follow from its lengths.


def _end(file: File, offset: int, size: int) -> bytes:
    return file.read(offset + max(0, size - _SAMPLE_BYTES), min(size, _SAMPLE_BYTES))
