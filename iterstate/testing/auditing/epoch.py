"""What one epoch of all ranks reads, drops and delivers, as it runs."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import xxhash

from ...engine.blocks import Positions
from ...engine.stage import Origin, Unknown
from .identity import Identities
from .numbering import SHIFT, Ids, Numbering, RecordSet, flatten
from .order import Floats, Sample
from .places import Place, Worker
from .shares import Mixes
from .tally import Tally

_AT_ONCE = 1 << 16  # So many ids are counted together.
_MOST_STAGES = 255


class Books:
    """What the epochs of an audit share."""

    def __init__(self) -> None:
        self.numbering = Numbering()
        self.identities, self.tally = Identities(self.numbering), Tally(self.numbering)
        self.mixes = Mixes(self.numbering)


class Epoch:
    """The running stages report to it. `is_against` says that it is one of `against`."""

    def __init__(self, books: Books, number: int, is_against: bool = False) -> None:
        self.books, self.number, self.is_against = books, number, is_against
        self.numbering, self.tally = books.numbering, books.tally
        # For each source, each list of record sets that it was given, and who had that list.
        self.readings: dict[Place, dict[int, tuple[tuple[RecordSet, ...], set[Worker]]]] = {}
        # For each stage that has left records unread, and for each of its inputs and copies, a
        # bound on their number if there is one.
        self.cuts: dict[Place, dict[tuple[Place, Hashable], int | None]] = defaultdict(dict)
        self.dropping: dict[Place, int] = {}  # The number that a stage has in the tally.
        self.dropped: dict[Place, Ids] = defaultdict(lambda: array("q"))
        self.opened = array("q")
        self.layouts: dict[Hashable, Any] = {}  # Those of the indexed sources.
        self.unknown: dict[str, None] = {}  # Why some records cannot be followed.
        self.is_open_ended = False  # Whether an interleave has left inputs unopened.
        self.is_limited = False  # Whether the audit has a limit on its steps.
        self.is_complete = True  # Whether all ranks have come to their ends.
        self.steps: list[int] = []
        self.digests: list[Any] = []  # Of the order of each rank's records.
        self.deliveries = 0
        self.records, self.tags = Sample(), Sample()
        self.tag_counts = Counter[int]()
        self.ids = array("q")  # These have yet to be counted...
        self.ends = array("q")  # ...and each of their steps ends at one of these indices.

    # From the running stages

    def note_reading(self, place: Place, sets: tuple[RecordSet, ...], worker: Worker) -> None:
        name = id(sets) if len(sets) > 1 else -sets[0].index
        self.readings.setdefault(place, {}).setdefault(name, (sets, set()))[1].add(worker)

    def note_cut(self, place: Place, upstream: Place, copy: Hashable, most: int | None) -> None:
        if most != 0:
            self.cuts[place][upstream, copy if most else None] = most

    def note_opened(self, origin: Origin) -> None:
        """Count an element that an interleave has opened as delivered."""
        if len(flatten(origin, self.opened)) >= _AT_ONCE:
            self.count_opened()

    def drop(self, place: Place, origin: Origin) -> None:
        if len(flatten(origin, self.dropped[place])) >= _AT_ONCE:
            self.count_dropped(place)

    # From the last stage

    def start_rank(self) -> None:
        self.steps.append(0)
        self.digests.append(xxhash.xxh3_64())

    def deliver(self, origins: list[Origin]) -> int:
        """Take the origins of some steps of the present rank, and return how many ids they have."""
        ids, ends, before = self.ids, self.ends, len(self.ids)
        if set(map(type, origins)) == {int}:
            ends.frombytes(np.arange(len(ids) + 1, len(ids) + 1 + len(origins)).tobytes())
            flatten(origins, ids)
        else:
            for origin in origins:
                ends.append(len(flatten(origin, ids)))
        self.steps[-1] += len(origins)
        if len(ids) + len(ends) >= _AT_ONCE:
            self.count_delivered()
        return len(ids) - before

    def end_rank(self) -> None:
        self.count_delivered()
        self.count_opened()
        for place in list(self.dropped):
            self.count_dropped(place)

    # Counting

    def count_delivered(self) -> None:
        ids, edges = np.array(self.ids), np.array(array("q", [0]) + self.ends)
        first_step, self.ids, self.ends = self.steps[-1] - len(self.ends), array("q"), array("q")

        def time_of(indices: Positions) -> Floats:
            steps = edges.searchsorted(indices, "right") - 1
            start, stop = edges[steps], edges[steps + 1]
            return np.asarray(first_step + steps + (indices - start) / (stop - start))

        if len(ids) and ids.min() < 0:
            tags, records = np.flatnonzero(ids < 0), np.flatnonzero(ids >= 0)
            self.tags.add(ids[tags], lambda indices: time_of(tags[indices]))
            self.count_tags(ids[tags])
            self.count_records(ids[records], lambda indices: time_of(records[indices]))
        else:
            self.count_records(ids, time_of)

    def count_records(self, ids: Positions, time_of: Any) -> None:
        if self.is_against:
            return self.tally.hold_out(ids)
        self.deliveries += len(ids)
        self.digests[-1].update((ids >> SHIFT).data)
        self.tally.deliver(ids)
        if not self.number:
            self.records.add(ids, time_of)

    def count_tags(self, tags: Positions) -> None:
        meanings = list(self.numbering.tags)
        for index, count in enumerate(np.bincount(-1 - tags).tolist()):
            if count and isinstance(meanings[index], Unknown):
                self.unknown[meanings[index].reason] = None
            elif count:
                self.tag_counts[-1 - index] += count

    def count_opened(self) -> None:
        ids, self.opened = np.array(self.opened), array("q")
        self.count_tags(ids[ids < 0])
        if not self.is_against:
            self.tally.deliver(ids[ids >= 0])

    def count_dropped(self, place: Place) -> None:
        ids = np.array(self.dropped.pop(place))
        if len(ids := ids[ids >= 0]) and not self.is_against:
            number = self.dropping.setdefault(place, min(len(self.dropping), _MOST_STAGES))
            self.tally.drop(ids, number)
