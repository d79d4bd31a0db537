"""The kinds of item that a Saver accepts, and how each is captured and loaded."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, cast

from ...engine.recipe import HasRecipe
from ...engine.resumable import Gathered, Resumable
from ...errors import MismatchError, quoted, warn
from ...store import codec, frameworks, generators, trees
from ...store.frames import Entry
from ...store.generators import GlobalRNG
from .. import models
from . import metrics, mutable
from .config import Config
from .external import FileItem
from .inplace import Aliases
from .keras import KerasItem, is_keras
from .ref import Ref, plain_tree, restore_tree

_OWN_KINDS = {
    Ref: "Ref",
    GlobalRNG: "GlobalRNG",
    Config: "Config",
    KerasItem: "Keras",
    FileItem: None,
}


def check_items(items: Mapping[str, Any], replicated: frozenset[str]) -> dict[str, Any]:
    """Check that the items can be saved, and return them in the form that the saver keeps."""
    wrapped = [
        getattr(item, "_wrapped", None) for item in items.values() if isinstance(item, Resumable)
    ]
    for name, item in items.items():
        if item is not None and any(item is inner for inner in wrapped):
            raise ValueError(f"{quoted(name)} is saved by the Ledger around it, so leave it out")
    keras = {name: item for name, item in items.items() if is_keras(item)}
    items = {**items, **{name: KerasItem(name, keras) for name in keras}}
    return {name: _check_item(name, item, name in replicated) for name, item in items.items()}


def _check_item(name: str, item: Any, replicated: bool) -> Any:
    """Check that an item can be saved, and return it without any `Gathered` around it."""
    if not isinstance(name, str):
        raise TypeError(f"an item's name must be a string, not {name!r}")
    item = item.item if isinstance(item, Gathered) else item  # The saver stores every rank's state.
    shards = item._shards() if replicated and isinstance(item, Resumable) else []
    if any(count > 1 for pipeline in shards for _, count in pipeline):
        raise ValueError(f"{quoted(name)} reads one shard, so it cannot be in replicated=")
    if isinstance(item, FileItem) or kind_of(item):
        return item
    advice = "Add state_dict and load_state_dict, or put its state in a dict"
    immutable = isinstance(item, tuple | int | float | str | frozenset | bytes | None)
    if immutable or frameworks.is_array(item) or is_dataclass(item):
        advice = "Put it in a dict or an its.Ref, and read it from there after a restore"
        advice += ". To have it compared and not loaded, use its.Config"
    if type(item).__module__.partition(".")[0] in ("pandas", "pyarrow", "polars"):
        advice = "A table cannot be stored. Keep its rows in a list, and make the table from that"
    if isinstance(item, HasRecipe):
        advice = "A pipeline is only a recipe: give iter(pipeline) or its.Loader(pipeline)"
    found = type(item).__name__
    problem = "has no state methods and cannot be restored in place"
    raise TypeError(f"the item {quoted(name)} is a {found}, which {problem}. {advice}")


def check_source(item: Any, items: Mapping[str, Any]) -> None:
    """Raise unless the loop's place in `item` is saved with the items."""
    if not any(item is other for other in items.values()):
        raise ValueError(
            "source must be one of the saver's items, or its place is not saved. Pass the loader "
            "or iterator itself. For a progress bar, write tqdm(saver.loop(loader)); in place of "
            "itertools.cycle or an endless generator, give until= or epochs="
        )
    if kind_of(item) in set(mutable.KINDS) - {"dict"} and not hasattr(item, "__next__"):
        raise ValueError(
            f"a {type(item).__name__} does not keep its place, so a rerun would read it from the "
            "start. Make the source an iterator or a loader, such as iter(its.from_sequence(data))"
        )


def kind_of(item: Any) -> str | None:
    """Return the name under which this kind of item is stored, or None if it has no state."""
    if isinstance(item, Resumable):
        return item._kind
    for cls, kind in _OWN_KINDS.items():
        if isinstance(item, cls):
            return kind
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return "object"
    return generators.kind_of(item) or mutable.kind_of(item)


