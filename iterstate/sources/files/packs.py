"""A folder of many small items in few files, which machines may share over NFS.

A pack is written whole, renamed into place, and never changed. Its name starts with a serial
number, and an item in a later pack overrules one with the same id in an earlier pack. It holds:

    each item's value and blob | the ids, sorted | a row for each id | the count | a check

A value has a checksum, and one that fails it is not found. A blob has to carry its own checks.
Locks only save work, so a file system without them does no harm.
"""

import contextlib
import fcntl
import io
import os
import struct
import time
import uuid
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

_ID = struct.Struct("<Q")
_ROW = struct.Struct("<4Q")  # The offset, the sizes of the value and the blob, and the checksum.
_END = struct.Struct("<2Q")
_MAX_SMALL_PACKS = 8
_SMALL_PACK_BYTES = 32 << 20  # A larger pack is copied only when half of it has been overruled.
_IDS_IN_ONE_SEARCH = 8192  # Reading so many ids costs about as much as one binary search on disk.
_ABANDONED_SECONDS = 24 * 3600


class Item(NamedTuple):
    """A value, and where its blob lies."""

    value: bytes
    path: str
    offset: int
    size: int


def find_items(folder: str, ids: Sequence[int]) -> dict[int, Item]:
    """Return the latest sound item for each of the ids that has one."""
    found: dict[int, Item] = {}
    for _ in range(3):  # Another process may merge packs after they were listed.
        is_complete, found = True, {}
        for path in _packs_in(folder):
            try:
                with contextlib.closing(_Pack(path)) as pack:
                    found |= pack.find([one for one in ids if one not in found])
            except OSError as error:
                is_complete &= isinstance(error, PermissionError)
            if len(found) == len(ids):
                break
        if is_complete:
            break
    return found


def add_items(folder: str, items: dict[int, tuple[bytes, bytes]], overrules: bool) -> None:
    """Store a value and a blob for each id. With `overrules`, free the space of older items."""
    paths = _packs_in(folder)
    rows = (
        (id_, value, blob, _checksum(value, id_ ^ len(blob)))
        for id_, (value, blob) in items.items()
    )
    _write_pack(folder, _serial(paths[0]) + 1 if paths else 0, rows)
    if overrules or len(paths) >= _MAX_SMALL_PACKS:
        with contextlib.suppress(OSError), locked(os.path.join(folder, "merge.lock"), 0) as free:
            if free:
                _merge(folder, overrules)


class _Pack:
    """An open pack. One whose end is damaged has no items."""

    def __init__(self, path: str) -> None:
        self.path, self.file = path, io.FileIO(path)
        try:
            self.size = os.fstat(self.file.fileno()).st_size
            count, check = _END.unpack(self.read(max(0, self.size - _END.size), _END.size))
        except BaseException:
            self.close()
            raise
        self.count = count if check == _checksum(_ID.pack(count), self.size) else 0
        self.rows_at = self.size - _END.size - self.count * _ROW.size
        self.ids_at = self.rows_at - self.count * _ID.size

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), size, offset).ljust(size, b"\0") if size else b""

    def id_at(self, slot: int) -> int:
        return int.from_bytes(self.read(self.ids_at + slot * _ID.size, _ID.size), "little")

    def ids(self) -> Any:
        return np.frombuffer(self.read(self.ids_at, self.count * _ID.size), "<u8")

    def rows(self) -> Any:
        return np.frombuffer(self.read(self.rows_at, self.count * _ROW.size), "<u8").reshape(-1, 4)

    def find(self, ids: list[int]) -> dict[int, Item]:
        if not self.count:
            return {}
        if len(ids) * _IDS_IN_ONE_SEARCH < self.count:
            slots = ((one, bisect_left(range(self.count - 1), one, key=self.id_at)) for one in ids)
            hits = [(one, slot) for one, slot in slots if self.id_at(slot) == one]
        else:
            own, wanted = self.ids(), np.array(ids, "<u8")
            places = np.searchsorted(own[:-1], wanted)
            is_hit = own[places] == wanted
            hits = list(zip(wanted[is_hit].tolist(), places[is_hit].tolist(), strict=True))
        found = {}
        for id_, slot in hits:
            row = self.read(self.rows_at + slot * _ROW.size, _ROW.size)
            offset, size, blob_size, checksum = _ROW.unpack(row)
            if offset + size + blob_size <= self.ids_at:
                value = self.read(offset, size)
                if _checksum(value, id_ ^ blob_size) == checksum:
                    found[id_] = Item(value, self.path, offset + size, blob_size)
        return found

    def contents(self, chosen: Any) -> Iterator[tuple[int, bytes, bytes, int]]:
        """Yield some of the items as `_write_pack` takes them."""
        for id_, row in zip(self.ids()[chosen].tolist(), self.rows()[chosen].tolist(), strict=True):
            offset, size, blob_size, checksum = row
            if offset + size + blob_size <= self.ids_at:
                data = self.read(offset, size + blob_size)
                yield id_, data[:size], data[size:], checksum

    def close(self) -> None:
        self.file.close()


