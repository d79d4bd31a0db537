"""One rank's share of the blocks: block `j` belongs to shard `j % count`.

A shard stands right after the last element that it gave, so the ranks stand at different places.
A new world size goes on from the one that is furthest behind. Its shards keep the old ranks'
positions, a handover, and leave out what the old owner of a block had given.
"""

import functools
from typing import Any, TypeAlias

import numpy as np

from .. import args
from ..engine import Change, Context, Edit, Node, RestoreRules, SavedStage
from ..engine.blocks import (
    Block,
    Offsets,
    Pattern,
    Patterned,
    Positions,
    between,
    detached,
    join,
    shifted,
)
from ..engine.edges import Blocks, BlockSize
from ..engine.recipe import ENDLESS, Plan, Recipe
from ..engine.restore.rules import RankStates
from ..errors import MismatchError
from . import block_checks as checks
from .shard import Shard, ShardRole, one_per_shard
from .shard_checks import Siblings

Handover: TypeAlias = list[int]  # The upstream's position on each rank of an earlier world size.

_MAX_SKIPPED_BLOCKS = 1 << 16  # In one step.
_UNEQUAL = (
    "Shards of whole blocks are not equally long, so block cannot go with drop_remainder or fill. "
    "For equal lengths, repeat() before the shard and take(n) after it, or shard single elements"
)


