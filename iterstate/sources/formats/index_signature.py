"""Telling whether an index still belongs to its data file.

A file's change time shows an edit even if the modification time was set back. But `chmod`, `chown`
and a new link move it too, and those must not cost a new index.
"""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ..files.file import File
from .index import ENTRY, Index, hash_record

_CHECKED_BYTES = 4 << 20  # About so much of a file is compared with its index at a time.


class Signature(NamedTuple):
    """Three digests of a data file."""

    exact: str  # Of what `content` has, and the change time.
    content: str = ""  # Of the size, the modification time and samples.
    access: str = ""  # Of the permissions, the owner and the count of links.

    def __str__(self) -> str:
        return ":".join(self)


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def signature_of(file: File) -> Signature:
    size, version, sample = file.size, str(file.stamp.version), file.sample()
    if file.remote:
        return Signature(digest(size, version, None, sample))
    status = os.stat(file.location)
    return Signature(
        digest(size, version, status.st_ctime_ns, sample),
        digest(size, version, sample),
        digest(status.st_mode, status.st_uid, status.st_gid, status.st_nlink),
    )


def is_current(index: Index, folder: Path, file: File, now: Signature) -> bool:
    """Say whether an index is that of `file`. A new signature that passes is noted beside it."""
    known, note = Signature(*index.header.signature.split(":")), folder / "checked"
    if known.exact == now.exact:
        return True
    if not now.content or known.content != now.content:
        return False
    with contextlib.suppress(OSError, ValueError):
        original, exact, access = note.read_text().split(":")
        if original == known.exact:
            known = known._replace(exact=exact, access=access)
    if known.exact == now.exact:
        return True
    if known.access == now.access and not _has_same_records(index, file):
        return False
    with contextlib.suppress(OSError):  # The note only saves work.
        note.write_text(f"{index.header.signature.partition(':')[0]}:{now.exact}:{now.access}")
    return True


def _has_same_records(index: Index, file: File) -> bool:
    header = index.header
    step = 1 + _CHECKED_BYTES * header.records // max(1, file.size)
    for first in range(0, header.records, step):
        entries = list(ENTRY.iter_unpack(index.entries(first, min(first + step, header.records))))
        start, stop = entries[0][0], sum(entries[-1][:2])
        data = memoryview(file.read(start, stop - start))
        for number, (offset, size, expected) in enumerate(entries, first):
            if hash_record(data[offset - start : offset - start + size], number) != expected:
                return False
    return not header.skipped  # A record that was left out may have been mended.
