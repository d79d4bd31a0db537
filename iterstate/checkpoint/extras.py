"""What each rank saves beside the items: its global generators, and the counts of metrics.

They have a part of their own, which a checkpoint's digest leaves out. So a validation that draws
or counts between two saves of one step does not cost that step its score.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..engine.resumable import Resumable
from ..errors import quoted, warn
from ..store import codec
from ..store.frames import Entry
from ..store.generators import GlobalRNG
from ..store.storage import Folder
from .folder.manifest import Manifest, extras_part, read_part
from .items import metrics
from .items.config import Config

_GENERATORS = "global generators"


def _counts_name(item: str) -> str:
    return f"metrics of {item}"


def _has_metrics(item: Any) -> bool:
    return not isinstance(item, Resumable | Config) and metrics.is_in(item)


def capture(items: Mapping[str, Any], copy: bool) -> dict[str, Callable[[], Entry]]:
    """Capture this rank's extras, and return a function for each that gives its entry."""
    states: dict[str, tuple[str, Any]] = {}
    if not any(isinstance(item, GlobalRNG) for item in items.values()):
        states[_GENERATORS] = "GlobalRNG", GlobalRNG().state_dict()
    for name, item in items.items():
        if _has_metrics(item):
            states[_counts_name(name)] = "metrics", metrics.counts_of(item)
    return {
        name: partial(Entry, kind, codec.pack(state, f"the {name}", copy=copy))
        for name, (kind, state) in states.items()
    }


@dataclass
class Extras:
    """One rank's extras, read and ready to load."""

    generators: dict[str, Any] | None = None
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)  # By item.
    is_resized: bool = False  # The counts are rank 0's, from another world size.

    def load_counts(self, items: Mapping[str, Any], is_resuming: bool) -> None:
        for name, counts in self.counts.items():
            if not self.is_resized:
                metrics.load_counts(items[name], counts)
            elif is_resuming and metrics.has_counted(counts):
                warn(
                    f"the metrics in {quoted(name)} are left as they are, because each rank had "
                    "its own counts and the world size has changed"
                )

    def load_generators(self) -> None:
        if self.generators:
            GlobalRNG().load_state_dict(self.generators)


def read(
    store: Folder,
    manifest: Manifest,
    rank: int,
    world_size: int,
    items: Mapping[str, Any],
    with_generators: bool,
) -> Extras:
    """Read the counts of these items, and the generators if they are wanted and can be used."""
    is_resized = manifest.world_size != world_size
    part = extras_part(0 if is_resized else rank)
    names = {_counts_name(name): name for name, item in items.items() if _has_metrics(item)}
    wanted = [*names, *[_GENERATORS] * (with_generators and not is_resized)]
    if part not in manifest.parts or not wanted:
        return Extras()
    states = {
        name: codec.unpack(entry.packed, place=lambda make: make(False))
        for name, entry in read_part(store, manifest, part, wanted).items()
        if name in wanted
    }
    generators = states.pop(_GENERATORS, None)
    return Extras(generators, {names[name]: state for name, state in states.items()}, is_resized)
