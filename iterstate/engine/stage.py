"""The one protocol of all stages, built in or not.

A `Tracer` is how a stage tells which of its inputs went into each element. Only replay/ makes one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ..errors import MismatchError
from ..store import codec, trees
from . import draws, history
from .blocks import Block, LazyBlock, Offsets, Positions, as_positions, between
from .context import Context
from .edges import Blocks, BlockSize
from .forecast import Forecast
from .node import Node
from .recipe import DEFAULT_PLAN, Plan, Recipe, keyed
from .restore.matching import Change, changes
from .restore.outcome import Edit
from .restore.rules import RankStates, RestoreRules, reshard_upstream
from .saved import SavedStage, Snapshot


class Stage:
    """One step of a running pipeline. Subclass it, and add it with `Pipeline.apply` or `combine`.

    A stage writes `read`, and `save` and `restore` if it has state. Everything else is optional.
    It saves only its own state, and need not be safe against exceptions: after any error, the
    iterator makes new stages and restores them.

    Args:
        upstream: The running stage to read from. Under `combine` it is a list or dict of them.

    Attributes:
        upstream: That argument. Each running stage has `read(n)` and `position`.
        node: This stage as its reader sees it, with `position`, `recipe` and `context`.
        one_to_one: Set it to True if the stage gives one element for each that it reads. Then
            `len()` passes through it.
        takes_lazy_blocks: Set it to True to get a `LazyBlock`, where the upstream has one.
        tracer: Set it to a `Tracer` class, so that `Saver.origins` can follow elements through it.

    Example:
        >>> import iterstate as its
        >>> class RunningTotal(its.Stage):
        ...     one_to_one = True
        ...     total = 0
        ...     def read(self, n):
        ...         return [self.add(x) for x in self.upstream.read(n)]
        ...     def add(self, x):
        ...         self.total += x
        ...         return self.total
        ...     def save(self):
        ...         return self.total
        ...     def restore(self, state):
        ...         self.total = state
        >>> list(its.range(5).apply(RunningTotal))
        [0, 1, 3, 6, 10]
    """

    one_to_one: ClassVar[bool] = False
    takes_lazy_blocks: ClassVar[bool] = False
    tracer: ClassVar[type[Tracer] | None] = None
    node: Node  # The engine sets it before it calls __init__.
    _iterstate_node: Node  # The same, under a name that no subclass will have put to another use.

    def __init__(self, upstream: Any) -> None:
        self.upstream = upstream

    def read(self, n: int) -> Block:
        """Return a list of the next `n` elements, and fewer only at the end.

        `read(a)` and then `read(b)` must equal `read(a + b)`. Later stages may change an element
        in place, so a stage that keeps one hands out a copy.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a read(n) method")

    def save(self) -> Any:
        """Return this stage's own state, cheaply, as a value that never changes afterwards.

        For a large state, return a function of no arguments that gives it. That is called only
        when the state is encoded, perhaps on another thread.
        """
        return None

    def restore(self, state: Any) -> None:
        """Go on from `state`, which `save` returned. This is called before any read."""

    def settings(self) -> dict[str, Any]:
        """Return the values that have to be unchanged for a saved state to fit."""
        return {}

    def close(self) -> None:
        """Free what this stage holds. It is called once, and nothing is called after it."""

    def rng(self, counter: int, *, seed: int = 0) -> np.random.Generator:
        """Return a generator that depends only on its arguments and on where the stage stands.

        It differs by epoch, pass, shard and lane, and from that of any other stage of the chain.
        So a random stage saves one integer.

        Args:
            counter: A number from 0 that tells this generator from the stage's others, such as
                the count of elements read so far.
            seed: Another seed gives other draws.

        Example:
            >>> import iterstate as its
            >>> class Jitter(its.Stage):
            ...     def read(self, n):
            ...         numbered = enumerate(self.upstream.read(n), self.node.position)
            ...         return [x + self.rng(i).random() for i, x in numbered]
            >>> jittered = its.range(3).apply(Jitter)
            >>> list(jittered.iterate(0)) == list(jittered.iterate(0)) != list(jittered.iterate(1))
            True
        """
        return draws.generator(self._iterstate_node.rng_key(seed), counter)

    # The hooks that are called before the stage exists.

    @classmethod
    def plan(cls, upstream: Any, /, *args: Any, **kwargs: Any) -> Plan:
        """Check the arguments, and declare what is known of the stage before it runs.

        It gets the arguments of the constructor, with a `Recipe` in place of each running stage.
        """
        return DEFAULT_PLAN

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: Any) -> Context:
        """Return the context for the input with the index or name `key`, or None for a lone one.

        By default several inputs are taken to be paired by position, so `skip` never shifts one.
        """
        return context if key is None else context.within(str(key))._replace(aligned=True)

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        """Return this rank's state from those of all `ranks` at another world size, or None."""
        return reshard_upstream(recipe, ranks, rules) if recipe.plan.allows_resharding else None

    @classmethod
    def _implements(cls, hook: str) -> bool:
        """Return whether this class overrides the method named `hook`."""
        return getattr(cls, hook) is not getattr(Stage, hook)

    # Other ways to read. Each gives the same elements as `read`, for less work.

    def read_at(self, positions: Positions) -> Block:
        """Return the elements at `positions`, an array of int64, and leave the state as it is.

        A full shuffle needs this. A `one_to_one` stage that has it keeps its pipeline indexed.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a read_at(positions) method")

    def expect(self, positions: Positions) -> None:
        """Take note that `read_at` will soon get `positions`, in order, after any named before.

        It is advice, by which remote sources fetch ahead, and it must compute no element. A stage
        passes it to its inputs as its `read_at` would. By default the positions stay the same.
        """
        for node in self._iterstate_node.inputs:
            node.expect(positions)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        """Move past the next `n` elements, but make only those at the ascending `offsets`.

        `skip` and `shard` use this to avoid computing elements that nobody wants.

        Returns:
            Those elements, and how many were passed, which is below `n` only at the end. None
            makes the engine use `read` in its place.
        """
        return None

    def read_available(self) -> LazyBlock | None:
        """Return the elements that are at hand as a `LazyBlock` that has `save_after`, or None.

        If every stage of a pipeline has this, the iterator needs neither a read nor a snapshot for
        each element. The block is iterated once, to its end, before any other call.
        """
        return None

    def read_each(self) -> Iterator[Any] | None:
        """Return an iterator over the remaining elements, or None to be read with `read(1)`.

        Stages such as `pack` and `mix` cannot tell how many elements they need, and take them from
        this. After each element, the state has to be as after `read(1)`. No other read follows.
        """
        return None

    def blocks(self, block: BlockSize) -> Blocks:
        """Return where the blocks of a block shuffle or a block shard lie in this stage's output.

        A stage that sets `Plan.block` answers for that one. By default they have equal sizes.
        """
        return Blocks.regular(self._iterstate_node.recipe.length, int(block))

    def next_blocks(self, block: BlockSize, limit: int) -> Positions:
        """Return the sizes of up to `limit` of the blocks that come next, and none only at the end.

        A block shard asks a stage that sets `Plan.block`. By default they are those of `blocks`.
        """
        return self.blocks(block).sizes_from(self._iterstate_node.position, limit)

    # For stages that read ahead, open inputs as they go, or accept changes.

    def save_upstream(self) -> list[Snapshot]:
        """Return the inputs' snapshots. A stage that reads ahead returns earlier ones."""
        return [node.cached_snapshot or node.snapshot() for node in self._iterstate_node.inputs]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Restore the inputs from `saved.inputs`, compare the data, and then call `restore`."""
        recipe, inputs = self._iterstate_node.recipe, self._iterstate_node.inputs
        found = []
        for key, upstream, state in zip(keyed(recipe.upstream), inputs, saved.inputs, strict=True):
            branch = key is not None and f"input {key!r} of {recipe.label}"
            inner = rules.within(branch) if branch else rules.upstream_of(recipe)
            found.append(upstream.load(state, inner))
        if len(found) > 1 and rules.outcome.shifts:
            history.hooks.check_aligned(recipe, found, rules)
        if recipe.plan.keeps_elements and rules.removal_test(recipe, rules.outcome)(saved.state):
            raise MismatchError(
                f"{rules.name(recipe)} holds the path of a removed file, and cannot drop it. Put "
                "the file back to resume, and remove it at a later checkpoint"
            )
        for change in changes(saved.data, recipe.data):
            rules.accept_if_allowed("data", f"{rules.name(recipe)} {change}")
        self.restore(trees.copy(rules.relocate(saved.state)))

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        """Return whether a restore may go on although a setting differs."""
        return False

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        """Raise a MismatchError if this stage cannot go on after a change to a stage upstream.

        By default, a stage that goes by its inputs' positions refuses to have them shifted.
        """
        node = self._iterstate_node
        context, key = node.context._replace(aligned=False), next(iter(keyed(node.recipe.upstream)))
        if edit.shifts and saved.position and self.input_context(node.recipe, context, key).aligned:
            raise MismatchError(
                f"{edit.text}. That would shift the elements that {rules.name(node.recipe)} takes "
                "by position. Put it back to resume, and make the change after that stage"
            )

    def count_held(self, edit: Edit) -> int | None:
        """Return how many elements from before `edit` the state holds, or None if it is unknown."""
        return None if self._iterstate_node.recipe.plan.keeps_elements else 0

    def state_when_added(self, position: int, key: Any, rules: RestoreRules) -> Any:
        """Return the state of this new stage, for an upstream that has given `position` elements.

        `key` names the input that goes on, if the plan has `adopts_input`.
        """
        state = self.save()
        return state() if callable(state) else state

    def data_fingerprint(self) -> Any:
        """Return what else decides the elements, besides the settings, for a disk cache.

        It is a storable value, `()` if there is nothing, or None if the stage cannot tell.
        """
        recipe = self._iterstate_node.recipe
        if recipe.plan.kind:  # Such a stage has put its arguments in its settings.
            return ()
        given = [*recipe.args, *sorted(recipe.kwargs.items())]
        data = [leaf for _, leaf in trees.leaves(given) if not callable(leaf)]
        return list(map(codec.fingerprint, given)) if codec.fingerprint(data) else None


class GeneratorStage(Stage):
    """A base for stages that work one element at a time, and are written as one generator."""

    _elements: Iterator[Any] | None = None

    def generate(self) -> Iterator[Any]:
        """Yield the remaining elements. At each `yield`, `save` has to give the state after it."""
        raise NotImplementedError

    def read_each(self) -> Iterator[Any]:
        self._elements = self._elements or self.generate()
        return self._elements

    def read(self, n: int) -> Block:
        return [*islice(self._elements or self.read_each(), n if n < sys.maxsize else None)]

    def close(self) -> None:
        self._elements = None  # It refers to this stage, which would otherwise not be freed.


class IndexedSource(Stage):
    """A base for stages that do all their reading through `read_at`."""

    @functools.cached_property
    def forecast(self) -> Forecast | None:
        """What announces the next positions, for a stage that is read in order."""
        return Forecast(self.node) if self.node.recipe.element_bytes else None

    def group_end(self, start: int, size: int) -> int:
        """Return the end of about `size` positions from `start` that are best fetched together."""
        return start + size

    def read(self, n: int) -> Block:
        start = self.node.position
        stop = min(start + n, self.node.recipe.length)
        if self.forecast:
            self.forecast.update(start)
        return self.read_at(np.arange(start, stop)) if start < stop else []

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        start = self.node.position
        passed = max(0, min(n, self.node.recipe.length - start))
        offsets = between(offsets, 0, passed)
        if offsets and self.forecast:
            self.forecast.update(start, offsets)
        return self.read_at(as_positions(offsets) + start) if offsets else [], passed


# A record, an Unknown, a tuple or list of origins, or a function that gives one when it is wanted.
Origin: TypeAlias = Any


class Unknown(NamedTuple):
    reason: str
    file: str | None = None


RESTORED = Unknown("a stage held it when the run was changed, resized or given another state")


class Tracer:
    """Follows the elements through one stage, for `Saver.origins`. Name its class in `tracer`.

    A normal run makes none. While tracing, the stage is read one element at a time, and its tracer
    is made after any restore, just before the first read. This class says that an element is made
    of all that the stage read for it, which is right for a stage that holds and drops nothing.

    Args:
        stage: The running stage.

    Attributes:
        holds_origins: A subclass sets it to True if it keeps an origin after `take`. Then it also
            sees the elements that are skipped.
        restored: The origin to give for an element that came with a restored state.

    Example:
        >>> import iterstate as its
        >>> from iterstate.engine import Tracer
        >>> class Pairs(its.Stage):
        ...     tracer = Tracer
        ...     def read(self, n):
        ...         block = self.upstream.read(2 * n)
        ...         return list(zip(block[::2], block[1::2]))
        >>> list(its.range(4).apply(Pairs))
        [(0, 1), (2, 3)]
    """

    holds_origins: ClassVar[bool] = False
    restored: ClassVar[Origin] = RESTORED

    def __init__(self, stage: Any) -> None:
        self.stage = stage
        self.arrived: list[Origin] = []

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        """Note that the stage is getting `element` from the input `upstream`.

        The elements that it read during its restore are added first.

        Example:
            >>> from iterstate.engine import Tracer
            >>> class WithoutZeros(Tracer):
            ...     def add(self, element, origin, upstream):
            ...         if element != 0:
            ...             self.arrived.append(origin)
        """
        self.arrived.append(origin)

    def take(self, position: int) -> Origin:
        """Return the origin, or a list of those, of the element that the stage has just given.

        Example:
            >>> from iterstate.engine import Tracer
            >>> class FirstOnly(Tracer):
            ...     def take(self, position):
            ...         return super().take(position)[0]
        """
        arrived, self.arrived = self.arrived, []
        return arrived

    def _take_at(self, position: int) -> Origin:
        """As `take`, after `read_at`."""
        return self.take(position)
