"""Data other than files of which each rank or lane has a slice, as with `items[rank::count]`."""

from collections.abc import Callable

from ...engine import Recipe, RestoreRules, SavedStage
from ...errors import MismatchError
from .places import Places


def check_slices(
    recipe: Recipe, saved: SavedStage, rules: RestoreRules, has_only_grown: Callable[[], bool]
) -> None:
    """Refuse an accepted change of the data that may have moved elements between the slices."""
    if rules.past is None:
        return
    places = Places(saved, rules.all_ranks(), rules.past.states())
    everyone = places.all + places.others
    at_start = len({p.passes() for p in everyone}) == 1 and not any(p.has_begun() for p in everyone)
    if places.others and not at_start and not has_only_grown():
        raise MismatchError(
            f"{rules.name(recipe)} has other data, and each rank or lane has a slice of its own. "
            "Elements may have gone from one slice to another, and would be lost or repeated. Put "
            "the data back to resume. Then add only to its end, or change it where an epoch begins"
        )
