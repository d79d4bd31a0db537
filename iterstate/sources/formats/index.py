"""The index of one data file: a header, and an entry for each good record.

An entry has the record's offset, its size, and a hash of its bytes that is seeded with its number.
Each read is checked against that hash. So a damaged or stale entry cannot give a wrong record, and
an index never has to be read whole.
"""

import contextlib
import os
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...engine.blocks import Positions
from ...errors import DataError, quoted
from ..files.file import LOCAL_GAP, Damage, File
from .reader import Reader

ENTRY = struct.Struct("<3Q")
_SUMMED_ENTRIES = 1 << 16
_CHECKED_BYTES = 4 << 20  # About so much of a file is compared with its index at a time.

_hash_record = xxhash.xxh3_64_intdigest


class Signature(NamedTuple):
    """Three digests of a data file, which tell whether an index still belongs to it.

    A file's change time shows an edit even if the modification time was set back. But `chmod`,
    `chown` and a new link move it too, and those must not cost a new index.
    """

    exact: str  # Of what `content` has, and the change time.
    content: str = ""  # Of the size, the modification time and samples.
    access: str = ""  # Of the permissions, the owner and the count of links.


def signature_of(file: File) -> Signature:
    """Return the signature of a file, which has to be one that can be indexed."""
    sample = file.sample()  # First, as a remote file's version comes with its first bytes.
    size, version = file.size, str(file.stamp.version)
    if kind := file.compression():
        raise DataError(
            f"{quoted(file.path)} is compressed with {kind}, so its records cannot be read by "
            "position. Unpack it, or leave out indexed=True and use shuffle(buffer=...)"
        )
    if file.remote:
        return Signature(_digest(size, version, None, sample))
    status = os.stat(file.location)
    return Signature(
        _digest(size, version, status.st_ctime_ns, sample),
        _digest(size, version, sample),
        _digest(status.st_mode, status.st_uid, status.st_gid, status.st_nlink),
    )


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


class Header(NamedTuple):
    signature: str  # The data file's `Signature`, with its parts joined by colons.
    sample: str  # The data file's `File.sample`.
    encoding: str  # That of a text file, as a byte order mark may overrule the argument.
    records: int
    digest: int  # The sum of the records' hashes, modulo 2**64.
    largest: int  # The size of the largest record.
    skipped: bool  # Whether `on_error="skip"` left anything out.


