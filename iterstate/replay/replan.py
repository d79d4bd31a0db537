"""Planning a pipeline again, as another rank would have built it."""

import inspect
from collections.abc import Iterator
from typing import Any

from ..engine.recipe import HasRecipe, Recipe, make_recipe
from ..engine.roles import share_names
from ..engine.saved import SavedStage


def as_saved(recipe: Recipe, saved: SavedStage) -> Recipe:
    """Return the recipe with the shards of a saved state, as far as they can be matched.

    Nothing is checked here. Loading the state into the result does that.
    """
    # For each kind of stage that divides among ranks, whether its inputs are lanes.
    dividers = {one.kind: one.role.has_lanes for one in recipe.walk() if one.plan.shard}
    shards = list(_saved_shards(saved, dividers))
    if len(shards) != len(recipe.shards) and len(set(shards)) == 1:  # Some inputs were not open.
        shards = shards[:1] * len(recipe.shards)
    if len(shards) != len(recipe.shards) or tuple(shards) == recipe.shards:
        return recipe
    planned: Recipe = _planned_again(recipe, dict(zip(recipe.shards, shards, strict=True)))
    return planned


def _saved_shards(saved: SavedStage, dividers: dict[str, bool]) -> Iterator[tuple[int, int]]:
    """Yield the shards in the order of `Recipe.shards`, which leaves out those within lanes."""
    for upstream in () if dividers.get(saved.kind) else saved.inputs:
        yield from _saved_shards(upstream, dividers)
    if saved.kind in dividers and (share := saved.role.share):
        yield share


def _planned_again(value: Any, shards: dict[tuple[int, int], tuple[int, int]]) -> Any:
    """Return a recipe with its shards replaced. Other values are searched for pipelines."""
    if not _has_shard(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_planned_again(one, shards) for one in value)
    if type(value) is dict:
        return {key: _planned_again(one, shards) for key, one in value.items()}
    if not isinstance(value, Recipe):
        return type(value)(_planned_again(value._recipe, shards))
    if not value.call:  # It was pickled.
        return value
    stage, *given = value.call.parts
    upstream, args, kwargs = _planned_again(given, shards)
    if value.plan.shard:
        bound = inspect.signature(stage.plan).bind(upstream, *args, **kwargs)
        shard = shards.get(value.plan.shard, value.plan.shard)
        bound.arguments.update(zip(share_names(bound.arguments) or (), shard, strict=False))
        args, kwargs = bound.args[1:], bound.kwargs
    return make_recipe(stage, upstream, *args, **kwargs)


def _has_shard(value: Any, depth: int = 3) -> bool:
    """Say whether a value is or holds a pipeline that has a shard."""
    if type(value) in (list, tuple, dict):
        parts = value.values() if type(value) is dict else value
        return depth > 0 and any(_has_shard(one, depth - 1) for one in parts)
    recipe = value._recipe if isinstance(value, HasRecipe) else value
    return isinstance(recipe, Recipe) and bool(recipe.shards)
