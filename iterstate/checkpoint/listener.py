"""The events of a saver, by which the history, the journal and the scores take part in it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, TypeAlias

from .folder.catalog import Catalog
from .folder.manifest import Manifest

# Which code runs while a loop is under way: the loop's own, its `for` body, or the callback.
Phase: TypeAlias = Literal["loop", "step", "on_epoch_end"] | None


class SaveRequest(NamedTuple):
    """One save, and where the run stood when that began."""

    step: int
    background: bool
    score: float | None
    phase: Phase
    is_mid_step: bool  # The step goes on after it, and is saved again when it is over.
    finishing_epoch: int | None
    stopped: bool


class Restored(NamedTuple):
    """A checkpoint that has been loaded into the items."""

    manifest: Manifest
    root: str  # The folder that it is from.
    is_branch: bool  # Whether that is another run's.
    changes: dict[str, list[str]]  # For each item that was loaded, the differences it accepted.
    allow: frozenset[str]
    has_generators: bool  # Whether the global generators were loaded too.


class Listener:
    """Does nothing at each event. The events of a save are listed in the order that they come.

    A listener must not refer to the coordinator, as that cycle would keep the items alive. Those
    events that say "in the commit" come on rank 0 alone, and may come on the background thread.
    """

    def steps_to_resume(self, catalog: Catalog, steps: list[int], is_partial: bool) -> list[int]:
        """Return those of `steps` that a restore of the newest checkpoint may choose from."""
        return steps

    def after_load(self, restored: Restored) -> None:
        """`restore` or `follow` has loaded a checkpoint."""

    def after_restore(self, restored: Restored) -> None:
        """The run goes on from that checkpoint, which is not so in `follow`."""

    def begin_step(self, step: int) -> None:
        """The loop is about to give this step."""

    def report(self, request: SaveRequest) -> Any:
        """Return what this rank has to tell the others at a save."""

    def manifest_fields(self, request: SaveRequest, reports: list[Any]) -> dict[str, Any]:
        """Return fields of the manifest, given every rank's `report`."""
        return {}

    def before_publishing(
        self, request: SaveRequest, catalog: Catalog, manifest: Manifest, replaces: bool
    ) -> None:
        """In the commit: the manifest is written next. It `replaces` this saver's last one."""

    def after_publishing(self, step: int) -> None:
        """The checkpoint exists. This comes on every rank, and may come twice."""

    def pruning(
        self, catalog: Catalog, manifest: Manifest, steps: list[int]
    ) -> AbstractContextManager[list[int]]:
        """In the commit: give those of the old `steps` that may be removed, as the block does."""
        return nullcontext(steps)

    def after_save(self, request: SaveRequest) -> None:
        """`save` is about to return. A background save may not have reached its commit."""
