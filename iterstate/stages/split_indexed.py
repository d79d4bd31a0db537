"""A part of a split without a key: an exact share of the positions, in the input's order."""

import functools
from typing import Any

import numpy as np

from .. import args
from ..engine import Change, Context, Node, Plan, Recipe, RestoreRules, Role, SavedStage
from ..engine.blocks import Block, Positions
from ..engine.edges import ROW_GROUP, Blocks, BlockSize
from ..engine.node import running
from ..engine.recipe import ENDLESS
from ..engine.restore.matching import changes
from ..engine.stage import IndexedSource
from ..errors import ChangedFileError, MismatchError
from . import indexing
from .split import MOVES, Fractions, edges_of, leaking, number_of, refusal
from .split_order import PartOrder


class IndexedSplit(IndexedSource):
    """The upstream stays at its start, and is only read by position."""

    takes_lazy_blocks = True

    def __init__(self, upstream: Node, seed: int, edges: list[int], number: int) -> None:
        self.upstream: Node = upstream
        self.order = PartOrder(seed, edges, number)

    def read_at(self, positions: Positions) -> Block:
        return self.upstream.read_at(self.order[positions])

    def expect(self, positions: Positions) -> None:
        self.upstream.expect(self.order[positions])

    def blocks(self, block: BlockSize) -> Blocks:
        return self.row_groups if block == ROW_GROUP else super().blocks(block)

    @functools.cached_property
    def row_groups(self) -> Blocks:
        """What the part has of each row group, without those of which it has nothing."""
        groups = self.upstream.blocks(ROW_GROUP)
        sizes = np.diff(self.order.count_before(groups.starts(np.arange(groups.count + 1))))
        return Blocks.from_sizes(sizes[sizes > 0])

    @classmethod
    def plan(cls, upstream: Recipe, fractions: Fractions, part: Any, seed: int) -> Plan:
        seed, number = args.whole("seed", seed, None), number_of(fractions, part)
        _check_input(upstream)
        edges = edges_of(fractions, upstream.length)
        settings = {"fractions": fractions, "part": part, "seed": seed, "_length": upstream.length}
        return Plan(
            "split",
            settings,
            arguments=(seed, edges, number),
            length=edges[number + 1] - edges[number],
            indexed=True,
            block=ROW_GROUP if upstream.edge_source(ROW_GROUP) else None,
            ignores_values=True,
        )

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        if any(one.role.shuffles for one in recipe.walk()):  # All have to split the same order.
            context = context._replace(lane=(), opened_as=(0,) if context.opened_as else ())
        return context._replace(aligned=True, dealt=None)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name == "_length" and change.saved is not None:
            found = f"There were {change.saved} elements, and now there are {change.present}"
            raise leaking(MismatchError(self.describe_other_data(found, rules)))
        raise refusal(self.node.recipe, change, rules)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        try:
            super().restore_from(saved, rules._replace(allow=rules.allow - {"data"}))
        except MismatchError as error:
            if error.allowance != "data" and not isinstance(error, ChangedFileError):
                raise
            found = error.finding if error.allowance else error.args[0].partition(". Put ")[0]
            raise leaking(type(error)(self.describe_other_data(found, rules))) from None

    def describe_other_data(self, found: str, rules: RestoreRules) -> str:
        return (
            f"{rules.name(self.node.recipe)} goes by position, and its data has changed: "
            f"{found[0].lower()}{found[1:]}. {MOVES}. Put the data back to resume. For data that "
            "changes, split with key= from the start of a run"
        )


def _check_input(upstream: Recipe) -> None:
    """Raise unless each record has one position, which is the same in all epochs and ranks."""
    for one in upstream.walk():
        if problem := _problem(one):
            raise ValueError(
                f"a split without a key goes by position, but {one.label}, {problem}, or give "
                "key=, a function that returns an id of each element"
            )
    if upstream.length >= 2**63:
        raise ValueError(f"a split takes fewer than 2**63 elements: {upstream.length}")


def _problem(stage: Recipe) -> str:
    """Say what is wrong with a stage before the split, and how to mend that."""
    role, leaks = stage.role, "so the parts would overlap. Split before that stage"
    if not stage.indexed:
        return f"is not indexed, so {indexing.advice(stage, 'split')}"
    if stage.length == ENDLESS or role.pass_count > 1:
        return f"brings each element several times, {leaks}"
    if stage.plan.varies_by_epoch and not role.augments:
        return f"has other elements at its positions in each epoch, {leaks}"
    if stage.plan.shard:
        return f"has other elements at its positions for each number of ranks, {leaks}"
    if role.shuffles and any(one.role.augments for one in stage.walk()):
        return f"has another order without the augmentation before it, {leaks}"
    if role.concatenates and len({id(_before_maps(x)) for x in stage.inputs}) < len(stage.inputs):
        return f"has the same input twice, {leaks}"
    return ""


def _before_maps(stage: Recipe) -> Recipe:
    while stage.role.transforms:
        stage = stage.inputs[0]
    return stage


class _IndexedSplitRole(Role, kinds=["split"]):
    is_stateless = splits = True

    def check_restart(self, recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> None:
        if "_length" not in saved.settings:
            raise refusal(recipe, changes(saved.settings, recipe.settings)[0], rules)
        history = rules.past.history if rules.past else {}
        with running(recipe, Context.at_start(rules.epoch, history=history)) as node:
            node.load(saved, rules._replace(outcome=rules.outcome.part()))
