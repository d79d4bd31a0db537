"""All that an audit has measured, from which its sentences and its picture are made."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...engine.blocks import Positions
from ...errors import quoted
from .copies import likely_copies
from .counting import Counts, Group
from .epoch import Books, Epoch
from .lookups import give_same_records
from .numbering import RecordSet
from .order import Points
from .places import Place, Worker


@dataclass
class Findings:
    """All that an audit has measured."""

    books: Books
    last: Place
    lengths: list[float | None]  # Of each rank's epoch, as far as the pipelines know them.
    counts: list[Counts] = field(default_factory=list)
    against: list[Epoch] = field(default_factory=list)
    last_of_against: Place | None = None
    in_both: list[Positions] = field(default_factory=list)  # By record set, up to each epoch.
    unlisted: list[str] | None = None  # The files between the ranks' slices, if those are known.

    @cached_property
    def slices(self) -> dict[Place, set[Worker]]:
        """The sources whose lists of files differ between ranks or lanes, each with those."""
        return {
            place: {worker for _, workers in readings.values() for worker in workers}
            for place, readings in self.counts[0].epoch.readings.items()
            if len(readings) > 1 and place.recipe.plan.inventory and not place.is_opened
        }

    @cached_property
    def ours(self) -> dict[RecordSet, Group]:
        return {one: g for counts in self.counts for g in counts.counted for one in g.sets}

    @cached_property
    def theirs(self) -> dict[RecordSet, Place]:
        """The record sets of `against`, each with a source that reads it."""
        return {
            one: place
            for epoch in self.against
            for place, readings in epoch.readings.items()
            for sets, _ in readings.values()
            for one in sets
            if not place.is_opener
        }

    @cached_property
    def unmatched(self) -> list[int]:
        """The record sets that both read, but behind which each may find other records."""
        are_same = functools.cache(give_same_records)
        return [
            one.index
            for one, place in self.theirs.items()
            if one in self.ours and not any(are_same(p, place) for p in self.ours[one].places)
        ]

    @cached_property
    def shared(self) -> list[Positions]:
        return [np.where(np.isin(range(len(n)), self.unmatched), 0, n) for n in self.in_both]

    @cached_property
    def copy(self) -> tuple[str, bool] | None:
        """A sentence about a likely copy of a file, and whether both pipelines take all of it."""
        own = [one for one in self.theirs if one not in self.ours]
        for one, other in likely_copies(self.ours, own):
            text = (
                f"{quoted(other.name)}, which `against` reads, is likely a copy of "
                f"{quoted(one.name)}: they have the same size and the same sample of bytes."
            )
            places = self.ours[one].places[0].deciding() + self.theirs[other].deciding()
            return text, not any(place.selects for place in places)
        return None

    @property
    def is_against_empty(self) -> bool:
        return bool(self.against) and not any(any(epoch.steps) for epoch in self.against)

    @property
    def tag_counts(self) -> Counter[int]:
        return sum((counts.epoch.tag_counts for counts in self.counts), Counter[int]())

    @cached_property
    def points(self) -> Points:
        return Points.of(self.counts[0].epoch.records, self.books.numbering)

    def first_pass_of(self, group: Group) -> Points:
        points = self.points
        return points.where(np.isin(points.sets, group.indices) & points.is_first_pass)
