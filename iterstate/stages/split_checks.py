"""Refuses a split by `take` and `skip` whose halves would overlap.

Either half is sound alone, so each leaves a note by which the other finds it in this process.
"""

from collections.abc import Iterator
from typing import Any

from ..engine import Node, Recipe, RestoreRules, SavedStage
from ..engine.edges import ROW_GROUP
from ..engine.history import HISTORY
from ..errors import Error, MismatchError
from ..store import codec

# For each shuffle with reshuffle=False: the order that each take and each skip of it has read.
_orders: dict[str | None, dict[str, dict[Any, dict[int, Any]]]] = {}
_OTHER = {"take": "skip", "skip": "take"}


class Cuts:
    """The takes and skips that were built on one mix. It has no bearing on equality."""

    def __init__(self) -> None:
        self.counts: dict[str, set[int]] = {"take": set(), "skip": set()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cuts)

    def __repr__(self) -> str:
        return "Cuts()"


def note_built(kind: str, upstream: Recipe, n: int) -> None:
    for stage in _chain(upstream):
        if cuts := stage.plan.options.get("_cuts"):
            cuts.counts[kind].add(n)
        if _is_fixed(stage):  # It replaces an earlier one, as when a notebook's cell is edited.
            _orders.get(_identity(stage), {}).get(kind, {}).pop(None, None)


def check_halves(node: Node, n: int) -> None:
    """Raise if the take or skip of `node` is about to cut another order than its other half."""
    kind, context = node.recipe.kind, node.context
    for stage in _chain(node.recipe.inputs[0]) if n else ():
        cuts = stage.plan.options.get("_cuts")
        if cuts and any(context.passes) and (cuts.counts["take"] & cuts.counts["skip"]) - {0}:
            raise Error(
                f"take and skip split {stage.label}, which has a new order in each epoch and pass. "
                "So from here on each half would get elements of the other. Split each source "
                "before the mix, with split(). To go on from a checkpoint, remove the half that it "
                "does not hold"
            )
        if _is_fixed(stage):
            opened_for = codec.fingerprint(context.opened_for) if context.opened_for else None
            halves = _orders.setdefault(_identity(stage), {"take": {}, "skip": {}})
            order = stage.random_index, context.opened_as
            for other in list(halves[_OTHER[kind]].get(opened_for, {}).values()):
                if other != order:
                    raise _order_error(kind, stage, is_opened=other[1] != order[1])
            halves[kind].setdefault(opened_for, {})[n] = order


def check_size(recipe: Recipe, saved: SavedStage, rules: RestoreRules) -> None:
    """Raise if a skip leaves out other elements than it did, as the data has another size."""
    now = [one for one in recipe.walk() if _is_fixed(one) and one.role.is_sampler]
    before = [one for one in saved.walk() if _is_fixed(one) and one.role.is_sampler]
    for shuffle, old in zip(now, before, strict=False) if rules.past else ():
        size = old.role.order_length
        change = f"there are now {shuffle.length}" if shuffle.length not in (None, size) else ""
        if not change and (shuffle.length is None or shuffle.settings.get("block") == ROW_GROUP):
            change = "their blocks have changed" if _data(shuffle) != _data(old) else ""
        if change and any(one is shuffle for one in _chain(recipe.inputs[0])):
            raise MismatchError(
                f"{rules.name(recipe)} split {size} shuffled elements, and {change}. "
                "Their order is another, so records would move between the "
                "halves. Put the data back to resume. To add data, keep the split on the old data, "
                "concat the new after the skip, and restore the other items with only=. In a new "
                "run, use split(fractions, key=...), which holds as data is added"
            )


def _data(stage: Any) -> list[Any]:
    sources = (one.data for one in stage.walk() if not one.inputs)
    return [{name: data[name] for name in data if name != HISTORY} for data in sources]


def _chain(stage: Recipe) -> Iterator[Recipe]:
    """Yield the stages upstream, the nearest first, as far as a cut of them can be a split."""
    while not (stage.role.cuts or stage.role.repeats or stage.role.caches):
        yield stage
        if len(stage.inputs) != 1 or stage.role.mixes:
            return
        stage = stage.inputs[0]


def _is_fixed(stage: Recipe | SavedStage) -> bool:
    return stage.role.shuffles and stage.settings.get("reshuffle") is False


def _identity(shuffle: Recipe) -> str | None:
    """Identify a shuffle by its seed and by what it reads, apart from the maps before it."""
    parts = []
    for one in shuffle.walk():
        if not one.role.transforms and not one.plan.speed_only:
            settings = {name: one.settings[name] for name in one.settings.keys() - {"global_seed"}}
            more = one.data, one.plan.options.get("paths"), one.functions.identities()
            parts.append([one.kind, sorted(settings.items()), *more])
    return codec.fingerprint(repr(parts))


def _order_error(kind: str, shuffle: Recipe, is_opened: bool) -> Error:
    cause = (
        "A shuffle's order also depends on the number of random stages before it. Move each "
        "random_map or global_seed behind the take or skip. To keep the split of a run that has "
        "begun, give the other half as many before its shuffle, as random_map(lambda x, _: x). "
        "In a new run, use split()"
    )
    if is_opened:
        cause = (
            "Inside an interleave, a shuffle's order also depends on when its input is opened. "
            "Split the files, or the records by their id, with split(fractions, key=...)"
        )
    return Error(
        f"this {kind} and a {_OTHER[kind]} split the same data after a shuffle with "
        f"seed={shuffle.settings['seed']}, but get different orders, so the halves overlap. {cause}"
    )