class BlockShard(Shard):
    """Reads its own blocks in order, and moves past those of the others.

    The blocks have the edges that a stage upstream sets, or else are counted from the start.
    """

    def __init__(self, upstream: Node, index: int, count: int, block: BlockSize) -> None:
        super().__init__(upstream, index, count, False)
        self.block, inner = block, self.node.recipe.inputs[0]
        self.has_edges = bool(inner.edge_source(block))
        # The next block, and the upstream's position at its start, where the present one ends.
        self.number = self.edge = 0
        self.stop = 0  # Up to this position of the upstream, the elements are known to be ours.
        self.handovers: list[Handover] = []
        self.state: Any = None
        works_ahead = inner.has("reads_ahead") or inner.element_bytes
        self.shows_pattern = count > 1 and works_ahead and not upstream.context.dealt

    # Reading

    def read(self, n: int) -> Block:
        upstream = self.upstream
        if upstream.position + n > self.stop or self.shows_pattern:
            return self.deal(n, range(n))[0]
        block = upstream.read(n)
        if upstream.ended:
            self.check_count()
        return block

    def deal(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        """Pass `n` of this shard's elements, and make those at `offsets`."""
        upstream, passed, parts = self.upstream, 0, list[Block]()
        while passed < n and not upstream.ended:
            if upstream.position >= self.stop:
                unwanted = next(iter(between(offsets, passed, n)), n) - passed
                if unwanted and not self.handovers and (skipped := self.skip_blocks(unwanted)):
                    passed += skipped
                    continue
            if not self.advance():
                break
            size = min(n - passed, self.stop - upstream.position)
            part, count = self.read_inside(size, shifted(offsets, passed, passed + size))
            passed += count
            parts.append(part := detached(part) if passed < n else part)
        if upstream.ended:
            self.check_count()
        return join(parts), passed

    def read_inside(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        """Read within one block."""
        upstream = self.upstream
        if self.shows_pattern and offsets:
            width = int(self.block)
            pattern = Pattern(self.stop - width - upstream.position, width, width * self.count)
            return upstream.read_selected(n, Patterned(offsets, pattern))
        if len(offsets) < n:  # A reader's pattern would not hold in the next block.
            return upstream.read_selected(n, list(offsets))
        return (block := upstream.read(n)), len(block)

    def advance(self) -> bool:
        """Move the upstream to this shard's next element. Return False if it has ended."""
        upstream = self.upstream
        while upstream.position >= self.stop and not upstream.ended:
            present = self.number - 1
            given = max((old[present % len(old)] for old in self.handovers), default=0)
            if present % self.count == self.index and max(upstream.position, given) < self.edge:
                upstream.read_selected(given - upstream.position)
                self.stop = self.edge
            elif len(sizes := self.next_sizes((self.index - self.number) % self.count + 1)):
                self.pass_edges(sizes)
                upstream.read_selected(self.edge - int(sizes[-1]) - upstream.position)
        return not upstream.ended

    def next_sizes(self, limit: int) -> Positions:
        """Move to the end of the present block, and return the sizes of some of the next."""
        upstream = self.upstream
        upstream.read_selected(self.edge - upstream.position)
        if not self.has_edges:
            return np.full(limit, self.block)
        if not len(sizes := upstream.next_blocks(self.block, limit)):
            upstream.read_selected(1)  # So that it finds its end.
        return sizes

    def pass_edges(self, sizes: Positions) -> None:
        self.number += len(sizes)
        self.edge += int(sizes.sum())
        self.update_state()

    def skip_blocks(self, limit: int) -> int:
        """Pass whole blocks with fewer than `limit` of this shard's elements. Return how many."""
        upstream = self.upstream
        if upstream.position != self.edge or upstream.ended:
            return 0
        if not self.has_edges:
            size, before = int(self.block), self.share_of(upstream.position)
            self.number += (limit - 1) // size * self.count
            self.edge = self.number * size
            upstream.read_selected(self.edge - upstream.position)
            return self.share_of(upstream.position) - before
        sizes = self.next_sizes(min(limit * self.count, _MAX_SKIPPED_BLOCKS))
        is_ours = np.arange(self.number, self.number + len(sizes)) % self.count == self.index
        totals = np.cumsum(sizes * is_ours)
        if not (taken := int(totals.searchsorted(limit))):
            return 0
        self.pass_edges(sizes[:taken])
        upstream.read_selected(self.edge - upstream.position)
        return int(totals[taken - 1])

    def share_of(self, total: int) -> int:
        return Blocks.regular(total, int(self.block)).every(self.index, self.count).length

    def check_count(self) -> None:
        """Raise if the upstream has ended before each shard had a block."""
        found = self.number if self.has_edges else -(-self.upstream.position // int(self.block))
        if found < self.count > 1:
            raise checks.too_few_blocks(found, self.block, self.count)

    # For a block shuffle or a block shard downstream

    @functools.cached_property
    def own_blocks(self) -> Blocks:
        return self.upstream.blocks(self.block).every(self.index, self.count)

    def blocks(self, block: BlockSize) -> Blocks:
        return self.own_blocks

    def next_blocks(self, block: BlockSize, limit: int) -> Positions:
        return np.array([self.stop - self.upstream.position] if self.advance() else [], np.int64)

    def in_upstream(self, positions: Positions) -> Positions:
        if not self.has_edges:
            numbers, offsets = np.divmod(positions, int(self.block))
            return np.asarray((numbers * self.count + self.index) * int(self.block) + offsets)
        numbers = self.own_blocks.numbers(positions)
        starts = self.upstream.blocks(self.block).starts(numbers * self.count + self.index)
        return np.asarray(positions + starts - self.own_blocks.starts(numbers))

    def read_at(self, positions: Positions) -> Block:
        return self.upstream.read_at(self.in_upstream(positions))

    def expect(self, positions: Positions) -> None:
        self.upstream.expect(self.in_upstream(positions))

    # Planning

    @classmethod
    def plan(cls, upstream: Recipe, index: int, count: int, equal: bool, block: Any = 1) -> Plan:
        index, count = shard = args.member("index", index, "count", count)
        block = checks.checked_block(upstream, block)
        if equal:
            raise ValueError(_UNEQUAL)
        checks.check_none_reads_ahead(upstream, block)
        if (found := checks.blocks_in_a_pass(upstream, block)) is not None and found < count > 1:
            raise checks.too_few_blocks(found, block, count)
        source, length = upstream.edge_source(block), upstream.length
        if length not in (None, ENDLESS):
            known = checks.row_groups_of(source) if source else Blocks.regular(length, int(block))
            length = known and known.every(index, count).length
        settings = {"count": count, "index": index, "drop_remainder": False, "block": block}
        settings["_keeps_edges"] = bool(source)
        plan = Plan("shard", settings, arguments=(*shard, block), length=length, shard=shard)
        plan = plan._replace(
            indexed=upstream.indexed and not source, period=upstream.period / count
        )
        return plan._replace(block=source and block, ignores_values=True, passes_holes=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        block, count = recipe.settings["block"], recipe.settings["count"]
        chain = checks.edge_chain(recipe.inputs[0], block)
        is_irregular = any(one.role.shuffles or not one.inputs for one in chain)
        period = count * (context.dealt[1] if context.dealt else 1)
        dealt = (block, period) if is_irregular and period > 1 else None
        return super().input_context(recipe, context, key)._replace(dealt=dealt)

    # Saving and restoring

    def update_state(self) -> None:
        self.handovers = _pending(self.handovers, self.upstream.position)
        state = {"block": self.number, "edge": self.edge} if self.has_edges else {}
        self.state = state | {"handovers": self.handovers} if self.handovers else state or None

    def save(self) -> Any:
        return self.state

    def restore(self, state: Any) -> None:
        state = state or {}
        if self.has_edges:
            self.number, self.edge = state.get("block", 0), state.get("edge", 0)
        else:
            self.number = -(-self.upstream.position // int(self.block))
            self.edge = self.number * int(self.block)
        self.handovers = state.get("handovers", [])
        self.update_state()

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        outcome = self.upstream.load(saved.inputs[0], rules.upstream_of(self.node.recipe))
        if changes := [*outcome.warnings, *outcome.file_changes]:
            self.check_no_handover(changes[0], saved, rules)
        if outcome.warnings:  # Added and removed files are none, as the pass keeps its old files.
            Siblings(self.node, saved, rules).check_changed_blocks()
        self.restore(saved.state)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name == "_keeps_edges" and None not in (change.saved, change.present):
            raise MismatchError(
                f"{rules.name(self.node.recipe)} would cut other blocks, as a change before it "
                "decides whether they begin anew in each pass. Put that back to resume"
            )
        return super().accept_change(change, rules)

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if edit.shifts:
            self.check_no_handover(edit.text, saved, rules)
        super().accept_edit(edit, saved, rules)

    def check_no_handover(self, text: str, saved: SavedStage, rules: RestoreRules) -> None:
        if _pending(_handovers(saved), saved.inputs[0].position):
            raise MismatchError(
                f"{text}. {rules.name(self.node.recipe).capitalize()} cannot accept that until it "
                "has passed the places at which the ranks of the earlier world size stood. Put it "
                "back to resume, and make the change at a later checkpoint"
            )

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        index, count = recipe.plan.shard or (0, 1)
        if recipe.inputs[0].shards or ranks[0].settings["count"] == count:
            return None
        shards = one_per_shard(ranks, "index", "count")
        if len(set(map(_stages_before, shards))) > 1:
            raise MismatchError(
                f"{rules.name(recipe)} was saved with ranks that differ before the shard. "
                f"Resume with count={len(shards)}"
            )
        behind = min(shards, key=lambda saved: saved.inputs[0].position)
        handovers = [*_handovers(behind), [saved.inputs[0].position for saved in shards]]
        return behind._replace(
            settings=behind.settings | {"index": index, "count": count},
            position=max(saved.position for saved in shards),
            state=(behind.state or {}) | {"handovers": handovers},
        )


def _handovers(saved: SavedStage) -> list[Handover]:
    return list((saved.state or {}).get("handovers", ()))


def _pending(handovers: list[Handover], position: int) -> list[Handover]:
    return [positions for positions in handovers if max(positions) > position]


def _stages_before(shard: SavedStage) -> str:
    """Describe a shard's blocks, and the stages before it up to one that opens or drops inputs."""
    found, stage = [shard.settings.get("block")], shard
    while len(stage.inputs) == 1 and not (stage.role.opens_pipelines or stage.role.mixes):
        (stage,) = stage.inputs
        found.append((stage.kind, stage.settings))
    return repr(found)


class _BlockShardRole(ShardRole, kinds=["shard"]):
    setting = "block"
    has_blocks = True
