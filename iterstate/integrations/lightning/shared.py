"""What `DataModule` and `Resume` share: the position after the last step, and all ranks' states."""

import contextlib
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from ...api.loader import Loader
from ...engine.state import merge_states
from ...errors import warn
from ...store import codec, frames
from ...store.generators import GlobalRNG
from .._feed import Batches
from ..torch import Group


class TrainingBatches(Batches):
    """The training batches, with a record of which of them have been trained on.

    The loader's own position can be too far ahead for a checkpoint: Lightning reads one batch ahead
    if the length is unknown, and it may save during a step.
    """

    def __init__(self, loader: Loader[Any], trainer: Any) -> None:
        super().__init__(loader, self.one_epoch)
        self.loader, self.progress = loader, trainer.fit_loop.epoch_loop.batch_progress
        # Each entry is a count of batches trained on, and the loader's snapshot at that count.
        self.snapshots: deque[tuple[int, Any]] = deque(maxlen=2)

    def one_epoch(self) -> Iterator[Any]:
        raise NotImplementedError

    def recorded(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches`, which come from the loader, and note its position after each."""
        count = self.progress.total.processed
        self.snapshots.append((count, self.loader._snapshot()))
        for batch in batches:
            yield batch
            count += 1
            self.snapshots.append((count, self.loader._snapshot()))
        self.snapshots[-1] = count, self.loader._snapshot()  # A stream has now run to its end.

    def trained_snapshot(self) -> Any:
        """Return the loader's snapshot after the last batch that was trained on."""
        return dict(self.snapshots).get(self.progress.total.processed, self.loader._snapshot())

    def gather(self, trainer: Any, group: Group, generators: Any) -> dict[str, Any]:
        """Return the positions and generator states of all ranks. Every rank must call this."""
        state = self.loader._state_at(self.trained_snapshot())
        own = data_parallel(trainer, group).rank, state, generators
        shards, states, all_generators = zip(*group.all_gather(own), strict=True)
        pipelines = [states[shards.index(shard)] for shard in sorted(set(shards))]
        return {"pipelines": merge_states(pipelines), "generators": list(all_generators)}

    def state_dict(self) -> dict[str, Any]:
        """Return nothing. This method and the next only tell Lightning that the loader can resume.

        The state is kept elsewhere, because Lightning saves only rank 0's state of a loader, and
        does not always load it.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def data_parallel(trainer: Any, group: Group) -> Any:
    """Return the rank and size for sharding. Ranks that split one model get the same rank."""
    if trainer and (split := trainer.distributed_sampler_kwargs):
        return types.SimpleNamespace(rank=split["rank"], world_size=split["num_replicas"])
    return group


@contextlib.contextmanager
def in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """Make `trainer.current_epoch` an earlier epoch, for something that happened in that one."""
    counts = trainer.fit_loop.epoch_progress.current
    before = counts.processed, counts.completed
    counts.processed = counts.completed = epoch
    try:
        yield
    finally:
        counts.processed, counts.completed = before


def encode_generators(state: dict[str, Any] | None = None) -> bytes:
    """Encode a state of the global generators, by default the present one."""
    return frames.dumps("GlobalRNG", state or GlobalRNG().state_dict())


def set_generators(encoded: bytes | None) -> None:
    if encoded:
        GlobalRNG().load_state_dict(codec.unpack(frames.entry_of(encoded).packed))


def saved_generators(state: dict[str, Any], group: Group) -> Any:
    """Return this rank's generator state from a result of `gather`, if there is one for it."""
    if len(state["generators"]) == group.world_size:
        return state["generators"][group.rank]
    warn("the global generators are left as they are: the world size has changed")
    return None
