"""Tuples of one element from each pipeline."""

from ..engine import Plan, Recipe, RestoreRules, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, between
from .tracers import ZipTracer
from .zip_checks import check_orders, check_views


class Zip(Stage):
    tracer = ZipTracer
    has_shifted = False  # After a change to the files, positions do not say how much is left.

    @classmethod
    def plan(cls, upstream: list[Recipe]) -> Plan:
        check_orders(upstream)
        check_views(upstream)
        lengths = [recipe.length for recipe in upstream]
        length = None if None in lengths else min(lengths)
        endless, indexed = all(r.endless for r in upstream), all(r.indexed for r in upstream)
        return Plan("zip", length=length, endless=endless, indexed=indexed, ignores_values=True)

    def within_length(self, n: int) -> int:
        """Limit `n` so that nothing beyond the shortest input is computed, where that is known."""
        for node in self.upstream:
            if node.recipe.length is not None and not self.has_shifted:
                n = min(n, node.recipe.length - node.position)
        return max(n, 0)

    def read(self, n: int) -> Block:
        blocks, n = [], self.within_length(n)
        for node in self.upstream:
            blocks.append(node.read(n))
            n = len(blocks[-1])
        return list(zip(*blocks, strict=False))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        blocks, n = [], self.within_length(n)
        for node in self.upstream:
            block, n = node.read_selected(n, between(offsets, 0, n))
            blocks.append(block)
        return list(zip(*blocks, strict=False)), n

    def read_at(self, positions: Positions) -> Block:
        return list(zip(*(node.read_at(positions) for node in self.upstream), strict=True))

    def save(self) -> bool | None:
        return self.has_shifted or None

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        known = len(rules.report.shifts)
        super().restore_from(saved, rules)
        self.has_shifted = bool(saved.state) or len(rules.report.shifts) > known
