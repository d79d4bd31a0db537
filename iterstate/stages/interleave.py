"""Several pipelines, one for each input element, read in turn."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

from .. import args
from ..engine import Change, Context, Edit, Node, RestoreRules, Role, SavedStage
from ..engine.context import Run
from ..engine.functions import built_on_the_run
from ..engine.listing_scope import call_with, seen_files
from ..engine.recipe import ENDLESS, Plan, Recipe, recipe_of
from ..engine.saved import flatten, to_saved, unflatten
from ..engine.stage import GeneratorStage
from ..engine.stats import counts
from ..errors import DataError, MismatchError
from ..store import trees

_MAX_EMPTY_INPUTS = 10_000
_NOTHING: Any = object()


class Interleave(GeneratorStage):
    """There are `cycle` slots, each with one open pipeline. They each give `block_size` in turn."""

    def __init__(self, upstream: Node, fn: Callable[[Any], Any], cycle: int, block: int) -> None:
        self.upstream, self.cycle, self.block_size = upstream, int(cycle), int(block)
        self.make_pipeline = partial(_build, fn, self.node.context)
        self.sample = cache(partial(_sample, self.node.recipe, self.node.context, upstream.context))
        self.opened: dict[int, Node] = {}
        self.elements: dict[int, Iterator[Any]] = {}  # Those of each open pipeline.
        # For each slot, the position and the value of its element. Snapshots share this dict, so it
        # is replaced and never changed.
        self.slots: dict[int, tuple[int, Any]] = {}
        self.turn = self.taken = 0
        self.saved_counts: list[Any] = []  # Of the mixes in the inputs that have ended.

    def generate(self) -> Iterator[Any]:
        elements, cycle, block_size, empty_inputs = self.elements, self.cycle, self.block_size, 0
        has_extra = max([self.turn, *elements]) >= cycle  # A restore may have lowered the cycle.
        while elements or not self.upstream.ended:
            turn, element = self.turn, _NOTHING
            if turn not in elements and turn < cycle and (block := self.upstream.read(1)):
                self.open(turn, self.upstream.position - 1, block[0])
            if turn in elements and (element := next(elements[turn], _NOTHING)) is _NOTHING:
                self.check_empty(empty_inputs := empty_inputs + 1)
                self.close_slot(turn)
            if element is not _NOTHING and self.taken + 1 < block_size:
                self.taken += 1
            elif turn + 1 < cycle or not has_extra:
                self.turn, self.taken = (turn + 1) % cycle, 0
            else:
                self.turn, self.taken = min((x for x in elements if x > turn), default=0), 0
            if element is not _NOTHING:
                empty_inputs = 0
                yield element

    def check_empty(self, inputs_in_a_row: int) -> None:
        if inputs_in_a_row > _MAX_EMPTY_INPUTS + self.cycle and self.node.recipe.endless:
            raise DataError(
                f"{self.node.recipe.label}, found {_MAX_EMPTY_INPUTS} inputs in a row empty, and "
                "its upstream has no end. Are the files empty, or is everything filtered out?"
            )

    def open(self, slot: int, position: int, element: Any) -> Node:
        inner = self.node.call(position, self.make_pipeline, trees.copy(element))
        self.warn_of_overlaps(inner)
        context = inner_context(self.node.recipe, self.node.context, position, element)
        self.opened[slot] = self.node.open_input(inner, context)
        self.elements[slot] = self.opened[slot].read_each()
        self.slots = {**self.slots, slot: (position, element)}
        return self.opened[slot]

    def close_slot(self, slot: int) -> None:
        node = self.opened.pop(slot)
        del self.elements[slot]
        self.slots = {other: held for other, held in self.slots.items() if other != slot}
        if counts.may_have_counts(node.recipe):
            self.saved_counts = counts.kept(self.saved_counts, node.snapshot(), counts.OPENED)
        self.node.close_input(node)

    def warn_of_overlaps(self, inner: Recipe) -> None:
        recipe, context = self.node.recipe, self.node.context
        if recipe.inputs[0].period < self.cycle and any("files" in r.data for r in inner.walk()):
            context.run.warn_once(
                f"{recipe.label}, follows a repeat of too few files: cycle={self.cycle}, times the "
                "number of shards or lanes, is above their number. So a file is open twice, and "
                "its records come twice close together. Repeat after the interleave, as in "
                "files(...).shuffle().interleave(...).repeat(), or lower cycle"
            )
        sharded = any(count > 1 for _, count in set(inner.shards) - set(recipe.shards))
        if sharded and context.random_stage and not context.lane:
            context.run.warn_once(
                f"{context.random_stage}, draws alike on all ranks, because it cannot see the "
                f"shard inside the function of {recipe.label}. Shard before or after the "
                "interleave, or give each rank another seed"
            )

    def save(self) -> Any:
        state = {"turn": self.turn, "taken": self.taken, "slots": self.slots}
        state |= {"counts": self.saved_counts} if self.saved_counts else {}
        if self.node.context.is_reread and not self.upstream.position:
            return partial(_with_sample, state, self.sample)
        if not self.slots and self.may_have_split:
            return partial(_with_sample_of_split, state, self.sample, self.node.context.is_split)
        return state

    @cached_property
    def may_have_split(self) -> bool:
        """Whether to look for a split, between whose parts an edit could move records."""
        recipe = self.node.recipe
        sources = (one for one in recipe.walk() if not one.inputs)
        is_likely = self.node.context.is_split or recipe.functions.may_call("split")
        return is_likely and all(one.indexed or one.plan.inventory for one in sources)

    @classmethod
    def plan(cls, upstream: Recipe, fn: Callable[[Any], Any], cycle: int, block: int) -> Plan:
        settings = {"cycle": args.whole("cycle", cycle, 1), "block": args.whole("block", block, 1)}
        plan = Plan("interleave", settings, {"fn": args.function("fn", fn)}, keeps_elements=True)
        # It counts as random, because the pipelines that it opens may draw and need their own keys.
        return plan._replace(random=True, period=ENDLESS)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(takes_unparsed=False)  # The function gets these elements.

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        upstream, *opened = saved.inputs
        inputs = f"the inputs of {self.node.recipe.label}"
        is_removed = rules.load_upstream(self.upstream, upstream, self.node.recipe)
        rules.outcome.removed_paths.clear()  # What comes out of this stage has been read.
        self.turn, self.taken = saved.state["turn"], min(saved.state["taken"], self.block_size - 1)
        if rules.past and saved.state.get("sample"):
            self.compare_sample(saved.state, is_removed, rules.within(inputs))
        self.saved_counts = saved.role.counts()
        # Slots and inputs are both in the order in which they were opened.
        slots = rules.relocate(saved.state["slots"]).items()
        for (slot, (position, element)), state in zip(slots, opened, strict=True):
            if is_removed(saved.state["slots"][slot][1]):
                self.taken *= slot != self.turn
                continue
            branch = f"input {position} of {self.node.recipe.label}"
            try:
                node = self.open(slot, position, element)
            except FileNotFoundError as error:
                rules.accept_if_allowed("data", f"{branch}, was open and is gone: {error}")
            else:
                node.load(state, rules.within(branch, inputs))

    def compare_sample(self, state: Any, is_removed: Any, rules: RestoreRules) -> None:
        """Check what the function builds now against what it built for the same element."""
        element = state.get("sampled", _NOTHING)
        if element is _NOTHING or not is_removed(element):
            place = self.node.recipe, self.node.context, self.upstream.context
            with _first_input(*place, rules.relocate(element)) as (_, first):
                if first:
                    first.load(unflatten(state["sample"]), rules)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name in ("cycle", "block"):
            rules.accept_edit(self.node.recipe, change, shifts=True)
        return change.name in ("cycle", "block")

    def data_fingerprint(self) -> Any:
        """What the function builds may depend on more than its code shows, such as the rank."""
        return [[row["kind"], row["settings"], row["data"]] for row in self.sample()[1] or ()]

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        drawing = [node.recipe for node in self.opened.values() if node.recipe.may_be_random]
        # An input's draws depend on its position, on which the shards inside it have to agree.
        is_shared = any(count > 1 for recipe in drawing for _, count in recipe.shards)
        if edit.via is self.upstream and drawing and (edit.rekeys or (edit.shifts and is_shared)):
            raise MismatchError(
                f"{edit.text}. That would give other draws to the pipelines that "
                f"{rules.name(self.node.recipe)} has open. Put it back to resume, and make the "
                "change after the interleave"
            )

    def count_held(self, edit: Edit) -> int:
        return len(self.slots) if edit.via is self.upstream else 0


def _build(fn: Callable[[Any], Any], context: Context, element: Any) -> Recipe:
    def build() -> Any:
        built_on_the_run.set(True)  # `call_with` runs this in a copy of the context.
        return fn(element)

    pipeline = call_with(seen_files, context.seen_files, build)
    return recipe_of(pipeline, "what interleave's fn returns (else use flat_map)")


def inner_context(recipe: Recipe, context: Context, position: int, element: Any) -> Context:
    identity = recipe.random_index, tuple(sorted(set(recipe.shards))), position
    opened_as, opened_for = (*context.opened_as, identity), (*context.opened_for, element)
    return context.within("interleave")._replace(opened_as=opened_as, opened_for=opened_for)


@contextlib.contextmanager
def _first_input(
    recipe: Recipe, context: Context, outer: Context, element: Any = _NOTHING
) -> Iterator[tuple[Any, Node | None]]:
    """Build a copy of the pipeline for an element, by default the first, and give both.

    `outer` is the context of the interleave's upstream.
    """
    with contextlib.ExitStack() as stack:
        run, first = stack.enter_context(contextlib.closing(Run())), None
        with contextlib.suppress(Exception):  # It is raised where that pipeline is read.
            if element is _NOTHING:
                upstream = Node(recipe.inputs[0], outer._replace(run=run, is_inline=True))
                stack.callback(upstream.close)
                (element,) = upstream.read(1)
            inner = inner_context(recipe, context._replace(run=run, is_inline=True), 0, element)
            first = Node(_build(recipe.args[0], context, trees.copy(element)), inner)
            stack.callback(first.close)
        yield element, first


def _sample(recipe: Recipe, context: Context, outer: Context) -> tuple[Any, Any]:
    with _first_input(recipe, context, outer) as (element, first):
        return element, flatten(to_saved(first.snapshot())) if first else None


def _with_sample(state: dict[str, Any], take: Callable[[], Any]) -> Any:
    """With no input open, the state of the first one shows which stages the function builds."""
    return state | {"sample": take()[1]}


def _with_sample_of_split(state: dict[str, Any], take: Callable[[], Any], is_split: bool) -> Any:
    """This sample has its element, as the first may be another one after files are added."""
    element, sample = take()
    if sample and (is_split or any(one.role.splits for one in unflatten(sample).walk())):
        return state | {"sample": sample, "sampled": element}
    return state


class _InterleaveRole(Role, kinds=["interleave"]):
    opens_pipelines = may_read_files = True

    def counts(self) -> list[Any]:
        state = self.state.args[0] if callable(self.state) else self.state  # See `_with_sample`.
        return list(state.get("counts", []))