class Descriptor:
    """A file that is open for as long as it is referred to, so that indexes can share it."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


class Index(NamedTuple):
    """An open index, whose entries begin at `start` in `file`."""

    file: Descriptor
    start: int
    header: Header

    def entries(self, start: int, stop: int) -> bytes:
        """Return the packed entries from `start` to `stop`, with zeros for any that are lost."""
        size, offset = (stop - start) * ENTRY.size, self.start + start * ENTRY.size
        try:
            return os.pread(self.file.number, size, offset).ljust(size, b"\0")
        except OSError:  # On NFS, another machine may have removed the file.
            return bytes(size)

    def entries_at(self, numbers: Sequence[int]) -> bytes:
        """Return the packed entries of some records, with zeros for any that are lost."""
        offsets, packed = [self.start + number * ENTRY.size for number in numbers], b""
        with contextlib.suppress(OSError):
            packed = b"".join(map(os.pread, repeat(self.file.number), repeat(ENTRY.size), offsets))
        return packed.ljust(len(numbers) * ENTRY.size, b"\0")

    def table(self, numbers: Positions, file_size: int) -> Any:
        """Return entries as the rows of an array, or None if one of them cannot be right."""
        if not len(numbers):
            return np.empty((0, 3), "<u8")
        first, last = int(numbers.min()), int(numbers.max())
        if (last - first) * ENTRY.size <= len(numbers) * LOCAL_GAP // 8:
            rows = np.frombuffer(self.entries(first, last + 1), "<u8").reshape(-1, 3)[
                numbers - first
            ]
        else:
            rows = np.frombuffer(self.entries_at(numbers.tolist()), "<u8").reshape(-1, 3)
        offset, size, _ = rows.max(axis=0).tolist()
        if size > self.header.largest or offset > file_size:
            return None
        return rows if (rows[:, 0] + rows[:, 1]).max() <= file_size else None

    def is_at(self, other: "Index") -> bool:
        """Whether two indexes are the same bytes on disk."""
        with contextlib.suppress(OSError):
            is_same_file = os.path.sameopenfile(self.file.number, other.file.number)
            return is_same_file and self.start == other.start
        return False

    def digest(self, start: int, stop: int) -> int:
        """Return the sum of the hashes from `start` to `stop`, modulo 2**64."""
        parts = range(start, stop, _SUMMED_ENTRIES)
        packed = (self.entries(at, min(at + _SUMMED_ENTRIES, stop)) for at in parts)
        return sum(int(np.frombuffer(part, "<u8")[2::3].sum()) for part in packed) % 2**64

    def digest_of_first(self, count: int) -> int | None:
        """Return the digest of the first records, or None if the entries are damaged."""
        first, rest = self.digest(0, count), self.digest(count, self.header.records)
        return first if (first + rest) % 2**64 == self.header.digest else None

    def fetch(self, file: File, numbers: Sequence[int], most_bytes: int = 0) -> list[bytes] | None:
        """Return the stored bytes of records, or None if they do not agree with their entries."""
        first, last, largest = min(numbers), max(numbers), self.header.largest
        if first == last:  # The usual case under a full shuffle, in the fewest steps.
            offset, size, expected = ENTRY.unpack(self.entries(first, first + 1))
            if size > largest or offset > file.size:
                return None
            data = file.read(offset, size)
            return [data] * len(numbers) if _hash_record(data, first) == expected else None
        if (last - first) * ENTRY.size <= len(numbers) * LOCAL_GAP:
            packed = self.entries(first, last + 1)
            entries = [ENTRY.unpack_from(packed, (n - first) * ENTRY.size) for n in numbers]
        else:
            entries = list(ENTRY.iter_unpack(self.entries_at(numbers)))
        if most_bytes:
            end = entries[0][0] + most_bytes
            del entries[max(1, sum(offset + size <= end for offset, size, _ in entries)) :]
        offsets, sizes, hashes = zip(*entries, strict=True)
        if max(sizes) > largest or max(offsets) > file.size:
            return None
        stored = file.read_ranges(offsets, sizes)
        return stored if tuple(map(_hash_record, stored, numbers)) == hashes else None

    def is_current(self, file: File, now: Signature) -> bool:
        """Say whether this is the index of `file`."""
        known = Signature(*self.header.signature.split(":"))
        if known.exact == now.exact:
            return True
        if not now.content or known.content != now.content:
            return False
        return known.access != now.access or self.has_same_records(file)

    def has_same_records(self, file: File) -> bool:
        numbers = range(self.header.records)
        step = 1 + _CHECKED_BYTES * len(numbers) // max(1, file.size)
        all_agree = all(self.fetch(file, numbers[at : at + step]) for at in numbers[::step])
        return all_agree and not self.header.skipped  # What was left out may have been mended.


def build(reader: Reader, file: File, write: Callable[[bytes, int], None]) -> Header:
    """Index `file`. `write` gets packed entries, and the offset that the reading has reached."""
    file.preload()
    signature, records, digest, largest = signature_of(file), 0, 0, 0
    for offsets, stored in _good_records(reader, file):
        hashes = list(map(_hash_record, stored, range(records, records + len(stored))))
        sizes = list(map(len, stored))
        records, digest = records + len(stored), (digest + sum(hashes)) % 2**64
        largest = max(largest, *sizes)
        write(np.array([offsets, sizes, hashes], "<u8").T.tobytes(), offsets[-1])
    of_file = ":".join(signature), file.sample(), reader.encoding
    return Header(*of_file, records, digest, largest, reader.has_skipped)


def _good_records(reader: Reader, file: File) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """Yield the offsets and stored bytes of the records that `reader` gives, a page at a time."""
    try:
        for page in () if reader.is_bookkeeping() else reader.scan(file, None):
            reader.set_page(page)
            records = page.records
            kept: Sequence[int] = range(len(records))
            if len(reader.elements(kept, records)) < len(records):
                kept = [i for i in kept if not reader.is_bad(records[i])]
            if kept:
                yield reader.locate(file, page, kept)
    except Damage as damage:
        reader.raise_or_log(str(damage), "the rest of the file")
