"""`load`: a checkpoint's values, without the objects that saved them."""

import os
from collections.abc import Iterable
from typing import Any

from ... import args
from ...errors import CorruptError, MismatchError, quoted, warn
from ...store.frames import Entry, naming_memory
from ...store.storage import Folder, open_store
from ..items.collection import HANDLERS
from ..items.handler import Handler
from ..ranks import Ranks
from .manifest import PER_RANK, REPLICATED, Manifest, check_external, rank_part, read_items
from .read import NoSuchStepError, Search

# The digest of each checkpoint that `load` has read in this process, by its folder and step.
exported: dict[tuple[str, int], str] = {}


def load(
    directory: str | os.PathLike[str],
    step: int | None = None,
    *,
    only: Iterable[str] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Read a checkpoint's values without the objects that saved them, as for exporting weights.

    It verifies what it reads, never writes, and runs no code from the checkpoint.

    Args:
        directory: The folder that the `Saver` was given.
        step: The step to read. By default it is the newest intact checkpoint, and each newer,
            damaged one causes a warning.
        only: The names of the items to read. The bytes of the others are not fetched.
        storage_options: Options for the fsspec file system of a URL.

    Returns:
        Each item's value by its name: a state dict for an item with state methods, and the contents
        for a container, a `Ref` or a plain object. Tensors are on the CPU. An `External` or a
        `Sharded` gives the path of its folder. If several ranks each saved an item, it gives a list
        of their values, but a pipeline gives their merged state.

    Raises:
        ValueError: If there is no such checkpoint, or `only` has a name that it lacks.
        CorruptError: If `step` is damaged or, without `step`, if every checkpoint is.
        MismatchError: If a value is of a class that has not been given to `register_type`.

    Example:
        >>> import iterstate as its
        >>> its.Saver("checkpoints", {"model": {"w": 3}, "data": iter(its.range(5))}).save(100)
        >>> its.load("checkpoints", only=["model"])
        {'model': {'w': 3}}
    """
    step = args.whole_or_none("step", step)
    names = None if only is None else [only] if isinstance(only, str) else list(only)
    export = _Export(open_store(directory, storage_options), names)
    if export.run(step) is None:
        raise NoSuchStepError(
            f"{quoted(export.store.root)} does not exist, or holds no checkpoint. Give the folder "
            "that the Saver was given"
        )
    return export.values


class _Export(Search):
    def __init__(self, store: Folder, only: list[str] | None) -> None:
        super().__init__(store, Ranks(None))
        self.only, self.values = only, dict[str, Any]()

    def read(self, manifest: Manifest) -> dict[str, Any]:
        items = manifest.items
        wanted = items if self.only is None else args.names("only", self.only, items)
        values: dict[str, Any] = dict.fromkeys(name for name in items if name in wanted)
        ranks = list(map(rank_part, range(manifest.world_size)))
        with self.storage_errors(manifest):
            for location, parts in ((REPLICATED, [REPLICATED]), (PER_RANK, ranks)):
                if names := [name for name in values if items[name] == location]:
                    found = [read_items(self.store, manifest, part, names) for part in parts]
                    values |= {name: _value(name, found) for name in names}
            for name in values:
                if items[name].startswith("external"):
                    check_external(self.store, manifest, manifest.files_of(name))
                    values[name] = self.store.locate(f"{manifest.folder}/{items[name]}")
        return values

    def use(self, manifest: Manifest, data: bytes, found: Any, damage: list[str]) -> bool:
        for text in damage:
            warn(f"{text} Loading checkpoint {manifest.step} instead.")
        self.values, exported[self.store.root, manifest.step] = found, manifest.digest
        return True


def _value(name: str, parts: list[dict[str, Entry]]) -> Any:
    """Decode an item from the part of each rank that saved it."""
    if any(name not in part for part in parts):
        raise CorruptError(f"no part holds {quoted(name)}")
    entries = [part[name] for part in parts]
    handler = next((one for one in HANDLERS if entries[0].kind in one.exports), Handler)
    try:
        with naming_memory(name, sum(entry.packed.size for entry in entries)):
            values = handler.export(entries)
    except MismatchError as error:
        problem = f"the item {quoted(name)} cannot be loaded: {error.args[0]}"
        raise MismatchError(f"{problem}, or leave the item out with only=.") from None
    return values[0] if len(values) == 1 else values
