"""A pipeline as an immutable value: what each stage declares, and what follows from that."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, Literal, NamedTuple, TypeAlias

from .edges import BlockSize
from .functions import NO_FUNCTIONS, Functions
from .roles import Role, role_of

ENDLESS = math.inf
MAX_DEPTH = 256
_SHALLOW = 64  # So many stages fit into Python's usual 1,000 stack frames.
_FRAMES = 16  # No stage takes more, whether it is read, saved, restored or pickled.

Flag: TypeAlias = Literal["reads_ahead", "moves_to_device"]


class Plan(NamedTuple):
    """What a stage declares about itself before it runs. `Stage.plan` returns one.

    Every field is optional. docs/contributing/hooks.md says when each is needed.

    Attributes:
        kind: The name under which the stage is shown and stored. The default is the class's name.
            A stage that sets it vouches that its plan is complete: `random` is set if it draws, and
            all that decides its stream is in `settings` or `data`.
        settings: The values that decide the stream. A restore compares them.
        options: Values that are only shown, such as numbers of workers, and the stage's functions,
            which a restore compares by their code and the values that they use.
        data: What identifies a source's data. A change needs `allow={"data"}`.
        arguments: What the constructor gets after `upstream`. The default is what `plan` got.
        stage: Another class to run in place of the one that was planned.
        inline_stage: The class to run under `Context.is_inline`. It gives the same stream with no
            threads or workers, and writes nothing.
        upstream: Other inputs to read in place of those that were given.
        length: The number of elements, `math.inf` if there is no end, or None if it is unknown.
            A `one_to_one` stage need not set this or `indexed`.
        endless: Whether the stream ends only if it is empty. The default follows from the length,
            or else from the inputs.
        indexed: Whether `read_at` works.
        element_bytes: For a source that gains by `Stage.expect`, about how many bytes it fetches or
            holds for each element. That decides how many are announced at a time.
        period: How many elements come before the same ones come again.
        block: The `block` of `shuffle` and `shard` whose edges the stage sets or keeps, and which
            its `blocks` gives. A stage that is one to one and keeps the order need not set it.
        random: Whether the stage draws. Each such stage of a chain gets another random key.
        random_base: The number from which random stages are counted from here on.
        varies_by_epoch: Whether each epoch gives another stream. The default is as upstream.
        shard: `(index, count)`, if the stage gives one rank's share of a stream.
        allows_resizing: Whether a batch size or a limit upstream may change at a restore.
        allows_resharding: Whether the world size may change at a restore. That is right only if
            the stage keeps nothing between reads, draws nothing, and may group the elements of a
            new world size in a new way, as `batch` does.
        optional: Whether the stage may be added or removed with `allow={"stages"}`. That is right
            only if it has one input, and keeps no elements between reads.
        adopts_input: Whether the stage may be added with the saved pipeline as one of its inputs.
        one_to_one: The same as `Stage.one_to_one`, for a stage whose arguments decide that. It
            has to set `length` and `indexed` itself.
        ignores_values: Whether the values of the elements have no bearing on which come out, and
            where. That is taken to hold for any stage that is one to one.
        keeps_elements: Whether the state holds elements, so that it matters where they live.
        speed_only: Whether the stage has no state at all, so that it may be added or removed.
        implicit: Whether another stage has put it there, so that `stats` counts it with that one.
        reads_ahead: Whether the stage reads elements before they are asked for.
        moves_to_device: Whether the stage moves elements to an accelerator.
        needs_callers_thread: Whether the stage cannot run on a prefetch thread.
        make_elements: The `make` of a lazy block whose items can be stored. A shuffle buffer then
            asks for those items (`Context.wants_items`), keeps them, and calls this as they leave.
        redacted: Elements that hold a secret, and what a state stores in their place.
        inventory: The list of files of a built-in source, which a state stores once.
        passes_holes: Whether files may be removed although the stage stands before a full shuffle
            or a shard. Each removed element is then a placeholder, a hole, which the stage has to
            hand on as it is, without holding it or moving other elements because of it.

    Example:
        >>> from iterstate.engine import Plan
        >>> Plan("halve", settings={"step": 2}, length=5).indexed
        False
    """

    kind: str = ""
    settings: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}
    data: Mapping[str, Any] = {}
    arguments: tuple[Any, ...] | None = None
    stage: type | None = None
    inline_stage: type | None = None
    upstream: Any = None

    length: Any = None
    endless: bool | None = None
    indexed: bool = False
    period: float | None = None
    block: BlockSize | None = None

    random: bool = False
    random_base: int | None = None
    varies_by_epoch: bool | None = None

    shard: tuple[int, int] | None = None

    allows_resizing: bool = False
    allows_resharding: bool = False
    optional: bool = False
    adopts_input: bool = False
    one_to_one: bool = False
    ignores_values: bool = False
    keeps_elements: bool = False
    speed_only: bool = False
    reads_ahead: bool = False
    moves_to_device: bool = False
    needs_callers_thread: bool = False
    make_elements: Callable[[list[Any]], list[Any]] | None = None
    redacted: Mapping[str, str] | None = None
    inventory: Any = None
    passes_holes: bool = False
    implicit: bool = False
    element_bytes: float = 0


DEFAULT_PLAN = Plan(keeps_elements=True)


class Call:
    """What `make_recipe` was given, so that a pipeline can be planned again for another rank.

    It has no bearing on whether recipes are equal, and pickling leaves it behind.
    """

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Call)

    def __reduce__(self) -> Any:
        return _no_call, ()


def _no_call() -> None:
    return None


class Recipe(NamedTuple):
    """One stage with everything upstream of it. `Stage.plan` gets its upstream as a Recipe.

    Attributes:
        length: The number of elements, `math.inf` if there is no end, or None if it is unknown.
        indexed: Whether elements can be read by position.
        plan: What the stage declared. The other attributes are derived by `make_recipe`.

    Example:
        >>> import iterstate as its
        >>> from iterstate.engine import Plan
        >>> class EveryOther(its.Stage):
        ...     @classmethod
        ...     def plan(cls, upstream):
        ...         return Plan(length=(upstream.length + 1) // 2)
        ...     def read(self, n):
        ...         return self.upstream.read(2 * n)[::2]
        >>> len(its.range(5).apply(EveryOther))
        3
    """

    stage: Any  # The subclass of Stage, and what it is constructed with after `upstream`.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    plan: Plan
    upstream: Any  # None, a Recipe, or a list or dict of them.
    inputs: tuple[Recipe, ...]
    kind: str
    role: Role
    settings: dict[str, Any]
    data: dict[str, Any]
    length: Any
    endless: bool
    indexed: bool
    period: float
    depth: int  # The number of stages in the longest chain that ends here.
    random_index: int  # This stage's number among the random ones, or that of the last before it.
    shards: tuple[tuple[int, int], ...]  # Every shard that the elements have gone through.
    current_shard: tuple[int, int] | None  # The shard whose positions are still those of elements.
    varies_by_epoch: bool
    may_be_random: bool  # Whether this stage or one upstream is random, or may call `Stage.rng`.
    element_bytes: float = 0  # The largest `Plan.element_bytes` of its sources.
    functions: Functions = NO_FUNCTIONS
    # What `make_recipe` got for an indexed stage, so that it can be planned on other lengths.
    planned_with: tuple[Any, tuple[Any, ...], Mapping[str, Any]] | None = None
    # It is set only for a running stage whose source keeps an older order of its files. Then it
    # has the `stop` of each kind of `Hole` that the stage may give, in this pass or a later one.
    holes: frozenset[int] | None = None
    call: Call | None = None  # It is kept only at or after a shard.

    @property
    def label(self) -> str:
        return f"stage {self.depth}, {self.kind}"

    @property
    def one_to_one(self) -> bool:
        return self.plan.one_to_one or bool(self.stage.one_to_one)

    @property
    def looks_at_values(self) -> bool:
        """Whether other values from upstream may put its elements at other positions."""
        plan = self.plan
        only_orders = (plan.random or self.role.has_lanes) and not self.functions.given
        return not (self.one_to_one or plan.ignores_values or (plan.kind and only_orders))

    @property
    def keeps_order(self) -> bool:
        """Whether each of its elements stands for the input at the same position."""
        return self.plan.speed_only or (self.role.keeps_positions and self.one_to_one)

    def edge_source(self, block: BlockSize) -> Recipe | None:
        """The nearest stage that sets the edges of blocks. None means they count from the start.

        A repeat begins a new block with each pass, if the length of a pass is known.
        """
        while self.keeps_order:
            self = self.inputs[0]
        if not self.role.repeats:
            return self if self.plan.block == block else None
        is_known = isinstance(block, int) and self.inputs[0].length not in (None, ENDLESS)
        return self if is_known or self.inputs[0].edge_source(block) else None

    def has(self, flag: Flag) -> bool:
        """Whether the plan of this stage, or of any upstream, has `flag` set."""
        return any(getattr(recipe.plan, flag) for recipe in self.walk(every_lane=True))

    def walk(self, every_lane: bool = False) -> Iterator[Recipe]:
        """This stage and those upstream, the sources first. One lane stands for all by default."""
        for recipe in self.inputs[: 1 if self.role.has_lanes and not every_lane else None]:
            yield from recipe.walk(every_lane)
        yield self

    def __repr__(self) -> str:
        shown = {**self.data, **self.settings, **self.plan.options}
        words = [f"{name}={brief(value)}" for name, value in shown.items() if name[0] != "_"]
        inputs = list(map(repr, self.inputs[: 1 if self.role.has_lanes else None]))
        if len(inputs) == 1:
            return f"{inputs[0]}.{self.kind}({', '.join(words)})"
        return f"{self.kind}({', '.join(inputs + words)})"


def make_recipe(stage: Any, upstream: Any, /, *args: Any, **kwargs: Any) -> Recipe:
    """Plan a stage on top of `upstream`, and derive all that depends on the stages before it."""
    # A stage that knows nothing of the hook may have a method or a value of its own named `plan`.
    planned = type(stage.plan) is MethodType
    plan: Plan = stage.plan(upstream, *args, **kwargs) if planned else DEFAULT_PLAN
    settings, call = dict(plan.settings), Call(stage, upstream, args, kwargs)
    if type(upstream) in (list, dict):
        settings["inputs"] = len(upstream) if type(upstream) is list else list(upstream)
    upstream = upstream if plan.upstream is None else plan.upstream
    inputs = tuple(keyed(upstream).values())
    only, role = inputs[0] if len(inputs) == 1 else None, role_of(plan.kind, settings)

    depth, random_index, shards = 1, 0, list[tuple[int, int]]()
    endless = varies = may_be_random = False
    element_bytes = plan.element_bytes
    for recipe in inputs:
        depth = max(depth, recipe.depth + 1)
        random_index = max(random_index, recipe.random_index)
        shards += () if role.has_lanes else recipe.shards
        endless, varies = endless or recipe.endless, varies or recipe.varies_by_epoch
        may_be_random |= recipe.may_be_random
        element_bytes = max(element_bytes, recipe.element_bytes)
    if depth > MAX_DEPTH:
        raise ValueError(
            f"a pipeline can be at most {MAX_DEPTH} stages deep. Join functions into one map, and "
            "give concat all its inputs in one call"
        )
    make_room(depth)
    if plan.keeps_elements and any(recipe.has("moves_to_device") for recipe in inputs):
        settings["after_to_device"] = True
    length, indexed = plan.length, plan.indexed
    if stage.one_to_one and only:
        length, indexed = only.length, only.indexed and stage._implements("read_at")
    elif plan is DEFAULT_PLAN:
        endless = False
    endless = endless if length is None else length == ENDLESS
    keeps_shard = role.transforms or plan.speed_only
    planned_with = (stage, args, kwargs) if indexed and inputs and plan.upstream is None else None
    functions: dict[Any, Any] = {} if plan.kind else dict(enumerate(args))
    functions |= plan.options if plan.kind else {**kwargs, **plan.options}
    held = NO_FUNCTIONS
    if any(map(callable, functions.values())):
        held = Functions(functions, role.opens_pipelines, role.only_drops)
    args, kwargs = (args, kwargs) if plan.arguments is None else (plan.arguments, {})
    given = plan.stage or stage, args, kwargs, plan, upstream, inputs
    return Recipe(
        *given,
        kind=plan.kind or stage.__name__,
        role=role,
        settings=settings,
        data=dict(plan.data),
        length=length,
        endless=endless if plan.endless is None else plan.endless,
        indexed=indexed,
        period=plan.period or (only.period if only and not role.has_lanes else math.inf),
        depth=depth,
        random_index=(plan.random_base or random_index) + plan.random,
        shards=(*shards, plan.shard) if plan.shard else tuple(shards),
        current_shard=only.current_shard if only and keeps_shard else plan.shard,
        varies_by_epoch=varies if plan.varies_by_epoch is None else plan.varies_by_epoch,
        may_be_random=may_be_random or plan.random or not plan.kind,  # See `Plan.kind`.
        element_bytes=element_bytes,
        functions=held,
        planned_with=planned_with,
        call=call if shards or plan.shard else None,
    )


def make_room(depth: int) -> None:
    """Raise Python's recursion limit for a deep pipeline, as each stage calls the one before."""
    if depth > _SHALLOW:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES * MAX_DEPTH))


def keyed(upstream: Any) -> dict[Any, Recipe]:
    """The inputs of a stage by their index or name. A lone input has the key None."""
    if type(upstream) is Recipe:
        return {None: upstream}
    return upstream if type(upstream) is dict else dict(enumerate(upstream or ()))


class HasRecipe:
    """The base of Pipeline, by which the layers under it recognise one."""

    _recipe: Recipe


def recipe_of(pipeline: Any, what: str) -> Recipe:
    if not isinstance(pipeline, HasRecipe):
        raise TypeError(f"{what} must be a Pipeline, not {type(pipeline).__name__}")
    return pipeline._recipe


def brief(value: Any) -> str:
    text = getattr(value, "__name__", None) or repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
