"""What the sources of each mix have given since the run began, as a state tells it.

A running mix's counts follow from its own state. Whatever drops a mix, as the end of a pass does,
keeps that mix's last counts in its own state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from .recipe import Recipe
from .saved import RemoteSnapshot, SavedStage, Snapshot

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
    found, pending = list[Counts](), [(tuple[str, ...](), snapshot)]
    while pending:
        path, stage = pending.pop()
        if isinstance(stage, RemoteSnapshot):
            if not may_have_counts(stage.recipe):
                continue
            stage = stage.fetch(stage.position)
        if isinstance(stage, SavedStage):
            kind, settings, state, inputs = stage.kind, stage.settings, stage.state, stage.inputs
        else:
            kind, settings, state, inputs = stage[0].kind, stage[0].settings, stage[2], [*stage[3:]]
        keys: Iterable[Any]
        if counter := COUNTERS.get(kind):
            found.append({path + at: x for at, x in counter.counts(state, inputs).items()})
            keys = counter.keys(state, len(inputs))
        elif isinstance(names := settings.get("inputs"), int | list):
            keys = map(str, range(names) if isinstance(names, int) else names)
        else:
            keys = [None] * len(inputs)
        for key, upstream in zip(keys, inputs, strict=False):
            pending.append((path if key is None else (*path, key), upstream))
    return summed(*found)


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
