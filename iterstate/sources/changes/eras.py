"""What the eras of a history hold: an older order of a source's files, or the departed ones.

A file has departed if it was removed after a pass had begun it, and must not come twice in that
pass. A source that goes on by name has no older layout that would remember such files. They are
kept in the history under a key of their own, in eras that each end with the pass of a removal.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from ...engine import Context
from ...engine.blocks import Positions
from ...engine.history import DEPARTED, Era, Passes
from ..files.file_set import FileSet
from ..files.identity import SavedFiles, joined_sizes, pack_numbers, split_sizes, unpack_numbers


class Layout(NamedTuple):
    """An older order of a source's files, expressed against the present ones."""

    files: Positions  # Each is a present file's index, or `-1 - Hole.stop` for a removed one.
    counts: Positions  # How many elements each has.
    removed_blocks: Sequence[Positions] = ()  # The row groups of each removed file, if it had such.

    @classmethod
    def decode(cls, encoded: bytes, counts: Positions) -> "Layout":
        """Read a layout, given the count of each file of the list that it refers to."""
        places, stops, removed_counts, steps, *sizes = map(unpack_numbers, msgpack.unpackb(encoded))
        kept, places = np.cumsum(_signed(steps)), np.cumsum(places)
        files = np.insert(kept, places, -1 - stops)
        blocks = split_sizes(sizes[0], removed_counts) if sizes else ()
        return cls(files, np.insert(counts[kept], places, removed_counts), blocks)

    def encode(self) -> bytes:
        """Store where the holes are, with their stops and counts, and then the other files."""
        kept = self.files >= 0
        places = np.diff(np.cumsum(kept)[~kept], prepend=0)
        steps = _unsigned(np.diff(self.files[kept], prepend=0))
        parts = [places, -1 - self.files[~kept], self.counts[~kept], steps]
        parts += [joined_sizes(self.removed_blocks)] if self.removed_blocks else []
        return msgpack.packb(list(map(pack_numbers, parts)))  # type: ignore[no-any-return]

    def removed(self, targets: Positions) -> NDArray[np.bool_]:
        """Return whether each entry is a file that a change removes. See `Matching.targets`."""
        return (self.files >= 0) & (targets[np.maximum(self.files, 0)] < 0)

    def after(self, targets: Positions, stop: int | None, old: SavedFiles) -> "Layout":
        """Return this order after a change. Removed files become holes, if those have a `stop`."""
        removed = self.removed(targets)
        files = np.where(self.files >= 0, targets[np.maximum(self.files, 0)], self.files)
        if stop is None:
            return Layout(files[~removed], self.counts[~removed], self.removed_blocks)
        blocks, earlier = [], iter(self.removed_blocks)
        if old.block_sizes is not None:
            holes = self.files[files < 0].tolist()
            blocks = [old.block_sizes[file] if file >= 0 else next(earlier) for file in holes]
        return Layout(np.where(removed, -1 - stop, files), self.counts, blocks)


def history_key(inventory: FileSet, context: Context) -> str:
    """Return a source's key in the history. It is the same in all lanes and on all ranks."""
    return xxhash.xxh3_64_hexdigest(ascii((inventory.key, context.branch)).encode())


def eras_from(eras: tuple[Era, ...], passes: Passes) -> tuple[Era, ...]:
    """Return the era of a pass and those after it, or none if the pass has the present files."""
    return tuple(era for era in eras if passes[: len(era[0])] < era[0])


def departed_key(context: Context) -> str:
    return DEPARTED + xxhash.xxh3_64_hexdigest(ascii(context.branch).encode())


def encode_departed(old: SavedFiles, folder: str, indices: list[int]) -> bytes:
    record = folder, old.hash_bytes, [old.labels[index] for index in indices]
    return zstandard.compress(msgpack.packb(record, unicode_errors="surrogateescape"))


def returned_files(eras: tuple[Era, ...], paths: dict[int, str], folder: str) -> list[int]:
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


def _unsigned(steps: Positions) -> Positions:
    return steps << 1 ^ steps >> 63


def _signed(steps: Positions) -> Positions:
    return steps >> 1 ^ -(steps & 1)
