"""The files that were removed after a pass had begun them, so that none comes twice in it.

A source that goes on by name has no older layout that would remember them. They are kept in the
history under a key of their own, in eras that each end with the pass of a removal.
"""

import msgpack
import xxhash
import zstandard

from ...engine import Context
from ...engine.history import DEPARTED, Era
from ..files.identity import SavedFiles


def departed_key(context: Context) -> str:
    return DEPARTED + xxhash.xxh3_64_hexdigest(ascii(context.branch).encode())


def encode(old: SavedFiles, folder: str, indices: list[int]) -> bytes:
    record = folder, old.hash_bytes, [old.labels[index] for index in indices]
    return zstandard.compress(msgpack.packb(record, unicode_errors="surrogateescape"))


def returned(eras: tuple[Era, ...], paths: dict[int, str], folder: str) -> list[int]:
    """Return the keys of the `paths` that had departed. They may have moved to `folder` since."""
    found = set[int]()
    for _, encoded in eras:
        record = msgpack.unpackb(zstandard.decompress(encoded), unicode_errors="surrogateescape")
        then, hash_bytes, labels = record
        gone, known = SavedFiles(then, labels, hash_bytes, [], 0, None), set(labels)
        for index, path in paths.items():
            names = (path[len(one) :] for one in (then, folder) if path.startswith(one))
            if not known.isdisjoint(map(gone.label, names)):
                found.add(index)
    return sorted(found)
