"""An older order of a source's files, expressed against the present ones."""

from typing import NamedTuple

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray

from ...engine import Context
from ...engine.blocks import Positions
from ...engine.history import Era, Passes
from ..files.file_set import FileSet
from ..files.identity import pack_numbers, unpack_numbers


class Layout(NamedTuple):
    files: Positions  # Each is a present file's index, or `-1 - Hole.stop` for a removed one.
    counts: Positions  # How many elements each has.

    @classmethod
    def decode(cls, encoded: bytes, counts: Positions) -> "Layout":
        """Read a layout, given the count of each file of the list that it refers to."""
        places, stops, removed_counts, steps = map(unpack_numbers, msgpack.unpackb(encoded))
        kept = np.cumsum(_signed(steps))
        places = np.cumsum(places)
        return cls(
            np.insert(kept, places, -1 - stops), np.insert(counts[kept], places, removed_counts)
        )

    def encode(self) -> bytes:
        """Store where the holes are, with their stops and counts, and then the other files."""
        kept = self.files >= 0
        places = np.diff(np.cumsum(kept)[~kept], prepend=0)
        steps = _unsigned(np.diff(self.files[kept], prepend=0))
        parts = places, -1 - self.files[~kept], self.counts[~kept], steps
        return msgpack.packb(list(map(pack_numbers, parts)))  # type: ignore[no-any-return]

    def removed(self, targets: Positions) -> NDArray[np.bool_]:
        """Return whether each entry is a file that a change removes. See `Matching.targets`."""
        return (self.files >= 0) & (targets[np.maximum(self.files, 0)] < 0)

    def after(self, targets: Positions, stop: int | None) -> "Layout":
        """Return this order after a change. Removed files become holes, if those have a `stop`."""
        removed = self.removed(targets)
        files = np.where(self.files >= 0, targets[np.maximum(self.files, 0)], self.files)
        if stop is None:
            return Layout(files[~removed], self.counts[~removed])
        return Layout(np.where(removed, -1 - stop, files), self.counts)


def history_key(inventory: FileSet, context: Context) -> str:
    """Return a source's key in the history. It is the same in all lanes and on all ranks."""
    return xxhash.xxh3_64_hexdigest(ascii((inventory.key, context.branch)).encode())


def eras_from(eras: tuple[Era, ...], passes: Passes) -> tuple[Era, ...]:
    """Return the era of a pass and those after it, or none if the pass has the present files."""
    return tuple(era for era in eras if passes[: len(era[0])] < era[0])


def _unsigned(steps: Positions) -> Positions:
    return steps << 1 ^ steps >> 63


def _signed(steps: Positions) -> Positions:
    return steps >> 1 ^ -(steps & 1)
