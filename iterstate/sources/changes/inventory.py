"""What a state records of each file of a source, and how two such records are matched."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard

from ...engine import Plan
from ...engine.blocks import Positions
from ...engine.history import HISTORY
from ..files.listing import Listing

_SHORT = 256  # Such a list is stored with its names, whatever room they take.
_FREE_SETTINGS = ("on_error", "max_record_bytes", "indexed")  # They may change at a restore.


def key_of(data: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Return the name under which a source's inventory is stored."""
    ignored = (HISTORY, *_FREE_SETTINGS)
    items = sorted(item for item in {**settings, **data}.items() if item[0] not in ignored)
    return xxhash.xxh3_64_hexdigest(ascii(items).encode())


def with_inventory(plan: Plan, listing: Listing, *details: Any) -> Plan:
    """Add an `Inventory` to a source's plan, whose settings and data have to be complete."""
    return plan._replace(inventory=Inventory(plan, listing, *details))


class Inventory:
    """The files of a source as they are now.

    `starts` has the position of each file's first element and then the length, if the source is
    indexed. `digests` are of the files' contents. `places` says which entries of the listing have
    elements, where the others are only their companions.
    """

    def __init__(
        self,
        plan: Plan,
        listing: Listing,
        starts: Sequence[int] | None = None,
        digests: Sequence[int] | None = None,
        places: Sequence[int] | None = None,
    ) -> None:
        self.data, self.settings, self.listing = plan.data, plan.settings, listing
        self.starts, self.digests = starts, digests
        self.places = range(len(listing.names)) if places is None else places
        # For `files` the starts are a range, as each file is one element.
        self.has_counts = isinstance(starts, list)
        self.is_stored = self.has_counts or len(self.places) > 1  # Else `data` says all there is.

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.data, self.settings)

    @property
    def counts(self) -> Positions:
        """How many elements each file has. Where that is unknown, a file counts as one."""
        return (
            np.diff(self.starts or ()) if self.has_counts else np.ones(len(self.places), np.int64)
        )

    def checks(self, width: int) -> list[int]:
        sizes, digests = self.listing.sizes, self.digests or [0] * len(self.places)
        pairs = zip(self.places, digests, strict=True)
        return [_check(sizes[place], digest, width) for place, digest in pairs]

    def names_below(self, folder: str) -> list[str | None]:
        paths = map(self.listing.public_locations.__getitem__, self.places)
        return [path[len(folder) :] if path.startswith(folder) else None for path in paths]

    @functools.cached_property
    def encoded(self) -> bytes:
        """A long list takes at most 9 bytes a file, or 8 and the file's count."""
        names = [os.fsencode(self.listing.names[place]) for place in self.places]
        record: dict[str, Any] = {"folder": os.fsencode(self.listing.folder), "check_bytes": 4}
        record["checks"] = pack_numbers(self.checks(4))
        if self.has_counts:
            record["counts"] = pack_numbers(self.counts)
        packed = zstandard.compress(b"\0".join(names))
        if len(names) <= _SHORT or len(packed) <= 4 * len(names):
            record["names"] = packed
        else:
            record["hash_bytes"] = size = 4 if self.has_counts else 5
            record["hashes"] = b"".join(xxhash.xxh3_64_digest(name)[:size] for name in names)
        return msgpack.packb(record)  # type: ignore[no-any-return]


class SavedFiles(NamedTuple):
    """The files of a source as they were at a save."""

    folder: str | None
    labels: list[Any]  # The names, or their hashes.
    hash_bytes: int  # 0 for names.
    checks: list[int]  # Of each file's size and digest.
    check_bytes: int
    counts: Positions | None

    @classmethod
    def decode(cls, encoded: bytes) -> "SavedFiles":
        record = msgpack.unpackb(encoded)
        if size := record.get("hash_bytes", 0):
            hashes = record["hashes"]
            labels = [hashes[at : at + size] for at in range(0, len(hashes), size)]
        else:
            labels = list(map(os.fsdecode, zstandard.decompress(record["names"]).split(b"\0")))
        counts = unpack_numbers(record["counts"]) if "counts" in record else None
        checks = unpack_numbers(record["checks"]).tolist()
        return cls(
            os.fsdecode(record["folder"]), labels, size, checks, record["check_bytes"], counts
        )

    @classmethod
    def from_sizes(cls, sizes: list[Any], folder: str | None) -> "SavedFiles":
        """Read a short list, which a source's `data` has in full."""
        checks = [_check(size, 0, 4) for _, size in sizes]
        return cls(folder, [name for name, _ in sizes], 0, checks, 4, None)

    def label(self, name: str | None) -> Any:
        if name is None or not self.hash_bytes:
            return name
        return xxhash.xxh3_64_digest(os.fsencode(name))[: self.hash_bytes]


