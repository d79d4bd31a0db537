"""Finding the files that fall between the ranks' slices of a list of files.

The audit sees only the slices, and other files in their folders may be held out on purpose. So it
compares them with the files that the same function lists for a job of one rank.
"""

from collections.abc import Callable
from typing import Any

from ...checkpoint.loop.file_slices import listed_files
from ...engine.recipe import Recipe, recipe_of


def unlisted_files(make: Callable[[int, int], Any], recipes: list[Recipe]) -> list[str] | None:
    """Return the files that one rank alone would list and no rank does, or None if unknown."""
    try:
        whole = listed_files([recipe_of(make(0, 1), "what make_pipeline returns")])
    except Exception:  # It need not work for a world size that the user has not asked for.
        return None
    listed = listed_files(recipes)
    if not listed.keys() <= whole.keys():
        return None  # The slices do not follow from the world size.
    left = (entry for location, entry in whole.items() if location not in listed)
    return [files.listing.public_paths[place] for files, place in left]
