"""Starting a pass again, after a change that gives it another order, such as a corrected seed.

No place in the new order matches the saved one. So with `allow={"stages"}` the pipeline goes back
to the start of its epoch, and each `repeat` to the start of its pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..context import Context
from ..node import running
from ..recipe import Recipe, keyed
from ..saved import SavedStage, to_saved
from .matching import changes, required_part
from .rules import RestoreRules


class _Pair(NamedTuple):
    """A stage that is not optional, and its saved state. That is None for a new shard."""

    recipe: Recipe
    saved: SavedStage | None
    path: tuple[Any, ...]
    is_shared: bool  # Whether a shard downstream deals its elements out to several ranks.


def restarted(recipe: Recipe, given: list[SavedStage], rules: RestoreRules) -> SavedStage | None:
    """Return the state to load in place of those `given`, if the order of the pass has changed."""
    may_follow_others = "stages" in rules.allow and recipe.shards
    if not may_follow_others and all(_is_same_chain(recipe, tree) for tree in given):
        return None
    ranks = [list(_pairs(recipe, tree)) for tree in given]
    found = [_new_order(pairs) for pairs in ranks if not any(map(_is_other_shard, pairs))]
    text, undo = found[0] if found and all(found) else ("", "Undo that")  # type: ignore[misc]
    text = text or _realigned(recipe, given[0])
    if may_follow_others:  # A rank whose own seed stays has to follow.
        ranks = [list(_pairs(recipe, tree)) for tree in rules.all_ranks()]
        others = (_new_order([pair for pair in pairs if pair.is_shared]) for pairs in ranks)
        same_data = not any(_changed_data(pairs) for pairs in ranks)
        if not text and same_data and (other := next(filter(None, others), None)):
            text = f"on another rank, {other[0]}"
        if not text and _read_one_shard(ranks[1:] if len(given) == 1 else ranks):
            text = "all ranks had read the same shard"
    if not text:
        return None
    for stage, saved, _, _ in _pairs(recipe, given[0]):
        if saved:
            stage.role.check_restart(stage, saved, rules)
    rules.require("stages", text, undo=undo)
    rules.outcome.warnings.append(f"{text}, so the order is another, and the pass starts again")
    for change in _changed_data(ranks[0]):
        rules.accept_if_allowed("data", change)
    passes: dict[Any, int] = {}
    for _, saved, path, _ in (pair for pairs in ranks for pair in pairs):
        if saved and (role := saved.role).repeats:
            passes[path] = min(role.pass_number, passes.get(path, role.pass_number))
    return _at_start(recipe, passes, rules.epoch)


def _is_same_chain(recipe: Recipe, saved: SavedStage) -> bool:
    """Say whether both are one chain with the same settings. That is usual, and quick to see."""
    while len(recipe.inputs) <= 1:
        if not recipe.plan.speed_only:
            if recipe.kind != saved.kind or len(recipe.inputs) != len(saved.inputs):
                return False
            if changes(saved.settings, recipe.settings):
                return False
            if not recipe.inputs:
                return True
            saved = saved.inputs[0]
        recipe = recipe.inputs[0]
    return False


def _pairs(
    recipe: Recipe, saved: SavedStage, path: tuple[Any, ...] = (), is_shared: bool = False
) -> Iterator[_Pair]:
    """Walk both pipelines from their ends, as far as their required stages agree."""
    recipe, saved = required_part(recipe, saved)
    role = recipe.role
    divides = role.is_shard and recipe.settings["count"] > 1
    if divides and not any(one.role.is_shard or one.role.has_lanes for one in saved.walk()):
        yield _Pair(recipe, None, path, is_shared)
        yield from _pairs(recipe.inputs[0], saved, (*path, None), True)
    elif recipe.kind == saved.kind and (role.splits or role.setting == saved.role.setting):
        yield _Pair(recipe, saved, path, is_shared)
        for key, upstream, state in _inputs(recipe, saved):
            yield from _pairs(upstream, state, (*path, key), is_shared or divides)


def _inputs(recipe: Recipe, saved: SavedStage) -> Iterator[tuple[Any, Recipe, SavedStage]]:
    inputs = keyed(recipe.upstream)
    names = saved.role.input_names if recipe.role.mixes or recipe.role.has_lanes else None
    for key, state in zip(names or inputs, saved.inputs, strict=False):
        if key in inputs:
            yield key, inputs[key], state


def _new_order(pairs: list[_Pair]) -> tuple[str, str] | None:
    """Return the first difference that gives another order, and how to undo it."""
    for recipe, saved, _, _ in pairs:
        if saved is None:
            return f"{recipe.label}, was added", "Undo that"
        if recipe.role.shuffles or recipe.role.mixes or recipe.role.has_blocks:
            for change in changes(saved.settings, recipe.settings):
                if change.name in ("seed", "reshuffle", "block", "window"):
                    return f"{recipe.label}, {change}", f"Set {change.name}={change.saved!r}"
        if recipe.role.shuffles and recipe.role.is_sampler and saved.position:
            before, now = _global_seeds(saved), _global_seeds(recipe)
            if len(before) == len(now) and sum(before) < sum(now):
                return f"{recipe.label}, has a new global_seed before it", "Undo that"
    return None


def _global_seeds(stage: Any) -> list[bool]:
    """For each stage up to this one that can have a `global_seed`, say whether it has."""
    return [one.role.augments for one in stage.walk() if one.role.takes_global_seed]


def _is_other_shard(pair: _Pair) -> bool:
    now, before = pair.recipe.plan.shard, pair.saved and pair.saved.role.share
    return bool(now and before and before[1] == now[1] and before[0] != now[0])


def _read_one_shard(ranks: list[list[_Pair]]) -> bool:
    """Say whether several ranks were all saved with the first shard, as when `rank=` is missing."""

    def shards(pairs: list[_Pair]) -> list[tuple[int, int]]:
        return [p.saved.role.share or (0, 1) for p in pairs if p.saved and p.recipe.plan.shard]

    first, *others = [shards(pairs) for pairs in ranks] or [[]]
    is_divided = any(count > 1 for _, count in first)
    return bool(others) and is_divided and all(other == first for other in others)


def _changed_data(pairs: list[_Pair]) -> list[str]:
    found = ((p.recipe, changes(p.saved.data, p.recipe.data)) for p in pairs if p.saved)
    return [f"{r.label}, {one}" for r, all_ in found for one in all_ if one.name[0] != "_"]


def _realigned(recipe: Recipe, tree: SavedStage) -> str:
    """Describe a saved `zip` whose inputs got different orders from one seed, if it was mended.

    Only formats 1 and 2 can hold one.
    """
    present = [_orders(one) for one in recipe.walk() if _zips(one)]
    for saved in tree.walk() if present else ():
        orders = _orders(saved) if _zips(saved) else []
        if orders not in present and len({seed for seed, _ in orders}) < len(set(orders)):
            return "a zip's inputs were shuffled differently with one seed, which is mended"
    return ""


def _zips(stage: Recipe | SavedStage) -> bool:
    return stage.role.pairs_inputs and stage.role.is_stateless


def _orders(stage: Any) -> list[tuple[Any, int]]:
    """For each shuffle before a zip, its seed and the count of the random maps before it."""
    found = []
    for upstream in stage.inputs:
        chain = [upstream]
        while chain[-1].inputs:
            chain.append(chain[-1].inputs[0])
        found += [
            (one.settings["seed"], sum(earlier.role.augments for earlier in chain[at:]))
            for at, one in enumerate(chain)
            if one.role.shuffles
        ]
    return found


def _at_start(recipe: Recipe, passes: dict[Any, int], epoch: int) -> SavedStage:
    """Return the state of a new pipeline, with the last repeat of each branch in its saved pass."""
    with running(recipe, Context.at_start(epoch)) as node:
        tree = to_saved(node.snapshot())
    numbers = {id(p.saved): passes.get(p.path, 0) for p in _pairs(recipe, tree)}

    def moved(saved: SavedStage) -> SavedStage:
        if saved.role.repeats:
            return saved._replace(state=saved.role.state_at_pass(numbers.get(id(saved), 0)))
        return saved._replace(inputs=list(map(moved, saved.inputs)))

    return moved(tree)
