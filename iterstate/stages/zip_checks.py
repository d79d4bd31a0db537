"""Refuses a `zip` whose inputs look aligned and are not, or look different and are not."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ..engine import Recipe
from ..engine.functions import identify


def check_orders(inputs: list[Recipe]) -> None:
    """A shuffle's order also depends on its buffer, and on the shards and random stages before."""
    orders: list[dict[Any, list[Any]]] = [{} for _ in inputs]
    for found, upstream in zip(orders, inputs, strict=True):
        for shuffle, varies in _shuffles(upstream):
            seed, buffer = shuffle.settings["seed"], shuffle.settings.get("buffer")
            # Streams of unknown lengths are taken to be equally long if their buffers are.
            length = shuffle.length if shuffle.length is not None else ("unknown", buffer)
            order = buffer, varies, shuffle.random_index, sorted(set(shuffle.shards))
            found.setdefault((seed, length), []).append(order)
    for (i, first), (j, second) in combinations(enumerate(orders), 2):
        for seed, _ in (key for key in first if second.get(key, first[key]) != first[key]):
            raise ValueError(
                f"inputs {i} and {j} of zip are both shuffled with seed={seed}, but would get "
                "different orders, as their shuffles or the random stages before those differ. To "
                "keep the pairs, shuffle after the zip. For unrelated orders, give different seeds"
            )


def _shuffles(recipe: Recipe, is_cached: bool = False) -> Iterator[tuple[Recipe, bool]]:
    """Yield each shuffle, and whether its order changes from epoch to epoch."""
    for upstream in recipe.inputs:
        yield from _shuffles(upstream, is_cached or recipe.kind == "cache")
    if recipe.kind == "shuffle":
        yield recipe, recipe.settings["reshuffle"] and not is_cached


def check_views(inputs: list[Recipe]) -> None:
    """Two augmentations of the same data with the same seed make the same draws."""
    drawing = [[one for one in upstream.walk() if _augments(one)] for upstream in inputs]
    for i, j in combinations(range(len(inputs)), 2):
        # One stage that feeds two different inputs shares its draws on purpose.
        pairs = [(a, b) for a in drawing[i][-1:] for b in drawing[j][-1:] if a is not b]
        pairs = pairs or [(inputs[i], inputs[j])] * bool(drawing[i] and drawing[j])
        if any(_are_equal(*pair) for pair in pairs):
            raise ValueError(
                f"inputs {i} and {j} of zip apply the same random function to the same data with "
                "the same seed, so they would be equal. Give each its own seed"
            )


def _augments(recipe: Recipe) -> bool:
    return recipe.kind == "random_map" or "global_seed" in recipe.settings


def _are_equal(first: Recipe, second: Recipe) -> bool:
    one, other = ([r for r in x.walk() if not r.plan.speed_only] for x in (first, second))
    return len(one) == len(other) and all(map(_is_same_stage, one, other))


def _is_same_stage(first: Recipe, second: Recipe) -> bool:
    def outline(recipe: Recipe) -> str:
        return repr([recipe.kind, recipe.settings, recipe.data, recipe.plan.options.get("paths")])

    if first is second:
        return True
    pairs = zip(first.functions.given.values(), second.functions.given.values(), strict=False)
    is_alike = bool(first.plan.kind) and outline(first) == outline(second)
    return is_alike and all(a is b or identify(a, True) == identify(b, True) for a, b in pairs)
