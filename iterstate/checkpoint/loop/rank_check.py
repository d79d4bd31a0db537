"""Comparing the ranks and the lanes at the loop's first step, to see that they divide the data."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from ...engine.recipe import Recipe
from ...engine.resumable import LoopSource
from ...errors import MismatchError, quoted
from ...store import codec
from ..ranks import Ranks
from . import file_slices
from .digests import contents_of, digest, digest_of_element, sketch_of, without_seeds

_PEEKED = 8
_RESUME = "To go on from a checkpoint, restore the other items with only="


def check_pipelines(ranks: Ranks, name: str, source: Any, is_ahead: bool) -> None:
    """Raise if the ranks' pipelines would give some records twice, or others never.

    `is_ahead` says that this rank's loader has ended the epoch in which the others still are.
    """
    orders, indices, subsets = _shards_among(_stages(source), is_ahead, {})
    recipes = [recipe for recipe, _ in _pipelines(source)]
    outlines = [_outline_of(recipe, _gives_all) for recipe in recipes]
    outline = digest(outlines) if outlines and all(outlines) else ""
    seeds = [one.settings for recipe in recipes for one in recipe.walk() if one.plan.random]
    own = [orders, indices, subsets, outline, digest(seeds), _splits_of(source)]
    shards = [stage for stage, _ in _stages(source) if _divides(stage)]
    own += [file_slices.describe(shards), file_slices.describe_lists(recipes), _hashing_of(source)]
    answers = ranks.gather("loop compares shards", own)
    all_orders, all_indices, all_subsets, digests, all_seeds, splits, listings, lists, hashes = zip(
        *answers, strict=True
    )
    _check_splits(name, splits)
    _check_orders(name, dict(enumerate(all_orders)), "rank")
    _check_indices(name, all_indices)
    _check_subsets(name, all_subsets)
    _check_hashes(name, hashes)
    file_slices.check(ranks, name, shards, listings)
    file_slices.check_overlap(ranks, name, recipes, lists)
    if digests[0] and len(set(digests)) == 1 and len(set(all_seeds)) > 1:
        raise MismatchError(
            f"the {ranks.size} ranks differ only by their seeds in {quoted(name)}, so each would "
            "train on every record in each epoch. Divide the data with shard(rank, world_size), "
            'with one seed before it, and resume with allow={"stages"}. If each rank is meant to '
            "draw from all of it, repeat() the pipeline and give the loop until="
        )


def check_lanes(ranks: Ranks, name: str, source: Any) -> None:
    """Raise if this rank's lanes would give some records twice, or others never."""
    for stage, _ in _stages(source):
        if not stage.role.has_lanes or len(stage.inputs) < 2:
            continue
        count, seen = stage.settings["count"], dict[int, Any]()
        shards = {
            number: _shards_among(((one, None) for one in lane.walk()), False, seen)
            for number, lane in stage.upstream.items()
        }
        _check_orders(name, {number: found[0] for number, found in shards.items()}, "lane")
        advice = f"In lane i, divide the data with shard(i, {count})"
        totals = [
            {total for *_, index, total in found[1] if index == number and total > count}
            for number, found in shards.items()
        ]
        if ranks.size == stage.settings["world_size"] and (common := set.intersection(*totals)):
            raise MismatchError(
                f"the lanes of {quoted(name)} read only {count} of the {min(common)} shards of the "
                f"data, so the other records would never come. {advice}. {_RESUME}"
            )
        outlines = (_outline_of(lane, _is_alike_in_lanes) for lane in stage.inputs)
        if (first := next(outlines)) and all(digest(one) == digest(first) for one in outlines):
            raise MismatchError(
                f"the lanes of {quoted(name)} all read the same records, so each would come "
                f"{len(stage.inputs)} times on this rank in each epoch. {advice}. {_RESUME}. If "
                "each lane is meant to draw from all of the data, repeat() it"
            )


def check_elements(
    ranks: Ranks, name: str, source: Any, elements: list[Any], peek: Callable[[int], list[Any]]
) -> None:
    """Raise if all ranks have the same pipeline, and read the same elements from it.

    The first may be equal by chance, where a function divides the data. So `peek` gives more.
    """
    outline = [
        [stage.kind, stage.settings, stage.data]
        for stage, _ in _stages(source)
        if not stage.plan.speed_only
    ]
    if len(set(ranks.gather("loop compares stages", digest(outline)))) > 1:
        return

    def are_equal(read: Callable[[], list[Any]]) -> bool:
        digests = ranks.run_on_all("loop compares elements", lambda: digest_of_element(read()))
        return digests[0] is not None and len(set(digests)) == 1

    if are_equal(lambda: elements[:1]) and are_equal(lambda: elements[1:] + peek(_PEEKED)):
        raise MismatchError(
            f"all {ranks.size} ranks have the same pipeline in {quoted(name)} and the same first "
            "elements, so they would train on the same data. Divide it with shard(rank, "
            "world_size), lanes(..., rank=rank, world_size=world_size) or the DataLoader's group=. "
            f"If they are meant to read the same, give the saver replicated=[{quoted(name)}]"
        )


