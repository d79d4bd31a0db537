"""How often each record has come, in one to three bytes for each."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...engine.blocks import Positions
from .numbering import FLAGS, PIECE, PIECE_SHIFT, SHIFT, UNNUMBERED, Numbering

# The bits of a record. The first six are cleared for each epoch.
ONCE, TWICE = 1, 2
FRESH_ONCE, FRESH_TWICE = 4, 8  # These leave out what a `repeat` or a `sample` has brought again.
DELIVERED, DROPPED = 16, 32
TRAINED, HELD_OUT = 64, 128  # It has come out of the pipeline, or of `against`, in some epoch.
_COUNTS = ONCE | TWICE | FRESH_ONCE | FRESH_TWICE

_PART = 1 << 17
_SPARSE_BYTES = 16  # About what a record takes while the addresses have to be stored too.


class Tally:
    """Columns with a row for each address, or for each that was met, if those are far fewer.

    A record that is in several elements counts as often as its first delivered piece does.
    """

    def __init__(self, numbering: Numbering) -> None:
        self.numbering = numbering
        self.addresses: Positions | None = np.empty(0, np.int64)  # Those of the rows, if sparse.
        self.columns: dict[str, NDArray[np.uint8]] = {"bits": np.empty(0, np.uint8)}

    def column(self, name: str) -> NDArray[np.uint8]:
        if name not in self.columns:
            self.columns[name] = np.zeros(len(self.columns["bits"]), np.uint8)
        return self.columns[name]

    def rows(self, records: Positions) -> Positions:
        """Return the rows of ascending addresses, after making those that are new."""
        size, known = self.numbering.size, self.addresses
        if known is None and size > _SPARSE_BYTES * (len(self.columns["bits"]) + _PART):
            known = self.addresses = np.flatnonzero(self.columns["bits"])  # A vast source has come.
            self.columns = {name: column[known] for name, column in self.columns.items()}
        if known is not None and size > _SPARSE_BYTES * (len(known) + _PART):
            new = records[_starts_run(records)]
            at = known.searchsorted(new)
            is_new = known[np.minimum(at, len(known) - 1)] != new if len(known) else slice(None)
            self.addresses = np.insert(known, at[is_new], new[is_new])
            self.columns = {name: np.insert(c, at[is_new], 0) for name, c in self.columns.items()}
            return self.addresses.searchsorted(records)
        if known is not None or size > len(self.columns["bits"]):
            for name, column in self.columns.items():
                self.columns[name] = np.zeros(size + size // 8, np.uint8)
                self.columns[name][slice(len(column)) if known is None else known] = column
            self.addresses = None
        return records

    def deliver(self, ids: Positions) -> None:
        ids = np.sort(ids)
        rows, marks = self.rows(ids >> SHIFT), int(np.bitwise_or.reduce(ids))
        if marks & PIECE or "piece" in self.columns:
            is_counted = self.first_pieces(rows, (ids & PIECE) >> PIECE_SHIFT)
            ids, rows = ids[is_counted], rows[is_counted]
        if marks & FLAGS:
            self.count(rows, ONCE)
            self.count(rows[ids & FLAGS == 0], FRESH_ONCE)
        else:
            self.count(rows, ONCE | FRESH_ONCE)

    def first_pieces(self, rows: Positions, pieces: Positions) -> NDArray[np.bool_]:
        """Note the lowest piece of each record so far, and return which ids have that one."""
        bits, lowest, is_first = self.column("bits"), self.column("piece"), _starts_run(rows)
        own, piece = rows[is_first], pieces[is_first]
        is_lower = (bits[own] & DELIVERED == 0) | (piece < lowest[own])
        own = own[is_lower]
        lowest[own] = piece[is_lower]
        bits[own] = bits[own] & (0xFF ^ _COUNTS) | DELIVERED | TRAINED
        return np.asarray((pieces == lowest[rows]) & (pieces != UNNUMBERED))

    def count(self, rows: Positions, once: int) -> None:
        """Set the bits `once` in ascending rows, and the bits above those where they were set."""
        bits = self.column("bits")
        before = bits[rows]
        bits[rows] = before | (before & once) << 1 | once | DELIVERED | TRAINED
        bits[rows[1:][rows[1:] == rows[:-1]]] |= once << 1

    def hold_out(self, ids: Positions) -> None:
        rows = self.rows(np.sort(ids >> SHIFT))
        self.column("bits")[rows] |= HELD_OUT

    def drop(self, ids: Positions, stage: int) -> None:
        """Note that a stage, which has a number below 256, has left records out."""
        rows = self.rows(np.sort(ids >> SHIFT))
        self.column("bits")[rows] |= DROPPED
        self.column("dropped by")[rows] = stage

    def count_by_set(self, has: int, lacks: int = 0, stage: int | None = None) -> Positions:
        """For each record set, count the records with all bits of `has` and none of `lacks`."""
        bits = self.column("bits")

        def parts() -> Iterator[Positions]:
            for start in range(0, len(bits), _PART):
                is_match = bits[start : start + _PART] & (has | lacks) == has
                if stage is not None:
                    is_match &= self.column("dropped by")[start : start + _PART] == stage
                rows = np.flatnonzero(is_match) + start
                yield rows if self.addresses is None else self.addresses[rows]

        return self.numbering.count_by_set(parts())

    def start_epoch(self) -> None:
        self.columns = {"bits": self.columns["bits"]}
        self.columns["bits"] &= TRAINED | HELD_OUT


def _starts_run(values: Positions) -> NDArray[np.bool_]:
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return is_first
