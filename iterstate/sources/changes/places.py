"""Where all the copies of one source stood at a save, in every lane and on every rank."""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from ...engine import Recipe, RestoreRules, Role, SavedStage
from ...engine.history import Passes
from ...engine.saved import CATCH_UP
from ...errors import MismatchError
from ..files.identity import key_of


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
    def samplers(self) -> list[int]:
        """The places in the chain of the shards and full shuffles."""
        return [at for at, stage in enumerate(self.chain) if stage.role.is_sampler]

    @property
    def shuffles(self) -> list[int]:
        return [at for at in self.samplers if self.chain[at].role.shuffles]

    def passes(self, at: int = 0) -> Passes:
        """Return the `Context.passes` of a stage of the chain."""
        later = (stage.role for stage in self.chain[:at:-1])
        return self.epoch, *(role.pass_number for role in later if role.repeats)

    def roles_before(self, at: int) -> list[Role]:
        """Return the roles of the stages between the source and a stage of the chain."""
        return [stage.role for stage in self.chain[1:at]]

    def is_shuffling(self) -> bool:
        return any(self.chain[at].position for at in self.shuffles)

    def is_in_blocks(self) -> bool:
        """Return whether a block shuffle or a block shard has begun to use this pass's blocks.

        It has even if it is still in an earlier input of a concat, as a block may span both.
        """
        places = [at for at, stage in enumerate(self.chain) if stage.role.has_blocks]
        stages = self.chain[max(self.shuffles, default=0) : max(places, default=0) + 1]
        in_pass = takewhile(lambda stage: not stage.role.repeats, stages)
        return bool(places) and (self.has_begun() or any(stage.position for stage in in_pass))

    def has_begun(self) -> bool:
        """Return whether anything has been read in this pass."""
        return bool(self.source.position) or self.is_shuffling() or self.is_finished

    def has_read(self, total: int) -> bool:
        """Return whether all of an indexed source's `total` elements may have been read."""
        at = min(self.shuffles, default=0)
        is_whole = all(role.keeps_positions for role in self.roles_before(at))
        return self.chain[at].position >= total or not is_whole

    def first_new_pass(self) -> Passes:
        """Return the first pass that this copy has not begun. A full shuffle's order is one."""
        at = max(self.shuffles, default=0)
        *outer, number = self.passes(at)
        has_begun = self.chain[at].position or self.is_finished or self.is_in_blocks()
        return *outer, number + bool(has_begun)