class Matching(NamedTuple):
    """Which of the present files each saved one is."""

    folder: str  # The present place of the saved folder.
    targets: Positions  # The present index of each saved file, or -1 if it is gone.
    gone: list[int]  # The saved files that are not listed any more.
    altered: list[int]  # The saved files that are still there, with other contents.
    added: list[int]  # The present files that are new.
    unclear: list[int]  # Present files of which one is new, and whose hashes do not say which.


def folder_in(encoded: bytes) -> str:
    return os.fsdecode(msgpack.unpackb(encoded)["folder"])


def match(saved: SavedFiles, now: Inventory, may_have_moved: bool = True) -> Matching:
    old_counts = [1] * len(saved.labels) if saved.counts is None else saved.counts.tolist()
    old = list(zip(saved.labels, saved.checks, old_counts, strict=True))
    details = now.checks(saved.check_bytes), now.counts.tolist()
    kept, known, best = Counter(old), set(saved.labels), (-1, -1)
    for candidate in _folders(saved, now.listing)[: None if may_have_moved else 1]:
        found = list(map(saved.label, now.names_below(candidate)))
        entries = list(zip(found, *details, strict=True))
        if (score := (len(kept.keys() & entries), len(known.intersection(found)))) > best:
            best, folder, labels, new = score, candidate, found, entries
        # A new folder may repeat all the names, so one with the old name needs only some of them.
        has_name = saved.folder and _last_part(candidate) == _last_part(saved.folder)
        if score[0] == len(kept) or (score[1] and has_name):
            break

    targets, added = [-1] * len(old), set(range(len(new)))
    _pair(old, new, targets, added)
    unmatched = [index for index, target in enumerate(targets) if target < 0]
    paths = now.listing.public_locations
    owners = {new[target]: paths[now.places[target]] for target in targets if target >= 0}
    unclear = [i for i in added if kept[new[i]] and owners[new[i]] != paths[now.places[i]]]
    _pair(saved.labels, labels, targets, added)
    altered = [index for index in unmatched if targets[index] >= 0]
    gone = [index for index in unmatched if targets[index] < 0]
    return Matching(folder, np.array(targets, np.int64), gone, altered, sorted(added), unclear)


def _pair(old: list[Any], new: list[Any], targets: list[int], free: set[int]) -> None:
    """Give each old entry that has no target the first of the `free` new ones that equals it."""
    waiting = defaultdict[Any, list[int]](list)
    for index in sorted(free, reverse=True):
        waiting[new[index]].append(index)
    for index, entry in enumerate(old):
        if targets[index] < 0 and (equal := waiting.get(entry)):
            targets[index] = equal.pop()
            free.remove(targets[index])


def _folders(saved: SavedFiles, listing: Listing) -> list[str]:
    """List where the saved folder may be now: a change moves the common one, and data may move."""
    found = [saved.folder or listing.folder, listing.folder]
    paths = listing.public_locations
    if saved.folder:
        name = _last_part(saved.folder)
        inside = next((path for path in paths if name in path), "")
        found += [inside[: inside.rfind(name) + len(name)]] if inside else []
    for path in paths[0], paths[-1]:
        found += [path[: at + 1] for at in reversed(range(len(path))) if path[at] == "/"]
    return list(dict.fromkeys(found))


def _last_part(folder: str) -> str:
    return folder[folder.rfind("/", 0, -1) :]


def _check(size: int, digest: int, width: int) -> int:
    return xxhash.xxh3_64_intdigest(b"%d %d" % (size, digest)) % (1 << 8 * width)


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
