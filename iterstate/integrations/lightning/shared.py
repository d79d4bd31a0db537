"""What `DataModule` and `Resume` share: the training batches, and their position."""

import contextlib
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ...api.loader import Loader
from ...errors import need
from ...store import frames, generators
from ..common import Batches, extra_pass, need_supported
from ..torch import Group

lightning = need_supported("lightning").pytorch
torch = need("torch", "torch")
Method: TypeAlias = Callable[..., Any]  # A method of Lightning's that we have wrapped.


class TrainingBatches(Batches):
    """Stands in for a loader. Only the pass that an epoch trains on moves that loader.

    Lightning also iterates over a loader as it sets it up, before the state or the epoch is set.
    Those passes are empty. Any other pass is a hook's, and reads from a copy.

    The loader's own position can be too far ahead for a checkpoint: Lightning reads one batch ahead
    if the length is unknown, and it may save during a step. So this keeps the last positions.
    """

    def __init__(self, loader: Loader[Any], trainer: Any) -> None:
        super().__init__(loader, self.one_epoch)
        self.loader, self.progress = loader, trainer.fit_loop.epoch_loop.batch_progress
        self.is_due = False  # Whether the next pass is the real one.
        self.is_empty = True  # Whether Lightning is setting it up.
        self.ends_at: int | None = None  # The count of batches at which the loader ran out.
        # The loader's snapshots and the generators' states, by the count of earlier batches.
        self.snapshots: deque[tuple[int, Any]] = deque(maxlen=2)
        self.before_reads: deque[tuple[int, dict[str, Any]]] = deque(maxlen=2)

    def begin_epoch(self, epoch: int) -> None:
        """Put the loader where one of Lightning's epochs starts."""
        raise NotImplementedError

    def rest_of_epoch(self) -> Iterator[Any]:
        return self.loader._rest_of_epoch()

    def has_left(self, epoch: int) -> bool:
        """Return whether a restored loader has no batch left for this epoch of Lightning's."""
        return False

    def close(self) -> None:
        self.loader.close()

    def one_epoch(self) -> Iterator[Any]:
        is_due, self.is_due = self.is_due, False
        if is_due:
            return self.read()
        return iter(()) if self.is_empty else extra_pass(self.loader)

    def read(self) -> Iterator[Any]:
        count, self.ends_at = self.progress.total.processed, None
        self.snapshots.append((count, self.loader._snapshot()))
        self.before_reads.append((count, generators.capture()))
        for batch in self.rest_of_epoch():
            yield batch
            count += 1
            self.snapshots.append((count, self.loader._snapshot()))
            self.before_reads.append((count, generators.capture()))
        self.snapshots[-1] = count, self.loader._snapshot()  # A stream has now run to its end.
        self.ends_at = count

    def trained_snapshot(self) -> Any:
        """Return the loader's snapshot after the last batch that was trained on."""
        return dict(self.snapshots).get(self.progress.total.processed, self.loader._snapshot())

    def generator_states(self, present: dict[str, Any], in_step: bool) -> list[bytes]:
        """Return the generators' state to go on with, and the one to read the next batch with.

        They differ if Lightning has read that batch ahead, before the last step.
        """
        going_on = self.before_reads[-1][1] if in_step else present
        reading = dict(self.before_reads).get(self.progress.total.processed, going_on)
        return [encode(going_on), encode(reading)]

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


def encode(value: Any, kind: str = "GlobalRNG") -> bytes:
    """Return bytes, which Lightning can load with `weights_only`, unlike NumPy's arrays."""
    return frames.dumps(kind, value)


def drawing_from(encoded: bytes | None) -> contextlib.AbstractContextManager[None]:
    """Give the global generators a saved state during a block, if there is one."""
    return generators.preserved(frames.loads(encoded)) if encoded else contextlib.nullcontext()
