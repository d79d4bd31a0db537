"""Comparing the ranks' sources at the loop's first step, to see that they divide the data."""

import contextlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from ...engine.recipe import Recipe
from ...engine.resumable import LoopSource
from ...errors import MismatchError, quoted
from ...store import codec, frameworks, trees
from .. import coverage
from ..ranks import Ranks

_MOST_COMPARED = 1 << 20  # A longer list is not searched for the same values in another order.
_PEEKED = 8
_SELECT_BY_VALUE = ("filter", "flat_map", "bucket")


def check_shards(ranks: Ranks, name: str, source: Any, is_ahead: bool) -> None:
    """Raise if the ranks take different shards of the same data, in different orders.

    `is_ahead` says that this rank's loader has ended the epoch in which the others still are.
    """
    own = [
        shard
        for recipe, epoch in _pipelines(source)
        for shard in _shards(recipe, epoch and epoch - is_ahead)
    ]
    # A pipeline may read the same data several times, so each shard has a set of orders.
    found: dict[str, dict[int, dict[str, tuple[int, list[str]]]]] = defaultdict(dict)
    for rank, shards in enumerate(ranks.gather("loop compares shards", own)):
        for data, index, order, words in shards:
            found[data].setdefault(index, {}).setdefault(order, (rank, words))
    for by_index in found.values():
        first = max(by_index.values(), key=len)
        for orders in by_index.values():
            if strays := [orders[order] for order in orders if order not in first]:
                missing = next(first[order] for order in first if order not in orders)
                raise _order_error(name, missing, strays[0])


def check_coverage(ranks: Ranks, name: str, source: Any) -> None:
    """Raise if there are records that no rank reads, or if only seeds tell the ranks apart."""
    recipes = [recipe for recipe, _ in _pipelines(source)]
    shards, subsets = [], []
    seen: dict[int, tuple[Any, list[int]]] = {}  # Lanes may share a long list.
    for stage in (one for recipe in recipes for one in recipe.walk(every_lane=True)):
        if stage.plan.shard and stage.plan.shard[1] > 1 and not stage.plan.parallel_inputs:
            before = list(stage.walk(every_lane=True))[:-1]
            sources = [one for one in before if not one.inputs]
            for one in (one for one in sources if id(one) not in seen):
                seen[id(one)] = _contents(one), coverage.sketch_of(one)
            earlier = [one.plan.shard for one in before if one.plan.shard]
            data = _digest([seen[id(one)][0] for one in sources])
            shards.append([data, earlier, *stage.plan.shard])
            subsets += [[seen[id(one)][1], *stage.plan.shard] for one in sources]
    outlines = list(map(coverage.without_seeds, recipes))
    seeds = [one.settings for recipe in recipes for one in recipe.walk() if one.plan.random]
    own = [shards, subsets, _digest(outlines) if outlines and all(outlines) else "", _digest(seeds)]
    answers = ranks.gather("loop compares coverage", own)
    all_shards, all_subsets, digests, all_seeds = zip(*answers, strict=True)
    coverage.check_indices(name, all_shards)
    coverage.check_subsets(name, all_subsets)
    if digests[0] and len(set(digests)) == 1 and len(set(all_seeds)) > 1:
        raise MismatchError(
            f"the {ranks.size} ranks differ only by their seeds in {quoted(name)}, so each would "
            "train on every record in each epoch. Divide the data with shard(rank, world_size), "
            'with one seed before it, and resume with allow={"stages"}. If each rank is meant to '
            "draw from all of it, repeat() the pipeline and give the loop until="
        )


def check_elements(
    ranks: Ranks, name: str, source: Any, elements: list[Any], peek: Callable[[int], list[Any]]
) -> None:
    """Raise if all ranks have the same pipeline, and read the same elements from it.

    The first may be equal by chance, where a function divides the data. So `peek` gives more.
    """
    outline = [
        [stage.kind, stage.settings, stage.data]
        for recipe, _ in _pipelines(source)
        for stage in recipe.walk(every_lane=True)
        if not stage.plan.speed_only
    ]
    if len(set(ranks.gather("loop compares stages", _digest(outline)))) > 1:
        return

    def are_equal(read: Callable[[], list[Any]]) -> bool:
        digests = ranks.run_on_all("loop compares elements", lambda: _digest_of_element(read()))
        return digests[0] is not None and len(set(digests)) == 1

    if are_equal(lambda: elements[:1]) and are_equal(lambda: elements[1:] + peek(_PEEKED)):
        raise MismatchError(
            f"all {ranks.size} ranks have the same pipeline in {quoted(name)} and the same first "
            "elements, so they would train on the same data. Divide it with shard(rank, "
            "world_size), lanes(..., rank=rank, world_size=world_size) or the DataLoader's group=. "
            f"If they are meant to read the same, give the saver replicated=[{quoted(name)}]"
        )


