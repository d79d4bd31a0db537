"""A Lightning DataModule that resumes exactly from a checkpoint at any step."""

import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import args
from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..engine.state import merge_states
from ..errors import MismatchError, need, warn
from ..store import codec, frames
from ..store.generators import GlobalRNG
from ._feed import PerRank, endless, for_torch, with_tensors
from .torch import Group

_lightning, _torch = need("lightning.pytorch", "lightning"), need("torch", "torch")
_Base: Any = _lightning.LightningDataModule

__all__ = ["DataModule"]


class DataModule(_Base):  # type: ignore[misc]
    """Puts the state of every rank's pipeline and global generators into Lightning's checkpoint.

    `train` is a function `(rank, world_size) -> Pipeline` of batches, which gets the data-parallel
    rank and size. `val` is a pipeline, a torch loader, a list of batches, a list or dict of
    pipelines and loaders, or a function `(rank, world_size)` that returns this rank's part of one.
    """

    def __init__(self, train: PerRank, val: Any = None) -> None:
        super().__init__()
        self._train, self._val = args.function("train", train), val
        self._feed: _Feed | None = None
        self._state: dict[str, Any] | None = None
        self._group: Group | None = None
        if val is not None:  # Lightning validates if the method is overridden.
            self.val_dataloader = self._val_dataloader

    def _ranks(self) -> Group:
        self._group = self._group or Group()
        return self._group

    def _data_parallel(self) -> Any:
        """The rank and size for sharding. The ranks that split one model have the same rank."""
        split = self.trainer.distributed_sampler_kwargs if self.trainer else None
        if split is None:
            return self._ranks()
        return types.SimpleNamespace(rank=split["rank"], world_size=split["num_replicas"])

    def _progress(self) -> int:
        return int(self.trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def train_dataloader(self) -> Any:
        group, shard, state = self._ranks(), self._data_parallel(), self._state
        if self._feed is None:
            if state is None and self.trainer.ckpt_path and self.trainer.global_step:
                raise MismatchError(
                    "the checkpoint has no state of this DataModule, so the data would start "
                    "again. To accept that, load only the weights, with load_from_checkpoint"
                )
            feed = _Feed(
                for_torch(self._train, "train", shard.rank, shard.world_size), self._progress
            )
            if state is not None:
                feed.loader._load(state["pipelines"], (), shard)
                self._start_counting(feed)
                if len(state["generators"]) == group.world_size:
                    feed.generators = state["generators"][group.rank]
                else:
                    warn("the global generators are left as they are: the world size has changed")
            self._feed, self._state = feed, None
        return self._feed

    def _start_counting(self, feed: "_Feed") -> None:
        """After an epoch's last step, Lightning resets its batch index only for a known length."""
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        if feed.sized or feed.loader.position or not progress.current.processed:
            return
        if progress.total.completed < progress.total.processed:
            progress.current.reset()
            progress.current.completed = -1  # It is about to count that step as completed.
            progress.is_last_batch = True
        elif not progress.is_last_batch:  # The data ended before limit_train_batches.
            progress.current.reset()

    def _validation_begins(self) -> None:
        """Training goes on with the generators as they are now: a resumed run may not validate."""
        if self._feed and self.trainer.state.fn == "fit":
            self._feed.generators = self._feed.generators or _generators()

    def _val_dataloader(self) -> Any:
        return self._for_validation(self._val, sharded=False)

    def _for_validation(self, val: Any, sharded: bool) -> Any:
        if callable(val) and not isinstance(val, Iterable):
            shard = self._data_parallel()
            return self._for_validation(val(shard.rank, shard.world_size), sharded=True)
        if isinstance(val, dict):
            return {name: self._for_validation(part, sharded) for name, part in val.items()}
        if isinstance(val, list | tuple) and val and all(map(_is_loader, val)):
            return [self._for_validation(part, sharded) for part in val]
        if isinstance(val, Pipeline):
            val = with_tensors(val)
        elif not isinstance(val, Iterable) or isinstance(val, Iterator | str):
            raise TypeError(
                "val must be a pipeline, a loader or a list of batches, or a function that "
                f"returns one, not a {type(val).__name__}"
            )
        elif not sharded:  # Lightning adds its DistributedSampler only to a loader that it can see.
            stage = _lightning.trainer.states.RunningStage.VALIDATING
            val = self.trainer._data_connector._prepare_dataloader(val, shuffle=False, mode=stage)
        return _Validation(self._validation_begins, val)

    def state_dict(self) -> dict[str, Any]:
        """A collective: Lightning calls it on every rank, and keeps only the result of rank 0."""
        if self._feed is None:
            return self._state or {}
        feed = self._feed
        generators = feed.generators or _generators()
        own = self._data_parallel().rank, feed.loader._state_at(feed.trained()), generators
        shards, states, all_generators = zip(*self._ranks().all_gather(own), strict=True)
        pipelines = [states[shards.index(shard)] for shard in sorted(set(shards))]
        return {"pipelines": merge_states(pipelines), "generators": list(all_generators)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._feed, self._state = None, state_dict

    def teardown(self, stage: str) -> None:
        if self._feed and stage == "fit":
            self._feed.settle()
            self._feed.loader.close()


def _generators() -> bytes:
    return frames.dumps("GlobalRNG", GlobalRNG().state_dict())


def _is_loader(value: Any) -> bool:
    return callable(value) or isinstance(value, Pipeline | Loader | _torch.utils.data.DataLoader)


class _Batches:
    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __bool__(self) -> bool:
        return True


class _Validation(_Batches):
    """The same pass each time."""

    def __init__(self, begins: Callable[[], None], batches: Any) -> None:
        super().__init__(batches)
        self.begins = begins

    def __iter__(self) -> Iterator[Any]:
        self.begins()
        if isinstance(self.batches, Loader):  # set_epoch rewinds only if the epoch changes.
            self.batches.set_epoch(1)
            self.batches.set_epoch(0)
        yield from self.batches.iterate() if isinstance(self.batches, Pipeline) else self.batches


class _Feed(_Batches):
    """One stream, cut into Lightning's epochs, that knows which batches have been trained on.

    Lightning reads one batch ahead where the length is unknown, and may save during a step.
    """

    def __init__(self, pipeline: Pipeline[Any], progress: Callable[[], int]) -> None:
        super().__init__(pipeline)
        self.loader, self.progress = Loader(pipeline), progress
        self.sized = isinstance(pipeline._node.length, int)
        # Each entry is a count of batches trained on, and the loader's snapshot at that count.
        self.snapshots: deque[tuple[int, Any]] = deque(maxlen=2)
        self.generators: bytes | None = None  # The state that the next step must begin with.

    def trained(self) -> Any:
        """The loader's snapshot after the last batch that was trained on."""
        done = self.progress()
        return next(
            (snapshot for count, snapshot in self.snapshots if count == done),
            self.loader._snapshot(),
        )

    def settle(self) -> None:
        """Take back what was read and not trained on."""
        if (snapshot := self.trained()) is not self.loader._snapshot():
            self.loader._rewind(snapshot)
        self.snapshots.clear()

    def set_generators(self) -> None:
        if self.generators:
            GlobalRNG().load_state_dict(codec.unpack(frames.entry_of(self.generators).packed))
            self.generators = None

    def __iter__(self) -> Iterator[Any]:
        self.settle()
        self.set_generators()
        count, batches = self.progress(), endless(self.loader) if self.sized else iter(self.loader)
        self.snapshots.append((count, self.loader._snapshot()))
        for batch in batches:
            yield batch
            self.set_generators()
            count += 1
            self.snapshots.append((count, self.loader._snapshot()))

    # The DataModule holds the state, because Lightning does not always load a loader's. These two
    # only tell it that the loader can resume.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
