"""Refusing ranks that each list their own files, and then take only a shard of those."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...engine.recipe import Recipe
from ...errors import MismatchError, quoted
from ...store import codec
from ..ranks import Ranks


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
