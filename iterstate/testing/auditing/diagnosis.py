"""From the figures of an audit to the sentences that say what is wrong."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...checkpoint.loop.reader import may_drop
from ...errors import quoted
from . import foresight
from .counting import Group
from .findings import Findings
from .order import KEPT_ORDER, Points
from .overlaps import division_problems, opening, plural, same_index
from .places import Place

# A buffer is far too small if the order is nearly kept, and a file is so many times larger.
_TIMES_A_FILE, _TIMES_THE_DATA = 20, 100
_TELLING = 32  # Fewer records than this may come in the same order by chance.


def problems(findings: Findings) -> list[str]:
    by_cause: dict[object, str] = {}
    for counts in findings.counts:
        for cause, text in division_problems(counts):
            by_cause.setdefault(cause, text)
    found = [*by_cause.values()] or [*_twins(findings)] or [*foresight.same_draws(findings.last)]
    found += _unlisted(findings)
    for check in _empty, _open_twice, _starved, _uneven, _leak, _copied, _same_order, _small_buffer:
        found += check(findings)
    return [*found, *foresight.problems(findings)]


def _unlisted(findings: Findings) -> Iterator[str]:
    if files := findings.unlisted:
        folder = os.path.dirname(files[0])
        source = max(findings.slices, key=lambda place: _lists_folder(place, folder))
        yield (
            f"No rank lists {plural(len(files), 'file')} that a job of one rank reads, such as "
            f"{quoted(files[0])}. {opening(source)}, has a slice of the files on each rank, and "
            "the slices leave a gap. Give all of them the whole list, and divide it with "
            "files(...).shard(rank, world_size)."
        )


def _lists_folder(source: Place, folder: str) -> bool:
    files: Any = source.recipe.plan.inventory
    return folder in map(os.path.dirname, files.listing.public_paths)


def _empty(findings: Findings) -> Iterator[str]:
    first = findings.counts[0]
    if not any(first.epoch.steps):
        mend = "Check its sources, and the stages that leave records out."
        if first.left_out:
            mend = f"Check {next(iter(first.left_out))}, which leaves records out."
        yield f"The pipeline gives no step on any rank. {mend}"
    if findings.is_against_empty:
        yield "`against` gives nothing, so no leak can show. Check its sources, filters and split."


def _copied(findings: Findings) -> Iterator[str]:
    if findings.copy and findings.copy[1]:
        yield f"{findings.copy[0]} If so, its records leak. Take it out of one of them."


def _twins(findings: Findings) -> Iterator[str]:
    """A sample repeats on purpose, but ranks that draw the same one do not."""
    epoch, first = findings.counts[0].epoch, dict[int, int]()
    sample = next((place for place in findings.last.walk() if place.role.resamples), None)
    if epoch.unknown or any(group.differs_by_rank for group in findings.counts[0].counted):
        return
    for rank, digest in enumerate(epoch.digests if sample else ()):
        other = first.setdefault(digest.intdigest(), rank)
        is_telling = (
            min(findings.counts[0].delivered, epoch.deliveries // len(epoch.steps)) >= _TELLING
        )
        if sample and other != rank and epoch.steps[rank] and is_telling:
            text = (
                f"{opening(sample)}, draws alike on both, and no shard divides its draws. Add "
                ".shard(rank, world_size) after it."
            )
            if cause := same_index([place for place in findings.last.walk() if place.divides]):
                text = cause[1]
            yield f"Rank {other} and rank {rank} get the same records in the same order. {text}"
            return


def _open_twice(findings: Findings) -> Iterator[str]:
    for place in findings.last.walk():
        if place.opens_files_twice:
            yield (
                f"A file is open twice at once, so its records come twice close together. "
                f"{opening(place)}, follows a repeat of too few files for "
                f"cycle={place.recipe.settings['cycle']} on all ranks and lanes. Repeat after the "
                "interleave, as in files(...).shuffle().interleave(...).repeat(), or lower cycle."
            )


def _starved(findings: Findings) -> Iterator[str]:
    mixes, tag_counts = findings.books.mixes, findings.tag_counts
    for place, mixed in mixes.items():
        delivered = mixes.delivered(place, tag_counts)
        for name in mixed.starved(delivered):
            share, weight = mixed.shares(delivered)[name]
            text = f"Source {quoted(name)} is starved: it has {share:.1%} of what was delivered"
            text += f", and a weight of {weight:.1%}."
            dropping = {one for counts in findings.counts for one in counts.epoch.dropping}
            culprits = [one for one in place.downstream()[1:] if one in dropping]
            if not mixed.elements[name]:
                yield f"{text} {opening(place)}, got nothing from it. Check its files and filters."
            elif name in mixed.dry:
                yield (
                    f"{text} {opening(place)}, goes on after it has run dry. Call repeat() on the "
                    "sources, and train for a number of steps."
                )
            elif culprits:
                yield (
                    f"{text} {opening(culprits[0])}, drops its elements after {place.label}, has "
                    "drawn them. Move that stage into the sources, before the mix."
                )
            else:
                yield f"{text} Check the stages after {place.label}, which lose its elements."


def _uneven(findings: Findings) -> Iterator[str]:
    """Ranks are uneven where `Saver.loop` would raise."""
    runs: list[list[float]] = [[*c.epoch.steps] for c in findings.counts if c.epoch.is_complete]
    if not runs and None not in findings.lengths:
        runs = [[length or 0 for length in findings.lengths]]
    for steps in runs or [[*findings.counts[0].epoch.steps]]:
        least, most = min(steps), max(steps)
        if least == most or may_drop([count - least for count in steps], least, 1):
            continue
        places = [*findings.last.walk()]
        shard = next((place for place in places if place.divides), None)
        after = shard.downstream()[1:] if shard else []
        varying = [p for p in after if p.recipe.length is None and p.recipe.looks_at_values]
        if shard and (shard.is_opener or shard.role.has_blocks):
            cause = f"{opening(shard)}, deals out whole files or blocks, which differ in size or "
            cause += "do not go round. Shard the records instead"
        elif varying:
            cause = f"{opening(varying[0])}, follows the shard, and gives each rank another number "
            cause += "of elements. Shard after that stage"
        else:
            cause = f"{opening(places[0])}, has more data on some ranks than on others. Give all "
            cause += "ranks the same data and shard its records"
        yield (
            f"Ranks take unequal steps in an epoch, from {least:,} on rank {steps.index(least)} "
            f"to {most:,} on rank {steps.index(most)}, so the rest is dropped or the job waits. "
            f"{cause}, or repeat() the data and train for a number of steps."
        )
        return


def _leak(findings: Findings) -> Iterator[str]:
    if not findings.shared or not (total := int(findings.shared[-1].sum())):
        return
    worst = findings.books.numbering.sets[int(findings.shared[-1].argmax())]
    first = next(epoch for epoch, shared in enumerate(findings.shared) if shared.any())
    source = findings.ours[worst].places[0]
    theirs = [*findings.last_of_against.walk()] if findings.last_of_against else []
    places = source.deciding()
    text = f"{plural(total, findings.ours[worst].unit)} of the pipeline also came out of `against`"
    text += f", from epoch {first} on." if first else "."
    mend = "Make both with one call of split([0.9, 0.1]), straight after the source."
    cuts = [place for place in places if place.role.cuts or place.role.splits]
    shuffles = [p for cut in cuts for p in cut.walk() if p.role.shuffles or p.role.mixes]
    if varying := [p for p in shuffles if p.recipe.plan.varies_by_epoch and first]:
        yield (
            f"{text} {opening(varying[0])}, has a new order in each epoch, so {cuts[0].label}, "
            f"holds out other records each time. {mend}"
        )
    elif cuts:
        yield f"{text} {opening(cuts[0])}, does not leave out all that `against` takes. {mend}"
    elif worst.is_file and not any(place.role.cuts or place.role.splits for place in theirs):
        yield (
            f"{text} {opening(source)}, reads {quoted(worst.name)}, and so does `against`. Take "
            f"that file out of one of them, or make both with one call of split([0.9, 0.1])."
        )
    else:
        yield f"{text} {opening(source)}, gives them, and no stage holds them out. {mend}"


def _same_order(findings: Findings) -> Iterator[str]:
    """Only a pipeline that shuffles is meant to have new orders, so validation raises no alarm."""
    first, places = findings.counts[0], [*findings.last.walk()]
    orders = [
        [d.intdigest() for d in c.epoch.digests] for c in findings.counts if c.epoch.is_complete
    ]
    is_same = len(orders) > 1 and all(order == orders[0] for order in orders)
    shuffles = [place for place in places if place.role.shuffles or place.role.resamples]
    frozen = {place: _freezing(place) for place in shuffles}
    if not shuffles or not all(frozen.values()) or first.delivered < _TELLING:
        return
    place = shuffles[-1]
    comes_again = any(p.role.pass_count > 1 for p in (frozen[place] or place).downstream())
    if not is_same and not (comes_again and first.repeated):
        return
    text = f"Every {'epoch' if is_same else 'pass'} has the same order."
    if (cache := frozen[place]) and cache is not place:
        yield (
            f"{text} {opening(cache)}, keeps the first order of {place.label}. Shuffle after the "
            "cache."
        )
    elif any(one.role.cuts for one in place.downstream()):
        yield (
            f"{text} {opening(place)}, has reshuffle=False, and no other shuffle follows. Remove "
            "that argument. If the take or skip holds data out, keep it, and shuffle after those."
        )
    else:
        yield f"{text} {opening(place)}, has reshuffle=False. Remove that argument."


def _freezing(shuffle: Place) -> Place | None:
    """Return the stage that keeps a shuffle from having new orders, if there is one."""
    if not shuffle.recipe.settings.get("reshuffle", True):
        return shuffle
    return next((place for place in shuffle.downstream() if place.role.caches), None)


def _small_buffer(findings: Findings) -> Iterator[str]:
    blamed = set[Place]()
    for group in findings.counts[0].counted:
        shuffles = [place for place in group.places[0].downstream() if place.role.shuffles]
        buffers = [place for place in shuffles if "buffer" in place.recipe.settings]
        if not buffers:
            continue
        place = max(buffers, key=lambda place: place.recipe.settings["buffer"])
        size = place.recipe.settings["buffer"]
        own = findings.first_pass_of(group)
        if place not in blamed and (found := _kept_order(group, own, size)):
            blamed.add(place)
            mend = "Give the reader indexed=True and call shuffle() with no buffer, or raise the "
            mend += "buffer and interleave many shuffled files"
            if group.places[0].recipe.indexed:
                mend = "Call shuffle() with no buffer straight after the source"
            elif not group.sets[0].is_file:
                mend = "Raise the buffer, or use an indexed source and shuffle() with no buffer"
            yield (
                f"The records come almost in their stored order (correlation {found[0]:.2f}), "
                f"which harms training if the data is sorted. {opening(place)}, has "
                f"buffer={size}, far too small for {found[1]}. {mend}."
            )


def _kept_order(group: Group, points: Points, buffer: int) -> tuple[float, str] | None:
    """Return the correlation within the files or across them, if it is high, and what it is of."""
    if len(points.sets) < _TELLING:
        return None
    sizes = np.array([one.size or one.bounds[-1] for one in group.sets])
    typical = int(np.average(sizes, weights=sizes))
    within = points.correlation() or 0
    if within > KEPT_ORDER and typical >= _TIMES_A_FILE * buffer:
        whole = "files of" if group.sets[0].is_file else "data of"
        return within, f"{whole} {typical:,} records{' or more' * (group.size is None)}"
    starts = np.zeros(group.indices.max() + 1, np.int64)
    by_name = sorted(range(len(sizes)), key=lambda index: group.sets[index].name)
    if not group.places[0].is_opened:
        by_name = [*range(len(sizes))]  # They are in the order of the reader's list.
    starts[group.indices[by_name]] = np.cumsum(sizes[by_name]) - sizes[by_name]
    joined = points._replace(sets=points.sets * 0, numbers=starts[points.sets] + points.numbers)
    across = joined.correlation() or 0
    if across > KEPT_ORDER and sizes.sum() >= _TIMES_THE_DATA * buffer and len(sizes) > 8:
        return (
            across,
            f"{sizes.sum():,} {'records in ' * (group.unit != 'file')}files that are read in order",
        )
    return None
