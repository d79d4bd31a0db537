"""Finding records that no rank reads, or that every rank reads in each epoch."""

import contextlib
import heapq
import inspect
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import xxhash

from ..engine.recipe import Recipe
from ..errors import MismatchError, quoted
from ..store import trees

_MOST_RECORDS, _MOST_BYTES = 1 << 21, 1 << 28  # Larger data is not sketched.
_SKETCHED = 64
_KEEP_ALL = ("shuffle", "batch", "bucket", "pack", "unbatch", "repeat", "cache", "concat")
_RESUME = "To go on from a checkpoint, restore the other items with only="


def check_indices(name: str, by_rank: Sequence[list[list[Any]]]) -> None:
    """Raise if the ranks divide some data among them, and leave out some of its shards.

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
            what, advice = "the data", f"Give shard the number of ranks, which is {len(by_rank)}"
            if len(parts) > 1:
                what = "what an earlier shard has divided already"
                advice = "Shard either the files or their records, and not both"
            raise MismatchError(
                f"the ranks of {quoted(name)} read only {len(read)} of the {count} shards of "
                f"{what}, so the other records would never come. {advice}. {_RESUME}"
            )


def check_subsets(name: str, by_rank: Sequence[list[list[Any]]]) -> None:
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


def sketch_of(source: Recipe) -> list[int]:
    """Return the least digests of a source's records, if those can be seen and all differ."""
    data: Any = source.args[0] if source.kind in ("from_sequence", "from_arrays") else None
    records: Any = ()
    subset: Any = getattr(sys.modules.get("torch.utils.data"), "Subset", ())
    if isinstance(data, subset):
        size = len(data.dataset)
        records = (f"{int(index)} of {size}".encode() for index in data.indices)
    elif source.kind == "from_arrays" or isinstance(data, np.ndarray):
        largest = max((x for _, x in trees.leaves(data)), key=lambda x: getattr(x, "nbytes", 0))
        if getattr(largest, "nbytes", 0) <= _MOST_BYTES:
            with contextlib.suppress(TypeError, RuntimeError):  # As for a tensor on a GPU.
                array = np.asarray(largest)
                records = () if array.dtype.hasobject else (np.asarray(x).tobytes() for x in array)
    elif isinstance(data, list | tuple):
        records = (ascii(x).encode() for x in data if isinstance(x, str | int))
    if not records or source.length > _MOST_RECORDS:
        return []
    digests = {xxhash.xxh3_64_intdigest(record) >> 1 for record in records}
    return heapq.nsmallest(_SKETCHED, digests) if len(digests) == source.length else []


def without_seeds(recipe: Recipe) -> list[Any] | None:
    """Outline a pipeline that gives each record of its data in every epoch, or return None.

    An endless one is a sampler. A range may only number the draws of a `random_map`, or the records
    of a data set that is the rank's own.
    """
    stages = [one for one in recipe.walk(every_lane=True) if not one.plan.speed_only]
    has_records = any(map(_has_known_records, stages)) or (
        any(one.kind == "shuffle" for one in stages) and not any(map(_may_look_up, stages))
    )
    if recipe.endless or not has_records or not all(map(_gives_all, stages)):
        return None
    seeds = ("seed", "global_seed")
    return [
        [
            one.kind,
            {name: value for name, value in one.settings.items() if name not in seeds},
            one.data,
            repr(one.plan.options.get("paths")),
            [[found.name, found.values] for found in one.functions.identities().values()],
        ]
        for one in stages
    ]


def _has_known_records(source: Recipe) -> bool:
    is_list = source.kind == "from_sequence" and isinstance(source.args[0], list | tuple)
    return is_list or source.kind == "from_arrays" or source.plan.inventory is not None


def _may_look_up(stage: Recipe) -> bool:
    functions = stage.functions.given.values()
    return not all(map(inspect.isfunction, functions)) or any(
        found.loose or found.values for found in stage.functions.identities().values()
    )


def _gives_all(stage: Recipe) -> bool:
    if not stage.inputs:
        return stage.kind == "range" or _has_known_records(stage)
    return stage.one_to_one or stage.kind in _KEEP_ALL
