"""Working out the file and record of an element that is skipped, for its log line.

It reads no data and calls no user's function. It follows a snapshot upstream, with the element's
`offset` from where each stage stands: -1 for the one that it gave last, and 0 for the next. Records
are numbered as in replay/tracers.py. Wherever there is any doubt, the answer is None.
"""

import contextlib
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from ..engine import Context, Node, Recipe, Snapshot, Stage
from ..engine.blocks import Block, Positions
from ..engine.draws import uniform
from ..engine.edges import ROW_GROUP, Blocks, BlockSize
from ..engine.history import NO_HISTORY
from ..engine.stage import IndexedSource
from ..errors import quoted
from .filter import Filter
from .interleave import inner_context

Place: TypeAlias = tuple[str, int | None]  # A file, and the number of a record in it if known.


def describe(context: Context, *views: tuple[Snapshot, int]) -> str:
    """Return the words for a log line, or "". Each view is a snapshot, and an offset from it."""
    found = (_locate(snapshot, context, offset) for snapshot, offset in views if snapshot)
    if not (place := next(filter(None, found), None)):
        return ""
    return f" ({quoted(place[0])}{'' if place[1] is None else f', record {place[1]}'})"


class BlockTrail:
    """Reads whole blocks from a node, and can tell where each element of the last one came from.

    Attributes:
        base: The nearest node before a run of maps and filters. Those filters note what they drop.
    """

    def __init__(self, node: Node) -> None:
        self.node = self.base = node
        self.filters: list[Filter] = []
        self.starts: dict[Filter, int] = {}  # Where each one's input stood before the last block.
        while not node.context.skipped_failures and not self.base.recipe.plan.reads_ahead:
            if isinstance(self.base.stage, Filter):
                self.filters.append(self.base.stage)
            elif not self.base.recipe.keeps_order:
                break
            self.base = self.base.inputs[0]

    def read(self, n: int) -> Block:
        self.before, self.start = self.base.snapshot(), self.base.position
        for stage in self.filters:
            stage.dropped, self.starts[stage] = [], stage.upstream.position
        return self.node.read(n)

    def describe(self, offset: int) -> str:
        for stage, start in self.starts.items():
            for position in stage.dropped or ():
                offset += position - start <= offset
        back = offset - (self.base.position - self.start)
        return describe(self.base.context, (self.before, offset), (self.base.snapshot(), back))


def can_locate(recipe: Recipe) -> bool:
    """Return whether a snapshot may tell the place of the element that was given last."""
    role = recipe.role
    if not recipe.inputs or role.opens_pipelines:
        return role.opens_pipelines or recipe.plan.inventory is not None
    if role.is_shard and not role.has_blocks and recipe.settings["count"] > 1:
        return can_locate(recipe.inputs[0]) and not tells_only_last(recipe.inputs[0])
    return _is_followed(recipe) and any(map(can_locate, recipe.inputs))


def tells_only_last(recipe: Recipe) -> bool:
    """Return whether offsets other than -1 are lost on the way, as in a filter."""
    if _loses_offsets(recipe):
        return True
    return not _reads_by_position(recipe) and any(map(tells_only_last, recipe.inputs))


def _is_followed(recipe: Recipe) -> bool:
    """Return whether each element of a stage is one of its inputs, or a function of one."""
    role = recipe.role
    if role.mixes:
        return "size" not in recipe.plan.options  # It has read ahead.
    is_plain = role.is_stateless and not (role.pairs_inputs or role.gives_batches or role.expands)
    return is_plain or recipe.keeps_order


def _reads_by_position(recipe: Recipe) -> bool:
    return issubclass(recipe.stage, IndexedSource)


def _loses_offsets(recipe: Recipe) -> bool:
    role = recipe.role
    skips = recipe.settings.get("on_error") == "skip" and not recipe.indexed
    takes_turns = role.mixes or role.opens_pipelines or (role.is_shard and role.has_blocks)
    return skips or takes_turns or role.selects_by_value


def _locate(snapshot: Snapshot, context: Context, offset: int) -> Place | None:
    if type(snapshot) is not tuple:  # It is that of a worker.
        return None
    recipe, position, state, *inputs = snapshot
    role, length = recipe.role, recipe.length
    drops = role.transforms and context.skipped_failures
    if offset != -1 and (_loses_offsets(recipe) or drops):
        return None
    if position + offset < 0 or (length is not None and position + offset >= length):
        return None
    if not inputs:
        return _in_source(recipe, position, state, offset)
    if role.opens_pipelines:
        return _in_interleave(snapshot, context)
    if not _is_followed(recipe):
        return None
    if _reads_by_position(recipe):
        return _by_position(recipe, context, position + offset, state)
    if role.mixes:
        return _in_mix(snapshot, context)
    if role.concatenates:
        return _in_concat(snapshot, context, offset)
    if role.repeats:
        return _in_repeat(snapshot, context, offset)
    if role.is_shard and not role.has_blocks:
        return _in_shard(snapshot, context, offset)
    if role.cuts and not role.selects_by_value:
        if role.skips_start:
            offset += 0 if position else max(0, recipe.settings["n"] - inputs[0][1])
        elif position + max(offset, -(offset == -1)) >= recipe.settings["n"]:
            return None  # A shard may have found this end in the middle of its round.
    return _locate(inputs[0], _input_context(recipe, context, None), offset)


