"""What runs in a pass that keeps an older order of a source's files."""

from typing import Any

import numpy as np

from ...engine import Context, Node, Recipe, RestoreRules, SavedStage
from ...engine.blocks import Block, Positions
from ...engine.edges import ROW_GROUP, Blocks, BlockSize
from ...engine.history import HISTORY
from ...engine.recipe import ENDLESS, make_recipe
from ...engine.stage import IndexedSource
from ...errors import MismatchError
from ..files.file_set import FileSet
from ..files.identity import joined_sizes
from .change import find_change
from .eras import Layout, eras_from, history_key
from .holes import BLANK, Blanks, Hole, stage_for_holes


def recipe_for_pass(recipe: Recipe, inputs: dict[Any, Recipe], context: Context) -> Recipe:
    """Return what runs in place of `recipe`, given what runs in place of its inputs."""
    if recipe.plan.inventory and recipe.holes is None:
        recipe = _older_source(recipe, context)
    elif any(one.holes is not None for one in inputs.values()):
        recipe = _downstream(recipe, inputs, context)
    return recipe._replace(stage=Blanks) if context.finds_holes and not recipe.holes else recipe


def _older_source(recipe: Recipe, context: Context) -> Recipe:
    inventory = recipe.plan.inventory
    key = "" if context.opened_as else history_key(inventory, context)
    if not (eras := eras_from(context.history.get(key, ()), context.passes)):
        return recipe
    orders = [_decoded(inventory, encoded) for _, encoded in eras]
    if inventory.starts is None:
        older = recipe._replace(args=(orders[0].file_set, *recipe.args[1:]))
    else:
        older = recipe._replace(stage=OlderOrder, args=(recipe, orders[0]), kwargs={})
        older = older._replace(length=int(orders[0].starts[-1]))
    holes = frozenset[int]().union(*(order.holes for order in orders))
    return older._replace(data={**recipe.data, HISTORY: key}, holes=holes)


def _downstream(recipe: Recipe, inputs: dict[Any, Recipe], context: Context) -> Recipe:
    """Return `recipe` with the length and the holes that follow from its inputs in this pass."""
    holes = frozenset[int]().union(*(one.holes or () for one in inputs.values()))
    if holes and not (recipe.plan.passes_holes or recipe.plan.speed_only):
        raise MismatchError(
            f"files were removed, and {recipe.label}, stands between them and a full shuffle, or "
            "shards that stood at different places. It would shift the other elements. Put the "
            "files or the stages back to resume. Then make the change where a new epoch begins, or "
            'pass over their records with on_error="skip" or a filter after the shard'
        )
    length = recipe.length if recipe.length == ENDLESS else None
    if recipe.planned_with:
        stage, args, kwargs = recipe.planned_with
        upstream = [*inputs.values()] if type(recipe.upstream) is list else inputs.get(None, inputs)
        length = make_recipe(stage, upstream, *args, **kwargs).length
    elif recipe.keeps_order:
        length = inputs[None].length
    passed_on = frozenset(stop for stop in holes if stop < context.samplers)
    meets_holes = context.samplers in holes if recipe.role.is_sampler else passed_on
    stage = stage_for_holes(recipe.stage) if meets_holes else recipe.stage
    return recipe._replace(stage=stage, length=length, holes=passed_on)


class _Order:
    """A layout, made ready for looking up positions."""

    def __init__(self, layout: Layout, inventory: FileSet) -> None:
        self.files, self.starts = layout.files, np.append(0, np.cumsum(layout.counts))
        self.holes = set((-1 - self.files[self.files < 0]).tolist())
        # What to add to a position in each file to get that in the present order.
        counts = inventory.counts
        self.shifts = (np.cumsum(counts) - counts)[np.maximum(self.files, 0)] - self.starts[:-1]
        if (sizes := inventory.block_sizes) is not None:
            removed = iter(layout.removed_blocks)
            parts = [sizes[file] if file >= 0 else next(removed) for file in self.files.tolist()]
            self.row_groups = Blocks.from_sizes(joined_sizes(parts))
        if inventory.starts is None:  # A reader that is not indexed goes through a list of its own.
            self.file_set = FileSet(inventory.listing.only(self.files.tolist()))


def _decoded(inventory: FileSet, encoded: bytes) -> _Order:
    known, key = inventory.listing.older_orders, (inventory.key, encoded)
    if key not in known:
        known[key] = _Order(Layout.decode(encoded, inventory.counts), inventory)
    return known[key]  # type: ignore[no-any-return]


class OlderOrder(IndexedSource):
    """Runs in place of an indexed source, in the passes that keep an older order of its files."""

    takes_lazy_blocks = True

    def __init__(self, _: None, recipe: Recipe, order: _Order) -> None:
        self.order, context = order, self.node.context
        self.finds_holes = context.finds_holes
        self.source: Node = self.node.build(recipe, context._replace(history={}, finds_holes=False))
        self.state = self.source.stage.save()  # It stays at its start, and is read by position.

    def locate(self, positions: Positions) -> tuple[Positions, Positions]:
        """Return each position's entry of `Layout.files`, and its position in the present order."""
        order = self.order
        entries = np.searchsorted(order.starts, positions, side="right") - 1
        return order.files[entries], positions + order.shifts[entries]

    def expect(self, positions: Positions) -> None:
        if not self.finds_holes:
            files, positions = self.locate(positions)
            self.source.expect(positions[files >= 0])

    def read_at(self, positions: Positions) -> Block:
        files, positions = self.locate(positions)
        wanted = positions[files >= 0]
        if self.finds_holes or not len(wanted):
            block: Block = [BLANK] * len(wanted)
        else:
            block = self.source.read_at(wanted)
        if len(wanted) == len(files):
            return block
        elements = iter(block)
        return [next(elements) if file >= 0 else Hole(-1 - file) for file in files.tolist()]

    def blocks(self, block: BlockSize) -> Blocks:
        return self.order.row_groups if block == ROW_GROUP else super().blocks(block)

    def save(self) -> Any:
        return self.state

    def accept_change(self, change: Any, rules: RestoreRules) -> bool:
        return bool(self.source.stage.accept_change(change, rules))

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        source: Any = self.source.stage
        if change := find_change(self.node, source, saved, rules):
            source.follow_paths(change, saved, rules)
            self.node.position = change.new_position(saved.position, self.node.context.passes)
            change.record(rules)
        else:
            source.restore_place(saved._replace(position=0), rules)

    def close(self) -> None:
        self.source.close()
