"""What the sources of each mix have given since the run began, as a state tells it.

A running mix's counts follow from its own state. Whatever drops a mix, as the end of a pass does,
keeps that mix's last counts in its own state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

from ..recipe import Recipe, keyed
from ..saved import RemoteSnapshot, SavedStage, Snapshot

# For each mix, by the keys of the inputs that lead to it: for each source, "elements" and "size".
Counts: TypeAlias = dict[tuple[str, ...], dict[str, dict[str, Any]]]
NO_COUNTS: Counts = {}

LANE, OPENED = "<lane>", "<opened>"  # The key of any lane, and of any input opened on the way.


class Counter(NamedTuple):
    """How to read the state of a kind of stage that has counts."""

    counts: Callable[[Any, list[Any]], Counts]  # From its state and its inputs' snapshots.
    # From its state and the number of inputs, the key of each input whose counts are to be added.
    keys: Callable[[Any, int], list[str | None]]
    has_sources: bool = False  # Whether its row of the stats shows its counts.
    is_origin: bool = False  # Whether it may have counts although no input of its recipe has.


COUNTERS: dict[str, Counter] = {}  # By kind, as a saved stage has no class. The stages fill it.


def may_have_counts(recipe: Recipe) -> bool:
    kinds = (one.kind for one in recipe.walk(every_lane=True))
    return any(kind in COUNTERS and COUNTERS[kind].is_origin for kind in kinds)


def pass_number(saved: SavedStage) -> int:
    """Return the pass of a saved repeat, whose state is only that unless it has counts."""
    number: int = saved.state["pass"] if type(saved.state) is dict else saved.state
    return number


def position_of(snapshot: Snapshot) -> int:
    position: int = snapshot.position if isinstance(snapshot, SavedStage) else snapshot[1]
    return position


def counts_in(snapshot: Snapshot) -> Counts:
    """Sum the counts of all the stages of a snapshot."""
    found = list[Counts]()
    pending: list[tuple[tuple[str, ...], Snapshot, Recipe | None]] = [((), snapshot, None)]
    while pending:
        path, stage, recipe = pending.pop()
        if isinstance(stage, RemoteSnapshot):
            if not may_have_counts(stage.recipe):
                continue
            recipe, stage = stage.recipe, stage.fetch(stage.position)
        if isinstance(stage, SavedStage):
            kind, state, inputs = stage.kind, stage.state, stage.inputs
            while recipe and recipe.plan.speed_only:
                recipe = recipe.inputs[0]
        else:
            recipe, kind, state, inputs = stage[0], stage[0].kind, stage[2], [*stage[3:]]
        planned = keyed(recipe.upstream) if recipe and recipe.kind == kind else {}
        keys: Iterable[Any]
        if counter := COUNTERS.get(kind):
            found.append({path + at: x for at, x in counter.counts(state, inputs).items()})
            keys = counter.keys(state, len(inputs))
        else:
            own = planned or _saved_keys(stage)
            keys = chain((key if key is None else str(key) for key in own), repeat(OPENED))
        by_key = {key if key is None else str(key): one for key, one in planned.items()}
        for key, upstream in zip(keys, inputs, strict=False):
            inner = recipe.inputs[0] if key == LANE and recipe and planned else by_key.get(key)
            pending.append((path if key is None else (*path, key), upstream, inner))
    return summed(*found)


def _saved_keys(stage: Snapshot) -> Iterable[Any]:
    """Return the keys of the inputs of a stage whose recipe is gone, as a dropped source's is.

    A stage with several inputs has them in the setting "inputs". Any other may have its own there.
    """
    if not isinstance(stage, SavedStage):
        return ()
    names = stage.settings.get("inputs")
    if type(names) is int and names == len(stage.inputs):
        return range(names)
    return names if type(names) is list and len(names) == len(stage.inputs) else [None]


def summed(*parts: Counts) -> Counts:
    total: Counts = {}
    for part in parts:
        for path, sources in part.items():
            for name, figures in sources.items():
                sums = total.setdefault(path, {}).setdefault(name, {})
                for unit, count in figures.items():
                    sums[unit] = sums.get(unit, 0) + count
    return total


def saved_form(counts: Counts) -> list[Any]:
    return [[list(path), dict(sorted(counts[path].items()))] for path in sorted(counts)]


def from_saved(rows: Iterable[Any]) -> Counts:
    return {tuple(path): sources for path, sources in rows}


def resharded(own: Counts, ranks: list[Counts], shards: tuple[tuple[int, int], ...]) -> Counts:
    """Deal out the counts from inside lanes, so that their sum over the ranks stays the same."""
    rank, world_size = shards[-1] if shards else (0, 1)
    dealt = summed(*ranks[rank::world_size])
    shared = {path: sources for path, sources in own.items() if LANE not in path}
    return shared | {path: sources for path, sources in dealt.items() if LANE in path}
