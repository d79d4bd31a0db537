"""A saver's items together: the table of handlers, and what concerns several items at once."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from ...engine.recipe import HasRecipe
from ...engine.resumable import Gathered
from ...errors import Error, quoted, warn
from ...store import codec, frameworks
from ...store.buffers import Buffers
from ...store.frames import Entry
from ...store.generators import GlobalRNG
from ...store.storage import Folder
from ..folder.manifest import PER_RANK, REPLICATED, Manifest, extras_part, rank_part, read_part
from ..ranks import Ranks
from . import inplace, metrics
from .config import ConfigHandler
from .external import FileHandler
from .generators import GeneratorHandler, GlobalRNGHandler
from .handler import Capture, Handler, StateDictHandler, unpack_on_cpu
from .keras import KerasHandler
from .mutable import MutableHandler
from .pipeline import PipelineHandler, check_none_is_wrapped
from .ref import RefHandler

# An item gets the first handler that knows its kind, so the general ones come last.
HANDLERS: tuple[type[Handler], ...] = (
    KerasHandler,
    PipelineHandler,
    RefHandler,
    GlobalRNGHandler,
    ConfigHandler,
    FileHandler,
    StateDictHandler,
    GeneratorHandler,
    MutableHandler,
)

_GENERATORS = "global generators"


class Items(dict[str, Any]):
    """A saver's items by name, each with its handler.

    Attributes:
        locations: Where each is stored: "rank", "replicated" or the name of a folder of its own.
        is_partly_loaded: Whether a restore has loaded some items and not yet the others.
        read_too_far: The sources that have given elements which no step has used.
    """

    def __init__(self, items: Mapping[str, Any], replicated: frozenset[str]) -> None:
        check_none_is_wrapped(items)
        super().__init__({name: _unwrapped(item) for name, item in items.items()})
        self.replicated, self.made_at = replicated, time.monotonic()
        self.handlers = {name: self.new_handler(name) for name in self}
        self.locations = {name: REPLICATED if name in replicated else PER_RANK for name in self}
        for name in self.values_of(FileHandler):
            self.locations[name] = f"external-{list(self).index(name)}"
        self.is_partly_loaded, self.read_too_far = False, set[str]()

    def new_handler(self, name: str) -> Handler:
        if not isinstance(name, str):
            raise TypeError(f"an item's name must be a string, not {name!r}")
        for handler in HANDLERS:
            if handler.kind_of(self[name]):
                return handler(name, self, name in self.replicated)
        raise _unsavable_error(name, self[name])

    def values_of(self, *classes: type[Handler]) -> dict[str, Any]:
        return {name: self[name] for name, one in self.handlers.items() if isinstance(one, classes)}

    def kind(self, name: str) -> str:
        return self.handlers[name].kind

    def name_of_source(self, source: Any) -> str:
        """Return the name of a loop's source. Raise unless its place is saved with the items."""
        source = _unwrapped(source)
        if (name := next((name for name in self if self[name] is source), None)) is None:
            raise ValueError(
                "source must be one of the saver's items, or its place is not saved. Pass the "
                "loader or iterator itself. For a progress bar, write tqdm(saver.loop(loader)); in "
                "place of itertools.cycle or an endless generator, give until= or epochs="
            )
        is_container = name in self.values_of(MutableHandler) and self.kind(name) != "dict"
        if is_container and not hasattr(source, "__next__"):
            raise ValueError(
                f"a {type(source).__name__} does not keep its place, so a rerun would read it from "
                "the start. Make the source an iterator or a loader, such as "
                "iter(its.from_sequence(data)) or the DataLoader of iterstate.integrations.torch"
            )
        return name

    def aliases(self, is_saving: bool = False) -> dict[str, inplace.Aliases]:
        """For each item that is filled in place, find the values that it shares with another."""
        refs = [RefHandler] if is_saving else []  # A restore replaces a Ref's value.
        others = self.values_of(StateDictHandler, *refs)
        return inplace.find_aliases(self.values_of(MutableHandler), others, is_saving)

    def holds(self, value: Any) -> bool:
        """Return whether an item holds this object, or its memory."""
        others = self.values_of(StateDictHandler, RefHandler)
        return inplace.is_held(value, self.values_of(MutableHandler), others)

    def check_consistent(self) -> None:
        """Raise unless the items all stand at one step."""
        if self.is_partly_loaded:
            raise Error(
                "a restore was interrupted, so the items may be from different steps. Nothing was "
                "saved. Call restore() again."
            )
        if self.read_too_far:
            raise Error(
                f"{quoted(min(self.read_too_far))} has given elements that no step has used, "
                "and cannot take them back, so a checkpoint would lose them. Nothing was saved. "
                "Call restore(), or run the program again."
            )

    def capture(
        self, store: Folder, ranks: Ranks, copy: bool, buffers: Buffers | None
    ) -> dict[str, dict[str, Callable[[], Entry]]]:
        """Capture all that this rank writes, grouped by the part that will hold it."""
        capture = Capture(store, ranks, copy, buffers, self.aliases(is_saving=True), self.holds, {})
        for handler in self.handlers.values():
            handler.check_savable(capture)
        parts: dict[str, dict[str, Callable[[], Entry]]] = {rank_part(ranks.rank): {}}
        for name, location in self.locations.items():
            if location == PER_RANK or (location == REPLICATED and ranks.rank == 0):
                part = rank_part(ranks.rank) if location == PER_RANK else location
                parts.setdefault(part, {})[name] = self.handlers[name].capture(capture)
        if extras := Extras(self, self).capture(copy):
            parts[extras_part(ranks.rank)] = extras
        return parts


