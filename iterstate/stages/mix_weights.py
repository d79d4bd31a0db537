"""The weights of a mix, the schedule by which they change, and the length that follows."""

import math
import numbers
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

from .. import args
from ..engine import Context, Recipe
from ..engine.recipe import ENDLESS
from ..errors import quoted

Shares: TypeAlias = dict[str, float]  # Weights that add up to 1.
Schedule: TypeAlias = list[list[Any]]  # Each entry is [start, shares], as a state stores it.


def to_shares(names: list[str], weights: Mapping[str, float]) -> Shares:
    if not isinstance(weights, Mapping):
        raise TypeError("weights must be a dict by the names of the sources")
    if set(weights) != set(names):
        raise ValueError(f"weights has the names {list(weights)}, but the sources are {names}")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {quoted(name)} must be 0 or more, not {weight!r}")
    total = math.fsum(weights.values())
    if not total:
        raise ValueError("at least one weight must be above 0")
    # Rounded, so that 7 to 3 and 0.7 to 0.3 are the same mix.
    return {name: float(f"{float(weights[name]) / total:.12g}") for name in names}


def to_schedule(names: list[str], entries: Any) -> Schedule:
    schedule: Schedule = []
    for entry in entries if isinstance(entries, Iterable) else [entries]:
        if not isinstance(entry, list | tuple) or len(entry) != 2:
            raise TypeError(f"schedule must be a list of (start, weights), but has {entry!r}")
        start, weights = entry
        if isinstance(start, float) and start.is_integer():  # Such as 2e12.
            start = int(start)
        start = args.whole("each start of the schedule", start)
        try:
            schedule.append([start, to_shares(names, weights)])
        except (TypeError, ValueError) as error:
            raise type(error)(f"in the schedule's entry for {start}, {error}") from None
    starts = [start for start, _ in schedule]
    if any(low >= high for low, high in pairwise(starts)):
        raise ValueError(f"the starts of the schedule must rise, not {starts}")
    return schedule


def own_starts(schedule: Schedule, context: Context) -> list[int]:
    """Return this lane's share of each start. The shares of all lanes add up to the start."""
    starts = [start for start, _ in schedule]
    counts = context.lane_counts[len(context.lane_counts) - len(context.lane) :]
    for lane, count in zip(context.lane, counts, strict=True):
        starts = [(start + count - 1 - lane) // count for start in starts]
    return starts


def is_repeated(recipe: Recipe) -> bool:
    return any(one.role.pass_count == ENDLESS for one in recipe.walk())


def _is_empty(recipe: Recipe) -> bool:
    """Return whether a pipeline is known to give nothing. A user's stage may add elements."""
    is_built_in = recipe.stage.__module__.startswith(f"{__package__}.")
    follows_inputs = is_built_in and recipe.length is None and bool(recipe.inputs)
    return all(map(_is_empty, recipe.inputs)) if follows_inputs else recipe.length == 0


def empty_source(name: str) -> ValueError:
    return ValueError(
        f"source {quoted(name)} of a mix is repeated and has a weight, but it is empty, so it "
        "cannot get its share. If it has fewer files than there are lanes or ranks, shard its "
        "records and not its files. If it is meant to be empty, give it the weight 0"
    )


def extent(inputs: dict[str, Recipe], all_weights: list[Shares], stop: str) -> tuple[Any, bool]:
    """Return the length of a mix, or None if that is unknown, and whether it is endless.

    Raise if a repeated source is known to be empty, and so cannot get its share.
    """
    used = {name: one for name, one in inputs.items() if any(w[name] for w in all_weights)}
    for name, recipe in used.items():
        if is_repeated(recipe) and _is_empty(recipe):
            raise empty_source(name)
    if stop == "first":
        length = ENDLESS if all(recipe.length == ENDLESS for recipe in used.values()) else None
        return length, all(recipe.endless for recipe in used.values())
    # Only the sources of the last weights are sure to be read to their ends.
    last = [inputs[name] for name in inputs if all_weights[-1][name]]
    lengths = [recipe.length for recipe in last]
    known = None not in lengths and (len(last) == len(used) or ENDLESS in lengths)
    return sum(lengths) if known else None, any(recipe.endless for recipe in last)
