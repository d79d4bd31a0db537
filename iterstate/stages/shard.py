"""One rank's share of the elements.

A shard passes whole rounds of `count` elements, so ranks that have delivered equally many hold the
same upstream state. That one state is all that another number of ranks needs.
"""

from collections.abc import Sequence

from .. import args
from ..engine.draws import Positions
from ..engine.recipe import ENDLESS, Context, Node
from ..engine.restore import Rules, Saved, describe, one_each
from ..engine.stage import Block, Builtin, Unary
from ..errors import MismatchError


def plan(upstream: Node, index: int, count: int, drop_remainder: bool) -> Node:
    index, count = args.member("index", index, "count", count)
    settings = {"count": count, "index": index, "drop_remainder": bool(drop_remainder)}
    node = Node("shard", Shard, (upstream,), settings, indexed=upstream.indexed, regroup=_regroup)
    node.length = upstream.length
    if upstream.length not in (None, ENDLESS):
        node.length = _share(upstream.length, index, count, drop_remainder)
    node.share = (index, count)
    node.cuts += (node.share,)
    node.period /= count
    return node


def _share(total: int, index: int, count: int, drop_remainder: bool) -> int:
    return total // count + (not drop_remainder and total % count > index)


class Shard(Unary):
    def setup(self) -> None:
        self.count, self.index, self.drop_remainder = self.node.settings.values()

    def upstream_context(self, context: Context) -> Context:
        aligned = context.aligned or self.node.settings["count"] > 1
        return context._replace(lane=(), aligned=aligned, drawn_by="")

    def produce(self, n: int) -> Block:
        if self.count == 1:
            return self.upstream.read(n)
        total = n * self.count
        pick = self.pick_ahead if self.node.ahead else self.upstream.pick
        block, passed = pick(total, range(self.index, total, self.count))
        return block if passed == total else block[: self.ours(passed)]

    def pick_ahead(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        """An upstream that reads ahead cannot know which elements are ours, so it gives all."""
        before = self.upstream.snapshot()
        try:
            return Builtin.pick(self.upstream, n, wanted)
        except Exception:  # It may be another shard's failure. A new upstream computes only ours.
            self.upstream.shutdown()
        self.upstream = self.build_upstream(self.context)
        self.upstream.load(describe(before), Rules())
        return self.upstream.pick(n, wanted)

    def ours(self, total: int) -> int:
        return _share(total, self.index, self.count, self.drop_remainder)

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        offsets = [i * self.count + self.index for i in wanted]
        block, total = self.upstream.pick(n * self.count, offsets)
        passed = self.ours(total)
        self.position += passed
        return block[: sum(i < passed for i in wanted)], passed

    def fetch(self, positions: Positions) -> Block:
        return self.upstream.fetch(positions * self.count + self.index)

    def resume(self, saved: Saved, rules: Rules) -> None:
        """Shards that meet a change at different places would no longer divide one stream."""
        findings = rules.findings
        changes, shifts = len(findings.warnings), findings.shifts
        super().resume(saved, rules)
        if self.count == 1 or len(findings.warnings) == changes:
            return
        kinds = {stage.kind for stage in saved.walk()}
        moved = findings.shifts > shifts or bool(kinds & {"concat", "mix"})
        if not moved and "repeat" not in kinds:  # The stream only has a new end.
            return
        stages = [stage for tree in rules.all_ranks() for stage in tree.walk()]
        if not any(stage is saved for stage in stages):  # `_regroup` has compared the ranks.
            return
        places: dict[object, set[int]] = {}
        for other in stages:
            if other.kind == "shard" and other.settings["count"] == self.count:
                stream = other.inputs[0]
                if repr(stream.outline()) == repr(saved.inputs[0].outline()):
                    passes = tuple(stage.state for stage in stream.walk() if stage.kind == "repeat")
                    place = stream.position if moved else passes
                    places.setdefault(place, set()).add(other.settings["index"])
        if len(places) > 1 or len(places.popitem()[1]) < self.count:
            raise MismatchError(
                f"{findings.warnings[changes]}. {rules.name(self.node).capitalize()} can accept "
                "that only if all shards stood at one place, or they would overlap from then on. "
                "Put it back to resume. If they did, show that by loading all ranks' states, with "
                "its.merge_states or a Saver that has a group"
            )


def _regroup(node: Node, ranks: list[Saved], rules: Rules) -> Saved | None:
    if node.inputs[0].cuts or ranks[0].settings["count"] == node.settings["count"]:
        return None
    shards = one_each(ranks, "index", "count")
    furthest = max(shards, key=lambda saved: saved.inputs[0].position)
    stream = furthest.inputs[0]
    for index, saved in enumerate(shards):
        own = saved.inputs[0]
        if own.position + index < stream.position and own.position != stream.position:
            raise MismatchError(
                f"{rules.name(node)} was saved with its ranks at different places (element "
                f"{own.position} and {stream.position}). Resume with count={len(shards)}"
            )
        if own.position == stream.position and own.outline() != stream.outline():
            raise MismatchError(
                f"{rules.name(node)} was saved with ranks that differ before the shard. "
                f"Resume with count={len(shards)}"
            )
    return furthest._replace(settings=node.settings)
