"""The index of one data file on disk: a header, and then an entry for each good record.

An entry has the record's offset, its size, and a hash of its bytes that is seeded with its number.
Each read is checked against that hash. So a damaged or stale entry cannot give a wrong record, and
an index never has to be read whole.
"""

import contextlib
import fcntl
import io
import os
import struct
import uuid
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from ...errors import DataError, StorageError, quoted
from ..files.file import LOCAL_GAP, Damage, File
from .reader import Reader

VERSION = 1
ENTRY = struct.Struct("<3Q")
_HEADER_BYTES = 512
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


def folder_for(index_dir: str | None, *key: Any) -> Path:
    """Return the folder for the index that `key` identifies, by default in the user's cache."""
    import platformdirs

    root = index_dir or os.path.join(platformdirs.user_cache_dir("iterstate"), "indexes")
    return Path(root, _digest(VERSION, *key))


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


class Index(NamedTuple):
    """An open index."""

    folder: Path
    file: io.FileIO
    header: Header

    def entries(self, start: int, stop: int) -> bytes:
        """Return the packed entries from `start` to `stop`, with zeros past the end."""
        size, offset = (stop - start) * ENTRY.size, _HEADER_BYTES + start * ENTRY.size
        return os.pread(self.file.fileno(), size, offset).ljust(size, b"\0")

    def entries_at(self, numbers: Sequence[int]) -> list[tuple[Any, ...]]:
        """Return the entries of some records, with zeros for those past the end."""
        offsets = [_HEADER_BYTES + number * ENTRY.size for number in numbers]
        packed = b"".join(map(os.pread, repeat(self.file.fileno()), repeat(ENTRY.size), offsets))
        return list(ENTRY.iter_unpack(packed.ljust(len(numbers) * ENTRY.size, b"\0")))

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
            entries = self.entries_at(numbers)
        if most_bytes:
            end = entries[0][0] + most_bytes
            del entries[max(1, sum(offset + size <= end for offset, size, _ in entries)) :]
        offsets, sizes, hashes = zip(*entries, strict=True)
        if max(sizes) > largest or max(offsets) > file.size:
            return None
        stored = file.read_ranges(offsets, sizes)
        return stored if tuple(map(_hash_record, stored, numbers)) == hashes else None

    def is_current(self, file: File, now: Signature) -> bool:
        """Say whether this is the index of `file`. A new signature that passes is noted with it."""
        known, note = Signature(*self.header.signature.split(":")), self.folder / "checked"
        if (original := known.exact) == now.exact:
            return True
        if not now.content or known.content != now.content:
            return False
        with contextlib.suppress(OSError, ValueError):
            noted_for, exact, access = note.read_text().split(":")
            if noted_for == original:
                known = known._replace(exact=exact, access=access)
        if known.exact == now.exact:
            return True
        if known.access == now.access and not self.has_same_records(file):
            return False
        with contextlib.suppress(OSError):  # The note only saves work.
            note.write_text(f"{original}:{now.exact}:{now.access}")
        return True

    def has_same_records(self, file: File) -> bool:
        numbers = range(self.header.records)
        step = 1 + _CHECKED_BYTES * len(numbers) // max(1, file.size)
        all_agree = all(self.fetch(file, numbers[at : at + step]) for at in numbers[::step])
        return all_agree and not self.header.skipped  # What was left out may have been mended.


def open_index(folder: Path, fits: Callable[[Index], bool]) -> Index | None:
    """Open the index in a folder, if it is there, is complete, and `fits`."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(io.FileIO(os.path.join(folder, "index")))
        head = file.read(_HEADER_BYTES)
        if xxhash.xxh3_64_digest(head[8:]) == head[:8]:
            index = Index(folder, file, Header(*msgspec.json.decode(head[8:])))
            size = _HEADER_BYTES + index.header.records * ENTRY.size
            if os.fstat(file.fileno()).st_size == size and fits(index):
                stack.pop_all()
                return index
    return None


@contextlib.contextmanager
def locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Take the lock of an index's folder, which a kill releases. Yield whether it was free.

    The lock only saves work, so a file system without locks does no harm.
    """
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = io.FileIO(folder / "lock", "a")
    with lock:
        free = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            free = not isinstance(error, BlockingIOError)
        try:
            yield free
        finally:  # A process that was forked meanwhile would keep the lock after the closing.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)


def build(folder: Path, reader: Reader, file: File, signature: Signature, bar: Any) -> Index:
    """Write the index of `file` and return it. It appears under its name only when it is whole."""
    temporary, start = folder / f"{uuid.uuid4().hex}.tmp", bar.n
    records = digest = largest = 0
    with contextlib.ExitStack() as stack:
        with _writing(folder):
            for abandoned in folder.glob("*.tmp"):
                abandoned.unlink(missing_ok=True)
            out = stack.enter_context(io.FileIO(temporary, "x+"))
            stack.callback(temporary.unlink, missing_ok=True)
            out.seek(_HEADER_BYTES)
        for offsets, stored in _good_records(reader, file):
            hashes = list(map(_hash_record, stored, range(records, records + len(stored))))
            sizes = list(map(len, stored))
            records, digest = records + len(stored), (digest + sum(hashes)) % 2**64
            largest = max(largest, *sizes)
            _write(folder, out, np.array([offsets, sizes, hashes], "<u8").T.tobytes())
            bar.update(start + offsets[-1] - bar.n)
        of_file = ":".join(signature), file.sample(), reader.encoding
        header = Header(*of_file, records, digest, largest, reader.has_skipped)
        text = msgspec.json.encode(header).ljust(_HEADER_BYTES - 8)
        out.seek(0)
        _write(folder, out, xxhash.xxh3_64_digest(text) + text)
        # Without locks, another builder may have removed this file. It then publishes its own.
        with _writing(folder), contextlib.suppress(FileNotFoundError):
            temporary.replace(folder / "index")
        stack.pop_all()
    return Index(folder, out, header)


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


def _write(folder: Path, out: io.FileIO, data: bytes) -> None:
    with _writing(folder):
        while data:
            data = data[out.write(data) :]


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        text = f"could not write an index in {quoted(folder.parent)}: {error.strerror}"
        failure = StorageError(f"{text}. Name another folder with index_dir=")
        failure.errno = error.errno
        raise failure from error
