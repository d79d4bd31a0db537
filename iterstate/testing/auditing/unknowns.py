"""The sentences that say what an audit could not see."""

from collections.abc import Iterator

from . import foresight
from .counting import Counts
from .findings import Findings
from .lookups import lookups
from .order import KEPT_ORDER
from .overlaps import opening, plural

_ONE_PROCESS = (
    "All ranks ran in one process here. If the division depends on the order of a set, or on "
    "random numbers with no seed, the ranks of a real job will overlap. Use shard to be sure."
)


def unknowns(findings: Findings) -> list[str]:
    """Say what the audit could not see, so that nobody takes it for sound."""
    epochs, first = [counts.epoch for counts in findings.counts], findings.counts[0]
    reasons = {reason: None for epoch in epochs for reason in epoch.unknown}
    found = [f"Some records cannot be followed: {reason}." for reason in reasons]
    reasons = {reason: None for epoch in findings.against for reason in epoch.unknown}
    found += [f"Some records of `against` cannot be followed: {reason}." for reason in reasons]
    hidden = [*dict.fromkeys(_hidden(first))]
    has_misfit = any(group.misfit for group in first.groups)  # Then a problem says why.
    if not first.epoch.is_complete:
        found.append(
            f"The run stopped after {plural(max(first.epoch.steps), 'step')}, before the end of an "
            "epoch. It cannot show records that are missed, nor a repeat, a leak, a starved source "
            "or an unequal end that comes later. The order is that of those steps alone."
        )
    elif not epochs[-1].is_complete:
        found.append(f"The run stopped before the end of epoch {epochs[-1].number}.")
    elif first.records is None and not (first.epoch.unknown or hidden or has_misfit):
        found.append("Some data was not read to its end, so its records could not be counted.")
    found += hidden
    for place in first.epoch.readings:
        is_divided = any(one.divides for one in place.downstream())
        if "make" in place.recipe.plan.options and is_divided:
            found.append(
                f"{opening(place)}, is taken to give the same stream on all ranks. If it is "
                "shuffled or divided by rank in a way that its function does not show, the counts "
                "are wrong."
            )
        if place in first.own_data:
            found.append(
                f"{opening(place)}, has data of its own on each rank or lane. Records are not "
                "compared by value, so an overlap between them cannot be seen."
            )
    found += [
        f"The shares lag behind the schedule of {place.label}, as a later stage still held "
        "elements at the end. So it is unknown whether the stages after it starve a source."
        for place, mixed in findings.books.mixes.items()
        if mixed.lags
    ]
    for place, workers in findings.slices.items():
        if findings.unlisted is None or any(worker.lanes for worker in workers):
            found.append(
                f"{opening(place)}, has its own list of files on each rank or lane, so a file that "
                "none of them lists cannot be seen. Compare the number of files with yours."
            )
    found += [
        f"{opening(place)}, divides the data by hand. What it leaves out on all ranks is not taken "
        f"for missed. {_ONE_PROCESS}"
        for place in first.by_hand[:1]
    ]
    found += [
        f"{opening(place)}, has its own slice of the files on each rank. {_ONE_PROCESS}"
        for place, workers in findings.slices.items()
        if len({worker.rank for worker in workers}) > 1
    ]
    found += _files_in_turn(findings)
    if findings.against:
        if not all(epoch.is_complete for epoch in findings.against):
            found.append("`against` was not read to its end, so it may share more records.")
        if findings.copy and not findings.copy[1]:
            found.append(f"{findings.copy[0]} A leak between them cannot be seen.")
        found += [
            f"{opening(source)}, gives windows that overlap, so neighbours share tokens although "
            "they are other records."
            for source in foresight.overlapping_windows(findings)
        ]
        if findings.unmatched:
            found.append(
                "The pipeline and `against` have the same paths or numbers, but functions decide "
                "which records those stand for, so a leak between them cannot be seen."
            )
        elif not is_comparable(findings):
            found.append(
                "`against` has a source that cannot be matched with those of the pipeline. Records "
                "are not compared by value, so a leak between them cannot be seen."
            )
        if len(epochs) == 1 and first.epoch.is_complete:
            found.append("A leak that begins in the second epoch shows only with epochs=2.")
    if len(first.epoch.steps) == 1:
        found.append(
            "It ran on one rank, so nothing about ranks was checked. Give the number that your job "
            "has, with --ranks or world_size=."
        )
    return found


def _files_in_turn(findings: Findings) -> Iterator[str]:
    """The correlation is taken within the files, so it does not show whether those are mixed."""
    for group in findings.counts[0].counted:
        own = findings.first_pass_of(group)
        is_shuffled = any(place.role.shuffles for place in group.places[0].deciding())
        looks_mixed = is_shuffled and (own.correlation() or 0) <= KEPT_ORDER
        if looks_mixed and group.unit != "file" and own.come_file_by_file():
            yield (
                f"The files of {group.places[0].label}, come one after another, which the order "
                "correlation does not show. If they differ, as by class, interleave more of them "
                "at once, or give the reader indexed=True and call shuffle()."
            )


def _hidden(counts: Counts) -> Iterator[str]:
    """Say where the audit has followed paths or numbers, and not the records behind them."""
    for group in counts.counted:
        source, stages = group.places[0], lookups(group.places[0])
        if group.unit == "file" and not any(place.role.expands for place in stages):
            yield (
                f"{opening(source)}, gives paths, so the audit followed whole files, and cannot "
                "see the records in them. For records, use interleave with a reader."
            )
        elif stages and group.unit != "file":
            yield (
                f"The audit followed the numbers of {source.label}, and cannot see the records "
                f"that {stages[0].label}, may look up. To follow those, use from_sequence."
            )
        if group.differs_by_rank:
            yield (
                f"The functions after {source.label}, are not the same objects on all ranks and "
                "lanes, so it is unknown whether those overlap or miss records."
            )


def is_comparable(findings: Findings) -> bool:
    """Return whether it is certain which records of `against` are those of the pipeline."""
    ours, theirs = set(findings.ours), set(findings.theirs)
    own = theirs - ours
    if not all(one.is_file for one in own) or (
        own and not all(one.is_file for one in ours - theirs)
    ):
        return False
    # One file may be cut into other records, as by windows of another length.
    return not {one.path for one in own} & {one.path for one in ours}
