"""Refuses a split whose key depends on an augmentation's draws, or on a record's position.

No look at a function can tell that. So a few records go through the stages before the split twice,
with other draws and other numbers, and their keys are compared. Stages that only choose or order
the records are left out, so that no buffer is filled.
"""

from collections.abc import Callable
from typing import Any

from ..engine import Context, Recipe
from ..engine.blocks import Block
from ..engine.functions import built_on_the_run
from ..engine.node import running
from .enumerate import Enumerate
from .pack import BestFitPack, Pack
from .split_hash import encode

_RECORDS = 8
_SHIFT = 1_000_003


class _Renumbered(Enumerate):
    def read(self, n: int) -> Block:
        return [(number + _SHIFT, element) for number, element in super().read(n)]


def check_key(upstream: Recipe, key: Callable[[Any], Any]) -> None:
    _check_groups(upstream)
    suspects = [one for one in upstream.walk() if _varies(one)]
    # A pipeline that an interleave opens is built too often, and again at a restore.
    if not suspects or built_on_the_run.get():
        return
    pairs = [(first, second) for first, second in _copies(upstream) if first is not second]
    if not pairs:  # Nothing can be compared, and a number is the likeliest key.
        suspects = [one for one in suspects if one.stage is Enumerate]
    if any(_keys_differ(*pair, key) for pair in pairs) or (suspects and not pairs):
        labels = " or ".join(f"{one.label}," for one in suspects)
        raise ValueError(
            f"the key of this split {'depends' if pairs else 'may depend'} on {labels} which gives "
            "a record other values in other epochs or ranks, or when the data is edited, so the "
            "parts would overlap. Split before that stage, by fields of the record itself"
        )


def _check_groups(stage: Recipe) -> None:
    """Raise if the elements are batches or rows that are made up anew in each epoch."""
    while not (stage.role.gives_batches or stage.stage in (Pack, BestFitPack)):
        if len(stage.inputs) != 1 or not (stage.one_to_one or stage.role.is_stateless):
            return
        stage = stage.inputs[0]
    if _has_varying_order(stage.inputs[0]):
        raise ValueError(
            f"this split follows {stage.label}, which puts a record together with others in "
            "each epoch or rank, so the parts would overlap. Split before that stage"
        )


def _varies(stage: Recipe) -> bool:
    """Say whether a stage may give one record different values."""
    return stage.stage is Enumerate or stage.role.augments


def _has_varying_order(stage: Recipe) -> bool:
    return any(
        one.role.repeats or one.plan.shard or (one.plan.varies_by_epoch and not one.role.augments)
        for one in stage.walk()
    )


def _copies(stage: Recipe) -> list[tuple[Recipe, Recipe]]:
    """For each source that can be read again, return two chains that differ only in what varies."""
    role = stage.role
    if not stage.inputs:
        can_be_read = stage.indexed or stage.plan.inventory
        return [(stage, _changed(stage))] if can_be_read else []
    if role.mixes or role.concatenates or role.has_lanes:
        inputs = stage.inputs[: 1 if role.has_lanes else None]
        return [pair for one in inputs for pair in _copies(one)]
    if len(stage.inputs) > 1 or not stage.plan.kind:
        return []
    pairs = _copies(stage.inputs[0])
    chooses = role.is_sampler or role.cuts or role.splits or role.repeats or role.shuffles
    if chooses or role.resamples or role.caches or stage.plan.speed_only:
        return pairs
    found = []
    for first, second in pairs:
        is_same = first is second and not _varies(stage)
        if is_same or stage.one_to_one:  # Any other stage might put the two out of step.
            first = stage._replace(upstream=first, inputs=(first,))
            second = _changed(stage)._replace(upstream=second, inputs=(second,))
            found.append((first, first if is_same else second))
        elif role.only_drops:
            found.append((first, second))
    return found


def _changed(stage: Recipe) -> Recipe:
    if not _varies(stage):
        return stage
    if stage.stage is Enumerate:
        return stage._replace(stage=_Renumbered)
    return stage._replace(random_index=stage.random_index + _SHIFT)


def _keys_differ(first: Recipe, second: Recipe, key: Callable[[Any], Any]) -> bool:
    def keys(recipe: Recipe) -> list[bytes]:
        with running(recipe, Context.at_start(0, is_inline=True)) as node:
            return [encode(key(element)) for element in node.read(_RECORDS)]

    try:
        return keys(first) != keys(second)
    except Exception:  # The run either leaves that record out, or raises this with its position.
        return False
