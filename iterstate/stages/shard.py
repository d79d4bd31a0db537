"""One rank's share of the elements.

A shard passes whole rounds of `count` elements, so ranks that have delivered equally many hold the
same upstream state. That one state is all that another number of ranks needs.
"""

import copy
from collections.abc import Iterable
from typing import Any

from .. import args
from ..engine import Change, Context, Edit, Node, Plan, Recipe, RestoreRules, SavedStage, Stage
from ..engine.blocks import Block, LazyBlock, Offsets, Positions, between, gather, scaled
from ..engine.history import is_hole
from ..engine.recipe import ENDLESS
from ..engine.restore.rules import USE_LANES, OtherShardError, RankStates
from ..engine.saved import to_saved
from ..engine.stats.counts import pass_number
from ..engine.tracers import Selected
from ..errors import MismatchError
from ..store import codec


class Shard(Stage):
    tracer = Selected
    takes_lazy_blocks = True

    @classmethod
    def plan(cls, upstream: Recipe, index: int, count: int, drop_remainder: bool) -> Plan:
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
        return context._replace(
            lane=(), aligned=aligned, random_stage="", dealers=context.dealers + 1
        )

    def __init__(self, upstream: Node, index: int, count: int, drop_remainder: bool) -> None:
        self.upstream: Node = upstream
        self.index, self.count, self.drop_remainder = index, count, drop_remainder
        self.drops_holes = self.node.context.dealers in (upstream.recipe.holes or ())

    def read(self, n: int) -> Block:
        if self.drops_holes:
            return self.read_past_holes(n)
        return self.upstream.read(n) if self.count == 1 else self.deal(n, range(n))[0]

    def read_past_holes(self, n: int) -> Block:
        out: list[Any] = []
        while (wanted := n - len(out)) and not self.upstream.ended:
            block, _ = self.deal(wanted, range(wanted))
            if type(block) is LazyBlock and not out:  # Such a block has no holes.
                return block
            out += self.without_holes(block)
        return out

    def without_holes(self, block: Block) -> Block:
        stop = self.node.context.dealers
        return [element for element in block if not is_hole(element, stop)]

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        return None if self.drops_holes else self.deal(n, offsets)

    def deal(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        """Pass `n` rounds, and make this shard's elements in those at `offsets`."""
        wanted = scaled(offsets, self.count, self.index)
        block, total = self.upstream.read_selected(n * self.count, wanted)
        if not self.upstream.ended:
            return block, n
        passed = _share_of(total, self.index, self.count, self.drop_remainder)
        return block[: len(between(offsets, 0, passed))], passed

    def read_at(self, positions: Positions) -> Block:
        if self.drops_holes:
            raise MismatchError(
                f"files were removed, and a stage after {self.node.recipe.label}, reads by "
                "position, so it cannot go on without them. Put the files back and restore"
            )
        return self.upstream.read_at(positions * self.count + self.index)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        refuse_other_shard(rules.name(self.node.recipe), change, "index", "count")
        if change.name == "fill":
            before = "another" if change.present else "a"
            raise MismatchError(
                f"{rules.name(self.node.recipe)} was saved with {before if change.saved else 'no'} "
                "fill. Put that back as it was to resume"
            )
        return False

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Shards that meet a change at different places would no longer divide one stream."""
        report, recipe = rules.report, self.node.recipe
        known, shifts = len(report.warnings), report.shifted_sources
        super().restore_from(saved, rules)
        if self.count == 1 or len(report.warnings) == known:
            return
        present = to_saved(self.upstream.snapshot())
        if recipe.indexed and _listed(saved) == _listed(present):
            return  # It deals out the same paths, whatever those files now hold.
        moved = report.shifted_sources > shifts or _leading_parts(saved) != _leading_parts(present)
        stages = list(recipe.inputs[0].walk(every_lane=True))
        siblings = self.siblings(saved, rules)
        if not all(map(_holds_nothing, stages)):
            moved |= len({passes for _, passes in siblings}) > 1
            moved |= any(_has_begun(shard) for shard, _ in siblings)
        # One that has seen the end stands inside a round. `footing` checks that if all are known.
        is_cut_short = saved.inputs[0].position % self.count and len(siblings) < self.count
        shuffles = any(stage.kind == "shuffle" for stage in stages)
        is_divided = shuffles and not self.keep_one_order(siblings)
        needs_check = moved or is_divided or is_cut_short or _passes(saved.walk())
        if needs_check and not self.stood_together(siblings, exactly=moved):
            raise MismatchError(
                f"{report.warnings[known]}. {rules.name(recipe).capitalize()} can accept that only "
                "if all shards stood at one place, or they would overlap from then on. Put it back "
                "to resume, and make the change at a later checkpoint. If they did, show that by "
                "loading all ranks' states, with its.merge_states or a Saver that has a group"
            )
        first = min((passes for _, passes in siblings), default=())
        ahead = [one for one, passes in siblings if passes > first and not _has_begun(one)]
        streams = [one.inputs[0] for one, _ in siblings if not any(one is x for x in ahead)]
        if len(set(map(self.footing, streams))) > 1:
            raise MismatchError(
                f"{report.warnings[known]}. {rules.name(recipe).capitalize()} cannot accept that "
                "while only some shards have begun their shuffle or reached the end, as they would "
                "overlap. Put it back to resume, and make the change at a later checkpoint"
            )

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if (
            edit.shifts
            and self.count > 1
            and not self.stood_together(self.siblings(saved, rules), True)
        ):
            raise MismatchError(
                f"{edit.text}. That shifts the elements that {rules.name(self.node.recipe)} deals "
                "out, so shards that stood at different places would overlap. Put it back to "
                "resume, and make the change after the shard. If they all stood at one place, show "
                "that by loading all ranks' states, with its.merge_states or a Saver's group"
            )

    def keep_one_order(self, siblings: list[tuple[SavedStage, Any]]) -> bool:
        """Whether in each pass all shards will shuffle data that has grown in the same way.

        A pass that has begun keeps its old order, so the next pass has to be the same for all. A
        shard that does not know where the others stood has to be at the edge of a pass itself.
        """
        begun = [(shard, passes) for shard, passes in siblings if _has_begun(shard)]
        if len({shard.settings["index"] for shard, _ in siblings}) < self.count:
            return all(_left_to_shuffle(shard) < self.count for shard, _ in begun)
        return len({(*passes[:-1], passes[-1] + _has_begun(one)) for one, passes in siblings}) == 1

    def footing(self, stream: SavedStage) -> tuple[Any, ...]:
        """What the shards must have in common to go on dividing a stream that has grown.

        A shard that has reached the end stands inside a round. A shuffle that has begun keeps its
        old order, and one that has not takes the new.
        """
        begun = [stage.position > 0 for stage in stream.walk() if stage.kind == "shuffle"]
        return stream.position % self.count, *begun

    def siblings(self, saved: SavedStage, rules: RestoreRules) -> list[tuple[SavedStage, Any]]:
        """The known shards of the same stream, each with its epoch and the passes downstream.

        There are none if `reshard` made `saved`, and then that has checked them.
        """
        epochs = [state["epoch"] for state in rules.past.states()] if rules.past else []
        ranks = zip(rules.all_ranks(), epochs, strict=False)
        shards = [pair for tree, epoch in ranks for pair in _shards_in(tree, (epoch,))]
        if not any(shard is saved for shard, _ in shards):
            return []
        outline = repr(saved.inputs[0].outline())
        return [
            (shard, passes)
            for shard, passes in shards
            if shard.settings["count"] == self.count and repr(shard.inputs[0].outline()) == outline
        ]

    def stood_together(self, siblings: list[tuple[SavedStage, Any]], exactly: bool) -> bool:
        """Whether all shards stood in one pass of their repeats, or `exactly` at one position."""
        places, indices = set(), set()
        for shard, passes in siblings:
            (stream,) = shard.inputs
            position = stream.position if exactly else stream.position > 0
            places.add((position, passes, _passes(stream.walk())))
            indices.add(shard.settings["index"])
        return not places or (len(places) == 1 and len(indices) == self.count)

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        if recipe.inputs[0].shards or ranks[0].settings["count"] == recipe.settings["count"]:
            return None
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
        return furthest._replace(settings=recipe.settings)


class FilledShard(Shard):
    """A shard that gives `fill` where the last round has no element for it."""

    @classmethod
    def plan(
        cls, upstream: Recipe, index: int, count: int, drop_remainder: bool, fill: Any = None
    ) -> Plan:
        if drop_remainder:
            raise ValueError("drop_remainder leaves no shard short to fill. Give one of them")
        plan, length = super().plan(upstream, index, count, False), upstream.length
        index, count, _ = plan.arguments or ()
        if length not in (None, ENDLESS):
            length = -(-length // count)
        # The fill may be large or unstorable, so a state holds only a description of it.
        settings = {**plan.settings, "fill": codec.fingerprint(fill) or type(fill).__name__}
        arguments = index, count, _fresh(fill)
        return plan._replace(settings=settings, arguments=arguments, length=length)

    def __init__(self, upstream: Node, index: int, count: int, fill: Any) -> None:
        super().__init__(upstream, index, count, False)
        self.fill = fill

    def without_holes(self, block: Block) -> Block:
        stop = self.node.context.dealers
        return [_fresh(self.fill) if is_hole(element, stop) else element for element in block]

    def deal(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        start = self.upstream.position
        block, passed = super().deal(n, offsets)
        if self.upstream.position - start <= passed * self.count:
            return block, passed
        if between(offsets, passed, passed + 1):
            block = [*block, _fresh(self.fill)]
        return block, passed + 1

    def read_at(self, positions: Positions) -> Block:
        def read(is_fill: int, part: Any) -> Block:
            wanted = positions[part]
            return [_fresh(self.fill) for _ in wanted] if is_fill else Shard.read_at(self, wanted)

        return gather(positions * self.count + self.index >= self.upstream.recipe.length, read)

    def data_fingerprint(self) -> Any:
        return codec.fingerprint(self.fill)


def _fresh(fill: Any) -> Any:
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


def _share_of(total: int, index: int, count: int, drop_remainder: bool) -> int:
    return total // count + (not drop_remainder and total % count > index)


def _holds_nothing(recipe: Recipe) -> bool:
    """Whether a stage gives the same elements in the same order up to its upstream's end.

    One that holds or groups elements gives others once it has seen that end, or opened a file.
    """
    is_plain = recipe.kind in ("map", "random_map", "filter", "enumerate", "zip")
    return is_plain or not recipe.inputs or recipe.plan.passes_holes or recipe.plan.speed_only


def _listed(tree: SavedStage) -> list[Any]:
    """The data of the sources, and for those that give paths, only the names."""
    sources = (stage for stage in tree.walk() if not stage.inputs)
    return [one.data["_names"] if one.kind == "files" else one.data for one in sources]


def _has_begun(shard: SavedStage) -> bool:
    return any(stage.position for stage in shard.walk())


def _left_to_shuffle(shard: SavedStage) -> int:
    """How many elements the full shuffles before a shard have yet to give."""
    shuffles = (s for s in shard.walk() if s.kind == "shuffle" and "buffer" not in s.settings)
    spans = ((s, s.state["spans"] if isinstance(s.state, dict) else s.state) for s in shuffles)
    return sum(ends[-1] - stage.position for stage, ends in spans)


def _passes(stages: Iterable[SavedStage]) -> tuple[int, ...]:
    return tuple(pass_number(s) for s in stages if s.kind == "repeat" and s.settings["count"] != 1)


def _shards_in(saved: SavedStage, passes: tuple[int, ...]) -> list[tuple[SavedStage, Any]]:
    """Each shard of a saved pipeline, with `passes` and then those of the repeats downstream."""
    inner_passes = (*passes, *_passes([saved]))
    found = [pair for inner in saved.inputs for pair in _shards_in(inner, inner_passes)]
    return found + [(saved, passes)] * (saved.kind == "shard")


def _leading_parts(tree: SavedStage) -> str:
    """The parts whose change moves later elements: any mix, and a concat's inputs but its last."""
    parts = [inner for s in tree.walk() if s.kind == "concat" for inner in s.inputs[:-1]]
    return repr([s.outline() for s in parts + [s for s in tree.walk() if s.kind == "mix"]])