def _pipelines(source: Any) -> list[tuple[Recipe, int | None]]:
    return source._pipelines() if isinstance(source, LoopSource) else []


def _shards(recipe: Recipe, epoch: int | None) -> Iterator[list[Any]]:
    """For each shard, yield what it divides, its index, and a digest and words for the order."""
    contents: dict[int, Any] = {}  # Lanes may share a long list.
    for stage in recipe.walk(every_lane=True):
        if stage.plan.shard and stage.plan.shard[1] > 1 and not stage.plan.parallel_inputs:
            index, count = stage.plan.shard
            before = list(stage.walk(every_lane=True))[:-1]
            sources = [one for one in before if not one.inputs]
            earlier = [one.plan.shard for one in before if one.plan.shard]
            contents |= {id(one): _contents(one) for one in sources if id(one) not in contents}
            data = [[contents[id(one)] for one in sources], earlier, count]
            order = list(_ordering(stage))
            words = [f"{kind}({_listed(settings)})" for kind, settings in order if settings]
            if epoch is not None and stage.varies_by_epoch:
                words.append(f"epoch {epoch}")
            yield [_digest(data), index, _digest([words, [one.data for one in sources]]), words]


def _ordering(stage: Recipe, values_matter: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the kind and settings of each stage upstream that decides which element comes when."""
    values_matter = values_matter or stage.kind in _SELECT_BY_VALUE
    for one in stage.inputs:
        yield from _ordering(one, values_matter)
        keeps_order = one.one_to_one and not one.plan.reorders and not one.plan.keeps_elements
        if values_matter or not keeps_order:
            yield one.kind, one.settings


def _contents(source: Recipe) -> Any:
    """Identify a source's data, apart from its order if it is a list of files or plain values."""
    values = source.args[0] if source.args else None
    if inventory := source.plan.inventory:
        values = list(zip(inventory.listing.names, inventory.listing.sizes, strict=True))
    if isinstance(values, np.ndarray) and values.ndim == 1 and len(values) <= _MOST_COMPARED:
        values = values.tolist()
    if isinstance(values, list | tuple) and len(values) <= _MOST_COMPARED:
        digests = (_digest_of_plain(value) for value in values)
        with contextlib.suppress(TypeError):
            return source.kind, sum(digests) % 2**63
    return source.kind, source.data


def _digest_of_plain(value: Any) -> int:
    """Digest a number, a string or a path, or a flat container of those. Refuse all else."""
    parts = value.values() if type(value) is dict else value
    for part in parts if type(value) in (dict, list, tuple) else [value]:
        if not isinstance(part, str | int | float | None) and not hasattr(part, "__fspath__"):
            raise TypeError
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value!r}"
        if isinstance(value, int | float | bool | None)
        else f"{name}=<{codec.fingerprint(value)}>"
        for name, value in settings.items()
    )


def _digest(value: Any) -> str:
    return codec.fingerprint(value) or xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _digest_of_element(element: Any) -> str | None:
    """Return a digest that is the same on any device, or None if there is no way to make one."""

    def on_host(leaf: Any) -> Any:
        if frameworks.is_jax(leaf):
            return np.asarray(leaf)
        return leaf.cpu() if frameworks.is_tensor(leaf) else leaf

    with contextlib.suppress(Exception):
        element = trees.map_leaves(on_host, element)
        return codec.fingerprint(element) or xxhash.xxh3_64_hexdigest(pickle.dumps(element))
    return None


def _order_error(name: str, *pair: tuple[int, list[str]]) -> MismatchError:
    (one, ours), (other, theirs) = sorted(pair)
    own, foreign = (
        " and ".join(word for word in words if word not in rest)
        for words, rest in [(ours, theirs), (theirs, ours)]
    )
    how = "Their sources list it in different orders"
    if own or foreign:
        how = f"Before the shard, rank {one} has {own or 'no such stage'}, and rank {other} has "
        how += foreign or "no such stage"
    return MismatchError(
        f"the shards of {quoted(name)} divide the same data in different orders, so some records "
        f"would come twice and others never. {how}. Use one seed and one order on all ranks. To "
        'resume a checkpoint with the corrected seed, give allow={"stages"}'
    )