def _input_context(recipe: Recipe, context: Context, key: Any) -> Context:
    return recipe.stage.input_context(recipe, context, key)  # type: ignore[no-any-return]


def _in_source(recipe: Recipe, position: int, state: Any, offset: int) -> Place | None:
    if not (files := recipe.plan.inventory) or recipe.holes is not None:
        return None
    if recipe.indexed:
        path, number = files.known_record_at(position + offset)
        return path, None if recipe.role.gives_paths else number
    return files.record_near(*recipe.stage.next_record(state), offset)  # type: ignore[no-any-return]


def _in_shard(snapshot: Snapshot, context: Context, offset: int) -> Place | None:
    """A shard passes whole rounds, unless its upstream ends in one."""
    recipe, position, _, upstream = snapshot
    if type(upstream) is not tuple:
        return None
    (index, count), length = recipe.plan.shard, upstream[0].length
    inner, start = _input_context(recipe, context, None), offset * count
    if offset >= 0:
        may_be_dropped = recipe.settings["drop_remainder"] and length is None
        if may_be_dropped and not _locate(upstream, inner, start + count - 1):
            return None
    elif upstream[1] != position * count:
        if context.history or (length is None and "fill" in recipe.settings):
            return None
        if length is not None and upstream[1] >= length:
            return None
    return _locate(upstream, inner, start + index)


def _in_concat(snapshot: Snapshot, context: Context, offset: int) -> Place | None:
    recipe, _, current, *inputs = snapshot
    for key, upstream in list(enumerate(inputs))[current:]:
        if type(upstream) is not tuple or upstream[0].holes is not None:
            return None
        if upstream[0].length is None or offset < (left := upstream[0].length - upstream[1]):
            return _locate(upstream, _input_context(recipe, context, key), offset)
        if context.history:  # Positions and lengths may no longer agree.
            return None
        offset -= left
    return None


def _in_repeat(snapshot: Snapshot, context: Context, offset: int) -> Place | None:
    recipe, _, state, upstream = snapshot
    number, inner = type(recipe.role)(recipe.settings, state).pass_number, recipe.inputs[0]
    is_regular = inner.indexed and type(upstream) is tuple and not context.history
    if is_regular and upstream[1] + offset >= inner.length:
        later, position = divmod(upstream[1] + offset, inner.length)
        return _by_position(inner, _input_context(recipe, context, number + later), position)
    return _locate(upstream, _input_context(recipe, context, number), offset)


def _in_mix(snapshot: Snapshot, context: Context) -> Place | None:
    """Repeat the last draw."""
    recipe, _, state, *inputs = snapshot
    settings, reached = recipe.settings, state.get("reached")
    weights = settings["schedule"][reached - 1][1] if reached else settings["weights"]
    live = [name for name, weight in weights.items() if weight and name not in state["ended"]]
    if not live or (settings["stop"] == "first" and any(map(weights.get, state["ended"]))):
        return None
    *edges, total = accumulate(weights[name] for name in live)
    alone = recipe._replace(stage=_StandIn, upstream=None, inputs=())
    with contextlib.closing(Node(alone, context._replace(history=NO_HISTORY))) as node:
        drawn = uniform(node.random_key(settings["seed"]), state["drawn"] - 1, state["drawn"])
    name = live[np.searchsorted(edges, drawn * total, side="right")[0]]
    return _locate(inputs[state["names"].index(name)], _input_context(recipe, context, name), -1)


def _in_interleave(snapshot: Snapshot, context: Context) -> Place | None:
    recipe, _, state, _, *opened = snapshot
    if callable(state) or max(slots := state["slots"], default=0) >= recipe.settings["cycle"]:
        return None
    slot = (state["turn"] - (not state["taken"])) % recipe.settings["cycle"]
    if slot not in slots:
        return None
    inner = inner_context(recipe, context, *slots[slot])
    return _locate(opened[list(slots).index(slot)], inner, -1)


def _by_position(
    recipe: Recipe, context: Context, position: int, state: Any = None
) -> Place | None:
    """Announce a position to a copy of the stages, and see what its sources are told to expect."""
    stages = [one for one in recipe.walk() if one.inputs]
    if recipe.holes is not None or not all(map(_is_followed, stages)) or not can_locate(recipe):
        return None
    with contextlib.closing(_Probe(recipe, context._replace(history=NO_HISTORY))) as probe:
        probe.stage.restore(state)
        try:
            probe.expect(np.array([position]))
        except _Found as found:
            return found.args[0]  # type: ignore[no-any-return]
    return None


class _Found(Exception):
    """It carries the place from a probe's source."""


class _StandIn(Stage):
    """It takes the place of a source or a map, so that nothing is opened or started."""

    def __init__(self, upstream: Any, /, *_: Any, **__: Any) -> None:
        self.upstream = upstream

    def blocks(self, block: BlockSize) -> Blocks:
        files = self.node.recipe.plan.inventory
        return files.row_groups if block == ROW_GROUP else super().blocks(block)


class _Probe(Node):
    def __init__(self, recipe: Recipe, context: Context, *more: Any) -> None:
        if not recipe.inputs or recipe.keeps_order:
            recipe = recipe._replace(stage=_StandIn, plan=recipe.plan._replace(inline_stage=None))
        super().__init__(recipe, context, *more)

    def expect(self, positions: Positions) -> None:
        if len(positions) and not self.inputs:
            raise _Found(_in_source(self.recipe, int(positions[0]), None, 0))
        if len(positions):
            self.stage.expect(positions)