def _checksum(value: bytes, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(value, seed)


def _packs_in(folder: str) -> list[str]:
    """Return the paths of the packs, the latest first."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    names = [name for name in names if name.endswith(".pack") and name[:12].isdecimal()]
    return [os.path.join(folder, name) for name in sorted(names, reverse=True)]


def _serial(path: str) -> int:
    return int(os.path.basename(path)[:12])


def _write_pack(folder: str, serial: int, items: Iterable[tuple[int, bytes, bytes, int]]) -> None:
    with NewFile(folder) as out:
        rows, offset = [], 0
        for id_, value, blob, checksum in items:
            out.write(value + blob)
            rows.append((id_, offset, len(value), len(blob), checksum))
            offset += len(value) + len(blob)
        if rows:
            table = np.array(sorted(rows), "<u8")
            check = _checksum(_ID.pack(len(rows)), offset + table.nbytes + _END.size)
            out.write(table[:, 0].tobytes() + table[:, 1:].tobytes() + _END.pack(len(rows), check))
            out.publish(os.path.join(folder, f"{serial:012}-{uuid.uuid4().hex}.pack"))


def _merge(folder: str, overrules: bool) -> None:
    """Replace the smallest packs, and those that are half overruled, with one."""
    sizes = {path: os.path.getsize(path) for path in _packs_in(folder)}
    small = sorted(
        (path for path in sizes if sizes[path] < _SMALL_PACK_BYTES), key=sizes.__getitem__
    )
    chosen, total = set[str](), 0
    for path in small if len(small) > _MAX_SMALL_PACKS else ():
        if len(chosen) < _MAX_SMALL_PACKS // 2 or sizes[path] <= total:
            chosen.add(path)
            total += sizes[path]
    if not chosen and not overrules:
        return
    live, later = {}, np.empty(0, "<u8")  # Which items of each chosen pack are still in force.
    for path in sizes:
        with contextlib.closing(_Pack(path)) as pack:
            is_live = ~np.isin(ids := pack.ids(), later)
            later, item_bytes = np.concatenate([later, ids]), pack.rows()[:, 1:3].sum(axis=1)
            if path in chosen or 2 * int(item_bytes[is_live].sum()) <= int(item_bytes.sum()):
                live[path] = is_live

    def contents() -> Iterator[tuple[int, bytes, bytes, int]]:
        for path, is_live in live.items():
            with contextlib.closing(_Pack(path)) as pack:
                yield from pack.contents(is_live)

    if live:  # With no higher number than its parts, it overrules nothing that is added meanwhile.
        _write_pack(folder, max(map(_serial, live)), contents())
    for path in live:
        os.unlink(path)


class NewFile(contextlib.AbstractContextManager["NewFile"]):
    """A temporary file, which is removed unless it is published. So are those that a kill left."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        machine = xxhash.xxh3_64_hexdigest(os.fsencode(os.uname().nodename))
        for name in os.listdir(folder):
            if name.endswith(".tmp"):
                _remove_if_abandoned(os.path.join(folder, name), name.startswith(machine))
        self.path = os.path.join(folder, f"{machine}-{uuid.uuid4().hex}.tmp")
        self.file = open(self.path, "xb")  # noqa: SIM115 - `__exit__` closes it
        _try_to_lock(self.file)

    def write(self, data: bytes) -> None:
        self.file.write(data)

    def publish(self, path: str) -> None:
        self.file.flush()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(self.path, path)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)


def _remove_if_abandoned(path: str, is_from_this_machine: bool) -> None:
    """Locks may not reach other machines. An empty file may not have been locked yet."""
    with contextlib.suppress(OSError), io.FileIO(path, "r+") as file:
        status = os.fstat(file.fileno())
        if time.time() - status.st_mtime < _ABANDONED_SECONDS:
            if not is_from_this_machine or not status.st_size:
                return
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)


@contextlib.contextmanager
def locked(path: str, seconds: float) -> Iterator[bool]:
    """Wait so long for a lock, which a kill releases. Yield whether it was taken."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with io.FileIO(path, "a") as lock:
        deadline, pause = time.monotonic() + seconds, 0.002
        while not (free := _try_to_lock(lock)) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.2))
        try:
            yield free
        finally:
            if free:
                with contextlib.suppress(OSError):
                    os.unlink(path)
                # A process that was forked meanwhile would keep the lock after the closing.
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)


def _try_to_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
