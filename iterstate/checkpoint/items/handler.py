"""The base of the handlers, each of which saves and loads one kind of item."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ...engine.resumable import RestoreOptions
from ...errors import MismatchError, quoted
from ...store import codec, frameworks, trees
from ...store.buffers import Buffers
from ...store.frames import Entry
from ...store.objects import is_a
from ...store.storage import Folder
from ..ranks import Ranks
from . import metrics, objects
from .inplace import Aliases

Load: TypeAlias = Callable[[], object]


class Capture(NamedTuple):
    """What the handlers of one save share."""

    store: Folder
    ranks: Ranks
    copy: bool  # Whether the program goes on while the states are written.
    buffers: Buffers | None  # Where the copies go, if not into new memory.
    aliases: dict[str, Aliases]  # For each item, the values that it shares with another.
    is_saved: Callable[[Any], bool]  # Whether some item holds an object, or its memory.
    blobs: dict[Any, Any]  # The arrays so far, so that tied weights are stored once.


class Saved(NamedTuple):
    """What a checkpoint holds of one item, and how that is to be loaded."""

    entries: list[Entry]  # There is one, unless the item is resized.
    is_resized: bool  # Whether each rank saved its own, and the world size has changed since.
    aliases: Aliases  # The values that the item now shares with another.
    options: RestoreOptions


class Handler:
    """Saves and loads one item. A subclass needs only `kind_of`, `state` and `loader`."""

    # Generators are loaded after what may draw, and pipelines after what may raise.
    load_order: ClassVar[int] = 0
    exports: ClassVar[tuple[str, ...]] = ()  # The kinds for which `iterstate.load` uses `export`.

    def __init__(self, name: str, items: Mapping[str, Any], is_replicated: bool) -> None:
        self.name, self.value, self.is_replicated = name, items[name], is_replicated
        self.kind = str(self.kind_of(self.value))

    @staticmethod
    def kind_of(value: Any) -> str | None:
        """Return the name under which such a value is stored, or None if it is not of this kind."""
        raise NotImplementedError

    def state(self) -> Any:
        """Return the state, as values that the codec can store. They need not be copies."""
        raise NotImplementedError

    def loader(self, state: Any, saved: Saved) -> Load:
        """Raise MismatchError unless `state` fits. Only the returned function changes the item.

        Also raise here if the item cannot be loaded now. Other items may have been loaded by the
        time that the function is called, and they are not put back if it raises.
        """
        raise NotImplementedError

    def check_savable(self, capture: Capture) -> None:
        """Raise if a save would be wrong. It runs on all ranks, and must not communicate."""

    def capture(self, capture: Capture) -> Callable[[], Entry]:
        """Capture the state, and return a function that gives it encoded, on any thread."""
        entry = Entry(self.kind, self.pack(self.state(), capture))
        return lambda: entry

    def pack(self, state: Any, capture: Capture) -> codec.Packed:
        return codec.pack(
            state,
            quoted(self.name),
            copy=capture.copy,
            known=capture.blobs,
            buffers=capture.buffers,
        )

    def prepare(self, saved: Saved) -> Load:
        """Decode and check the saved state, and return a function that loads it."""
        if (kind := self.kind_of(self.value)) != saved.entries[0].kind:
            problem = f"it was saved as the kind {saved.entries[0].kind} and now is {kind}"
            raise MismatchError(f"{problem}. Put the saved kind back")
        if saved.is_resized:
            return self.prepare_resized(saved)
        return self.loader(self.decode(saved.entries[0].packed), saved)

    def prepare_resized(self, saved: Saved) -> Load:
        raise MismatchError(
            f"each of {len(saved.entries)} ranks saved its own, and the world size has changed. If "
            "it is the same on all ranks, save it with its name in replicated=; if it is sharded, "
            "as a Sharded item from iterstate.integrations.torch or .jax, or as an its.External"
        )

    def decode(self, packed: codec.Packed) -> Any:
        """Decode a state. Each array of rank 0's goes to the device of the value that it replaces.

        A first pass finds where the arrays belong, so that none is ever put on rank 0's device.
        """
        if not self.is_replicated:
            return codec.unpack(packed)
        makers: list[Any] = []

        def postpone(make: Any) -> Any:
            makers.append(make)
            return make

        outline = codec.unpack(packed, place=postpone)
        if not makers:
            return outline
        replaced = dict(_match_arrays(*self.beside_present(outline)))
        arrays = (make(replaced.get(id(make), "local")) for make in makers)
        return codec.unpack(packed, place=lambda _: next(arrays))

    def beside_present(self, stored: Any) -> tuple[Any, Any]:
        """Return the saved state and the present one, as trees of the same form."""
        return stored, self.state()

    def metrics_holder(self) -> Any:
        """Return the object in which to look for metrics, whose counts are saved beside it."""
        return self.value

    @classmethod
    def export(cls, entries: list[Entry]) -> list[Any]:
        """Return the values that `iterstate.load` gives for the entries of all ranks."""
        return [unpack_on_cpu(entry.packed) for entry in entries]


class StateDictHandler(Handler):
    """Any object with `state_dict` and `load_state_dict`, such as a torch module."""

    @staticmethod
    def kind_of(value: Any) -> str | None:
        has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        return "object" if has_methods else None

    def state(self) -> Any:
        return self.value.state_dict()

    def loader(self, state: Any, saved: Saved) -> Load:
        return lambda: self.value.load_state_dict(state)

    def decode(self, packed: codec.Packed) -> Any:
        # These copy tensors to the right device themselves, so loading on the CPU saves a second
        # copy on the GPU. But a persistent metric keeps the tensors that it is given.
        copies = objects.is_module(self.value) or is_a(self.value, "torch.optim", "Optimizer")
        if copies and not metrics.is_in(self.value):
            return unpack_on_cpu(packed)
        return super().decode(packed)


def unpack_on_cpu(packed: codec.Packed) -> Any:
    return codec.unpack(packed, place=lambda make: make(False))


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
