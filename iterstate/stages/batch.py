"""Consecutive elements, stacked."""

from typing import Any

from .. import args
from ..engine import Change, Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets, grouped
from ..engine.recipe import ENDLESS
from ..errors import MismatchError
from .collate import Collator, collate_options


class Batch(Stage):
    takes_lazy_blocks = True

    def __init__(self, upstream: Node, size: int, drop_remainder: bool) -> None:
        self.upstream, self.collator = upstream, Collator(self.node)
        self.size, self.drop_remainder = size, drop_remainder

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n:
            block = self.upstream.read(self.size)
            if self.upstream.ended and (self.drop_remainder or not block):
                break
            try:
                out.append(self.collator.collate(block))
            except Exception as error:
                raise self.node.annotate(error, self.node.position + len(out))
        return out

    @classmethod
    def plan(cls, upstream: Recipe, size: int, drop_remainder: Any, pad: Any, collate: Any) -> Plan:
        size, length = args.whole("size", size, 1), upstream.length
        if collate is not None and pad is not None:
            raise ValueError("pad has no effect with your own collate. Give one of them")
        if length not in (None, ENDLESS):
            length = _count_batches(length, size, drop_remainder)
        settings = {"size": size, "drop_remainder": bool(drop_remainder)}
        options = collate_options(pad, collate)
        plan = Plan("batch", settings, options, arguments=(size, drop_remainder), length=length)
        plan = plan._replace(allows_resizing=True, allows_resharding=True)
        return plan._replace(optional=True, ignores_values=True)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        size, node = self.size, self.node
        block, count = self.upstream.read_selected(n * size, grouped(offsets, size))
        passed = _count_batches(count, size, self.drop_remainder)
        parts = [(i, block[k * size : (k + 1) * size]) for k, i in enumerate(offsets) if i < passed]
        return [node.call(node.position + i, self.collator.collate, b) for i, b in parts], passed

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name == "size" and not rules.resizing_is_safe:
            effects = {"shifts": True, "reshapes": True, "effect_on_held": "will keep the old size"}
            rules.accept_edit(self.node.recipe, change, **effects)
        return change.name == "size"

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if edit.other_keys and edit.held and self.collator.function is None:
            raise MismatchError(
                f"{edit.text}. The elements that are held after it have the old keys or types, "
                f"so {rules.name(self.node.recipe)} could not stack them with new ones. Add a map "
                "before the stage that holds them, and let it give the old ones"
            )
        if edit.reshapes and edit.held and not self.node.recipe.plan.options:
            raise MismatchError(
                f"{edit.text}. The elements that are held after it have the old shape, so "
                f"{rules.name(self.node.recipe)} could not stack them with new ones. Put it back "
                "to resume, or give that batch a pad or a collate"
            )

    def data_fingerprint(self) -> Any:
        return self.collator.fingerprint


def _count_batches(elements: int, size: int, drop_remainder: bool) -> int:
    return elements // size if drop_remainder else -(-elements // size)


class _BatchRole(Role, kinds=["batch"]):
    keeps_all = gives_batches = True
