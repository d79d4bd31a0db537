"""Iterators, loaders, switches and ledgers as items. Each is seen only as a `Resumable`."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ...engine.resumable import Resumable, _as_state_dict, merge_states
from ...errors import quoted, warn
from ...store import codec, frames
from ...store.frames import Entry
from .handler import Capture, Handler, Load, Saved

# The DataLoaders whose next pass depends on their earlier ones, and that nothing has saved or given
# an epoch, each with the time of its latest pass.
unsaved_loaders: "weakref.WeakKeyDictionary[Any, float]" = weakref.WeakKeyDictionary()


class PipelineHandler(Handler):
    load_order = 2
    exports = ("Iterator", "Loader", "Switch", "Ledger")

    def __init__(self, name: str, items: Mapping[str, Any], is_replicated: bool) -> None:
        super().__init__(name, items, is_replicated)
        if is_replicated and any(count > 1 for _, count in shards_of(self.value)):
            raise ValueError(f"{quoted(name)} reads one shard, so it cannot be in replicated=")

    @staticmethod
    def kind_of(value: Any) -> str | None:
        return value._kind if isinstance(value, Resumable) else None

    def capture(self, capture: Capture) -> Callable[[], Entry]:
        """A snapshot is immutable, so it is encoded later, on the background thread."""
        self.value._note_save()
        snapshot, name = self.value._snapshot(), quoted(self.name)
        return lambda: Entry(self.kind, codec.pack(self.value._saved_form(snapshot), name))

    def prepare(self, saved: Saved) -> Load:
        load: Load = self.value._prepare_entries(saved.entries, saved.options, saved.is_resized)
        return load

    def metrics_holder(self) -> None:
        return None

    @classmethod
    def export(cls, entries: list[Entry]) -> list[Any]:
        states = [_as_state_dict(frames.document_of(entry)) for entry in entries]
        return states if len(states) == 1 else [merge_states(states)]


def shards_of(pipeline: Resumable) -> list[tuple[int, int]]:
    """Return the index and the count of every shard that it reads."""
    return [shard for found in pipeline._shards() for shard in found]


def check_none_is_wrapped(items: Mapping[str, Any]) -> None:
    wrapped = {id(getattr(x, "_wrapped", None)) for x in items.values() if isinstance(x, Resumable)}
    for name, item in items.items():
        if item is not None and id(item) in wrapped:
            raise ValueError(f"{quoted(name)} is saved by the Ledger around it, so leave it out")


def warn_of_unsaved_loaders(since: float) -> None:
    """Warn of one of `unsaved_loaders` if it has run beside a saver."""
    for passes, when in list(unsaved_loaders.items()):
        if when >= since and unsaved_loaders.pop(passes) and not passes.is_placed:
            warn(
                "a DataLoader with persistent workers, a generator or a seeded shuffle is not "
                "among the saver's items, so a resumed run would draw other numbers. Add it to them"
            )
