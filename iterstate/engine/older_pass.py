"""What changes for the stages downstream of a source that keeps an older order of its files."""

from __future__ import annotations

from typing import Any

from ..errors import MismatchError
from .blocks import Block, Positions
from .context import Context
from .history import BLANK
from .recipe import ENDLESS, Recipe, make_recipe
from .stage import Stage


def downstream_recipe(recipe: Recipe, inputs: dict[Any, Recipe], context: Context) -> Recipe:
    """Return `recipe` with the length and the holes that follow from its inputs in this pass."""
    if all(one.holes is None for one in inputs.values()):
        return recipe
    holes = frozenset[int]().union(*(one.holes or () for one in inputs.values()))
    if holes and not (recipe.plan.passes_holes or recipe.plan.speed_only):
        raise MismatchError(
            f"files were removed, and {recipe.label}, stands between them and a full shuffle, or "
            "shards that stood at different places. It would shift the other elements. Put the "
            "files or the stages back to resume. Then make the change where a new epoch begins, or "
            'pass over their records with on_error="skip" or a filter after the shard'
        )
    length = recipe.length if recipe.length == ENDLESS else None
    if recipe.planned_with:
        stage, args, kwargs = recipe.planned_with
        upstream = [*inputs.values()] if type(recipe.upstream) is list else inputs.get(None, inputs)
        length = make_recipe(stage, upstream, *args, **kwargs).length
    return recipe._replace(length=length, holes=frozenset(h for h in holes if h < context.dealers))


class Blanks(Stage):
    """Under `Context.finds_holes`, it runs in place of a stage that has no holes to find."""

    def __init__(self, upstream: Any, /, *_: Any, **__: Any) -> None:
        self.upstream = upstream

    def read_at(self, positions: Positions) -> Block:
        return [BLANK] * len(positions)
