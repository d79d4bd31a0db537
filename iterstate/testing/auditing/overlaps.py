"""Why records come twice, or never: the sentences about how ranks and lanes divide the data."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ...checkpoint.loop.rank_check import partly_read_shards
from ...errors import quoted
from .counting import Counts, Group
from .numbering import RecordSet
from .places import Place, Worker

_ADD_SHARD = (
    "Add .shard(rank, world_size), or .shard(lane, count) in a lane, after a shuffle that has the "
    "same seed everywhere, and in place of any slices by rank"
)


def plural(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"


def division_problems(counts: Counts) -> Iterator[tuple[object, str]]:
    """Yield each cause with its sentence. A cause may be found more than once."""
    epoch = counts.epoch
    for group in sorted(counts.groups, key=lambda group: group.is_opener):
        missed = 0 if epoch.unknown else group.missed
        if group.misfit and not (counts.missed and missed):
            yield _misfit(*group.misfit)
            continue
        if (group.overlaps or missed) and not group.differs_by_rank:
            cause = _overlap(group, counts) if group.overlaps else _gap(group, counts)
            if cause:
                yield cause[0], f"{_finding(group, missed, epoch.number)} {cause[1]}"
            continue
        cause = _unread_shards(group)
        if not cause and (group.differs_by_rank or epoch.unknown or not epoch.is_complete):
            cause = _foreseen(group, counts)
        if cause and epoch.is_complete:
            yield cause
        elif cause:
            yield (
                cause[0],
                f"The run was too short to count the harm, but {cause[1][0].lower()}{cause[1][1:]}",
            )


def _finding(group: Group, missed: int, epoch: int) -> str:
    parts = []
    if group.overlaps:
        repeats = any(place.role.repeats for place in group.places[0].deciding())
        when = " in their first pass" * repeats
        parts.append(f"{plural(group.overlaps, group.unit)} came more than once{when}")
    if missed:
        parts.append(f"{plural(missed, group.unit)} never came")
    return f"In epoch {epoch}, {' and '.join(parts)}."


Cause = tuple[object, str]


def _overlap(group: Group, counts: Counts) -> Cause | None:
    worst = max(group.sets, key=lambda one: counts.overlaps[one.index])
    readers = [
        (place, worker, sets.count(worst))
        for place in group.places
        for sets, workers in counts.epoch.readings[place].values()
        if worst in sets
        for worker in sorted(workers)
    ]
    name, source = quoted(worst.name) if worst.is_file else "the same data", readers[0][0]
    if cause := _seeds(group):
        return cause
    if any(times > 1 for *_, times in readers):
        text = (
            f"{opening(source)}, lists {name} twice, perhaps under two paths. List each file once"
        )
        return (worst.name, "listed"), f"{text}, or use repeat() to repeat on purpose."
    for (first, worker, _), (second, other, _) in combinations(readers[:64], 2):
        if first is not second and worker == other:
            join = next(place for place in first.downstream() if place in second.downstream())
            return join, (
                f"{opening(join)}, gets {name} from both {first.label}, and {second.label}. Give "
                "each input its own data, or use repeat() to repeat on purpose."
            )
    shards = [place for place in source.deciding() if place.divides]
    workers = sorted({worker for _, worker, _ in readers})
    if shards:
        return same_index(shards) or _unread_shards(group) or _other_data(source, shards[0], counts)
    if len(workers) < 2:
        return _opened_again(group, counts, name)
    if _have_other_files(source, counts):
        return _slices(source, worst, workers)
    return _no_shard(source, workers)


def _gap(group: Group, counts: Counts) -> Cause | None:
    source = group.places[0]
    shards = [place for place in source.deciding() if place.divides]
    if (
        cause := _seeds(group)
        or same_index(shards)
        or _absent_index(shards)
        or _unread_shards(group)
    ):
        return cause
    if shards:
        return _other_data(source, shards[0], counts)
    return (
        source,
        f"{opening(source)}, has them, and nothing drops them on purpose. Check later stages.",
    )


def _foreseen(group: Group, counts: Counts) -> Cause | None:
    """Find the mistakes that the pipelines show by themselves, as a short run meets few records."""
    source = group.places[0]
    places = source.deciding()
    shards = [place for place in places if place.divides]
    if cause := _seeds(group) or _absent_index(shards):
        return cause
    roles = [place.role for place in places]
    if group.differs_by_rank:
        return None
    if shards and len(counts.epoch.readings[source]) == 1 and (cause := _same_lanes(shards)):
        return cause
    if shards or any(r.skips_start or r.only_drops or r.splits or r.resamples for r in roles):
        return None
    if any(not place.recipe.plan.kind or place.role.expands for place in places):
        return None  # A user's code may divide the data by hand.
    if any(place.role.opens_pipelines for place in places):
        return None  # What it opens may depend on the rank, and shows in the records.
    first: dict[RecordSet, Worker] = {}
    for sets, workers in counts.epoch.readings[source].values():
        if len(workers) > 1:
            return _no_shard(source, sorted(workers))
        for one in sets:
            if (other := first.setdefault(one, min(workers))) not in workers:
                return _slices(source, one, [other, min(workers)])
    return None


def _seeds(group: Group) -> Cause | None:
    for place in (place for source in group.places for place in source.deciding()):
        if place.other_seeds:
            (first, seed), (second, other) = place.other_seeds
            return place, (
                f"{opening(place)}, has seed={seed} on {first} and seed={other} on {second}, so "
                "the shard after it divides another order on each. Give it the same seed on all."
            )
    return None


def _slices(source: Place, file: RecordSet, workers: list[Worker]) -> Cause:
    return _lister(source), (
        f"{opening(_lister(source))}, has {quoted(file.name)} on both {workers[0]} and "
        f"{workers[1]}, so their lists of files overlap. Give all of them the whole list, and "
        "divide it with files(...).shard(rank, world_size)."
    )


def _no_shard(source: Place, workers: list[Worker]) -> Cause:
    whole = next((place for place in source.deciding() if place.shares), None)
    if whole:
        return whole, (
            f"{opening(whole)}, has count=1, so {workers[0]} and {workers[1]} read the same data. "
            "Give it the rank and the world size, as in .shard(rank, world_size)."
        )
    return _lister(source), (
        f"{opening(_lister(source))}, gives the same data to {workers[0]} and {workers[1]}, and no "
        f"shard divides it. {_ADD_SHARD}."
    )


def same_index(shards: list[Place]) -> Cause | None:
    if cause := _same_lanes(shards):
        return cause
    first: dict[tuple[object, ...], Worker] = {}
    for worker in shards[0].shares if shards else ():
        shares = tuple(place.shares.get(worker) for place in shards)
        if (other := first.setdefault(shares, worker)) != worker:
            index, count = shards[0].shares[worker]
            return shards[0], (
                f"{opening(shards[0])}, has index={index} and count={count} on both {other} and "
                f"{worker}. Give each its own index, and the number of all as the count. If "
                "ranks share a shard on purpose, audit with the data-parallel size as world_size."
            )
    return None


def _same_lanes(shards: list[Place]) -> Cause | None:
    """Find lanes that run on all ranks, with the same shard on each and none after them."""
    places = shards[0].downstream() if shards else []
    lanes = next((place for place in places if place.role.has_lanes), None)
    if not lanes or any(place.divides or place.selects for place in lanes.downstream()):
        return None
    first: dict[object, Worker] = {}
    for worker in shards[0].shares:
        key = worker.lanes, *(place.shares.get(worker) for place in shards)
        if (other := first.setdefault(key, worker)) != worker:
            return lanes, (
                f"{opening(lanes)}, runs lane {worker.lanes[-1]} on both rank {other.rank} and "
                f"rank {worker.rank}. Give it rank=rank and world_size=world_size."
            )
    return None


def _unread_shards(group: Group) -> Cause | None:
    """Find shards that nobody takes, by the rule of `Saver.loop`, which needs no record."""
    for source in group.places:
        shards = [place for place in source.deciding() if place.divides]
        workers = {worker for place in shards for worker in place.shares}
        depth = max((len(worker.lanes) for worker in workers), default=0)
        taken: list[list[Any]] = [
            [_share_of(place, worker) for place in shards]
            for worker in workers
            if len(worker.lanes) == depth
        ]
        if any(None in shares for shares in taken):
            continue  # Not all have reached each shard.
        for at, place in enumerate(shards):
            by_worker = [[[None, shares[:at], *shares[at]]] for shares in taken]
            for read, count, is_divided in partly_read_shards(by_worker):
                if not is_divided:
                    return _absent_index([place])
                text = (
                    f"{opening(place)}, divides what {shards[at - 1].label}, has divided already, "
                    f"so a pass gives only {read} of its {count} parts."
                )
                if any(one.role.repeats for one in place.walk()):
                    text += " Later passes may bring the others, but only by chance."
                return place, f"{text} Keep only one of the shards."
    return None


def _share_of(shard: Place, worker: Worker) -> tuple[int, int] | None:
    """Return the index and the count that a lane has, or else those of its rank."""
    owners = (Worker(worker.rank, worker.lanes[:depth]) for depth in range(len(worker.lanes) + 1))
    return next((shard.shares[owner] for owner in owners if owner in shard.shares), None)


def _absent_index(shards: list[Place]) -> Cause | None:
    for place in shards:
        count = Counter(count for _, count in place.shares.values()).most_common(1)[0][0]
        taken = {index for index, _ in place.shares.values()}
        if len(taken) < count:
            absent = next(index for index in range(count) if index not in taken)
            return place, (
                f"{opening(place)}, has count={count}, but nobody takes index={absent}. Give it "
                "the rank and the world size, and audit with the world_size of the job."
            )
    return None


def _misfit(shard: Place, culprit: str) -> Cause:
    return shard, (
        f"Records are lost or repeated. {opening(shard)}, does not get the same stream everywhere, "
        f"because {culprit}, depends on the rank or lane. Give that the same data and arguments "
        "on all, so that the shard alone divides it."
    )


def _other_data(source: Place, shard: Place, counts: Counts) -> Cause:
    return shard, (
        f"{opening(shard)}, does not get the same stream everywhere, so the shares do not fit "
        f"together. Give {_lister(source).label}, the same data in the same order on all ranks, "
        "and let nothing before the shard depend on the rank, not even the seed of a random_map."
    )


def _opened_again(group: Group, counts: Counts, name: str) -> Cause | None:
    source = group.places[0]
    opener = next((place for place in source.downstream() if place.role.opens_pipelines), None)
    if not opener:
        return (
            source,
            f"A stage after {source.label}, gives them again. Use repeat() to repeat on purpose.",
        )
    if any(
        one.is_opener and one.overlaps and opener in one.places[0].downstream()
        for one in counts.groups
    ):
        return None  # The sentence about its inputs says why.
    return opener, (
        f"{opening(opener)}, opens {name} for more than one of its inputs. List each once, or use "
        "repeat() to repeat on purpose."
    )


def _have_other_files(source: Place, counts: Counts) -> bool:
    """Return whether the workers that read a source have different lists of files."""
    lister = _lister(source)
    lists: dict[Worker, set[RecordSet]] = {}
    for sets, workers in counts.epoch.readings.get(lister, {}).values():
        for worker in workers:
            lists.setdefault(worker, set()).update(sets)
    first, *others = lists.values()
    return any(other != first for other in others)


def _lister(source: Place) -> Place:
    """Return the source that says which files are read, which under an interleave is another."""
    return next((place for place in source.deciding()[:0:-1] if not place.recipe.inputs), source)


def opening(place: Place) -> str:
    return "S" + place.label[1:]
