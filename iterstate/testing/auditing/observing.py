"""What a running stage notes about itself as it starts and ends, for the counts and the diagnosis.

Each function takes a `FollowingNode`.
"""

from collections.abc import Hashable
from typing import Any

from ...engine.recipe import ENDLESS, Recipe
from .lookups import function_key
from .numbering import LATER_PASS


class EndlessError(ValueError):
    def __init__(self, subject: str) -> None:
        super().__init__(f"{subject} never ends, so give the most steps to run, as in steps=1000")
        self.subject = subject


def at_start(node: Any) -> None:
    recipe, role, place, scope = node.recipe, node.recipe.role, node.place, node.scope
    if role.is_shard:
        place.shares[scope.worker] = role.share
        if not place.is_opened and scope.worker not in place.streams:
            place.streams[scope.worker] = _stream_of(recipe.inputs[0])
    if role.resamples and not place.is_opened and scope.worker not in place.draws:
        drawn_from = _stream_of(recipe.inputs[0]), recipe.shards, scope.worker.lanes
        place.draws[scope.worker] = repr([recipe.settings, recipe.data, *drawn_from])
    if (role.cuts or role.only_drops) and not place.is_opened:
        place.choices.add(_choice_of(recipe))
    decides = role.may_read_files or role.selects_by_value or role.opens_pipelines
    # Inside an interleave, the function of the interleave stands for all others.
    if (decides or recipe.kind == "scan") and not place.is_opened:
        place.functions.add(tuple(map(function_key, recipe.functions.given.values())))
    orders = role.shuffles or role.mixes or role.splits or role.run_length
    if orders and scope.shard and "seed" in recipe.settings and _is_common(recipe):
        own = scope.worker, recipe.settings["seed"]
        first = place.seeds.setdefault((node.sets, scope.opened_by), own)
        if first[1] != own[1] and first[0] != own[0] and not place.other_seeds:
            place.other_seeds = [first, own]
    if role.expands and any(_reads_files(one) for one in place.walk()):
        node.epoch.unknown[
            f"{place.label}, takes files apart in a function, so only whole files are followed. "
            "For records, use interleave with a reader"
        ] = None


def _stream_of(recipe: Recipe) -> tuple[tuple[str, Hashable], ...]:
    """Describe what decides which elements come, apart from seeds and shards."""
    stages, parts = [*recipe.walk()], list[tuple[str, Hashable]]()
    if any(one.role.has_lanes or one.role.resamples for one in stages):
        return ()  # These may differ between ranks on purpose.
    for one in stages:
        if not one.inputs or one.role.cuts or one.role.splits or one.role.only_drops:
            parts.append((one.label, _choice_of(one)))
    return tuple(parts)


def _choice_of(stage: Recipe) -> Hashable:
    values = stage.functions.plain_values()
    return hash(repr([stage.data, stage.settings.get("n"), stage.settings.get("part"), values]))


def _is_common(recipe: Recipe) -> bool:
    """Return whether all ranks are meant to have the same stream here."""
    is_drawn = any(one.role.resamples for one in recipe.walk())
    return not is_drawn and all(count == 1 for _, count in recipe.shards)


def _reads_files(place: Any) -> bool:
    return bool(place.role.gives_paths and not place.is_opener)


def at_opening(node: Any, inner: Recipe) -> None:
    """Look at a pipeline that an interleave has opened."""
    if inner.endless and not node.scope.may_be_cut and not node.epoch.is_limited:
        raise EndlessError(f"a pipeline inside {node.place.label},")
    upstream, cycle = node.recipe.inputs[0], node.recipe.settings["cycle"]
    if inner.endless and cycle < min(upstream.length or 0, upstream.period) < ENDLESS:
        endless = sum(one.recipe.endless for one in node.stage.opened.values())
        node.place.is_stuck |= endless + 1 >= cycle and not node.scope.may_be_cut
    if upstream.period < cycle:
        node.place.opens_files_twice |= any(one.plan.inventory for one in inner.walk())


def at_end(node: Any) -> None:
    """Look at a stage that will not be read again, before its inputs are stopped."""
    recipe, role, epoch = node.recipe, node.recipe.role, node.epoch
    if role.mixes and not epoch.is_against:
        (mixed := epoch.books.mixes[node.place]).add(node.stage)
        if node.is_interrupted and getattr(node.stage, "reached", 0):
            mixed.lags |= any(map(_holds_back, node.place.downstream()))
    if role.opens_pipelines and node.is_interrupted and not node.inputs[0].ended:
        epoch.is_open_ended |= not node.scope.marks & LATER_PASS
    for upstream in node.inputs:
        if upstream.follower and not (node.is_interrupted or upstream.ended):
            upstream.place.is_abandoned = True
        if upstream.follower and (most := _most_unread(node, upstream)) != 0:
            copy = upstream.sets, upstream.recipe.shards, node.scope.opened_by, recipe.length
            epoch.note_cut(node.place, upstream.place, copy, most)


def _holds_back(place: Any) -> bool:
    """Return whether a stage may hold many elements that it has read."""
    return any(place.recipe.settings.get(name) for name in ("buffer", "lookahead"))


def _most_unread(node: Any, upstream: Any) -> int | None:
    """Bound the records of an input that a stage leaves unread on purpose. None is no bound."""
    recipe, role, available = node.recipe, node.recipe.role, upstream.recipe.length
    has_lengths = recipe.length is not None and available not in (None, ENDLESS)
    stops_early = role.cuts or role.pairs_inputs or role.pass_count < 1
    if role.resamples or (role.mixes and not upstream.ended and not node.is_interrupted):
        return None
    if role.skips_start:
        elements = recipe.settings["n"]
    elif (stops_early and not upstream.ended) or (role.splits and recipe.indexed):
        elements = available - recipe.length if has_lengths else None
    elif role.drops_remainder and node.is_interrupted and has_lengths:
        elements = available % recipe.settings["count" if role.is_shard else "size"]
    else:
        return 0
    return elements if upstream.is_flat or elements == 0 else None
