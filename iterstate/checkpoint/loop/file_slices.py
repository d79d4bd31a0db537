"""Refusing ranks that each list their own files, if the lists overlap or are sharded again."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...engine.recipe import Recipe
from ...errors import MismatchError, quoted
from ...store import codec
from ..ranks import Ranks
from .digests import without_seeds


def describe(shards: list[Recipe], with_samples: bool = False) -> list[list[Any]]:
    """Return `[digest of the files, index, count]` for each shard."""
    described, known = [], dict[int, Any]()
    for shard in shards:
        stages = shard.walk(every_lane=True)
        sets: list[Any] = [one.plan.inventory for one in stages if one.plan.inventory]
        for files in (files for files in sets if id(files) not in known):
            listing = files.listing
            marks = files.samples(1) if with_samples else sorted(listing.names)
            known[id(files)] = codec.fingerprint([sorted(listing.sizes), marks])
        described.append([repr([known[id(files)] for files in sets]), *(shard.plan.shard or ())])
    return described


def check(ranks: Ranks, name: str, shards: list[Recipe], by_rank: Sequence[Any]) -> None:
    """Raise if a shard has other files on each rank, so that their other shards go unread."""
    if not _partly_read(by_rank):
        return
    # Each rank may have its own copy of the same files, under other names.
    sampled = ranks.run_on_all("loop compares files", lambda: describe(shards, with_samples=True))
    if found := _partly_read(sampled):
        raise MismatchError(
            f"the ranks of {quoted(name)} list different files, and read only {found[0]} of the "
            f"{found[1]} shards of their own, so the other records would never come. Give all "
            "ranks the same files, or leave out the shard. To go on from a checkpoint, restore the "
            "other items with only="
        )


def _partly_read(by_rank: Sequence[Any]) -> tuple[int, int] | None:
    """Return how many shards of some files are read, and how many there are, if those differ."""
    read = defaultdict[Any, set[int]](set)
    for files, index, count in (shard for shards in by_rank for shard in shards):
        read[files, count].add(index)
    for copies in zip(*by_rank, strict=False):  # These are one stage, on each of the ranks.
        listings, indices, _ = map(set, zip(*copies, strict=True))
        for files, _, count in copies if len(listings) > 1 and len(indices) > 1 else ():
            if len(read[files, count]) < count:
                return len(read[files, count]), count
    return None


def describe_lists(recipes: list[Recipe]) -> list[str]:
    """Return a digest of all that may divide the data besides the files, and one of the files."""
    stages = [one for recipe in recipes for one in recipe.walk(every_lane=True)]
    outline = [
        [
            one.kind,
            without_seeds(one.settings),
            [found.values for found in one.functions.identities().values()],
        ]
        for one in stages
    ]
    return [repr(codec.fingerprint(one)) for one in (outline, sorted(listed_files(recipes)))]


def check_overlap(ranks: Ranks, name: str, recipes: list[Recipe], by_rank: Sequence[Any]) -> None:
    """Raise if only their lists of files tell the ranks apart, and two of the lists overlap.

    Ranks with equal lists are left alone, as they may be meant to read the same.
    """
    outlines, lists = map(set, zip(*by_rank, strict=True))
    if len(outlines) > 1 or len(lists) == 1:
        return
    own = [[*listed_files([source])] for recipe in recipes for source in _sources(recipe)]
    for copies in zip(*ranks.gather("loop compares lists", own), strict=False):
        if found := _first_overlap(copies):
            path, first, second = found
            # Each machine may have other data under the same path.
            marks = ranks.run_on_all("loop compares a file", partial(_sample, recipes, path))
            if marks[first] == marks[second]:
                raise MismatchError(
                    f"rank {first} and rank {second} of {quoted(name)} list different files, but "
                    f"both have {quoted(path)}, so its records would come twice, and other files "
                    "may never come. Give all ranks the same list, and divide it with "
                    "files(...).shard(rank, world_size). To go on from a checkpoint, restore the "
                    "other items with only="
                )


def _sources(recipe: Recipe) -> list[Recipe]:
    return [one for one in recipe.walk(every_lane=True) if one.plan.inventory]


def listed_files(recipes: list[Recipe]) -> dict[str, tuple[Any, int]]:
    """Map the location of each file to a file set that has it, and its place there."""
    lists: list[Any] = [one.plan.inventory for recipe in recipes for one in _sources(recipe)]
    return {
        files.listing.public_locations[place]: (files, place)
        for files in dict.fromkeys(lists)
        for place in files.places
    }


def _sample(recipes: list[Recipe], path: str) -> str | None:
    files, place = listed_files(recipes).get(path, (None, 0))
    return files.sample(place) if files else None


def _first_overlap(lists: Sequence[list[str]]) -> tuple[str, int, int] | None:
    """Return a file that is in two different lists, and the ranks of those."""
    owners: dict[str, int] = {}
    for paths, rank in {frozenset(paths): rank for rank, paths in enumerate(lists)}.items():
        for path in sorted(paths):
            if (other := owners.setdefault(path, rank)) != rank:
                return path, min(other, rank), max(other, rank)
    return None
