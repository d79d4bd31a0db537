"""Tuples of one element from each pipeline."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ..engine import Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets, Positions, between
from ..engine.edges import ROW_GROUP
from ..engine.functions import identify
from .block_checks import row_groups_of


class Zip(Stage):
    has_shifted = False  # After a change to the files, positions do not say how much is left.

    def within_length(self, n: int) -> int:
        """Limit `n` so that nothing beyond the shortest input is computed, where that is known."""
        for node in self.upstream:
            if node.recipe.length is not None and not self.has_shifted:
                n = min(n, node.recipe.length - node.position)
        return max(n, 0)

    def read(self, n: int) -> Block:
        blocks, n = [], self.within_length(n)
        for node in self.upstream:
            blocks.append(node.read(n))
            n = len(blocks[-1])
        return list(zip(*blocks, strict=False))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        blocks, n = [], self.within_length(n)
        for node in self.upstream:
            block, n = node.read_selected(n, between(offsets, 0, n))
            blocks.append(block)
        return list(zip(*blocks, strict=False)), n

    def read_at(self, positions: Positions) -> Block:
        return list(zip(*(node.read_at(positions) for node in self.upstream), strict=True))

    def save(self) -> bool | None:
        return self.has_shifted or None

    @classmethod
    def plan(cls, upstream: list[Recipe]) -> Plan:
        _check_orders(upstream)
        _check_blocks(upstream)
        _check_views(upstream)
        lengths = [recipe.length for recipe in upstream]
        length = None if None in lengths else min(lengths)
        endless, indexed = all(r.endless for r in upstream), all(r.indexed for r in upstream)
        return Plan("zip", length=length, endless=endless, indexed=indexed, ignores_values=True)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules)
        self.has_shifted = bool(saved.state or rules.outcome.shifts)


class _ZipRole(Role, kinds=["zip"]):
    is_stateless = pairs_inputs = True


# A zip is refused if its inputs look aligned and are not, or look different and are not.


def _check_orders(inputs: list[Recipe]) -> None:
    """A shuffle's order also depends on its buffer, and on the shards and random stages before."""
    orders: list[dict[Any, list[Any]]] = [{} for _ in inputs]
    for found, upstream in zip(orders, inputs, strict=True):
        for shuffle, varies in _shuffles(upstream):
            seed, buffer = shuffle.settings["seed"], shuffle.settings.get("buffer")
            # Streams of unknown lengths are taken to be equally long if their buffers are.
            length = shuffle.length if shuffle.length is not None else ("unknown", buffer)
            order = buffer, varies, shuffle.random_index, sorted(set(shuffle.shards)), _cut(shuffle)
            found.setdefault((seed, length), []).append((order, shuffle.settings.get("weights")))
    for (i, first), (j, second) in combinations(enumerate(orders), 2):
        for seed, _ in (key for key in first if second.get(key, first[key]) != first[key]):
            raise ValueError(
                f"inputs {i} and {j} of zip are both shuffled with seed={seed}, but would get "
                "different orders, as their shuffles or the random stages before those differ. To "
                "keep the pairs, shuffle after the zip. For unrelated orders, give different seeds"
            )


def _check_blocks(inputs: list[Recipe]) -> None:
    """Equal shards of equally long data take other elements if they cut it into other blocks."""
    cuts: list[dict[Any, list[Any]]] = [{} for _ in inputs]
    for found, upstream in zip(cuts, inputs, strict=True):
        for shard in (one for one in upstream.walk() if one.role.is_shard):
            lengths = tuple(one.length for one in shard.walk() if not one.inputs)
            if shard.settings["count"] > 1 and None not in lengths:
                found.setdefault((shard.plan.shard, lengths), []).append(_cut(shard))
    for (i, first), (j, second) in combinations(enumerate(cuts), 2):
        for key in first.keys() & second.keys():
            if first[key] != second[key] and any(first[key] + second[key]):
                raise ValueError(
                    f"inputs {i} and {j} of zip are sharded alike, but in different blocks or row "
                    "groups, so their pairs would be lost. Shard after the zip"
                )


def _cut(stage: Recipe) -> tuple[Any, ...]:
    """Return what decides the blocks of a shuffle or a shard, or () if it has none."""
    if not stage.role.has_blocks:
        return ()
    block, edges = stage.settings["block"], list[Any]()
    for one in (one for one in stage.inputs[0].walk() if stage.inputs[0].edge_source(block)):
        if one.role.repeats:
            edges.append(one.inputs[0].length)
        elif block == ROW_GROUP and (known := row_groups_of(one)):
            edges.append(known.digest)
    return block, stage.settings.get("window"), edges


def _shuffles(recipe: Recipe, is_cached: bool = False) -> Iterator[tuple[Recipe, bool]]:
    """Yield each shuffle or sample, and whether its order changes from epoch to epoch."""
    for upstream in recipe.inputs:
        yield from _shuffles(upstream, is_cached or recipe.role.caches)
    if recipe.role.shuffles or recipe.role.resamples:
        yield recipe, recipe.settings.get("reshuffle", True) and not is_cached


def _check_views(inputs: list[Recipe]) -> None:
    """Two augmentations of the same data with the same seed make the same draws."""
    drawing = [[one for one in upstream.walk() if one.role.augments] for upstream in inputs]
    for i, j in combinations(range(len(inputs)), 2):
        # One stage that feeds two different inputs shares its draws on purpose.
        pairs = [(a, b) for a in drawing[i][-1:] for b in drawing[j][-1:] if a is not b]
        pairs = pairs or [(inputs[i], inputs[j])] * bool(drawing[i] and drawing[j])
        if any(_are_equal(*pair) for pair in pairs):
            raise ValueError(
                f"inputs {i} and {j} of zip apply the same random function to the same data with "
                "the same seed, so they would be equal. Give each its own seed"
            )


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
