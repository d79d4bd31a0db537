"""What a state records of a list of files. docs/reference/format.md describes it.

Each copy of a source has a summary of bounded size in its `data`, which tells whether the list has
changed. A state also has, once for all copies, an inventory with an entry for each file. From that
a restore tells which files are new and which are gone.
"""

import functools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard

from ...engine.blocks import Positions
from ...engine.history import HISTORY
from ...errors import quoted

CHECK_BYTES = 4
_MAX_SAVED_NAMES = 16  # For more files than this, a summary has a fixed size.
_SHORT = 256  # An inventory of so many files has their names, whatever room they take.
_FREE_SETTINGS = ("on_error", "max_record_bytes", "indexed")  # They may change at a restore.


class Identity:
    """The names and sizes of some files, by which a state knows them."""

    def __init__(self, names: list[str], sizes: list[int]) -> None:
        self.names, self.sizes = names, sizes

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What a source's `data` records of the list.

        A short list is saved with each name and size. For a long one, the state has a digest and
        the XOR of one entry for each file, from which `recover_sizes` can tell a single change.
        """
        entries = list(map(_entry, self.names, self.sizes))
        record: dict[str, Any] = {"files": len(entries), "bytes": sum(self.sizes)}
        record["_names"] = self.digest_of_names(len(entries))
        if len(entries) <= _MAX_SAVED_NAMES:
            return record | {"_sizes": list(map(list, zip(self.names, self.sizes, strict=True)))}
        record["_digest"] = xxhash.xxh3_64_digest(b"\n".join(entries))
        return record | {"_xor": _xor(entries)}

    def digest_of_names(self, count: int) -> bytes:
        return xxhash.xxh3_64_digest(os.fsencode("\0".join(self.names[:count])))

    def find(self, index: int, name: str | None) -> tuple[int, bool]:
        """Return where the file that was at `index` is now, or the next, and whether it is left."""
        names = self.names
        if name is None or names[index : index + 1] == [name]:
            return index, name is not None
        if name in names:
            return names.index(name), True
        return sum(other < name for other in names), False

    def changes(self, saved: dict[str, Any]) -> list[str]:
        """Describe each way in which the present files differ from a saved summary."""
        now = self.summary
        if all(saved.get(key) == now.get(key) for key in ("_sizes", "_digest")):
            return []
        sizes = dict(zip(self.names, self.sizes, strict=True))
        before = dict(saved["_sizes"]) if "_sizes" in saved else self.recover_sizes(saved, sizes)
        if before is None:
            then, totals = ("{files} files of {bytes} bytes".format(**one) for one in (saved, now))
            return [f"there were {then}, and now are {totals}, with other names or sizes"]
        notes = []
        for name in before | sizes:
            if name not in sizes:
                notes.append(f"the file {quoted(name)} is gone")
            elif name not in before:
                notes.append(f"the file {quoted(name)} is new")
            elif before[name] != sizes[name]:
                change = f"had {before[name]} bytes and now has {sizes[name]}"
                notes.append(f"the file {quoted(name)} {change}")
        return notes or ["the same files are listed in another order, or another number of times"]

    def recover_sizes(self, saved: dict[str, Any], sizes: dict[str, int]) -> dict[str, int] | None:
        """Return the saved sizes by name if only one file was added, removed, renamed or resized.

        The entries of unchanged files cancel out of the XOR. What is left is the old entry of the
        changed file xor with its new one, so each present file is tried as the changed one.
        """
        entries = {name: _entry(name, size) for name, size in sizes.items()}
        difference = _xor([saved["_xor"], *entries.values()])
        for name, entry in [(None, b""), *entries.items()]:
            if (old := _parse_entry(_xor([difference, entry]))) is not None:
                before = {key: size for key, size in sizes.items() if key != name} | old
                if (len(before), sum(before.values())) == (saved["files"], saved["bytes"]):
                    return before
        return None


class SavedFiles(NamedTuple):
    """The inventory of a source: its files as they were at a save."""

    folder: str | None
    labels: list[Any]  # The names, or their hashes.
    hash_bytes: int  # 0 for names.
    checks: list[int]  # Of each file's size and digest.
    check_bytes: int
    counts: Positions | None
    block_sizes: list[Positions] | None = None  # See `FileSet`.

    def encode(self) -> bytes:
        """`labels` must be names. A long list takes at most 9 bytes a file, or 8 and a count."""
        names = list(map(os.fsencode, self.labels))
        record: dict[str, Any] = {"folder": os.fsencode(self.folder or "")}
        record |= {"check_bytes": self.check_bytes, "checks": pack_numbers(self.checks)}
        if self.counts is not None:
            record["counts"] = pack_numbers(self.counts)
        if self.block_sizes is not None:
            record["blocks"] = pack_numbers(joined_sizes(self.block_sizes))
        packed = zstandard.compress(b"\0".join(names))
        if len(names) <= _SHORT or len(packed) <= 4 * len(names):
            record["names"] = packed
        else:
            record["hash_bytes"] = size = 5 if self.counts is None else 4
            record["hashes"] = b"".join(xxhash.xxh3_64_digest(name)[:size] for name in names)
        return msgpack.packb(record)  # type: ignore[no-any-return]

    @classmethod
    def decode(cls, encoded: bytes) -> "SavedFiles":
        record = msgpack.unpackb(encoded)
        if size := record.get("hash_bytes", 0):
            hashes = record["hashes"]
            labels = [hashes[at : at + size] for at in range(0, len(hashes), size)]
        else:
            labels = list(map(os.fsdecode, zstandard.decompress(record["names"]).split(b"\0")))
        counts = unpack_numbers(record["counts"]) if "counts" in record else None
        folder, checks = os.fsdecode(record["folder"]), unpack_numbers(record["checks"]).tolist()
        sizes = (
            split_sizes(unpack_numbers(record["blocks"]), counts) if "blocks" in record else None
        )
        return cls(folder, labels, size, checks, record["check_bytes"], counts, sizes)

    @classmethod
    def from_sizes(cls, sizes: list[Any], folder: str | None) -> "SavedFiles":
        """Read a short list, which a source's `data` has in full."""
        checks = [file_check(size, 0, CHECK_BYTES) for _, size in sizes]
        return cls(folder, [name for name, _ in sizes], 0, checks, CHECK_BYTES, None)

    def label(self, name: str | None) -> Any:
        if name is None or not self.hash_bytes:
            return name
        return xxhash.xxh3_64_digest(os.fsencode(name))[: self.hash_bytes]


