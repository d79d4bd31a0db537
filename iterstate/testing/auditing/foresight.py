"""Mistakes that the stages show by themselves, although no count of a run may reveal them."""

from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from ...errors import quoted
from .counting import Counts
from .findings import Findings
from .overlaps import opening
from .places import Place
from .tally import HELD_OUT, TRAINED

_NEARLY_ALL = 0.9  # A buffer may still hold some records of a file that has been read.


def problems(findings: Findings) -> Iterator[str]:
    for place in findings.last.walk():
        yield from _never_reached(place)
    for place in findings.counts[0].by_hand:
        if place.recipe.functions.use_builtin("hash"):
            yield (
                f"Records may be lost and repeated. {opening(place)}, divides them by hash(), "
                "which gives other results for text in each process. Use shard instead."
            )
    yield from islice(_same_start(findings), 1)
    if findings.shared and not findings.shared[-1].any():
        yield from islice(_coming_leak(findings), 1)
    for source in overlapping_windows(findings):
        if any(place.role.splits or _cuts_shuffled(place) for place in source.deciding()):
            yield (
                f"Tokens leak into `against`. {opening(source)}, has a stride below its length, so "
                "its windows overlap, and neighbours fall on both sides. Leave the stride out, or "
                "hold out whole files."
            )


def overlapping_windows(findings: Findings) -> list[Place]:
    """Return the sources whose records share tokens, of files that `against` also reads."""
    both = (group.places[0] for one, group in findings.ours.items() if one in findings.theirs)
    return [source for source in dict.fromkeys(both) if _overlaps(source.recipe.settings)]


def _overlaps(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("stride") and settings["stride"] < settings["length"])


def _cuts_shuffled(place: Place) -> bool:
    return place.role.cuts and any(one.role.shuffles for one in place.walk())


def _never_reached(place: Place) -> Iterator[str]:
    if place.is_stuck:
        yield (
            f"Some data never comes. {opening(place)}, opens pipelines that never end, so it stays "
            f"with its first {place.recipe.settings['cycle']} inputs. Move the repeat() after it."
        )
    if place.role.concatenates and any(one.endless for one in place.recipe.inputs[:-1]):
        yield (
            f"Some data never comes. {opening(place)}, has an input that never ends, and others "
            "after it. Move the repeat() after the concat, or use mix."
        )


def same_draws(last: Place) -> Iterator[str]:
    """Find a sample that several ranks draw alike, and that nothing divides."""
    for place in last.walk():
        later = place.deciding()[1:]
        if any(one.divides or one.role.skips_start or _may_choose(one) for one in later):
            continue
        first: dict[object, int] = {}
        for worker, draws in place.draws.items():
            if (other := first.setdefault(draws, worker.rank)) != worker.rank:
                yield (
                    f"Rank {other} and rank {worker.rank} get the same records. {opening(place)}, "
                    "draws alike on both, and no shard divides its draws. Add "
                    ".shard(rank, world_size) after it."
                )
                return


def _same_start(findings: Findings) -> Iterator[str]:
    """Find an epoch or pass that is cut from data that is read in order, and starts again."""
    first, trained = findings.counts[0], findings.books.tally.count_by_set(TRAINED)
    for source, group in ((group.places[0], group) for group in first.counted):
        path = source.downstream()
        cut = next((one for before, one in pairwise(path) if _ends_early(one, before, first)), None)
        if not cut:
            continue
        before = path[: path.index(cut)]
        has_passes = before[-1].is_abandoned and any(
            one.role.pass_count > 1 for one in cut.downstream()
        )
        if len(findings.counts) == 1 and not has_passes:
            continue
        looks_random = any(map(_reorders, (findings.last if cut.role.mixes else cut).walk()))
        if not looks_random or any(_reorders(one) and one.recipe.indexed for one in before):
            continue
        share = 0 if any(one.selects or one.role.expands for one in before) else _NEARLY_ALL
        ended = [
            one.size is not None and trained[one.index] >= share * one.size for one in group.sets
        ]
        # If the files are shuffled, each will some day be where one that was read to its end is.
        has_turns = any(_reorders(one) and one.is_opener for one in source.deciding())
        if not (any(ended) if has_turns else all(ended)):
            unit = "pass" if has_passes else "epoch"
            mend = "Call repeat() on its sources" if cut.role.mixes else "Leave that stage out"
            yield (
                f"Every {unit} has only the start of the data. {opening(cut)}, ends the {unit} "
                f"before {source.label}, has read to its end, and the next {unit} begins at the "
                f"start again. {mend} and train for a number of steps, or use an indexed source "
                "and shuffle() with no buffer."
            )


def _ends_early(place: Place, upstream: Place, counts: Counts) -> bool:
    if place.role.cuts and not place.role.skips_start:
        return upstream.is_abandoned or counts.left_out.get(place.label, 0) != 0
    return place.role.mixes and upstream.is_abandoned


def _coming_leak(findings: Findings) -> Iterator[str]:
    """Find data of `against` that the run has not reached, and that nothing holds out."""
    held_out = findings.books.tally.count_by_set(HELD_OUT)
    theirs = [
        one
        for one, source in findings.theirs.items()
        if one.index not in findings.unmatched
        and (held_out[one.index] or not any(p.selects for p in source.deciding()))
    ]
    groups = findings.counts[0].groups
    listed = {one.path for group in groups if group.is_opener for one in group.sets}
    for group in findings.counts[0].counted:
        stages = [place for source in group.places for place in source.deciding()]
        if any(map(_holds_out, stages)):
            continue
        own = set(group.sets)
        # An interleave that has opened some of the listed files will open the others.
        paths = listed - {None} if all(one.path in listed for one in own) else set()
        for one in (one for one in theirs if one in own or one.path in paths):
            data = quoted(one.name) if one.is_file else "its data"
            yield (
                f"Records of `against` will leak later. {opening(group.places[0])}, reads {data}, "
                "and no stage holds them out in every epoch. Give each its own data, or make both "
                "with one call of split([0.9, 0.1]), before any shuffle."
            )


def _reorders(place: Place) -> bool:
    """Say whether a stage has another order, or other draws, in each epoch."""
    return place.role.resamples or (place.role.shuffles and place.recipe.settings["reshuffle"])


def _may_choose(place: Place) -> bool:
    role = place.role
    return role.splits or role.only_drops or role.expands or not place.recipe.plan.kind


def _holds_out(place: Place) -> bool:
    """Say whether a stage may leave out the same records in every epoch."""
    if place.role.resamples:
        return bool(place.recipe.settings["weights"])  # Some weights may be 0.
    return _may_choose(place) or (place.role.cuts and not any(map(_reorders, place.walk())))
