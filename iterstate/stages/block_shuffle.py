"""A shuffle of blocks, and then of the elements in each window of blocks.

The arithmetic is frozen. The blocks follow one `Permutation`. So do the elements of each large
window, while those of a small one are sorted by a hash of their position.
"""

import functools
from collections import deque
from typing import Any

import numpy as np

from .. import args
from ..engine import Context, Node, Plan, Recipe, RestoreRules, SavedStage
from ..engine.blocks import Positions
from ..engine.draws import Key, Permutation, make_key, words
from ..engine.edges import ROW_GROUP, Blocks, BlockSize
from ..errors import MismatchError
from .block_checks import can_read_at, checked_block
from .shuffle import Shuffle, ShuffleRole

_SMALL_BITS = 12
_SMALL = 1 << _SMALL_BITS  # The most elements of a window that is sorted.
_SORTED_AT_ONCE = 256  # Windows.
_STEP = 1 << 14  # So many positions are permuted at once, as they fit into the CPU's cache.
_MAX_TABLED_BLOCKS, _CELL_BITS = 1 << 16, 10
_MIXED = np.iinfo(np.int64).min
_MAX_KEPT_WINDOWS = 4  # The one that is read, and those that are announced to the source.
_LEAST_GROUP, _MAX_ANNOUNCED = 1024, 256


class BlockShuffle(Shuffle):
    """A full shuffle with another order. It holds no elements, as the source holds their bytes."""

    def __init__(
        self, upstream: Node, seed: int, reshuffle: bool, block: BlockSize, window: int
    ) -> None:
        if not (recipe := self.node.recipe).indexed:  # After a shard, it may differ by epoch.
            self.node.recipe = recipe._replace(length=upstream.blocks(block).length)
        super().__init__(upstream, seed, reshuffle)
        self.block, self.blocks_per_window = block, window
        # The parts of the order that were announced, by their start, so that each is made once.
        self.announced: deque[tuple[int, Positions]] = deque(maxlen=_MAX_ANNOUNCED)

    @functools.cached_property
    def order(self) -> "BlockOrder":
        key = self.node.random_key(self.seed, per_epoch=self.reshuffle)
        return BlockOrder(key, self.upstream.blocks(self.block), self.blocks_per_window)

    def permuted(self, positions: Positions) -> Positions:
        return self.order[positions]

    def expect(self, positions: Positions) -> None:
        self.upstream.expect(permuted := self.permuted(positions))
        is_read_in_order = vars(self).get("forecast")  # It is made at the first such read.
        if is_read_in_order and np.all(np.diff(positions) == 1):
            self.announced.append((int(positions[0]), permuted))

    def move_window(self, start: int, stop: int) -> None:
        announced, stop = self.announced, min(stop, self.length)
        while announced and announced[0][0] + len(announced[0][1]) <= start:
            announced.popleft()
        if (
            announced
            and announced[0][0] <= start
            and stop <= announced[0][0] + len(announced[0][1])
        ):
            self.start, self.window = announced[0]
            self.stop = self.start + len(self.window)
        elif announced or self.node.context.dealt:  # What follows is made already, or is not ours.
            end = stop if announced else min(self.group_end(start, 1), start + _STEP)
            self.start, self.stop = start, max(stop, end)
            self.window = self.permuted(np.arange(start, self.stop))
        else:
            super().move_window(start, stop)

    def group_end(self, start: int, size: int) -> int:
        """Return the end of a window, or of several if they are tiny."""
        order, reach = self.order, min(start + min(size, _LEAST_GROUP), self.length)
        return int(order.starts(max(order.windows(start) + 1, order.windows(reach))))

    def blocks(self, block: BlockSize) -> Blocks:
        return self.order.output if block == self.node.recipe.plan.block else super().blocks(block)

    @classmethod
    def plan(
        cls, upstream: Recipe, seed: int, reshuffle: bool | None, block: Any = 1, window: int = 1
    ) -> Plan:
        block, window = checked_block(upstream, block), args.whole("window", window, 1)
        if upstream.indexed or upstream.endless or not can_read_at(upstream, block):
            cls.check_input(upstream, "block shuffle")
        plan = cls.plan_order(seed, reshuffle, block=block, window=window)
        return plan._replace(block=block if window == 1 else None)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(aligned=True, dealt=None)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        recipe = self.node.recipe
        outcome = self.upstream.load(saved.inputs[0], rules.upstream_of(recipe))
        # Files that were added or removed are no warning, as the pass keeps its old files.
        may_have_moved = self.block == ROW_GROUP or not recipe.indexed
        is_other = outcome.shifted_sources or (outcome.warnings and may_have_moved)
        if saved.position and (is_other or saved.role.order_length != self.length):
            cause = outcome.warnings[0] if outcome.warnings else "the data has changed"
            raise MismatchError(
                f"{cause}. {rules.name(recipe).capitalize()} was part of the way through its "
                "blocks, so the rest of its order would be lost. Put the data back to resume. "
                "Whole files can be added or removed at any time, so give a changed file a new name"
            )


