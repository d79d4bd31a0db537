"""The usual stages, run in nodes that pass on where each element came from.

Unlike the nodes of `Saver.origins`, these are read in whole blocks wherever the stage allows it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import chain, compress
from operator import call, not_
from typing import Any, NamedTuple

from ...engine.blocks import Block, Offsets, Positions, between
from ...engine.context import Context
from ...engine.node import CHUNK, Node
from ...engine.recipe import ENDLESS, Recipe, keyed
from ...engine.stage import Origin
from ...engine.stats.counts import OPENED
from ...replay import tracers
from ...stages.filter import Filter
from . import followers, observing, sources
from .epoch import Epoch
from .followers import Follower
from .numbering import DRAWN, FLAGS, LATER_PASS, MOST_RECORDS, PIECE_SHIFT, SHIFT, ids_of
from .places import Place, Worker
from .stepwise import MOST_SPREADING, PIECES_A_STAGE, Stepwise, Unbatching

_FOLLOWERS: dict[type, type[Follower]] = {
    tracers.BatchTracer: followers.Batching,
    tracers.BufferTracer: followers.Buffering,
    tracers.ReplayTracer: followers.Buffering,
    tracers.UnbatchTracer: Unbatching,
    tracers.ZipTracer: followers.Zipping,
}
_FIRST_VIEW, _VIEWS = MOST_SPREADING * PIECES_A_STAGE, 31  # The pieces for the inputs of zips.


class Scope(NamedTuple):
    """What a node has from those downstream of it."""

    worker: Worker
    marks: int = 0  # The piece and the flags that its records get.
    views: int = 0  # Tells apart the inputs of the zips downstream.
    spreading: int = 0  # How many stages downstream may spread a record over several elements.
    needs_rows: bool = False  # Whether an `unbatch` follows.
    shard: Place | None = None  # A shard that divides its elements.
    is_divided: bool = False  # Whether there is such a shard inside the same interleave.
    opened_by: Hashable = None  # The records for which an interleave has opened it.
    may_be_cut: bool = False  # Whether the pipeline may end although this node never does.


class FollowingNode(Node):
    """Call `attach` on the last node before the first read."""

    follower: Follower | None = None  # A stage may read in its constructor, before it has one.
    listener: Stepwise | None = None  # Its reader's follower, if that has to see each element.
    built_early: tuple[tuple[Node, Recipe], ...] = ()  # What `build` made before `attach`.
    tag = 0  # What goes with each element, if the node is a source of a mix.
    is_interrupted = True  # It is False once the node has found its own end.
    is_being_stopped = False  # Whether its reader has ended.
    has_selected = False  # Whether the last `read_selected` was made of plain reads.

    def attach(self, epoch: Epoch, place: Place, scope: Scope, out: list[Origin]) -> None:
        self.epoch, self.place, self.scope, self.out = epoch, place, scope, out
        self.opener: list[Origin] = []  # The origin of the element that an interleave is opening.
        self.follower = follower = self.choose_follower()
        role = self.recipe.role
        self.has_available &= not self.inputs or role.is_sampler or role.resamples
        for key, node in zip(keyed(self.recipe.upstream), self.inputs, strict=True):
            self.adopt(node, key, self.scope)
        for node, recipe in self.built_early:
            if not node.ended and node not in self.inputs:
                self.adopt_built(node, recipe)
        inputs: Any = self.inputs
        self.sets: Hashable = (*(node.sets for node in inputs), id(getattr(follower, "sets", ())))
        if isinstance(follower, sources.Source) and len(follower.sets) == 1:
            self.sets = follower.sets
        regroups = isinstance(follower, followers.Batching | followers.Zipping | followers.Lost)
        regroups |= role.opens_pipelines or (follower.is_stepwise and not role.transforms)
        # Whether each of its elements is one record.
        self.is_flat: bool = not regroups and all(node.is_flat for node in inputs)
        observing.at_start(self)

    def choose_follower(self) -> Follower:
        recipe, role, label = self.recipe, self.recipe.role, self.place.label
        tracer = tracers.tracer_for(self.stage)
        kind = type(tracer)
        if kind is tracers.Untraceable:
            return followers.Lost(self, tracer, f"{label}, has no tracer")
        if any(node.position for node in self.inputs):
            return followers.Lost(self, tracer, f"{label}, reads in its constructor")
        if kind is tracers.Numbered or isinstance(tracer, tracers.FileTracer):
            return self.source_follower(tracer)
        if isinstance(self.stage, Filter):
            return followers.Filtering(self, tracer)
        if kind is tracers.Mapped and recipe.one_to_one:
            return (followers.Mapping if self.scope.needs_rows else Follower)(self, tracer)
        if kind is tracers.Selected:
            gathers = role.concatenates or role.repeats or "fill" in recipe.settings
            return (followers.Gathering if gathers else Follower)(self, tracer)
        return _FOLLOWERS.get(kind, Stepwise)(self, tracer)

    def source_follower(self, tracer: Any) -> Follower:
        recipe, scope, epoch = self.recipe, self.scope, self.epoch
        identities, has_length = epoch.books.identities, recipe.length not in (None, ENDLESS)
        if recipe.plan.inventory:
            sets = identities.of_files(recipe, self.place.is_opener)
            return (sources.Indexed if has_length else sources.Streamed)(self, tracer, sets)
        if recipe.inputs:
            return followers.Lost(self, tracer, f"{self.place.label}, has no tracer")
        where = self.place, scope.opened_by, scope.is_divided, epoch.is_against
        one = identities.of_memory(recipe, *where)
        if has_length and one.size is None and epoch.numbering.size + recipe.length >= MOST_RECORDS:
            return followers.Lost(self, tracer, f"{self.place.label}, has 2**53 records or more")
        return (sources.Indexed if has_length else sources.Counted)(self, tracer, (one,))

    def adopt(self, node: Any, key: Any, scope: Scope) -> None:
        """Attach an input."""
        role, follower = self.recipe.role, self.follower
        assert follower
        is_opener = role.opens_pipelines and key is None
        scope = self.scope_of(node, key, scope)
        out = self.opener if is_opener else follower.list_for(key)
        node.attach(self.epoch, self.place.input(node.recipe, key), scope, out)
        node.listener = follower if isinstance(follower, Stepwise) else None
        if role.mixes and not self.epoch.is_against:
            node.tag = self.epoch.books.mixes.tag(self.place, key)

    def scope_of(self, node: Node, key: Any, scope: Scope) -> Scope:
        recipe, role, marks = self.recipe, self.recipe.role, scope.marks
        if role.repeats and node.context.passes[-1]:
            marks |= LATER_PASS
        if role.resamples:
            marks |= DRAWN
        if role.pairs_inputs and key:  # A record in two inputs is two views of one reading.
            scope = scope._replace(views=3 * scope.views + (key if type(key) is int else 1))
            marks = marks & FLAGS | _FIRST_VIEW + scope.views % _VIEWS << PIECE_SHIFT
        if role.has_lanes:
            worker = Worker(scope.worker.rank, (*scope.worker.lanes, key))
            scope = scope._replace(worker=worker)
        if role.is_shard and recipe.settings["count"] > 1:
            scope = scope._replace(shard=self.place, is_divided=True)
        stops_early = role.cuts or role.mixes or role.pairs_inputs
        return scope._replace(
            marks=marks,
            spreading=scope.spreading + isinstance(self.follower, Stepwise),
            needs_rows=scope.needs_rows or isinstance(self.follower, Unbatching),
            may_be_cut=scope.may_be_cut or stops_early,
        )

    def build(self, recipe: Recipe, context: Context) -> Node:
        node = super().build(recipe, context)
        if self.follower:
            self.adopt_built(node, recipe)
        else:
            self.built_early = (*self.built_early, (node, recipe))
        return node

    def adopt_built(self, node: Node, recipe: Recipe) -> None:
        planned = (key for key, one in keyed(self.recipe.upstream).items() if one is recipe)
        key, scope, context = next(planned, OPENED), self.scope, node.context
        if self.recipe.role.opens_pipelines:
            key, ids = OPENED, ids_of(self.opener.pop())
            self.epoch.note_opened(ids)
            records, marks = [one for one in ids if one >= 0], scope.marks
            for one in records:
                marks |= one & FLAGS
            name = scope.opened_by, *([one >> SHIFT for one in records] or context.opened_as)
            scope = scope._replace(marks=marks, opened_by=name, is_divided=False)
            observing.at_opening(self, recipe)
        self.adopt(node, key, scope)

    # Reading

    def read(self, n: int) -> Block:
        block = self.pull(n)
        if self.listener or self.tag:
            self.hand_over(block)
        return block

    def pull(self, n: int) -> Block:
        """Read, and leave the origins in `out`."""
        follower: Any = self.follower
        if not follower or self.ended or n <= 0:
            return Node.read(self, n)
        if follower.is_stepwise:
            return follower.read(n)  # type: ignore[no-any-return]
        start, mark = self.position, len(self.out)
        count = len(block := Node.read(self, n))
        follower.settle(start, mark, count, count, None)
        return block

    def read_selected(self, n: int, offsets: Offsets = ()) -> tuple[Block, int]:
        if not (follower := self.follower) or self.ended or n <= 0:
            return Node.read_selected(self, n, offsets)
        start, mark, self.has_selected = self.position, len(self.out), False
        read = FollowingNode._read_and_select if follower.is_stepwise else Node.read_selected
        block, passed = read(self, n, offsets)
        if not self.has_selected:
            follower.settle(start, mark, len(block), passed, offsets)
        if self.listener or self.tag:
            self.hand_over(block)
        return block, passed

    def _read_and_select(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        if not self.follower:
            return super()._read_and_select(n, offsets)
        out, selected, passed = self.out, list[Any](), 0
        while passed < n and (block := self.pull(min(n - passed, CHUNK))):
            indices = [at - passed for at in between(offsets, passed, passed + len(block))]
            selected += map(block.__getitem__, indices)
            mark = len(out) - len(block)
            out[mark:] = [out[mark + at] for at in indices]
            passed += len(block)
        self.has_selected = True
        return selected, passed

    def read_at(self, positions: Positions) -> Block:
        if not self.follower:
            return Node.read_at(self, positions)
        block = self.follower.read_at(positions)
        if self.listener or self.tag:
            self.hand_over(block)
        return block

    def read_each(self) -> Iterator[Any]:
        return chain.from_iterable(map(call, [self.each]))  # A mix calls this before `attach`.

    def each(self) -> Iterator[Any]:
        if not (follower := self.follower) or not follower.follows_each:
            return self.read_singly()
        elements = Node.read_each(self)
        if self.recipe.stage._implements("read_each"):  # Otherwise they come through `_blocks`.
            elements = follower.each(elements)
        return self.handing_over(elements) if self.listener or self.tag else elements

    def _blocks(self) -> Iterator[Any]:
        follower, out = self.follower, self.out
        assert follower
        while True:
            mark = len(out)
            count = len(block := self._checked(self.stage.read(1)))
            follower.settle(self.position, mark, count, count, None)
            if count != 1:
                return self._end(count, 1) if count else None
            yield block
            mark = len(out)
            if self.has_available and (more := self.stage.read_available()) is not None:
                follower.settle(self.position, mark, len(more), len(more), None)
                origins, out[mark:] = out[mark:], []
                self.open_block = self.position, more.save_after
                yield compress(more, map(not_, map(out.append, origins)))  # Each with its element.
                self.open_block = None
            else:
                del out[mark:]

    def handing_over(self, elements: Iterator[Any]) -> Iterator[Any]:
        out, tag, listener = self.out, self.tag, self.listener
        for element in elements:
            if tag:
                out[-1] = [origin, tag] if type(origin := out[-1]) is int else _tagged(origin, tag)
            if listener:
                listener.add(element, out.pop(), self)
            yield element

    def hand_over(self, block: Block) -> None:
        out, mark = self.out, len(self.out) - len(block)
        if self.tag:
            out[mark:] = [_tagged(origin, self.tag) for origin in out[mark:]]
        if self.listener:
            origins, out[mark:] = out[mark:], []
            for element, origin in zip(block, origins, strict=True):
                self.listener.add(element, origin, self)

    # Ending

    def finish(self, all_stages: bool = False) -> None:
        if self.follower and not self.ended:
            self.is_interrupted = self.is_being_stopped
            self.follower.finish()
            observing.at_end(self)
            inputs: Any = self.inputs
            for node in inputs:
                node.is_being_stopped = True
        super().finish(all_stages)

    def close(self) -> None:
        if follower := self.follower:
            if not self.ended:
                observing.at_end(self)
            self.follower = None
            follower.close()
        super().close()


def _tagged(origin: Origin, tag: int) -> Origin:
    if type(origin) is tracers.Rows:
        return tracers.Rows([[origin[0], tag], *origin[1:]])
    return [origin, tag]
