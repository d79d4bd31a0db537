"""The kinds of thing that a Saver holds, each captured and put back in its own way."""

from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .. import args
from ..engine.recipe import Recipe
from ..engine.state import Gathered, RestoreOptions, Resumable
from ..errors import MismatchError, quoted, warn
from ..store import codec, frameworks, trees
from ..store.frames import Entry
from ..store.generators import GlobalRNG
from .inplace import Aliases, Filler
from .ref import Ref, graft, keep_parameters, strip

Commit: TypeAlias = Callable[[], None]


@dataclass
class External:
    """An item that another library writes: `save(folder)` and `load(folder)` run on every rank.

    The folder is inside the checkpoint, and is committed, checked and pruned with the rest.
    """

    save: Callable[[str], object]
    load: Callable[[str], object]

    def __post_init__(self) -> None:
        args.function("save", self.save)
        args.function("load", self.load)


def checked(name: str, item: Any, replicated: bool) -> Any:
    """The item that the saver works with."""
    if not isinstance(name, str):
        raise TypeError(f"an item's name must be a string, not {name!r}")
    item = item.item if isinstance(item, Gathered) else item  # The saver joins states by itself.
    cuts = item._shards() if replicated and isinstance(item, Resumable) else []
    if any(count > 1 for pipeline in cuts for _, count in pipeline):
        raise ValueError(f"{quoted(name)} reads one shard, so it cannot be in replicated=")
    if any(False in metric._persistent.values() for metric in frameworks.metrics_in(item)):
        warn(
            f"{quoted(name)} is or holds a torchmetrics metric whose state_dict() leaves out its "
            "counts, so a restore would not bring them back. Call persistent(True) on the metric"
        )
    if isinstance(item, External) or kind_of(item):
        return item
    advice = "Give it state_dict and load_state_dict, or put plain values in a dict or its.Ref"
    if isinstance(item, Recipe):
        advice = "A pipeline is only a recipe: give iter(pipeline) or its.Loader(pipeline)"
    found = type(item).__name__
    raise TypeError(f"the item {quoted(name)} is a {found}, which has no state methods. {advice}")


def kind_of(item: Any) -> str | None:
    if isinstance(item, Resumable):
        return item._kind
    if isinstance(item, Ref | GlobalRNG):
        return "Ref" if isinstance(item, Ref) else "GlobalRNG"
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return "object"
    if isinstance(item, MutableMapping):
        return "dict"
    if frameworks.is_torch_generator(item):
        return "torch.Generator"
    return "Generator" if isinstance(item, np.random.Generator) else None


def capture(
    name: str, item: Any, copy: bool, aliases: Aliases | None, blobs: dict[Any, Any]
) -> Callable[[], Entry]:
    """Fix an item's state now. A pipeline's is immutable already, so encoding that can wait.

    `blobs` is shared by the items of one save, so that tied weights are stored once.
    """
    kind = str(kind_of(item))
    if isinstance(item, Resumable):
        mark = item._snapshot()
        return lambda: Entry(kind, codec.pack(item._saved_form(mark), quoted(name)))
    if kind == "Ref":
        state = strip(item.value)
    elif kind == "Generator":
        state = item.bit_generator.state
    elif kind == "torch.Generator":
        state = {"device": item.device.type, "state": item.get_state()}
    elif kind == "dict":
        state = dict(item)
    else:
        state = item.state_dict()
    packed = codec.pack(state, quoted(name), copy=copy, known=blobs)
    entry = Entry(kind, codec.pair(packed, aliases) if aliases else packed)
    return lambda: entry


def prepare(
    name: str,
    item: Any,
    entries: list[Entry],
    options: RestoreOptions,
    *,
    resized: bool,
    replicated: bool,
    aliases: Aliases,
) -> Commit:
    """Check an item's state, and return the function that loads it.

    `entries` has this rank's state, or those of all ranks if the world size has changed.
    """
    if isinstance(item, Resumable):
        return item._prepare_entries(entries, options, resized)
    kind, saved = kind_of(item), entries[0].kind
    if kind != saved:
        raise MismatchError(
            f"it was saved as the kind {saved} and now is {kind}. Put the saved kind back"
        )
    if resized and kind == "GlobalRNG":
        return lambda: warn(f"{quoted(name)} is left as it is: the world size was {len(entries)}")
    if resized:
        raise MismatchError(
            f"each of {len(entries)} ranks saved its own, and the world size has changed. If it is "
            "the same on all ranks, save it with its name in replicated=; if it is sharded, as an "
            "its.External"
        )
    if frameworks.places_its_state(item):
        state = codec.unpack(entries[0].packed, place=lambda make: make(False))
    elif replicated and kind in ("Ref", "dict", "object"):
        state = _unpack_like(entries[0].packed, item)
    else:
        state = codec.unpack(entries[0].packed)
    if kind == "Ref":
        value = graft(state, item.value)
        return lambda: setattr(item, "value", keep_parameters(value, item.value))
    if kind == "Generator":
        before, now = state["bit_generator"], item.bit_generator.state["bit_generator"]
        if before != now:
            raise MismatchError(f"it was saved as a {before} and now is a {now}. Use a {before}")
        return lambda: setattr(item.bit_generator, "state", state)
    if kind == "torch.Generator":
        if state["device"] != item.device.type:
            raise MismatchError(
                f"it was saved on {state['device']} and now is on {item.device.type}. Move it back"
            )
        return lambda: item.set_state(state["state"])
    if kind == "dict":
        state, saved_aliases = state if isinstance(state, tuple) else (state, {})
        return lambda: Filler(saved_aliases, aliases).fill_mapping(state, item)
    return lambda: item.load_state_dict(state)


def _unpack_like(packed: codec.Packed, item: Any) -> Any:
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
    if kind_of(item) == "dict":
        outline, present = outline[0] if isinstance(outline, tuple) else outline, item
    else:
        present = strip(item.value) if isinstance(item, Ref) else item.state_dict()
    replaced = dict(_replaced_arrays(outline, present))
    arrays = (make(replaced.get(id(make), "local")) for make in makers)
    return codec.unpack(packed, place=lambda _: next(arrays))


def _replaced_arrays(saved: Any, present: Any) -> Iterator[tuple[int, Any]]:
    if frameworks.is_array(present):
        yield id(saved), present
        return
    parts, old = (trees.branches(list(v) if isinstance(v, deque) else v) for v in (saved, present))
    if parts and old:
        # An element that is new in a list goes where the last one is.
        last = present[-1] if isinstance(present, list | deque) else None
        for key, part in parts.items():
            yield from _replaced_arrays(part, old.get(key, last))
