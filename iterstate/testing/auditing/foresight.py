"""Mistakes that the stages show by themselves, although no count of a run may reveal them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ...errors import quoted
from .overlaps import opening
from .places import Place

if TYPE_CHECKING:
    from .diagnosis import Findings


def problems(findings: Findings) -> Iterator[str]:
    for place in findings.last.walk():
        yield from _never_reached(place)
        if len(findings.counts) > 1:
            yield from _same_start(place, findings)
    yield from _coming_leak(findings)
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


def _same_start(place: Place, findings: Findings) -> Iterator[str]:
    """Find an epoch that is cut from an endless stream, which each epoch starts again."""
    if not (place.role.cuts and not place.role.skips_start and place.recipe.inputs[0].endless):
        return
    first, roles = findings.counts[0], [one.role for one in place.walk()]
    draws = any(role.resamples or (role.shuffles and role.is_sampler) for role in roles)
    is_short = first.left_out.get(place.label, 0) != 0 and first.repeated == 0
    if is_short and not draws and any(role.shuffles for role in roles):
        yield (
            f"Every epoch has only the start of the data. {opening(place)}, ends the epoch before "
            "one pass is over, and the next epoch begins at the start again. Leave it out and "
            "train for a number of steps, or shuffle all the files or records before the repeat."
        )


def _coming_leak(findings: Findings) -> Iterator[str]:
    """Find a file of `against` that a short run has not reached, and that nothing holds out."""
    is_short = not findings.counts[0].epoch.is_complete
    if not is_short or not findings.shared or findings.shared[-1].any():
        return
    for one, group in findings.ours.items():
        if one.is_file and one in findings.theirs and one.index not in findings.unmatched:
            stages = [place for source in group.places for place in source.deciding()]
            if not any(p.selects or p.role.expands or not p.recipe.plan.kind for p in stages):
                yield (
                    f"Records of `against` will leak later. {opening(group.places[0])}, lists "
                    f"{quoted(one.name)}, and so does `against`. Take that file out of one of "
                    "them, or make both with one call of split([0.9, 0.1])."
                )
                return
