"""Taking back what a script has read from the loop's source before the loop: a peek, or a count."""

import contextlib
import logging
import time
import weakref
from collections.abc import Iterable
from typing import Any

from ...engine.resumable import LoopSource
from ...errors import Error, quoted, warn
from ...store import codec
from ...store.generators import GlobalRNG
from ...store.objects import is_a
from ..coordinator import Coordinator
from ..items.generators import undo_draws
from ..listener import Listener, Restored, SaveRequest

log = logging.getLogger("iterstate")

_GO_ON = "To go on from where it stands, call saver.save(saver.step) before loop()"

# For each item, the folder and step at which some saver last saved or restored it. The key is its
# id, because an item's own == may give an array, or take another item for this one.
_last_seen: dict[int, tuple[str, int]] = {}


class Bookmarks(Listener):
    """Where a saver's sources stood at the last restore, save or loop.

    One of ours keeps its own bookmark. Of any other there is only a digest, as nothing tells
    whether a script has read from it or has loaded a state on purpose.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.items = items = coordinator.items
        self.ranks, self.optimizers = coordinator.ranks, coordinator.optimizers
        self.root = coordinator.store.root
        self.broken_step: int | None = None  # The loop was left before this step had trained.
        self.generators: tuple[float, dict[str, Any]] | None = None  # When and as restored.
        self.finished: set[tuple[str, int | None]] = set()  # A loop has given all these epochs.
        self.foreign = [name for name in items if _is_foreign_source(items[name], items.kind(name))]
        self.digests = {n: _place_of(items[n]) for n in self.foreign if not _starts_over(items[n])}

    def after_save(self, request: SaveRequest) -> None:
        self.remember(self.items, self.root, request.step)
        if request.phase is None:  # A loop does so when it is left.
            self.set(self.items)

    def after_restore(self, restored: Restored) -> None:
        self.remember(restored.changes, restored.root, restored.manifest.step)
        self.items.read_too_far -= restored.changes.keys()
        self.set(restored.changes, is_restored=True)
        if restored.has_generators:
            self.generators = time.monotonic(), GlobalRNG().state_dict()

    def remember(self, names: Iterable[str], root: str, step: int) -> None:
        """Note where these items were saved or restored, for `warn_if_branching`."""
        for item in map(self.items.get, names):
            with contextlib.suppress(TypeError):  # Not everything has weak references.
                if id(item) not in _last_seen:
                    weakref.finalize(item, _last_seen.pop, id(item), None)
                _last_seen[id(item)] = root, step

    def warn_if_branching(self, name: str) -> None:
        """Warn if the source is part-way through another folder's run, but steps start at 1."""
        root, step = _last_seen.get(id(self.items[name]), ("", 0))
        if step:
            warn(
                f"the source stands at step {step} of {quoted(root)}, but this saver has no "
                "checkpoint, so its steps count from 1 while the data goes on. To branch from "
                f"there, call restore({step}, source=...) or save({step}) on this saver before "
                "loop()"
            )

    def set(self, names: Iterable[str], is_restored: bool = False) -> None:
        """Take the present places of these items as the ones to go on from."""
        self.optimizers.look()
        self.broken_step = self.generators = None
        for name in names:
            if isinstance(item := self.items[name], LoopSource):
                item._set_bookmark(is_restored)
            elif name in self.foreign:
                self.digests[name] = _place_of(item)

    def clear(self, name: str) -> None:
        """Forget an item's bookmark, because the loop has read on."""
        if isinstance(item := self.items[name], LoopSource):
            item._clear_bookmark()
        self.digests.pop(name, None)
        self.generators = None

    def rewind(self, name: str) -> None:
        """Put an item back at its bookmark. If that would be wrong on any rank, all raise."""
        source, ranks = self.items[name], self.ranks
        answers = ranks.gather("loop takes back", [self.problem(name), self.broken_step])
        for rank, (problem, step) in enumerate(answers):
            if step is not None:
                raise Error(
                    f"an earlier loop was left in step {step} before the optimizer stepped, so "
                    "this one would pass over that step's data. To go back to the last checkpoint, "
                    "call saver.restore() and zero_grad(); if there is none, make the items and "
                    "the saver anew. To go on without that step, call saver.save(saver.step)"
                )
            if problem:
                where = f" on rank {rank}" if ranks.size > 1 else ""
                raise Error(f"{quoted(name)} was read before loop(){where}, {problem}")
        if isinstance(source, LoopSource) and (bookmark := source._passed_bookmark()):
            source._go_back(bookmark)
            source._set_bookmark(bookmark.is_resumed)
            log.warning("%s was read before loop(), which takes those elements back", quoted(name))
        if self.generators and not self.optimizers.have_stepped_since(self.generators[0]):
            undo_draws(self.generators[1])
        self.optimizers.look()

    def problem(self, name: str) -> str | None:
        """Say why what was read from an item cannot be taken back."""
        source = self.items[name]
        stuck = f"and cannot take those elements back. Look at another copy of it. {_GO_ON}"
        if name in self.items.read_too_far:
            return "by an earlier loop that failed and could not take that back. Call restore()"
        if not isinstance(source, LoopSource):
            has_moved = name in self.digests and self.digests[name] != _place_of(source)
            return stuck if has_moved else None
        if not (bookmark := source._passed_bookmark()):
            return None
        if self.optimizers.have_stepped_since(bookmark.made_at):
            return (
                "and an optimizer has stepped meanwhile, so it may have trained on those elements. "
                f"{_GO_ON}. If it has not, read them from another copy of the source"
            )
        if bookmark.is_resumed and bookmark.saw_end:
            return (
                "from a restored place in the middle of an epoch to its end. So a count or a "
                f"statistic has seen only a part of it. Make that pass before restore(). {_GO_ON}"
            )
        return None if source._can_go_back() else stuck


def _is_foreign_source(item: Any, kind: str) -> bool:
    if isinstance(item, LoopSource) or is_a(item, "torch.nn", "Module"):
        return False
    return hasattr(item, "__next__") or (kind == "object" and hasattr(item, "__iter__"))


def _starts_over(source: Any) -> bool:
    """Say whether each pass begins at the start, unless a state was loaded just before."""
    is_loader = is_a(source, "torch.utils.data", "DataLoader")
    return is_loader or is_a(source, "datasets", "IterableDataset")


def _place_of(source: Any) -> object:
    """Return a value that changes as a source of another library is read, or None."""
    if is_a(source, "torch.utils.data", "DataLoader"):  # Its state_dict would start a pass.
        return getattr(getattr(source, "_iterator", None), "_num_yielded", 0)
    with contextlib.suppress(Exception):  # A save reports it, if it still fails then.
        has_methods = hasattr(source, "state_dict")
        return codec.fingerprint(source.state_dict() if has_methods else vars(source))
    return None
