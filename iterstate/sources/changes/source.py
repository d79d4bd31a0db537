"""The base of the sources that read files, and the stage that reads them in an older order."""

from typing import Any, ClassVar

import numpy as np

from ...engine import Context, Node, Recipe, RestoreRules, SavedStage, Stage
from ...engine.blocks import Block, Positions
from ...engine.history import BLANK, HISTORY, Hole
from ...engine.stage import IndexedSource
from ...engine.tracers import Selected, Tracer
from ..files.file_set import FileSet
from ..tracers import FileTracer
from .change import FileChange, find_change
from .layout import Layout, eras_from, history_key


class FileSource(Stage):
    """A source whose plan has an inventory. It writes `restore_place`, not `restore_from`."""

    tracer: ClassVar[type[Tracer] | None] = FileTracer

    @classmethod
    def for_pass(cls, recipe: Recipe, context: Context) -> Recipe:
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

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        if change := find_change(self.node, self, saved, rules):
            self.follow_paths(change, saved, rules)
            self.go_on(change, saved, rules)
            change.record(rules)
        else:
            self.restore_place(saved, rules)

    def saved_folder(self, state: Any) -> str | None:
        """Return the common folder of the files, if the state has it."""
        return None

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        """Return the state's results of `File.sample`, by the name or the index of the file."""
        return {}

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Compare the data and restore, where `find_change` has left that to the source."""
        raise NotImplementedError

    def go_on(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        """Restore after files were added or removed."""
        self.node.position = change.new_position(saved.position, self.node.context.passes)

    def follow_paths(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        """Tell the stages downstream what became of the paths that they hold."""


class _Order:
    """A layout, made ready for looking up positions."""

    def __init__(self, layout: Layout, inventory: FileSet) -> None:
        self.files, self.starts = layout.files, np.append(0, np.cumsum(layout.counts))
        self.holes = set((-1 - self.files[self.files < 0]).tolist())
        # What to add to a position in each file to get that in the present order.
        counts = inventory.counts
        self.shifts = (np.cumsum(counts) - counts)[np.maximum(self.files, 0)] - self.starts[:-1]
        if inventory.starts is None:  # A reader that is not indexed goes through a list of its own.
            self.file_set = FileSet(inventory.listing.only(self.files.tolist()))


def _decoded(inventory: FileSet, encoded: bytes) -> _Order:
    known, key = inventory.listing.older_orders, (inventory.key, encoded)
    if key not in known:
        known[key] = _Order(Layout.decode(encoded, inventory.counts), inventory)
    return known[key]  # type: ignore[no-any-return]


class OlderOrder(IndexedSource):
    """Runs in place of an indexed source, in the passes that keep an older order of its files."""

    tracer = Selected
    takes_lazy_blocks = True

    def __init__(self, _: None, recipe: Recipe, order: _Order) -> None:
        self.order, context = order, self.node.context
        self.finds_holes = context.finds_holes
        self.source: Node = self.node.build(recipe, context._replace(history={}, finds_holes=False))
        self.state = self.source.stage.save()  # It stays at its start, and is read by position.

    def read_at(self, positions: Positions) -> Block:
        order = self.order
        entries = np.searchsorted(order.starts, positions, side="right") - 1
        files, positions = order.files[entries], positions + order.shifts[entries]
        wanted = positions[files >= 0]
        if self.finds_holes or not len(wanted):
            block: Block = [BLANK] * len(wanted)
        else:
            block = self.source.read_at(wanted)
        if len(wanted) == len(files):
            return block
        elements = iter(block)
        return [next(elements) if file >= 0 else Hole(-1 - file) for file in files.tolist()]

    def save(self) -> Any:
        return self.state

    def accept_change(self, change: Any, rules: RestoreRules) -> bool:
        return self.source.stage.accept_change(change, rules)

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