class Places:
    """All the copies of a source that the restore knows of."""

    def __init__(self, saved: SavedStage, trees: list[SavedStage], states: list[Any]) -> None:
        ranks = zip(trees, states, strict=True)
        found = [one for tree, state in ranks for one in _sources([tree], state["epoch"])]
        own = next((one for one in found if one.source.data is saved.data), None)
        self.all: list[Place] = []
        self.others: list[Place] = []  # Those of other lanes or ranks that have other data.
        own_key = key_of(saved.data, saved.settings)
        for one in found:
            if own and one.branch == own.branch:
                is_copy = key_of(one.source.data, one.source.settings) == own_key
                (self.all if is_copy else self.others).append(one)

    def are_alike(self) -> bool:
        """Return whether the same shards and full shuffles follow all copies."""
        roles = ([place.chain[at].role for at in place.samplers] for place in self.all)
        return len({tuple((one.shuffles, one.has_blocks) for one in row) for row in roles}) == 1

    def are_paired(self) -> bool:
        """Return whether a stage downstream pairs the elements with others, as a zip does."""
        stages = (stage for place in self.all for stage in place.chain)
        return any(len(s.inputs) > 1 and s.role.pairs_inputs for s in stages)

    def has_lost_worker(self) -> bool:
        return any(stage.kind == CATCH_UP for place in self.all for stage in place.chain)

    def has_all_lanes(self) -> bool:
        return _are_complete(self.shares(lambda role: role.has_lanes))

    def has_all_shards(self) -> bool:
        if _are_complete(self.shares(lambda role: role.is_shard)):
            return True
        # After a new world size, each rank takes other lanes when it begins its next epoch.
        ranks = {rank for row in self.shares(lambda role: role.has_lanes) for rank, _ in row}
        return len({p.epoch for p in self.all}) > 1 and len(ranks) > 1 and self.has_all_lanes()

    def shares(self, which: Callable[[Role], bool]) -> list[list[tuple[int, int]]]:
        """Return for each copy the index and the count of some of the stages that divide it."""
        rows = ([stage.role for stage in place.chain] for place in self.all)
        return [[role.share for role in row if which(role) and role.share] for row in rows]

    def shards(self) -> Iterator[tuple[int, list[tuple[Place, int]]]]:
        """Yield each shard's number among the samplers, and its place in the chain of each copy."""
        for number, at in enumerate(self.all[0].samplers):
            if self.all[0].chain[at].settings.get("count", 1) > 1:
                yield number, [(place, place.samplers[number]) for place in self.all]

    def out_of_step(self) -> list[tuple[int, list[tuple[Place, int]]]]:
        """Return those of `shards` whose copies stood at different places in their stream."""
        return [(number, copies) for number, copies in self.shards() if _differ(copies)]

    def stop_of_holes(self) -> int | None:
        """Return the `Hole.stop` for removed elements, or None if they need no holes.

        Holes go no further than they must, so that shards that stand together stay together.
        A block shard always needs them, to keep the edges of its blocks.
        """
        samplers = self.all[0].samplers
        numbers = [number for number, _ in self.out_of_step()]
        numbers += map(samplers.index, self.all[0].shuffles)
        numbers += [n for n, at in enumerate(samplers) if self.all[0].chain[at].role.has_blocks]
        return len(samplers) - 1 - max(numbers) if numbers else None

    def deal_by_contents(self) -> bool:
        """Return whether a shard's turns may depend on what is in the files of a `files`."""
        shards = self.out_of_step() if self.has_all_shards() else self.shards()
        roles = (role for _, copies in shards for p, at in copies for role in p.roles_before(at))
        return any(role.selects_by_value or not role.is_stateless for role in roles)

    def can_go_on_by_name(self) -> bool:
        in_order = any(place.is_shuffling() or place.is_in_blocks() for place in self.all)
        return not self.out_of_step() and not in_order

    def can_grow(self, saw_end: bool) -> bool:
        """Return whether files that come after all others can join the pass that is under way."""
        for place in self.all:
            before = place.roles_before(max(place.shuffles, default=0))
            if place.is_in_blocks() or (place.is_shuffling() and any(r.reorders for r in before)):
                return False
        for _, copies in self.out_of_step():
            phases = set()
            for place, at in copies:
                before = place.roles_before(at)
                holds = any(role.pairs_inputs or not role.is_stateless for role in before)
                pairs = zip(place.chain[: at - 1], place.chain[1:at], strict=True)
                leads = any(s.role.concatenates and s.inputs[-1] is not up for up, s in pairs)
                if leads or any(role.mixes for role in before) or (holds and saw_end):
                    return False
                begun = [place.chain[one].position > 0 for one in place.shuffles if one < at]
                if place.chain[at].role.has_blocks and place.chain[at - 1].position:
                    return False
                in_round = place.chain[at - 1].position % place.chain[at].settings["count"]
                phases.add((place.passes(), in_round, place.is_finished, *begun))
            if len(phases) > 1:
                return False
        return True


def check_slices(
    recipe: Recipe, saved: SavedStage, rules: RestoreRules, has_only_grown: Callable[[], bool]
) -> None:
    """Refuse an accepted change of data in memory that may have moved elements between slices.

    Each rank or lane may have a slice of its own, as with `items[rank::count]`.
    """
    if rules.past is None:
        return
    places = Places(saved, rules.all_ranks(), rules.past.states())
    everyone = places.all + places.others
    at_start = len({p.passes() for p in everyone}) == 1 and not any(p.has_begun() for p in everyone)
    if places.others and not at_start and not has_only_grown():
        raise MismatchError(
            f"{rules.name(recipe)} has other data, and each rank or lane has a slice of its own. "
            "Elements may have gone from one slice to another, and would be lost or repeated. Put "
            "the data back to resume. Then add only to its end, or change it where an epoch begins"
        )


def _differ(shards: list[tuple[Place, int]]) -> bool:
    return len({(p.passes(at), p.chain[at - 1].position, p.is_finished) for p, at in shards}) > 1


def _are_complete(shares: list[list[tuple[int, int]]]) -> bool:
    """Return whether every combination of indices is among the copies."""
    needed = max(math.prod(count for _, count in row) for row in shares)
    return len({tuple(index for index, _ in row) for row in shares}) >= needed


def _sources(
    chain: list[SavedStage], epoch: int, branch: tuple[Any, ...] = (), finished: bool = False
) -> Iterator[Place]:
    """Yield the sources upstream of `chain[0]`, without those that an interleave has opened."""
    stage, role = chain[0], chain[0].role
    if not stage.inputs:
        yield Place(epoch, chain, branch, finished)
    for index, upstream in enumerate(stage.inputs[: 1 if role.opens_pipelines else None]):
        key: tuple[Any, ...] = (index,) * (len(stage.inputs) > 1)
        if role.has_lanes or role.opens_pipelines:
            key = ()
        elif names := role.input_names:
            key = (names[index],)
        has_ended = finished or role.has_finished(index)
        yield from _sources([upstream, *chain], epoch, branch + key, has_ended)
