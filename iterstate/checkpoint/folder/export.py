"""`load`: a checkpoint's values, without the objects that saved them."""

import os
from collections.abc import Iterable
from typing import Any

from ... import args
from ...engine.resumable import _as_state_dict, merge_states
from ...errors import CorruptError, MismatchError, quoted, warn
from ...store import codec, frames
from ...store.frames import Entry
from ...store.storage import Folder, open_store
from ..items import mutable
from ..ranks import Ranks
from ..scores import scoring
from .catalog import storage_errors
from .manifest import REPLICATED, Manifest, check_external, decode, rank_part, read_items
from .read import NoSuchStepError, Search

_PIPELINES = ("Iterator", "Loader", "Switch", "Ledger")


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

    def try_step(self, step: int, damaged: dict[int, str]) -> bool:
        if (data := self.manifest_bytes(step)) is None:
            return False
        try:
            manifest = decode(data, step)
            with storage_errors(self.store, f"read step {step}"):
                self.values = self.read(manifest)
        except CorruptError as error:
            if self.manifest_bytes(step) == data:
                damaged[step] = f"Checkpoint {step} is damaged: {error}."
            return False
        for damage in damaged.values():
            warn(f"{damage} Loading checkpoint {step} instead.")
        scoring.exported[self.store.root, step] = manifest.digest
        return True

    def read(self, manifest: Manifest) -> dict[str, Any]:
        items = manifest.items
        wanted = items if self.only is None else args.names("only", self.only, items)
        values: dict[str, Any] = dict.fromkeys(name for name in items if name in wanted)
        ranks = list(map(rank_part, range(manifest.world_size)))
        for location, parts in ((REPLICATED, [REPLICATED]), ("rank", ranks)):
            if names := [name for name in values if items[name] == location]:
                found = [read_items(self.store, manifest, part, names) for part in parts]
                for name in names:
                    if any(name not in entries for entries in found):
                        raise CorruptError(f"no part holds {quoted(name)}")
                    saved = [entries[name] for entries in found]
                    with frames.naming_memory(name, sum(entry.packed.size for entry in saved)):
                        values[name] = _value(name, saved)
        for name in values:
            if (location := items[name]).startswith("external"):
                files = [path for path in manifest.external if path.startswith(f"{location}/")]
                check_external(self.store, manifest, files)
                values[name] = self.store.locate(f"{manifest.folder}/{location}")
        return values


def _value(name: str, entries: list[Entry]) -> Any:
    """Decode an item from the entry of each rank that saved it."""
    if entries[0].kind in _PIPELINES:
        states = [_as_state_dict(frames.document_of(entry)) for entry in entries]
        return states[0] if len(states) == 1 else merge_states(states)
    try:
        values = [codec.unpack(entry.packed, place=lambda make: make(False)) for entry in entries]
    except MismatchError as error:
        problem = f"the item {quoted(name)} cannot be loaded: {error.args[0]}"
        raise MismatchError(f"{problem}, or leave the item out with only=.") from None
    if entries[0].kind in mutable.KINDS:
        values = [mutable.split(value)[0] for value in values]
    return values[0] if len(values) == 1 else values
