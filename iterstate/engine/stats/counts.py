"""What the sources of each mix have given since the run began, as a state tells it.

A running mix's counts follow from its own state. Whatever drops a mix, as the end of a pass does,
keeps that mix's last counts in its own state.
"""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

from ..recipe import Recipe, keyed
from ..roles import Counts as Counts
from ..roles import role_of
from ..saved import RemoteSnapshot, SavedStage, Snapshot

NO_COUNTS: Counts = {}
LANE, OPENED = "<lane>", "<opened>"  # The key of any lane, and of any input opened on the way.


def may_have_counts(recipe: Recipe) -> bool:
    return any(one.role.mixes or one.role.opens_pipelines for one in recipe.walk(every_lane=True))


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
            kind, role = stage.kind, stage.role
            while recipe and recipe.plan.speed_only:
                recipe = recipe.inputs[0]
        else:
            recipe, kind = stage[0], stage[0].kind
            role = role_of(stage[0].plan.kind, stage[0].settings, stage[2], stage[3:])
        planned = keyed(recipe.upstream) if recipe and recipe.kind == kind else {}
        if own := role.counts():
            found.append({(*path, *at): sources for at, sources in own})
        names = role.input_names or planned or _saved_keys(stage)
        keys = chain((key if key is None else str(key) for key in names), repeat(OPENED))
        by_key = {key if key is None else str(key): one for key, one in planned.items()}
        for key, upstream in zip(keys, role.counted_inputs(), strict=False):
            key = LANE if role.has_lanes else key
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


def kept(rows: Iterable[Any], ended: Snapshot, *prefix: str) -> list[Any]:
    """Return stored counts with those of an input that has ended, which lay under `prefix`."""
    found = {(*prefix, *path): sources for path, sources in counts_in(ended).items()}
    return saved_form(summed(from_saved(rows), found))


def resharded(own: Counts, ranks: list[Counts], shards: tuple[tuple[int, int], ...]) -> Counts:
    """Deal out the counts from inside lanes, so that their sum over the ranks stays the same."""
    rank, world_size = shards[-1] if shards else (0, 1)
    dealt = summed(*ranks[rank::world_size])
    shared = {path: sources for path, sources in own.items() if LANE not in path}
    return shared | {path: sources for path, sources in dealt.items() if LANE in path}
