"""Where all the copies of one source stood at a save, in every lane and on every rank."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...engine import SavedStage
from ...engine.history import Passes
from ...engine.stats.counts import pass_number
from ..files.identity import key_of

# These hold no elements, so they meet the end of their input only as their reader does.
_STATELESS = {"map", "random_map", "filter", "enumerate", "repeat", "shard", "take", "skip"}
_INDEPENDENT_INPUTS = {"mix", "concat", "lanes", "interleave"}


class Place(NamedTuple):
    """One copy of a source."""

    epoch: int
    chain: list[SavedStage]  # The source, and then each stage downstream of it.
    branch: tuple[Any, ...]  # Which input it is of each of those that has several, lanes apart.
    is_finished: bool  # Whether a concat or a mix has found its end.

    @property
    def source(self) -> SavedStage:
        return self.chain[0]

    @property
    def dealers(self) -> list[int]:
        """The places in the chain of the stages that deal by position: shards and full shuffles."""
        return [at for at, s in enumerate(self.chain) if s.kind == "shard" or _is_full_shuffle(s)]

    @property
    def shuffles(self) -> list[int]:
        return [at for at, stage in enumerate(self.chain) if _is_full_shuffle(stage)]

    def passes(self, at: int = 0) -> Passes:
        """Return the `Context.passes` of a stage of the chain."""
        return self.epoch, *(pass_number(s) for s in self.chain[:at:-1] if s.kind == "repeat")

    def kinds_before(self, at: int) -> set[str]:
        """Return the kinds of the stages between the source and a stage of the chain."""
        return {"full shuffle" if _is_full_shuffle(s) else s.kind for s in self.chain[1:at]}

    def is_shuffling(self) -> bool:
        return any(self.chain[at].position for at in self.shuffles)

    def has_begun(self) -> bool:
        """Return whether anything has been read in this pass."""
        return bool(self.source.position) or self.is_shuffling() or self.is_finished

    def has_read(self, total: int) -> bool:
        """Return whether all of an indexed source's `total` elements may have been read."""
        at = min(self.shuffles, default=0)
        is_whole = self.kinds_before(at) <= {"map", "random_map", "enumerate"}
        return self.chain[at].position >= total or not is_whole

    def first_new_pass(self) -> Passes:
        """Return the first pass that this copy has not begun. A full shuffle's order is one."""
        at = max(self.shuffles, default=0)
        *outer, number = self.passes(at)
        return *outer, number + bool(self.chain[at].position or self.is_finished)