def key_of(data: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Return the name under which a source's inventory is stored."""
    ignored = (HISTORY, *_FREE_SETTINGS)
    items = sorted(item for item in {**settings, **data}.items() if item[0] not in ignored)
    return xxhash.xxh3_64_hexdigest(ascii(items).encode())


def folder_in(encoded: bytes) -> str:
    return os.fsdecode(msgpack.unpackb(encoded)["folder"])


def file_check(size: int, digest: int, width: int) -> int:
    """Return a hash of a file's size and digest that has `width` bytes."""
    return xxhash.xxh3_64_intdigest(b"%d %d" % (size, digest)) % (1 << 8 * width)


def joined_sizes(by_file: Sequence[Positions]) -> Positions:
    """Return the sizes of the row groups of several files as one array."""
    return np.concatenate([np.empty(0, np.int64), *by_file])


def split_sizes(sizes: Positions, counts: Any) -> list[Positions]:
    """Undo `joined_sizes`, given how many elements each file has."""
    return np.split(sizes, np.cumsum(sizes).searchsorted(np.cumsum(counts), side="right"))[:-1]


def pack_numbers(numbers: Any) -> bytes:
    """Compress integers: all their first bytes together, then all their second bytes, and so on."""
    planes = np.asarray(numbers, "<i8").view(np.uint8).reshape(-1, 8).T
    used = max((at for at, plane in enumerate(planes) if plane.any()), default=0) + 1
    packed = [zstandard.compress(plane.tobytes()) for plane in planes[:used]]
    return msgpack.packb(packed)  # type: ignore[no-any-return]


def unpack_numbers(packed: bytes) -> Positions:
    planes = [np.frombuffer(zstandard.decompress(one), np.uint8) for one in msgpack.unpackb(packed)]
    numbers = np.zeros(len(planes[0]), np.int64)
    for at, plane in enumerate(planes):
        numbers |= plane.astype(np.int64) << 8 * at
    return numbers


def _entry(name: str, size: int) -> bytes:
    """Encode a file's size and name, after a checksum that tells an entry from a mix of several."""
    text = os.fsencode(f"{size}/{name}")
    return xxhash.xxh3_64_digest(text) + text


def _parse_entry(entry: bytes) -> dict[str, int] | None:
    """Return `{name: size}` for one entry, `{}` for no bytes, and None for anything else."""
    if xxhash.xxh3_64_digest(entry[8:]) != entry[:8]:
        return None if entry else {}
    size, _, name = os.fsdecode(entry[8:]).partition("/")
    return {name: int(size)}


def _xor(entries: list[bytes]) -> bytes:
    number: int = functools.reduce(operator.xor, (int.from_bytes(one, "little") for one in entries))
    return number.to_bytes((number.bit_length() + 7) // 8, "little")
