"""The kinds of thing that a Saver holds, each captured and put back in its own way."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..core import args, codec, frameworks
from ..core.errors import MismatchError, quoted, warn
from ..core.frames import Entry
from ..core.generators import GlobalRNG
from ..core.node import Recipe
from ..core.state import Gathered, Resumable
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
    cuts = item._cuts() if replicated and isinstance(item, Resumable) else []
    if any(count > 1 for pipeline in cuts for _, count in pipeline):
        raise ValueError(f"{quoted(name)} reads one shard, so it cannot be in replicated=")
    if isinstance(item, External) or _kind(item):
        return item
    advice = "Give it state_dict and load_state_dict, or put plain values in a dict or its.Ref"
    if isinstance(item, Recipe):
        advice = "A pipeline is only a recipe: give iter(pipeline) or its.Loader(pipeline)"
    found = type(item).__name__
    raise TypeError(f"the item {quoted(name)} is a {found}, which has no state methods. {advice}")


def _kind(item: Any) -> str | None:
    if isinstance(item, Resumable):
        return item._kind
    if isinstance(item, Ref | GlobalRNG):
        return "Ref" if isinstance(item, Ref) else "GlobalRNG"
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return "object"
    if isinstance(item, MutableMapping):
        return "dict"
    return "Generator" if isinstance(item, np.random.Generator) else None


def capture(name: str, item: Any, copy: bool) -> Callable[[], Entry]:
    """Fix an item's state now. Ours are immutable already, so encoding them can wait."""
    kind = str(_kind(item))
    if isinstance(item, Resumable):
        mark = item._mark()
        return lambda: Entry(kind, codec.pack(item._describe(mark), quoted(name)))
    if kind == "Ref":
        state = strip(item.value)
    elif kind == "Generator":
        state = item.bit_generator.state
    else:
        state = dict(item) if kind == "dict" else item.state_dict()
    entry = Entry(kind, codec.pack(state, quoted(name), copy=copy))
    return lambda: entry


def prepare(
    name: str, item: Any, entries: list[Entry], allow: frozenset[str], resized: bool
) -> Commit:
    """Check an item's state, and return the function that loads it.

    `entries` has this rank's state, or those of all ranks if the world size has changed.
    """
    if isinstance(item, Resumable):
        return item._prepare_entries(entries, allow, resized)
    kind, saved = _kind(item), entries[0].kind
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
    state = codec.unpack(entries[0].packed, place=not frameworks.places_its_state(item))
    if kind == "Ref":
        value = graft(state, item.value)
        return lambda: setattr(item, "value", keep_parameters(value, item.value))
    if kind == "Generator":
        before, now = state["bit_generator"], item.bit_generator.state["bit_generator"]
        if before != now:
            raise MismatchError(f"it was saved as a {before} and now is a {now}. Use a {before}")
        return lambda: setattr(item.bit_generator, "state", state)
    if kind == "dict":
        return lambda: _refill(item, keep_parameters(state, item))
    return lambda: item.load_state_dict(state)


def _refill(item: MutableMapping[Any, Any], state: dict[Any, Any]) -> None:
    item.clear()
    for key, value in state.items():
        item[key] = value
