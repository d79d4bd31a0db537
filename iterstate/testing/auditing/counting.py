"""The counts of an epoch that has run: which records came twice, and why others never came."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from ...engine.blocks import Positions
from .epoch import Epoch
from .lookups import differs_by_rank
from .numbering import RecordSet
from .places import Place
from .tally import DELIVERED, DROPPED, FRESH_TWICE, TWICE


class Group:
    """The record sets that the same sources read, and that so go through the same stages."""

    def __init__(self, places: tuple[Place, ...]) -> None:
        self.places, self.is_opener = places, places[0].is_opener
        self.differs_by_rank = any(map(differs_by_rank, places))
        shards = (place for source in places for place in source.deciding() if place.streams)
        # A shard that gets another stream on each rank, and the stage before it that does that.
        self.misfit = next(((one, by) for one in shards if (by := one.rank_dependence())), None)
        self.sets: list[RecordSet] = []
        self.missed = 0  # Among the sets whose sizes are known.
        self.overlaps = 0  # The records that came twice, with no `repeat` or `sample` to do that.

    @cached_property
    def indices(self) -> Positions:
        return np.array([one.index for one in self.sets], np.int64)

    @property
    def is_divided_inside(self) -> bool:
        """Whether ranks may open the same input of an interleave, and each take a part of it."""
        if not self.is_opener:
            return False
        openers = [place for place in self.places[0].downstream() if place.role.opens_pipelines]
        inside = [one for opener in openers for one in opener.walk() if one.is_opened]
        after = openers[0].downstream()
        deciding = [*openers, *inside, *(one for one in after if one.role.only_drops)]
        return any(one.divides for one in inside + after) or any(
            len(one.functions) > 1 for one in deciding
        )

    @property
    def size(self) -> int | None:
        sizes = [one.size for one in self.sets]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def unit(self) -> str:
        if self.places[0].role.gives_paths:
            return "file"
        return "input" if self.is_opener else "record"


class Counts:
    """Take these before the next epoch starts, which clears the tally."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch, tally = epoch, epoch.tally
        self.groups = _groups(epoch)
        self.counted = [group for group in self.groups if not group.is_opener]
        self.overlaps = tally.count_by_set(FRESH_TWICE)  # For each record set.
        delivered, dropped = tally.count_by_set(DELIVERED), tally.count_by_set(DROPPED, DELIVERED)
        for group in self.groups:
            if not group.is_divided_inside:
                group.overlaps = int(self.overlaps[group.indices].sum())
            if epoch.is_complete:
                seen = (delivered + dropped)[group.indices].tolist()
                pairs = zip(group.sets, seen, strict=True)
                group.missed = sum(max(0, (one.size or 0) - count) for one, count in pairs)

        self.left_out: dict[str, int | None] = {}
        drops_inputs = False  # Then the records in those inputs of an interleave are never seen.
        for place, number in epoch.dropping.items():
            by_set = tally.count_by_set(DROPPED, DELIVERED, number)
            if count := self.total(by_set):
                self.left_out[place.label] = count
            elif place.is_opener and by_set.any():
                self.left_out[place.label], drops_inputs = None, True
        if epoch.is_complete:
            for place in sorted(epoch.cuts, key=lambda place: -len(place.downstream())):
                self.explain(place)

        self.delivered = self.total(delivered)
        is_hidden = any(group.unit == "file" or group.differs_by_rank for group in self.counted)
        # Positions in memory stand for other records on each rank, if the streams differ.
        is_hidden |= any(group.misfit and not group.sets[0].is_file for group in self.counted)
        is_followed = not epoch.unknown and not is_hidden
        self.repeated = self.total(tally.count_by_set(TWICE)) if is_followed else None
        if self.own_data:
            self.repeated = self.repeated or None
        sizes = [group.size for group in self.counted]
        has_unopened = epoch.is_open_ended or any(g.missed for g in self.groups if g.is_opener)
        is_known = None not in sizes and not has_unopened and is_followed
        self.records = sum(filter(None, sizes)) if is_known and not drops_inputs else None
        # What one rank leaves out on purpose may then be just what another was meant to take.
        is_blurred = bool(self.left_out) and any(group.misfit for group in self.groups)
        is_blurred |= any(place.label in self.left_out for place in self.by_hand)
        is_final = is_known and epoch.is_complete and not is_blurred and not self.own_data
        self.missed = sum(group.missed for group in self.counted) if is_final else None

    @cached_property
    def own_data(self) -> list[Place]:
        """The sources in memory that are others on each rank or lane, and may overlap unseen."""
        return [
            place
            for place, readings in self.epoch.readings.items()
            if len(readings) > 1 and not (place.is_opened or place.is_opener)
            if not any(one.is_file for sets, _ in readings.values() for one in sets[:1])
        ]

    @cached_property
    def by_hand(self) -> list[Place]:
        """The stages that divide the data among the ranks in place of a shard."""
        stages = (one for group in self.groups for p in group.places for one in p.deciding())
        return [place for place in dict.fromkeys(stages) if place.divides_by_hand]

    def total(self, by_set: Positions) -> int:
        return sum(int(by_set[group.indices].sum()) for group in self.counted)

    def explain(self, place: Place) -> None:
        """Put records that never came down to a stage, as far as it can have left them unread."""
        bounds = defaultdict[Place, float](int)
        for (upstream, _), most in self.epoch.cuts[place].items():
            bounds[upstream] += np.inf if most is None else most
        total, is_known = self.left_out.get(place.label) or 0, True
        for upstream, bound in bounds.items():
            for group in self.groups:
                if any(upstream in source.downstream() for source in group.places):
                    count = int(min(bound, group.missed))
                    bound, group.missed = bound - count, group.missed - count
                    total += 0 if group.is_opener else count
                    is_known &= group.size is not None and not (group.is_opener and count)
        if total or not is_known:
            self.left_out[place.label] = total if is_known else None


def _groups(epoch: Epoch) -> list[Group]:
    readers = defaultdict[RecordSet, dict[Place, None]](dict)
    for place, readings in epoch.readings.items():
        for sets, _ in readings.values():
            for one in sets:
                readers[one][place] = None
    groups: dict[tuple[Place, ...], Group] = {}
    for one, places in readers.items():
        if (key := tuple(places)) not in groups:
            groups[key] = Group(key)
        groups[key].sets.append(one)
    return list(groups.values())