class Extras:
    """What each rank saves beside the items: its global generators, and the counts of metrics.

    They have a part of their own, which a checkpoint's digest leaves out. So a validation that
    draws or counts between two saves of one step does not cost that step its score.
    """

    def __init__(self, items: Items, names: Iterable[str]) -> None:
        self.items = items
        holders = {name: items.handlers[name].metrics_holder() for name in names}
        self.holders = {name: one for name, one in holders.items() if metrics.is_in(one)}
        self.states: dict[str, Any] = {}  # What `read` has found, by the name of its entry.
        self.is_resized = False  # The counts are rank 0's, from another world size.

    def capture(self, copy: bool) -> dict[str, Callable[[], Entry]]:
        """Capture this rank's extras, and return a function for each that gives its entry."""
        states: dict[str, tuple[str, Any]] = {}
        if not self.items.values_of(GlobalRNGHandler):
            states[_GENERATORS] = "GlobalRNG", GlobalRNG().state_dict()
        for name, holder in self.holders.items():
            states[_counts_name(name)] = "metrics", metrics.counts_of(holder)
        return {
            name: partial(Entry, kind, codec.pack(state, f"the {name}", copy=copy))
            for name, (kind, state) in states.items()
        }

    def read(self, store: Folder, manifest: Manifest, ranks: Ranks, with_generators: bool) -> None:
        """Read the counts, and the generators if they are wanted and can be used."""
        self.is_resized = manifest.world_size != ranks.size
        part = extras_part(0 if self.is_resized else ranks.rank)
        wanted = list(map(_counts_name, self.holders))
        if with_generators and not self.is_resized:
            wanted.append(_GENERATORS)
        if wanted and part in manifest.parts:
            found = read_part(store, manifest, part, wanted)
            self.states = {n: unpack_on_cpu(found[n].packed) for n in wanted if n in found}

    @property
    def has_generators(self) -> bool:
        return _GENERATORS in self.states

    def load(self, is_resuming: bool) -> None:
        for name, holder in self.holders.items():
            counts = self.states.get(_counts_name(name), {})
            if not self.is_resized:
                metrics.load_counts(holder, counts)
            elif is_resuming and metrics.has_counted(counts):
                warn(
                    f"the metrics in {quoted(name)} are left as they are, because each rank had "
                    "its own counts and the world size has changed"
                )
        if self.has_generators:
            GlobalRNG().load_state_dict(self.states[_GENERATORS])


def _counts_name(item: str) -> str:
    return f"metrics of {item}"


def _unwrapped(item: Any) -> Any:
    return item.item if isinstance(item, Gathered) else item  # The saver stores every rank's state.


def _unsavable_error(name: str, item: Any) -> TypeError:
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
    return TypeError(f"the item {quoted(name)} is a {found}, which {problem}. {advice}")
