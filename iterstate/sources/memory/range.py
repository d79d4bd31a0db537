"""Python ints."""

from ... import args
from ...engine import Plan, RestoreRules, Role, SavedStage
from ...engine.blocks import Block, LazyBlock, Positions
from ...engine.stage import IndexedSource
from ..changes.places import check_slices

_AVAILABLE = 256


class Range(IndexedSource):
    @classmethod
    def plan(cls, _: None, start: int, stop: int | None, step: int) -> Plan:
        start, stop = (0, start) if stop is None else (start, stop)
        given = {"start": start, "stop": stop, "step": step}
        data = {name: args.whole(name, value, None) for name, value in given.items()}
        if not step:
            raise ValueError("step must not be 0")
        numbers = range(*data.values())
        length = max(0, -((numbers.start - numbers.stop) // numbers.step))  # len() ends at 2**63.
        return Plan("range", data=data, arguments=(numbers,), length=length, indexed=True)

    def __init__(self, _: None, numbers: range) -> None:
        self.numbers, self.length = numbers, self.node.recipe.length

    def read(self, n: int) -> Block:
        position = self.node.position
        if n == 1 and position < self.length:  # Slicing a range is slow.
            return [self.numbers[position]]
        return list(self.numbers[position : position + n])

    def read_at(self, positions: Positions) -> Block:
        start, step = self.numbers.start, self.numbers.step
        return [start + step * position for position in positions.tolist()]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules)
        if saved.data != self.node.recipe.data:
            start, step = saved.data["start"], saved.data["step"]
            has_its_start = (start, step) == (self.numbers.start, self.numbers.step)
            check_slices(self.node.recipe, saved, rules, lambda: has_its_start)

    def read_available(self) -> LazyBlock:
        return LazyBlock(self.read(_AVAILABLE), list, save_after=lambda _: (None,))


class _RangeRole(Role, kinds=["range"]):
    keeps_all = True