def capture_item(
    name: str,
    item: Any,
    copy: bool,
    aliases: Aliases | None,
    nested: list[trees.Path],
    blobs: dict[Any, Any],
) -> Callable[[], Entry]:
    """Capture an item's state, and return a function that gives it in encoded form.

    A pipeline's snapshot is immutable, so it is encoded later, on the background thread. Other
    items are encoded at once. All items of one save share `blobs`, so tied weights are stored once.
    """
    kind = str(kind_of(item))
    if isinstance(item, Resumable):
        item._note_save()
        snapshot = item._snapshot()
        return lambda: Entry(kind, codec.pack(item._saved_form(snapshot), quoted(name)))
    extras: tuple[Any, ...] = ()
    if kind == "Ref":
        state = plain_tree(item.value)
    elif kind == "Config":
        state = item._settings()
    elif kind == "Keras":
        state = item.state()
    elif kind in mutable.KINDS:
        state, kinds = mutable.state_of(item, nested)
        extras = mutable.extras(aliases, kinds)
    elif kind == generators.kind_of(item):
        state = generators.state_of(item)
    else:
        state = item.state_dict()
    packed = codec.pack(state, quoted(name), copy=copy, known=blobs)
    entry = Entry(kind, codec.in_tuple(packed, *extras) if extras else packed)
    return lambda: entry


def _check_kind(item: Any, entry: Entry) -> str:
    if (kind := kind_of(item)) != entry.kind:
        problem = f"it was saved as the kind {entry.kind} and now is {kind}"
        raise MismatchError(f"{problem}. Put the saved kind back")
    return entry.kind


def prepare_resized_item(name: str, item: Any, entries: list[Entry]) -> Callable[[], None]:
    """Handle an item, other than a pipeline, that each rank saved at another world size."""
    if (kind := _check_kind(item, entries[0])) == "Config":
        return prepare_item(item, entries[0], False, {})
    if kind == "GlobalRNG":
        return lambda: warn(f"{quoted(name)} is left as it is: the world size was {len(entries)}")
    raise MismatchError(
        f"each of {len(entries)} ranks saved its own, and the world size has changed. If it is "
        "the same on all ranks, save it with its name in replicated=; if it is sharded, as a "
        "Sharded item from iterstate.integrations.torch or .jax, or as an its.External"
    )


def prepare_item(item: Any, entry: Entry, replicated: bool, aliases: Aliases) -> Callable[[], None]:
    """Decode and check the saved state of an item that is not a pipeline.

    The item is unchanged until the returned function is called.
    """
    if isinstance(item, KerasItem) and entry.kind == "object":
        item = item.value  # Release 1 took a Keras model on torch for an ordinary module.
    kind = _check_kind(item, entry)
    # A persistent metric keeps the tensors that it is given, and does not copy them to its device.
    if kind == "tensor" or (models.copies_state_to_device(item) and not metrics.is_in(item)):
        state = codec.unpack(entry.packed, place=lambda make: make(False))
    elif replicated and kind in ("Ref", "object", *mutable.KINDS):
        state = _unpack_to_own_devices(entry.packed, item)
    else:
        state = codec.unpack(entry.packed)
    if kind == "Ref":
        value = restore_tree(state, item.value)
        return lambda: item._replace(value)
    if kind == "Config":  # It warns now, as a difference may be why another item is refused.
        item._warn_of_differences(state)
        return lambda: None
    if kind == "Keras":
        return cast(KerasItem, item).prepare(state)
    if kind in mutable.KINDS:
        return mutable.prepare(item, state, aliases)
    if kind == generators.kind_of(item):
        return generators.prepare(item, state)
    return lambda: item.load_state_dict(state)


def _unpack_to_own_devices(packed: codec.Packed, item: Any) -> Any:
    """Decode rank 0's state, with each array on the device of the value that it replaces.

    A first pass finds where the arrays belong, so that none is ever put on rank 0's device.
    """
    makers: list[Any] = []

    def postpone(make: Any) -> Any:
        makers.append(make)
        return make

    outline = codec.unpack(packed, place=postpone)
    if not makers:
        return outline
    if kind_of(item) in mutable.KINDS:
        outline, _, nested = mutable.split(outline)
        present = mutable.state_of(item, list(nested))[0]
    else:
        present = plain_tree(item.value) if isinstance(item, Ref) else item.state_dict()
    replaced = dict(_match_arrays(outline, present))
    arrays = (make(replaced.get(id(make), "local")) for make in makers)
    return codec.unpack(packed, place=lambda _: next(arrays))


def _match_arrays(saved: Any, present: Any) -> Iterator[tuple[int, Any]]:
    """Yield each array in `present`, with the id of the value that will replace it."""
    if frameworks.is_array(present):
        yield id(saved), present
        return
    parts, old = (trees.branches(list(v) if isinstance(v, deque) else v) for v in (saved, present))
    if parts and old:
        # If the saved list is longer, its extra elements go to the device of the last one.
        last = present[-1] if isinstance(present, list | deque) else None
        for key, part in parts.items():
            yield from _match_arrays(part, old.get(key, last))
