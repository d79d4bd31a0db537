"""A Lightning DataModule that resumes exactly from a checkpoint at any step."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..core import args, codec, frames
from ..core.errors import MismatchError, need, warn
from ..core.generators import GlobalRNG
from ..core.state import merge_states
from ..loader import Loader
from ..pipeline import Pipeline
from ._feed import PerRank, endless, for_torch
from .torch import Group

_Base: Any = need("lightning.pytorch", "lightning").LightningDataModule

__all__ = ["DataModule"]


class DataModule(_Base):  # type: ignore[misc]
    """`train` and `val` are functions `(rank, world_size) -> Pipeline` of batches.

    The state of every rank's pipeline and global generators goes into Lightning's checkpoint.
    """

    def __init__(self, train: PerRank, val: PerRank | None = None) -> None:
        super().__init__()
        self._train, self._val = args.function("train", train), val and args.function("val", val)
        self._feed: _Feed | None = None
        self._state: dict[str, Any] | None = None
        self._group: Group | None = None
        if val:  # Lightning validates if the method is overridden.
            self.val_dataloader = self._val_dataloader

    def _ranks(self) -> Group:
        self._group = self._group or Group()
        return self._group

    def _progress(self) -> int:
        return int(self.trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def train_dataloader(self) -> Any:
        group, state = self._ranks(), self._state
        if self._feed is None:
            if state is None and self.trainer.ckpt_path and self.trainer.global_step:
                raise MismatchError(
                    "the checkpoint has no state of this DataModule, so the data would start "
                    "again. To accept that, load only the weights, with load_from_checkpoint"
                )
            feed = _Feed(
                for_torch(self._train, "train", group.rank, group.world_size), self._progress
            )
            if state is not None:
                feed.loader._load(state["pipelines"], (), group)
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
        assert self._val
        group = self._ranks()
        return _Validation(
            self._validation_begins, for_torch(self._val, "val", group.rank, group.world_size)
        )

    def state_dict(self) -> dict[str, Any]:
        """A collective: Lightning calls it on every rank, and keeps only the result of rank 0."""
        if self._feed is None:
            return self._state or {}
        feed = self._feed
        generators = feed.generators or _generators()
        own = feed.loader._state_at(feed.trained()), generators
        pipelines, all_generators = zip(*self._ranks().all_gather(own), strict=True)
        return {"pipelines": merge_states(pipelines), "generators": list(all_generators)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._feed, self._state = None, state_dict

    def teardown(self, stage: str) -> None:
        if self._feed and stage == "fit":
            self._feed.settle()
            self._feed.loader.close()


def _generators() -> bytes:
    return frames.dumps("GlobalRNG", GlobalRNG().state_dict())


class _Batches:
    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.pipeline = pipeline

    def __len__(self) -> int:
        return len(self.pipeline)

    def __bool__(self) -> bool:
        return True


class _Validation(_Batches):
    """The same pass each time."""

    def __init__(self, begins: Callable[[], None], pipeline: Pipeline[Any]) -> None:
        super().__init__(pipeline)
        self.begins = begins

    def __iter__(self) -> Iterator[Any]:
        self.begins()
        yield from self.pipeline.iterate()


class _Feed(_Batches):
    """One stream, cut into Lightning's epochs, that knows which batches have been trained on.

    Lightning reads one batch ahead where the length is unknown, and may save during a step.
    """

    def __init__(self, pipeline: Pipeline[Any], progress: Callable[[], int]) -> None:
        super().__init__(pipeline)
        self.loader, self.progress = Loader(pipeline), progress
        self.sized = isinstance(pipeline._node.length, int)
        self.marks: deque[tuple[int, Any]] = deque(
            maxlen=2
        )  # Batches trained on, and the place then.
        self.generators: bytes | None = None  # The state that the next step must begin with.

    def trained(self) -> Any:
        """The loader's mark after the last batch that was trained on."""
        done = self.progress()
        return next((mark for count, mark in self.marks if count == done), self.loader._mark())

    def settle(self) -> None:
        """Take back what was read and not trained on."""
        if (mark := self.trained()) is not self.loader._mark():
            self.loader._rewind(mark)
        self.marks.clear()

    def set_generators(self) -> None:
        if self.generators:
            GlobalRNG().load_state_dict(codec.unpack(frames.entry_of(self.generators).packed))
            self.generators = None

    def __iter__(self) -> Iterator[Any]:
        self.settle()
        self.set_generators()
        count, batches = self.progress(), endless(self.loader) if self.sized else iter(self.loader)
        self.marks.append((count, self.loader._mark()))
        for batch in batches:
            yield batch
            self.set_generators()
            count += 1
            self.marks.append((count, self.loader._mark()))

    # The DataModule holds the state, because Lightning does not always load a loader's. These two
    # only tell it that the loader can resume.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
