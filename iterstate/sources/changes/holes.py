"""The placeholders for removed elements, and the stages that have to deal with them.

A sampler, which is a shard or a full shuffle, picks elements by position. So in a pass that has
begun, the elements of a removed file leave holes, and all others keep their positions. A hole goes
as far as the last sampler that needs it, which passes over it.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ...engine import Node, RestoreRules, SavedStage, Stage
from ...engine.blocks import Block, LazyBlock, Offsets, Positions, as_positions, between
from ...errors import MismatchError
from ...stages.block_shard import BlockShard
from ...stages.block_shuffle import BlockShuffle
from ...stages.map import Map
from ...stages.parallel_map import ParallelMap
from ...stages.shard import FilledShard, Shard, fresh_fill
from ...stages.shuffle import Shuffle
from ...stages.to_device import ToDevice


class Hole:
    """It ends at the sampler whose `Context.samplers` equals `stop`."""

    def __init__(self, stop: int) -> None:
        self.stop = stop


BLANK = Hole(-1)  # Under `Context.finds_holes`, it stands for any element that is not removed.


class Blanks(Stage):
    """Under `Context.finds_holes`, it runs in place of a stage that has no holes to find."""

    def __init__(self, upstream: Any, /, *_: Any, **__: Any) -> None:
        self.upstream = upstream

    def read_at(self, positions: Positions) -> Block:
        return [BLANK] * len(positions)


class _Sampler(Stage):
    def ends_here(self, element: Any) -> bool:
        return type(element) is Hole and element.stop == self.node.context.samplers

    def read_at(self, positions: Positions) -> NoReturn:
        raise MismatchError(
            f"files were removed, and a stage after {self.node.recipe.label}, reads by "
            "position, so it cannot go on without them. Put the files back and restore"
        )


class _Shuffle(_Sampler, Shuffle):
    """A second upstream, which computes no element, tells it where the holes are."""

    def __init__(self, upstream: Node, *settings: Any) -> None:
        super().__init__(upstream, *settings)
        context = upstream.context._replace(finds_holes=True)
        self.probe = self.node.build(self.node.recipe.inputs[0], context)
        self.block_size = self.holes_passed = 0
        self.kept = self.window  # The places in the window that are not holes.

    def read(self, n: int) -> Block:
        return self.read_selected(n, range(n))[0]

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        if offsets and self.forecast:
            self.forecast.update(self.node.position + self.holes_passed + offsets[0])
        positions = self.pass_holes(n)
        wanted = positions[as_positions(between(offsets, 0, len(positions)))]
        return self.upstream.read_at(wanted) if len(wanted) else [], len(positions)

    def pass_holes(self, n: int) -> Positions:
        """Move past `n` elements that are not holes, and return their positions in the upstream."""
        start = self.node.position + self.holes_passed
        at, missing, parts = start, n, [np.empty(0, np.int64)]
        while missing and at < self.length:
            if not self.start <= at < self.stop:
                self.move_window(at, at + 1)
                found = self.probe.read_at(self.window)
                self.kept = np.flatnonzero([not self.ends_here(element) for element in found])
            places = self.kept[np.searchsorted(self.kept, at - self.start) :][:missing]
            parts.append(self.window[places])
            missing -= len(places)
            at = self.stop if missing else self.start + int(places[-1]) + 1
        self.holes_passed += at - start - (n - missing)
        return np.concatenate(parts)

    def save(self) -> Any:
        if self.holes_passed:
            return {"spans": self.span_ends, "holes": self.holes_passed}
        return self.span_ends

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules)
        if saved.position and isinstance(saved.state, dict):
            self.holes_passed = saved.state["holes"]

    def close(self) -> None:
        self.probe.close()


class _BlockShuffle(_Shuffle, BlockShuffle):
    pass


class _Shard(_Sampler, Shard):
    def read(self, n: int) -> Block:
        out: list[Any] = []
        while (wanted := n - len(out)) and not self.upstream.ended:
            block, _ = self.deal(wanted, range(wanted))
            if type(block) is LazyBlock and not out:  # Such a block has no holes.
                return block
            out += self.without_holes(block)
        return out

    def without_holes(self, block: Block) -> Block:
        return [element for element in block if not self.ends_here(element)]

    def read_selected(self, n: int, offsets: Offsets) -> None:
        return None


class _BlockShard(_Shard, BlockShard):
    pass


class _FilledShard(_Shard, FilledShard):
    def without_holes(self, block: Block) -> Block:
        return [fresh_fill(self.fill) if self.ends_here(x) else x for x in block]


class _Map(Map):
    """Gives a hole for a hole, and never shows one to the user's function."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        fn = partial(_on_list if self.job.batch_size else _on_one, self.job.fn)
        self.job = dataclasses.replace(self.job, fn=fn)


class _ParallelMap(_Map, ParallelMap):
    pass


class _ToDevice(ToDevice):
    def __init__(self, upstream: Node, move: Callable[[Any], Any]) -> None:
        super().__init__(upstream, partial(_on_one, move))


def stage_for_holes(stage: type) -> type:
    """Return the class that runs in place of `stage` where holes come to it."""
    samplers = _Shuffle, _BlockShuffle, _Shard, _BlockShard, _FilledShard
    variants = *samplers, _Map, _ParallelMap, _ToDevice
    return next((variant for variant in variants if variant.__bases__[-1] is stage), stage)


def _on_one(fn: Callable[..., Any], element: Any, *rng: Any) -> Any:
    return element if type(element) is Hole else fn(element, *rng)


def _on_list(fn: Callable[..., Any], block: list[Any]) -> Any:
    elements = [element for element in block if type(element) is not Hole]
    if len(elements) == len(block):
        return fn(block)
    results = list(fn(elements)) if elements else []
    if len(results) != len(elements):
        return None  # The job reports that.
    remaining = iter(results)
    return [element if type(element) is Hole else next(remaining) for element in block]
