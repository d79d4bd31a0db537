"""Which sources hold the same records. No record is ever compared with another.

A file is known by its real path. A source in memory is known by its object, or else by its place
in the pipeline and by the description of its data that a restore compares.
"""

import functools
import os
import stat
import weakref
from collections.abc import Hashable
from typing import Any

from ...engine.functions.identity import identify
from ...engine.recipe import Recipe
from ...store import remote, trees
from .numbering import Numbering, RecordSet
from .places import Place

# The settings that say where the records of a file begin, for formats in which the file does not.
_CUTTING = ("length", "stride", "record_bytes", "header_bytes")
_PLAIN = (str, bytes, int, float, type(None), os.PathLike)


class Identities:
    def __init__(self, numbering: Numbering) -> None:
        self.numbering = numbering
        self.real_folder = functools.cache(os.path.realpath)
        self.hard_links: dict[tuple[int, int], str] = {}  # The first path to each inode.
        self.listed: weakref.WeakKeyDictionary[Any, dict[bool, tuple[RecordSet, ...]]]
        self.listed = weakref.WeakKeyDictionary()
        self.shared: dict[tuple[RecordSet, ...], tuple[RecordSet, ...]] = {}
        self.objects: dict[Hashable, tuple[Any, RecordSet]] = {}  # Each is kept, and so its id.
        self.described: dict[Hashable, list[RecordSet]] = {}
        self.last_opened: dict[Place, tuple[Hashable, Any, RecordSet]] = {}

    def of_files(self, recipe: Recipe, is_opener: bool) -> tuple[RecordSet, ...]:
        """Return the record set of each file of a source. Equal lists are the same object."""
        files = recipe.plan.inventory
        known = self.listed.setdefault(files, {})
        if is_opener not in known:
            listing, found = files.listing, []
            cutting = recipe.role.gives_paths, *map(recipe.settings.get, _CUTTING)
            for place in files.places:
                path = self.real_path(listing.public_locations[place])
                key = path, cutting, is_opener
                found.append(self.numbering.record_set(key, listing.public_paths[place], path))
            known[is_opener] = self.shared.setdefault(sets := tuple(found), sets)
        return known[is_opener]

    def real_path(self, location: str) -> str:
        if remote.is_url(location):
            return location
        folder, name = os.path.split(location)
        path = os.path.join(self.real_folder(folder), name)
        try:
            if stat.S_ISLNK((found := os.lstat(path)).st_mode):
                found = os.stat(path := os.path.realpath(path))
        except OSError:  # The reader reports that.
            return path
        if found.st_nlink > 1 and found.st_ino:
            return self.hard_links.setdefault((found.st_dev, found.st_ino), path)
        return path

    def of_memory(
        self, recipe: Recipe, place: Place, opened_by: Hashable, is_sharded: bool, is_against: bool
    ) -> RecordSet:
        """Return the record set of a source that has no files.

        `opened_by` names the element for which an interleave has opened it. `is_sharded` says that
        a shard divides this very source, and so declares that all ranks have the same.
        """
        data = recipe.args[0] if recipe.role.wraps else recipe.plan.options.get("make", recipe)
        name = _object_name(recipe, data), place.is_opener
        last_name, _, last_set = self.last_opened.get(place, (None, None, None))
        if name in self.objects:
            return self.objects[name][1]
        if last_set and name == last_name:
            return last_set

        is_opened, text = opened_by is not None, _description(recipe, is_sharded)
        opened_by = None if is_sharded and recipe.role.wraps else opened_by
        description = recipe.kind, text or name, place.is_opener, opened_by
        alike = self.described.setdefault(description, [])
        if is_against and len(alike) == 1:
            found = alike[0]
        else:
            key = description, place.route, is_against
            found = self.numbering.record_set(key, recipe.kind + place.branch)
            if not is_against and found not in alike:
                alike.append(found)
        if is_opened:  # To keep the data of every input of an interleave would fill the memory.
            self.last_opened[place] = name, data, found
        else:
            self.objects[name] = data, found
        return found


def _object_name(recipe: Recipe, data: Any) -> Hashable:
    if recipe.role.wraps == "arrays":  # Its tree is built anew for each pipeline.
        return tuple(id(array) for _, array in trees.leaves(data))
    return id(data)


def _description(recipe: Recipe, is_sharded: bool) -> str | None:
    """Describe a source's data, or return None if other data may well have that description."""
    if make := recipe.plan.options.get("make"):
        if is_sharded:
            return "sharded"
        cells = [cell.cell_contents for cell in getattr(make, "__closure__", None) or ()]
        if not hasattr(make, "__code__") or hasattr(make, "__self__"):
            return None
        # The identity of a function covers plain values. Any other has to be the same object.
        values = [*cells, *(make.__defaults__ or ())]
        others = [id(value) for value in values if not isinstance(value, _PLAIN)]
        return repr([identify(make, True), others])
    is_telling = recipe.plan.kind and recipe.data.get("_sample", True)
    return repr(recipe.data) if is_telling or is_sharded else None
