"""One rank's share of the elements.

A shard passes whole rounds of `count` elements, so ranks that have delivered equally many hold the
same upstream state. That one state is all that another number of ranks needs.
"""

import copy
from typing import Any

from .. import args
from ..engine import Change, Context, Edit, Node, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, between, gather, scaled
from ..engine.recipe import ENDLESS, Plan, Recipe
from ..engine.restore.rules import USE_LANES, OtherShardError, RankStates
from ..errors import MismatchError
from ..store import codec
from .shard_checks import Siblings


class Shard(Stage):
    takes_lazy_blocks = True

    def __init__(self, upstream: Node, index: int, count: int, drop_remainder: bool) -> None:
        self.upstream: Node = upstream
        self.index, self.count, self.drop_remainder = index, count, drop_remainder

    def read(self, n: int) -> Block:
        return self.upstream.read(n) if self.count == 1 else self.deal(n, range(n))[0]

    @classmethod
    def plan(cls, upstream: Recipe, index: int, count: int, drop_remainder: bool) -> Plan:
        plan = cls.plan_share(upstream, index, count, drop_remainder)
        if not drop_remainder:
            _check_runs(upstream, plan.settings["count"])
        return plan

    @staticmethod
    def plan_share(upstream: Recipe, index: int, count: int, drop_remainder: bool) -> Plan:
        index, count = shard = args.member("index", index, "count", count)
        if (length := upstream.length) not in (None, ENDLESS):
            length = _share_of(length, *shard, drop_remainder)
        settings = {"count": count, "index": index, "drop_remainder": bool(drop_remainder)}
        plan = Plan("shard", settings, arguments=(*shard, drop_remainder), length=length)
        plan = plan._replace(indexed=upstream.indexed, period=upstream.period / count)
        return plan._replace(shard=shard, ignores_values=True, passes_holes=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        aligned = context.aligned or recipe.settings["count"] > 1
        return context._replace(lane=(), aligned=aligned, random_stage="")

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        return self.deal(n, offsets)

    def deal(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        """Pass `n` rounds, and make this shard's elements in those at `offsets`."""
        wanted = scaled(offsets, self.count, self.index)
        block, total = self.upstream.read_selected(n * self.count, wanted)
        if not self.upstream.ended:
            return block, n
        passed = _share_of(total, self.index, self.count, self.drop_remainder)
        return block[: len(between(offsets, 0, passed))], passed

    def read_at(self, positions: Positions) -> Block:
        return self.upstream.read_at(positions * self.count + self.index)

    def expect(self, positions: Positions) -> None:
        positions = positions * self.count + self.index
        self.upstream.expect(positions[positions < self.upstream.recipe.length])  # Not a fill's.

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        refuse_other_shard(rules.name(self.node.recipe), change, "index", "count")
        if change.name in ("block", "_keeps_edges") and None in (change.saved, change.present):
            before = "whole blocks" if change.present is None else "single elements"
            raise MismatchError(
                f"{rules.name(self.node.recipe)} was saved as it dealt out {before}. Set block as "
                "it was to resume"
            )
        if change.name == "fill":
            before = "another" if change.present else "a"
            raise MismatchError(
                f"{rules.name(self.node.recipe)} was saved with {before if change.saved else 'no'} "
                "fill. Put that back as it was to resume"
            )
        return False

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules)
        if self.count > 1 and rules.outcome.warnings:
            Siblings(self.node, saved, rules).check_changed_data()

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if self.count > 1 and edit.shifts:
            Siblings(self.node, saved, rules).check_shift(edit)

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        if recipe.inputs[0].shards or ranks[0].settings["count"] == recipe.settings["count"]:
            return None
        if block := ranks[0].settings.get("block"):
            raise rules.refusal(recipe, Change("block", block, 1))
        shards = one_per_shard(ranks, "index", "count")
        furthest = max(shards, key=lambda saved: saved.inputs[0].position)
        stream = furthest.inputs[0]
        for index, (own,) in enumerate(saved.inputs for saved in shards):
            if own.position + index < stream.position and own.position != stream.position:
                raise MismatchError(
                    f"{rules.name(recipe)} was saved with its ranks at different places (element "
                    f"{own.position} and {stream.position}). Resume with count={len(shards)}"
                )
            if own.position == stream.position and own.outline() != stream.outline():
                raise MismatchError(
                    f"{rules.name(recipe)} was saved with ranks that differ before the shard. "
                    f"Resume with count={len(shards)}"
                )
        stream = _in_whole_steps(stream, recipe.settings["count"])
        return furthest._replace(settings=recipe.settings, inputs=[stream])


class FilledShard(Shard):
    """A shard that gives `fill` where the last round has no element for it."""

    def __init__(self, upstream: Node, index: int, count: int, fill: Any) -> None:
        super().__init__(upstream, index, count, False)
        self.fill = fill

    def deal(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        start = self.upstream.position
        block, passed = super().deal(n, offsets)
        if self.upstream.position - start <= passed * self.count:
            return block, passed
        if between(offsets, passed, passed + 1):
            block = [*block, fresh_fill(self.fill)]
        return block, passed + 1

    @classmethod
    def plan(
        cls, upstream: Recipe, index: int, count: int, drop_remainder: bool, fill: Any = None
    ) -> Plan:
        if drop_remainder:
            raise ValueError("drop_remainder leaves no shard short to fill. Give one of them")
        plan, length = cls.plan_share(upstream, index, count, False), upstream.length
        index, count, _ = plan.arguments or ()
        if length not in (None, ENDLESS):
            length = -(-length // count)
        # The fill may be large or unstorable, so a state holds only a description of it.
        settings = {**plan.settings, "fill": codec.fingerprint(fill) or type(fill).__name__}
        arguments = index, count, fresh_fill(fill)
        return plan._replace(settings=settings, arguments=arguments, length=length)

    def read_at(self, positions: Positions) -> Block:
        def read(is_fill: int, part: Any) -> Block:
            if is_fill:
                return [fresh_fill(self.fill) for _ in positions[part]]
            return Shard.read_at(self, positions[part])

        return gather(positions * self.count + self.index >= self.upstream.recipe.length, read)

    def data_fingerprint(self) -> Any:
        return codec.fingerprint(self.fill)


def fresh_fill(fill: Any) -> Any:
    """Copy the fill, unless it is a bare `object()`, which only its identity tells apart."""
    return fill if type(fill) is object else copy.deepcopy(fill)


def refuse_other_shard(name: str, change: Change, index: str, count: str) -> None:
    """Raise for the stage `name` if the setting that changed is `index` or `count`."""
    if change.name == index:
        raise OtherShardError(
            f"{name} {change}: this is the state of another shard. Give each rank its own state, "
            "or all of them through its.merge_states"
        )
    if change.name == count:
        raise OtherShardError(
            f"{name} {change}. {USE_LANES}. It also needs all ranks' states (its.merge_states)"
        )


def one_per_shard(ranks: list[SavedStage], index: str, count: str) -> list[SavedStage]:
    """One state for each shard, in order. Ranks that share a shard must agree."""
    by_index: dict[int, SavedStage] = {}
    for saved in ranks:
        if by_index.setdefault(saved.settings[index], saved).position != saved.position:
            raise MismatchError(f"two ranks with {index}={saved.settings[index]} stood apart")
    counts = {saved.settings[count] for saved in ranks}
    if counts != {len(by_index)}:
        raise MismatchError(
            f"a new world size needs the states of all ranks, but these have {index} "
            f"{sorted(by_index)} of {count} {max(counts)}. Join them all with its.merge_states. "
            + USE_LANES
        )
    return [by_index[i] for i in sorted(by_index)]


def _keeps_runs(role: Role) -> bool:
    return role.keeps_positions or role.repeats or role.cuts


def _check_runs(stage: Recipe, count: int) -> None:
    """Raise if the stream comes in runs that `count` ranks cannot share equally."""
    while stage.plan.speed_only or _keeps_runs(stage.role):
        stage = stage.inputs[0]
    if (length := stage.role.run_length) and length % count:
        raise ValueError(
            f"{stage.label}, has multiple_of={length}, which {count} shards cannot share equally, "
            "so the ranks would differ in their steps or costs. Give it a multiple_of that each "
            f"world size divides, such as {count}"
        )


def _in_whole_steps(saved: SavedStage, count: int) -> SavedStage:
    """Let a stream that stands inside a run go on in runs that `count` ranks can share."""
    if saved.role.run_length:
        return saved._replace(state=saved.role.state_for_ranks(count))
    if _keeps_runs(saved.role) and saved.inputs:
        return saved._replace(inputs=[_in_whole_steps(saved.inputs[0], count)])
    return saved


def _share_of(total: int, index: int, count: int, drop_remainder: bool) -> int:
    return total // count + (not drop_remainder and total % count > index)


class ShardRole(Role, kinds=["shard"]):
    is_shard = is_sampler = is_stateless = True