class BlockOrder:
    """Gives the input's position for each position of the output.

    Attributes:
        output: The blocks after they were permuted, and before their elements are.
    """

    def __init__(self, key: Key, blocks: Blocks, window: int) -> None:
        self.key, self.input, self.window = key, blocks, max(1, min(window, blocks.count))
        self.of_blocks = Permutation(make_key(key, "blocks"), blocks.count)
        self.output, self.small_key = blocks.permuted(self.of_blocks), make_key(key, "elements")
        self.large: dict[int, _LargeWindow] = {}

    def windows(self, positions: Any) -> Any:
        return self.output.numbers(positions) // self.window

    def starts(self, windows: Any) -> Any:
        numbers = np.minimum(windows * self.window, self.output.count)
        return self.output.starts(int(numbers) if isinstance(windows, int) else numbers)

    def in_input(self, positions: Positions) -> Positions:
        """Undo the permutation of the blocks alone."""
        numbers = self.output.numbers(positions)
        shifts = self.input.starts(self.of_blocks[numbers]) - self.output.starts(numbers)
        return np.asarray(positions + shifts)

    def __getitem__(self, positions: Positions) -> Positions:
        if len(positions) <= _STEP:
            return self.look_up(positions) if len(positions) else positions
        parts = (positions[at : at + _STEP] for at in range(0, len(positions), _STEP))
        return np.concatenate(list(map(self.look_up, parts)))

    def look_up(self, positions: Positions) -> Positions:
        first, last = (self.windows(int(end)) for end in (positions.min(), positions.max()))
        if first == last and self.starts(first + 1) - self.starts(first) > _SMALL:
            return self.large_window(first)[positions]
        windows = self.windows(positions)
        if last - first < _SORTED_AT_ONCE:
            present = np.flatnonzero(np.bincount(windows - first)) + first
        else:
            present = np.unique(windows)
        is_small = self.starts(present + 1) - self.starts(present) <= _SMALL
        out, small = np.empty_like(positions), present[is_small]
        for window in present[~is_small].tolist():
            inside = windows == window
            out[inside] = self.large_window(window)[positions[inside]]
        for some in (
            small[at : at + _SORTED_AT_ONCE] for at in range(0, len(small), _SORTED_AT_ONCE)
        ):
            inside = slice(None) if len(some) == len(present) else np.isin(windows, some)
            out[inside] = self.in_small(some, some.searchsorted(windows[inside]), positions[inside])
        return out

    def in_small(self, windows: Positions, which: Positions, positions: Positions) -> Positions:
        """Sort all `windows` at once. `which` says in which of them each position lies."""
        starts = self.starts(windows)
        sizes = self.starts(windows + 1) - starts
        firsts, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(windows)), sizes)
        offsets = np.arange(len(owners)) - firsts[owners]
        hashes = (words(self.small_key, offsets + starts[owners]) >> np.uint64(24)).view(np.int64)
        keys = np.sort((owners << 40 | hashes) << _SMALL_BITS | offsets)
        own_starts = starts[which]
        return self.in_input(
            own_starts + (keys[firsts[which] + positions - own_starts] & _SMALL - 1)
        )

    def large_window(self, number: int) -> "_LargeWindow":
        if number not in self.large:
            if len(self.large) >= _MAX_KEPT_WINDOWS:
                del self.large[next(iter(self.large))]
            self.large[number] = _LargeWindow(self, number)
        return self.large[number]


class _LargeWindow:
    """The order of one window, which takes about as much memory as the root of its size.

    A search for each element's block would cost more than its permutation. So the window is cut
    into cells, and a table has the way to the input for each cell that lies in a single block.
    """

    def __init__(self, order: BlockOrder, number: int) -> None:
        self.start, first = order.starts(number), number * order.window
        size = order.starts(number + 1) - self.start
        self.permutation = Permutation(make_key(order.key, "window", number), size)
        self.in_input = order.in_input if order.window > _MAX_TABLED_BLOCKS else None
        if not self.in_input:
            numbers = np.arange(first, min(first + order.window, order.output.count))
            self.edges = order.output.starts(numbers) - self.start
            self.shifts = order.input.starts(order.of_blocks[numbers]) - self.edges
            self.bits = size.bit_length() - _CELL_BITS
            cells = np.arange(0, size, 1 << self.bits)
            low, high = self.block_of(cells), self.block_of(cells + (1 << self.bits) - 1)
            self.table = np.where(low == high, self.shifts[low], _MIXED)

    def block_of(self, offsets: Positions) -> Positions:
        return np.asarray(self.edges.searchsorted(offsets, side="right") - 1)

    def __getitem__(self, positions: Positions) -> Positions:
        offsets = self.permutation[positions - self.start]
        if self.in_input:
            return self.in_input(offsets + self.start)
        shifts = self.table.take(offsets >> self.bits)
        mixed = np.flatnonzero(shifts == _MIXED)
        shifts[mixed] = self.shifts[self.block_of(offsets[mixed])]
        return np.asarray(offsets + shifts)


class _BlockShuffleRole(ShuffleRole, kinds=["shuffle"]):
    setting = "block"
    has_blocks = True