class Places:
    """All the copies of a source that the restore knows of."""

    def __init__(self, saved: SavedStage, trees: list[SavedStage], states: list[Any]) -> None:
        ranks = zip(trees, states, strict=True)
        found = [one for tree, state in ranks for one in _sources([tree], state["epoch"])]
        own = next((one for one in found if one.source.data is saved.data), None)
        self.all: list[Place] = []
        self.others: list[
            Place
        ] = []  # Those with other data in its place, in other lanes or ranks.
        own_key = key_of(saved.data, saved.settings)
        for one in found:
            if own and one.branch == own.branch:
                is_copy = key_of(one.source.data, one.source.settings) == own_key
                (self.all if is_copy else self.others).append(one)

    def are_alike(self) -> bool:
        """Return whether the same shards and full shuffles follow all copies."""
        return len({tuple(p.chain[at].kind for at in p.dealers) for p in self.all}) == 1

    def are_paired(self) -> bool:
        """Return whether a stage downstream pairs the elements with others, as a zip does."""
        stages = (stage for place in self.all for stage in place.chain)
        return any(len(s.inputs) > 1 and s.kind not in _INDEPENDENT_INPUTS for s in stages)

    def has(self, kind: str) -> bool:
        return any(stage.kind == kind for place in self.all for stage in place.chain)

    def has_all_lanes(self) -> bool:
        return self.has_each("lanes", "rank", "world_size")

    def has_all_shards(self) -> bool:
        if self.has_each("shard", "index", "count"):
            return True
        # After a new world size, each rank takes other lanes when it begins its next epoch.
        ranks = {s.settings["rank"] for p in self.all for s in p.chain if s.kind == "lanes"}
        return len({p.epoch for p in self.all}) > 1 and len(ranks) > 1 and self.has_all_lanes()

    def has_each(self, kind: str, index: str, count: str) -> bool:
        """Return whether each `index` of the stages of one kind is among the copies."""
        rows = [[s.settings for s in place.chain if s.kind == kind] for place in self.all]
        needed = max(math.prod(settings[count] for settings in row) for row in rows)
        return len({tuple(settings[index] for settings in row) for row in rows}) >= needed

    def shards(self) -> Iterator[tuple[int, list[tuple[Place, int]]]]:
        """Yield each shard's number among the dealers, and its place in the chain of each copy."""
        for number, at in enumerate(self.all[0].dealers):
            if self.all[0].chain[at].settings.get("count", 1) > 1:
                yield number, [(place, place.dealers[number]) for place in self.all]

    def apart(self) -> list[tuple[int, list[tuple[Place, int]]]]:
        """Return those of `shards` whose copies stood at different places in their stream."""
        return [
            (number, copies)
            for number, copies in self.shards()
            if len({(p.passes(at), p.chain[at - 1].position, p.is_finished) for p, at in copies})
            > 1
        ]

    def stop_of_holes(self) -> int | None:
        """Return the `Hole.stop` for removed elements, or None if they need no holes.

        Holes go no further than they must, so that shards that stand together stay together.
        """
        dealers = self.all[0].dealers
        numbers = [number for number, _ in self.apart()]
        numbers += map(dealers.index, self.all[0].shuffles)
        return len(dealers) - 1 - max(numbers) if numbers else None

    def deal_by_contents(self) -> bool:
        """Return whether a shard's turns may depend on what is in the files of a `files`."""
        fixed = _STATELESS - {"filter"} | {"full shuffle", "concat", "zip"}
        shards = self.apart() if self.has_all_shards() else self.shards()
        return any(p.kinds_before(at) - fixed for _, copies in shards for p, at in copies)

    def can_go_on_by_name(self) -> bool:
        return not self.apart() and not any(place.is_shuffling() for place in self.all)

    def can_grow(self, saw_end: bool) -> bool:
        """Return whether files that come after all others can join the pass that is under way."""
        for place in self.all:
            before = place.kinds_before(max(place.shuffles, default=0))
            if place.is_shuffling() and before & {"repeat", "concat", "full shuffle"}:
                return False
        for _, copies in self.apart():
            footings = set()
            for place, at in copies:
                holds = place.kinds_before(at) - _STATELESS - {"full shuffle", "concat"}
                pairs = zip(place.chain[: at - 1], place.chain[1:at], strict=True)
                leads = any(s.kind == "concat" and s.inputs[-1] is not up for up, s in pairs)
                if leads or "mix" in holds or (holds and saw_end):
                    return False
                begun = [place.chain[one].position > 0 for one in place.shuffles if one < at]
                in_round = place.chain[at - 1].position % place.chain[at].settings["count"]
                footings.add((place.passes(), in_round, place.is_finished, *begun))
            if len(footings) > 1:
                return False
        return True


def _is_full_shuffle(stage: SavedStage) -> bool:
    return stage.kind == "shuffle" and "buffer" not in stage.settings


def _sources(
    chain: list[SavedStage], epoch: int, branch: tuple[Any, ...] = (), finished: bool = False
) -> Iterator[Place]:
    """Yield the sources upstream of `chain[0]`, without those that an interleave has opened."""
    stage = chain[0]
    if not stage.inputs:
        yield Place(epoch, chain, branch, finished)
    for index, upstream in enumerate(stage.inputs[: 1 if stage.kind == "interleave" else None]):
        key: tuple[Any, ...] = (index,) * (len(stage.inputs) > 1)
        ended = stage.kind == "concat" and index < stage.state
        if stage.kind == "mix":
            key = (stage.state["names"][index],)
            ended = key[0] in stage.state["ended"]
        elif stage.kind in ("lanes", "interleave"):
            key = ()
        yield from _sources([upstream, *chain], epoch, branch + key, finished or ended)