def _divides(stage: Recipe) -> bool:
    return bool(stage.plan.shard and stage.plan.shard[1] > 1 and not stage.role.has_lanes)


def _shards_among(
    stages: Iterable[tuple[Recipe, int | None]], is_ahead: bool, seen: dict[int, Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """Describe each shard for the three checks below. `seen` has the sources that lanes share."""
    orders, indices, subsets = [], [], []
    for stage, epoch in stages:
        if not stage.plan.shard or not _divides(stage):
            continue
        (index, count), before = stage.plan.shard, list(stage.walk(every_lane=True))[:-1]
        sources = [one for one in before if not one.inputs]
        for one in (one for one in sources if id(one) not in seen):
            seen[id(one)] = contents_of(one), sketch_of(one)
        data = digest([seen[id(one)][0] for one in sources])
        earlier = [one.plan.shard for one in before if one.plan.shard]
        words = [f"{kind}({_listed(settings)})" for kind, settings in _ordering(stage) if settings]
        if stage.role.has_blocks:
            words.append(f"{stage.kind}(block={stage.settings['block']!r})")
        if epoch is not None and stage.varies_by_epoch:
            words.append(f"epoch {epoch and epoch - is_ahead}")
        order = digest([words, [one.data for one in sources]])
        orders.append([digest([data, earlier, count]), index, order, words])
        indices.append([data, earlier, index, count])
        subsets += [[seen[id(one)][1], index, count] for one in sources]
    return orders, indices, subsets


def _check_orders(name: str, by_rank: Mapping[int, list[list[Any]]], noun: str) -> None:
    """Raise if the ranks or lanes take different shards of the same data, in different orders.

    Each rank has `[what it divides, index, digest of the order, words for it]` for each shard.
    """
    # A pipeline may read the same data several times, so each shard has a set of orders.
    found: dict[str, dict[int, dict[str, tuple[int, list[str]]]]] = defaultdict(dict)
    for rank, shards in by_rank.items():
        for data, index, order, words in shards:
            found[data].setdefault(index, {}).setdefault(order, (rank, words))
    for by_index in found.values():
        first = max(by_index.values(), key=len)
        for orders in by_index.values():
            if strays := [orders[order] for order in orders if order not in first]:
                missing = next(first[order] for order in first if order not in orders)
                raise _order_error(name, noun, missing, strays[0])


def _splits_of(source: Any) -> dict[str, list[str]]:
    """Return the ways in which each source's data is split."""
    found: dict[str, set[str]] = defaultdict(set)
    for stage in (stage for stage, _ in _stages(source) if stage.role.splits):
        data = digest([[one.kind, one.data] for one in stage.walk() if not one.inputs])
        found[data].add(f"split({stage.settings['fractions']}, seed={stage.settings['seed']})")
    return {data: sorted(ways) for data, ways in found.items()}


def _check_splits(name: str, by_rank: Sequence[dict[str, list[str]]]) -> None:
    for rank, splits in enumerate(by_rank):
        for data, ways in splits.items():
            if (first := by_rank[0].get(data, ways)) != ways:
                raise MismatchError(
                    f"rank 0 of {quoted(name)} has {' and '.join(first)}, and rank {rank} has "
                    f"{' and '.join(ways)}, so records that one holds out may be trained on by the "
                    f"other. Make the split with one seed on all ranks. {_RESUME}"
                )


def _hashing_of(source: Any) -> list[str]:
    """Return the values in the filters that call `hash`, and how this process hashes text."""
    filters = (stage.functions for stage, _ in _stages(source) if stage.role.only_drops)
    values = [x for one in filters if one.use_builtin("hash") for x in one.plain_values()]
    return [repr(values), str(hash("text"))]


def _check_hashes(name: str, by_rank: Sequence[list[str]]) -> None:
    """Raise if a filter divides the data by `hash`, and the ranks' processes hash differently."""
    values, hashes = map(set, zip(*by_rank, strict=True))
    if len(values) > 1 and len(hashes) > 1:
        raise MismatchError(
            f"the ranks of {quoted(name)} divide the data with a filter that calls hash(), which "
            "gives other results for text in each process, so some records would come twice and "
            f"others never. Use shard(rank, world_size) instead. {_RESUME}"
        )


def _check_indices(name: str, by_rank: Sequence[list[list[Any]]]) -> None:
    for read, count, is_divided in partly_read_shards(by_rank):
        what, advice = "the data", f"Give shard the number of ranks, which is {len(by_rank)}"
        if is_divided:
            what = "what an earlier shard has divided already"
            advice = "Shard either the files or their records, and not both"
        raise MismatchError(
            f"the ranks of {quoted(name)} read only {read} of the {count} shards of "
            f"{what}, so the other records would never come. {advice}. {_RESUME}"
        )


def partly_read_shards(by_rank: Sequence[list[list[Any]]]) -> Iterator[tuple[int, int, bool]]:
    """Find where the ranks divide some data among them, and leave out some of its shards.

    It yields how many shards are read, how many there are, and whether an earlier one divides too.
    Each rank has `[sources, earlier shards, index, count]` for each of its shards. A shard that
    is the same on all ranks divides nothing among them: it is a sample or a fold.
    """
    of_rank: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    of_part: dict[Any, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for rank, shards in enumerate(by_rank):
        for sources, earlier, index, count in shards:
            of_rank[sources, len(earlier), count][rank].add(index)
            of_part[sources, len(earlier), count][repr(earlier)].add(index)
    for key, parts in of_part.items():
        read, count = min(parts.values(), key=len), key[2]
        if len(read) < count and len(set(map(frozenset, of_rank[key].values()))) > 1:
            yield len(read), count, len(parts) > 1


def _check_subsets(name: str, by_rank: Sequence[list[list[Any]]]) -> None:
    """Raise if the ranks shard selections of records that overlap, and are not the same.

    Each rank has `[sketch, index, count]` for each of its shards.
    """
    indices: dict[tuple[int, tuple[int, ...]], set[int]] = defaultdict(set)
    for sketch, index, count in (shard for shards in by_rank for shard in shards):
        indices[count, tuple(sketch)].add(index)
    partly_read = [(key, read) for key, read in indices.items() if len(read) < key[0]]
    for ((count, one), ours), ((other_count, other), theirs) in combinations(partly_read, 2):
        if count == other_count and ours != theirs and set(one) & set(other):
            raise MismatchError(
                f"the ranks of {quoted(name)} each shard their own selection of the same records, "
                "so some would come twice, others never, and those that one rank holds out may be "
                f"trained on by another. Make the split with one seed on all ranks. {_RESUME}"
            )


def _outline_of(recipe: Recipe, is_plain: Callable[[Recipe], bool]) -> list[Any] | None:
    """Outline a pipeline of records whose stages are all plain, or return None.

    An endless one is a sampler. A range may only number the draws of a `random_map`, or the records
    of a data set that is the rank's own.
    """
    stages = [one for one in recipe.walk(every_lane=True) if not one.plan.speed_only]
    has_records = any(map(_has_known_records, stages)) or (
        any(one.role.shuffles for one in stages) and not any(map(_may_look_up, stages))
    )
    if recipe.endless or not has_records or not all(map(is_plain, stages)):
        return None
    return [
        [
            one.kind,
            without_seeds(one.settings),
            one.data,
            repr(one.plan.options.get("paths")),
            [[found.name, found.values] for found in one.functions.identities().values()],
        ]
        for one in stages
    ]


def _has_known_records(source: Recipe) -> bool:
    is_list = source.role.wraps == "sequence" and isinstance(source.args[0], list | tuple)
    return is_list or source.role.wraps == "arrays" or source.plan.inventory is not None


def _may_look_up(stage: Recipe) -> bool:
    functions = stage.functions.given.values()
    return not all(map(inspect.isfunction, functions)) or any(
        found.loose or found.values for found in stage.functions.identities().values()
    )


def _gives_all(stage: Recipe) -> bool:
    if not stage.inputs:
        return stage.role.keeps_all or _has_known_records(stage)
    return stage.one_to_one or stage.role.keeps_all


def _is_alike_in_lanes(stage: Recipe) -> bool:
    """Return whether it gives the same records in each lane that has the same settings."""
    return _gives_all(stage) or stage.role.is_shard or stage.role.opens_pipelines


def _pipelines(source: Any) -> list[tuple[Recipe, int | None]]:
    return source._pipelines() if isinstance(source, LoopSource) else []


def _stages(source: Any) -> Iterator[tuple[Recipe, int | None]]:
    """Yield every stage of every lane, with the epoch of its pipeline."""
    for recipe, epoch in _pipelines(source):
        yield from ((stage, epoch) for stage in recipe.walk(every_lane=True))


def _ordering(stage: Recipe, values_matter: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the kind and settings of each stage upstream that decides which element comes when."""
    values_matter = values_matter or stage.role.selects_by_value
    for one in stage.inputs:
        yield from _ordering(one, values_matter)
        keeps_order = one.one_to_one and not one.role.reorders and not one.plan.keeps_elements
        if values_matter or not keeps_order:
            yield one.kind, one.settings


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value!r}"
        if isinstance(value, int | float | bool | None) or name == "block"
        else f"{name}=<{codec.fingerprint(value)}>"
        for name, value in settings.items()
    )


def _order_error(name: str, noun: str, *pair: tuple[int, list[str]]) -> MismatchError:
    (one, ours), (other, theirs) = sorted(pair)
    own, foreign = (
        " and ".join(word for word in words if word not in rest)
        for words, rest in [(ours, theirs), (theirs, ours)]
    )
    how = "Their sources list it in different orders"
    if own or foreign:
        how = (
            f"Before the shard, {noun} {one} has {own or 'no such stage'}, and {noun} {other} has "
        )
        how += foreign or "no such stage"
    return MismatchError(
        f"the shards of {quoted(name)} divide the same data in different orders, so some records "
        f"would come twice and others never. {how}. Use one seed and one order on all {noun}s. To "
        'resume a checkpoint with the corrected seed, give allow={"stages"}'
    )
