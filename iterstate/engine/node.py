"""A running stage, with the bookkeeping that is the same for all stages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import chain
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ..errors import MismatchError
from ..store import trees
from . import history
from .blocks import Block, LazyBlock, Offsets, Pattern, Patterned, Positions, between
from .context import Context
from .draws import Key, make_key
from .edges import Blocks, BlockSize
from .recipe import Recipe, keyed, make_room
from .restore.load import load
from .saved import Snapshot
from .stats.counts import OPENED
from .stats.meter import Meter
from .stats.table import Stats

CHUNK = 1024  # The most elements that are asked for where no reader has set the number.

# It takes the place of a stage that has been closed, so that what that held can be freed.
_CLOSED_STAGE = SimpleNamespace(close=lambda: None)


class Node:
    """Wraps one Stage: counts its elements, checks its reads, and walks its inputs for it.

    A stage's `upstream` is a Node, and so is its own `node`. Making one builds all its inputs, but
    starts nothing.
    """

    stage: Any = _CLOSED_STAGE
    recipe: Recipe
    context: Context

    def __init__(
        self, recipe: Recipe, context: Context, lazy: bool = False, meter: Meter | None = None
    ) -> None:
        make_room(recipe.depth)  # The recipe may have been made in another process.
        self.meter = meter or Meter.for_last(recipe, Stats())
        self.clock = self.meter.clock
        self.meter.node = self  # Already now, as a stage's constructor may count a failure.
        if recipe.plan.varies_by_epoch and not recipe.indexed:  # Nothing indexed has an interleave.
            context = context._replace(random_stage=recipe.label)
        if context.takes_unparsed and not recipe.role.passes_unparsed:
            context = context._replace(takes_unparsed=False)
        if context.is_inline and (inline := recipe.plan.inline_stage):
            recipe = recipe._replace(stage=inline, plan=recipe.plan._replace(reads_ahead=False))
        self.block_types = (list, LazyBlock) if lazy else (list,)  # Those that its reader takes.
        self.position = 0  # How many elements it has given or passed.
        self.ended = False
        self.cached_snapshot: Snapshot | None = None  # It holds until the next read.
        # While `read_each` is in an available block: the position before it, and its `save_after`.
        self.open_block: tuple[int, Callable[[int], Any]] | None = None
        self.rng_keys: dict[int, Key] = {}

        inputs = self._make_inputs(recipe, context)
        if context.history:
            planned = {key: node.recipe for key, node in inputs.items()}
            recipe = history.hooks.recipe_for_pass(recipe, planned, context)
        self.recipe, self.context = recipe, context
        self.inputs: list[Node] = [*inputs.values()]  # The open ones, in the order of saving.
        upstream: Any = inputs if type(recipe.upstream) is dict else inputs.get(None)
        upstream = self.inputs[:] if type(recipe.upstream) is list else upstream

        has_own_node, saves_upstream, has_available = _abilities(cls := recipe.stage)
        self.has_available: bool = has_available and all(node.has_available for node in self.inputs)
        self.plain_snapshots = not (saves_upstream or recipe.plan.speed_only)
        self.lone_input = self.plain_snapshots and inputs.get(None)  # It makes `snapshot` quicker.

        stage = cls.__new__(cls, upstream, *recipe.args, **recipe.kwargs)
        object.__setattr__(stage, "_iterstate_node", self)
        if not has_own_node:
            object.__setattr__(stage, "node", self)
        stage.__init__(upstream, *recipe.args, **recipe.kwargs)
        self.stage = stage
        if settings := stage.settings():
            self.recipe = recipe._replace(settings=trees.copy(settings) | recipe.settings)
        self.meter.open(self.recipe)

    def _make_inputs(self, recipe: Recipe, context: Context) -> dict[Any, Node]:
        inputs = {}
        for key, one in keyed(recipe.upstream).items():
            inner = recipe.stage.input_context(recipe, context, key)
            if key is not None and not recipe.role.has_lanes:
                inner = inner._replace(branch=(*inner.branch, key))
            if context.history and recipe.role.is_sampler:
                inner = inner._replace(samplers=inner.samplers + 1)
            meter = self.meter.for_input(recipe, one, key, inner.finds_holes)
            inputs[key] = type(self)(one, inner, recipe.stage.takes_lazy_blocks, meter)
        return inputs

    # Reading

    # Each method times its own call, as a wrapper would add to the stack for every stage.

    def read(self, n: int) -> Block:
        """The next `n` elements, and fewer only at the end."""
        if self.clock.is_on or self.ended or n <= 0:
            if self.ended or n <= 0:
                return []
            self.cached_snapshot, meter = None, self.meter
            running = meter.clock.switch(meter.row)
            try:
                block = self._checked(self.stage.read(n))
            except Exception as error:
                raise self.annotate(error, self.position)
            finally:
                meter.clock.switch(running)
        else:  # The same in the fewest steps, while the clock is off.
            self.cached_snapshot = None
            try:
                block = self.stage.read(n)
                if type(block) not in self.block_types:
                    block = self._as_list(block)
            except Exception as error:
                raise self.annotate(error, self.position)
        self.position += (found := len(block))
        if found != n:
            self._end(found, n)
        return block

    def read_each(self) -> Iterator[Any]:
        """Iterate over the remaining elements, for a reader that takes one at a time.

        After each, the position and the snapshot are as after `read(1)`, and no user's function has
        seen a later one. Once it has begun, the node must not be read in any other way.
        """
        if self.ended:
            return
        clock, meter = self.clock, self.meter
        try:
            is_in_blocks = self.has_available or (elements := self.stage.read_each()) is None
            elements = chain.from_iterable(self._blocks()) if is_in_blocks else elements
            while True:
                is_timed = clock.is_on
                for element in meter.while_timing(elements) if is_timed else elements:
                    self.position += 1
                    self.cached_snapshot = None
                    yield element
                    if clock.is_on is not is_timed:
                        break
                else:
                    break
        except Exception as error:
            raise self.annotate(error, self.position)
        self.cached_snapshot = None
        self.finish()

    def read_singly(self) -> Iterator[Any]:
        """Do as `read_each` does, for a subclass that has to see every read."""
        while block := self.read(1):
            yield block[0]

    def _blocks(self) -> Iterator[Block]:
        """Yield single elements, and after each one all that is then available."""
        while block := self._checked(self.stage.read(1)):
            if len(block) > 1:
                self._end(len(block), 1)
            yield block
            if self.has_available and (more := self.stage.read_available()) is not None:
                self.open_block = self.position, more.save_after
                yield more
                self.open_block = None

    def read_selected(self, n: int, offsets: Offsets = ()) -> tuple[Block, int]:
        """Move past `n` elements. Return those at `offsets`, and how many there were in all."""
        if self.ended or n <= 0:
            return [], 0
        self.cached_snapshot, meter = None, self.meter
        if is_timed := self.clock.is_on:
            running = meter.clock.switch(meter.row)
        try:
            if (result := self.stage.read_selected(n, offsets)) is None:
                return self._read_and_select(n, offsets)
            block, passed = result
            block = self._checked(block) if is_timed or type(block) is not list else block
        except Exception as error:
            raise self.annotate(error, self.position)
        finally:
            if is_timed:
                meter.clock.switch(running)
        meter.offset += len(block) - passed
        self.position += passed
        if passed != n:
            self._end(passed, n)
        return block, passed

    def read_if_selected(self, selected: Pattern, placeholder: Any) -> Block:
        """Move past one element. Make it if a shard selects it, and else give `placeholder`."""
        if not selected.has(self.position):
            return [placeholder] * self.read_selected(1)[1]
        if selected.width == 1:  # The usual case, for which sources have a quicker way.
            return self.read_selected(1, range(0, 1, selected.period))[0]
        return self.read_selected(1, Patterned([0], selected.shifted(-self.position)))[0]

    def read_at(self, positions: Positions) -> Block:
        """The elements at `positions`, if the recipe is indexed."""
        meter = self.meter
        if is_timed := self.clock.is_on:
            running = meter.clock.switch(meter.row)
        try:
            block: Block = self.stage.read_at(positions)
            meter.offset += len(positions)
            if is_timed or type(block) not in self.block_types:
                return self._checked(block)
            return block
        except Exception as error:
            raise self.annotate(error, int(positions[0]))
        finally:
            if is_timed:
                meter.clock.switch(running)

    def expect(self, positions: Positions) -> None:
        """Announce later calls of `read_at`, if any source upstream gains by that."""
        if self.recipe.element_bytes and len(positions) and not self.ended:
            self.stage.expect(positions)

    def read_available(self) -> LazyBlock | None:
        """The elements at hand. Here `save_after` gives the whole snapshot after a count."""
        meter = self.meter
        if is_timed := self.clock.is_on:
            running = meter.clock.switch(meter.row)
        try:
            if self.ended or (block := self.stage.read_available()) is None:
                return None
            self.cached_snapshot = None
            recipe, start, save_after = self.recipe, self.position, block.save_after
            items, make = meter.counted(self, block.make(block.items))
        finally:
            if is_timed:
                meter.clock.switch(running)
        return LazyBlock(items, make, None, lambda n: (recipe, start + n, *save_after(n)))

    def blocks(self, block: BlockSize) -> Blocks:
        """Where the blocks of a block shuffle or a block shard lie, if the stream is finite."""
        if self.recipe.edge_source(block):
            source = self.inputs[0] if self.recipe.keeps_order else self.stage
            return cast(Blocks, source.blocks(block))
        if self.recipe.length is None:
            raise MismatchError(
                f"files were added or removed, so the length of {self.recipe.label}, is not known "
                "in this pass, and its blocks cannot be found. Put the files back and restore"
            )
        return Blocks.regular(self.recipe.length, int(block))

    def next_blocks(self, block: BlockSize, limit: int) -> Positions:
        """The sizes of up to `limit` of the next blocks. There are none only at the end."""
        if self.ended:
            return np.empty(0, np.int64)
        if not self.recipe.edge_source(block):
            return self.blocks(block).sizes_from(self.position, limit)
        self.cached_snapshot = None
        source = self.inputs[0] if self.recipe.keeps_order else self.stage
        return cast(Positions, source.next_blocks(block, limit))

    def _checked(self, block: Block) -> Block:
        """The block in a type that its reader takes, and timed if it is lazy."""
        if type(block) not in self.block_types:
            return self._as_list(block)
        is_timed = self.clock.is_on and type(block) is LazyBlock
        return self.meter.timed_block(cast(LazyBlock, block)) if is_timed else block

    def _read_and_select(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        selected, passed = list[Any](), 0
        while passed < n and (block := self.read(min(n - passed, CHUNK))):
            selected += [block[i - passed] for i in between(offsets, passed, passed + len(block))]
            passed += len(block)
        return selected, passed

    def _as_list(self, block: Any) -> Block:
        if not isinstance(block, list | tuple | LazyBlock):
            raise TypeError(f"read(n) must return a list, not {type(block).__name__}")
        return list(block)

    def _end(self, found: int, asked: int) -> None:
        if found > asked:
            raise ValueError(f"read({asked}) of {self.recipe.label}, returned {found} elements")
        self.finish()

    # Saving and restoring

    def snapshot(self) -> Snapshot:
        """The state of this stage and of all that are upstream. It copies nothing."""
        if snapshot := self.cached_snapshot:
            return snapshot
        if self.open_block:
            start, save_after = self.open_block
            snapshot = (self.recipe, self.position, *save_after(self.position - start))
        elif upstream := self.lone_input:  # The usual case, in the fewest steps.
            snapshot = (self.recipe, self.position, self.stage.save(), upstream.snapshot())
        elif self.plain_snapshots and not self.inputs:
            snapshot = (self.recipe, self.position, self.stage.save())
        elif self.recipe.plan.speed_only:
            (snapshot,) = self.stage.save_upstream()
        else:
            snapshot = (self.recipe, self.position, self.stage.save(), *self.stage.save_upstream())
        self.cached_snapshot = snapshot
        return snapshot

    def move(self, by: int, made: int = 0, unread: Iterator[Any] = Meter.unread) -> None:
        """Move on, past `made` elements of the stage's own, of which `unread` are yet to come."""
        meter = self.meter
        meter.is_steady = False
        self.position += by
        meter.offset += made - by
        meter.unread, meter.is_steady = unread, True

    load = load  # With no wrapper, as each stage of a deep pipeline adds to the stack.

    def finish(self, all_stages: bool = False) -> None:
        """Free what a stage that will not be read again holds, but keep its snapshot.

        A stage without a plan of its own is left for `close`, as a state that it gave as a
        function may still need what closing would free. `all_stages` closes those too.
        """
        self.snapshot()
        self.ended, self.open_block = True, None
        if self.recipe.plan.kind or all_stages:
            stage, self.stage = self.stage, _CLOSED_STAGE
            stage.close()
        for node in self.inputs:
            node.finish(all_stages)

    def close(self) -> None:
        """Close this stage and everything upstream."""
        self.ended, stage, self.stage, self.open_block = True, self.stage, _CLOSED_STAGE, None
        self.meter.close()
        try:
            stage.close()
        finally:
            while self.inputs:
                self.inputs.pop().close()

    # Services for its stage

    def build(self, recipe: Recipe, context: Context) -> Node:
        """A new running pipeline, which the stage itself has to close."""
        keys = (key for key, one in keyed(self.recipe.upstream).items() if one is recipe)
        meter = self.meter.for_input(self.recipe, recipe, next(keys, OPENED), context.finds_holes)
        return type(self)(recipe, context, self.recipe.stage.takes_lazy_blocks, meter)

    def open_input(self, recipe: Recipe, context: Context) -> Node:
        """A new input, which is saved and closed with the others."""
        self.inputs.append(node := self.build(recipe, context))
        self.lone_input = self.plain_snapshots and len(self.inputs) == 1 and node
        return node

    def close_input(self, node: Node) -> None:
        self.inputs.remove(node)
        self.lone_input = False
        node.close()

    def inline_copy(self) -> Node:
        """This stage at the start of its pass, with no workers. The caller has to close it."""
        return Node(self.recipe, self.context._replace(is_inline=True))

    def walk(self) -> Iterator[Node]:
        for node in self.inputs:
            yield from node.walk()
        yield self

    def random_key(self, seed: int, *, per_epoch: bool = True, shared: bool = False) -> Key:
        """The key of a random stage's draws. With `shared`, the last shard does not change it."""
        recipe, context = self.recipe, self.context
        passes = context.passes if per_epoch else ()
        while passes and not passes[-1]:  # So a first pass is the same with and without a repeat.
            passes = passes[:-1]
        shards = tuple(sorted(set(recipe.shards[:-1] if shared else recipe.shards)))
        return make_key(seed, recipe.random_index, passes, context.opened_as, context.lane, shards)

    def rng_key(self, seed: int) -> Key:
        """The key for `Stage.rng`. Such a stage need not be declared random and so have a number.

        Its kind, and the count of its like since the last random stage, take the number's place.
        """
        if seed not in self.rng_keys:
            name = self.recipe.kind, self.recipe.random_index
            ordinal = sum((r.kind, r.random_index) == name for r in self.recipe.walk())
            self.rng_keys[seed] = make_key(self.random_key(int(seed)), name[0], ordinal)
        return self.rng_keys[seed]

    def annotate(self, error: Exception, position: int) -> Exception:
        """Add a note that says where `error` happened, unless a stage upstream has done so."""
        if isinstance(error, StopIteration):  # It would pass for the end of the data.
            error, cause = RuntimeError(f"a function in {self.recipe.kind} raised {error!r}"), error
            error.__cause__ = cause
        if not any(note.startswith("in stage ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"in {self.recipe.label}, at position {position}")
        return error

    def call(self, position: int, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`, with any error annotated with `position`."""
        try:
            return fn(*args)
        except Exception as error:
            raise self.annotate(error, position)


@contextlib.contextmanager
def running(recipe: Recipe, context: Context) -> Iterator[Node]:
    """Run a pipeline outside any iterator. The context's `Run` is closed with it."""
    with contextlib.closing(context.run), contextlib.closing(Node(recipe, context)) as node:
        yield node


@functools.lru_cache(256)
def _abilities(cls: Any) -> tuple[bool, bool, bool]:
    """Whether a class has a `node` of its own, a `save_upstream`, and a `read_available`."""
    return hasattr(cls, "node"), cls._implements("save_upstream"), cls._implements("read_available")
