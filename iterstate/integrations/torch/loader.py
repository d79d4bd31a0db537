"""A DataLoader that resumes exactly."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, Literal

from ... import args
from ...api import constructors
from ...api.loader import Loader
from ...engine import state
from ...engine.bookmark import Bookmark
from ...engine.inspection import warn_of_generators
from ...engine.recipe import Recipe
from ...errors import need
from . import bookmarks, seeded_order
from .epochs import Epochs, window_of
from .loops import Loop
from .parts import has_state
from .sampler_order import SamplerOrder
from .seed_advice import DEFAULT_SEED
from .stream_order import StreamOrder
from .workers import can_pin

_data = need("torch.utils.data", "torch")
_TorchLoader: Any = _data.DataLoader


class DataLoader(Loader[Any], _TorchLoader):  # type: ignore[misc]
    """A replacement for torch's DataLoader and torchdata's StatefulDataLoader that resumes exactly.

    With a sampler, a generator or an iterable data set, the order is torch's. Otherwise it follows
    from `seed` and the epoch. Each `for` loop starts a new epoch, except the first after a restore,
    which finishes the saved one. A look at one batch, as with `next(iter(loader))`, does not count
    unless the loader is then saved. For map-style data, the global generators of `random`, NumPy
    and torch are seeded for each sample, and are then put back as they were.

    If the fourth positional argument is an integer, it and those after it are `num_workers`,
    `collate_fn`, `drop_last` and `pin_memory`.

    Args:
        dataset: A map-style data set, or an `IterableDataset`.
        batch_size: The number of samples in one rank's batch, or None for single samples.
        shuffle: Whether each epoch has a new random order.
        sampler: An iterable of indices.
        batch_sampler: An iterable of lists of indices.
        num_workers: The number of processes that load and collate.
        collate_fn: The function that turns a list of samples into a batch. By default, torch's.
        pin_memory: Whether to copy batches to pinned memory, if there is an accelerator.
        drop_last: Whether to leave out the last batch of an epoch if it is not full.
        timeout: How many seconds to wait for a worker's batch, or 0 for no limit.
        worker_init_fn: A function that each worker calls with its number when it starts.
        multiprocessing_context: How workers are started, such as "spawn".
        generator: The `torch.Generator` for shuffling and for the workers' base seed.
        prefetch_factor: How many batches each worker loads in advance. By default, 2.
        persistent_workers: Whether the workers, and their copies of the data set, outlive an epoch.
        pin_memory_device: It has no effect, as in torch.
        in_order: It has no effect: batches always come in order.
        snapshot_every_n_steps: How many batches lie between two calls of a stream's `state_dict`.
            A restore replays the batches since the last call.
        seed: The seed of the random transforms, and of the order if that is not torch's.
            Without a sampler or a generator, `torch.manual_seed` affects neither.
        group: A `Group` whose ranks divide the data among them, in place of a sampler. In a job of
            several ranks, pass False to say that the data is not to be divided.

    Raises:
        TypeError: If `dataset` is a DataPipe, or a stream that is not an `IterableDataset`.
        ValueError: If arguments exclude each other, such as `sampler` and `group`.
        DataError: While iterating without a sampler, if the data set's length has changed.
        MismatchError: While iterating after a restore, if a replayed stream gives other data.
        WorkerError: While iterating, if workers die three times before one batch is delivered.

    Example:
        >>> from iterstate.integrations.torch import DataLoader
        >>> loader = DataLoader(range(6), batch_size=2, sampler=[5, 4, 3, 2, 1, 0])
        >>> next(iter(loader))
        tensor([5, 4])
        >>> resumed = DataLoader(range(6), batch_size=2, sampler=[5, 4, 3, 2, 1, 0])
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([3, 2]), tensor([1, 0])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        seed: int = DEFAULT_SEED,
        group: state.Group | Literal[False] | None = None,
    ) -> None:
        if isinstance(sampler, Integral):
            if isinstance(collate_fn, int):
                pin_memory, collate_fn = bool(collate_fn), None
            collate_fn, drop_last = batch_sampler or collate_fn, bool(num_workers or drop_last)
            num_workers, sampler, batch_sampler = int(sampler), None, None
        is_stream = isinstance(dataset, _data.IterableDataset)
        is_seeded = not is_stream and sampler is batch_sampler is generator is None
        _check(dataset, is_stream, is_seeded)
        if group and not is_seeded and not _is_rebuilt(sampler, batch_sampler):
            raise ValueError(
                "group= divides the loader's own order, so it excludes a sampler, a generator and "
                "an iterable data set. Use a DistributedSampler, or leave those out"
            )
        batch_size = args.whole_or_none("batch_size", batch_size, 1)
        num_workers = args.whole("num_workers", num_workers)
        self.seed, self.group = int(args.whole("seed", seed, None)), group
        self._has_default_seed = seed is DEFAULT_SEED
        self.snapshot_every_n_steps = args.whole_or_none(
            "snapshot_every_n_steps", snapshot_every_n_steps
        )
        self._seeded = is_seeded
        if is_seeded:
            options = dataset, batch_size or 1, bool(shuffle), bool(drop_last), self.seed, group
            kind: Any = seeded_order.Shuffled if shuffle else seeded_order.InOrder
            kind = kind if group is None else seeded_order.Divided
            sampler, shuffle = kind(seeded_order.SeededOrder(*options)), None
        _TorchLoader.__init__(
            self,
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn if collate_fn is None else args.function("collate_fn", collate_fn),
            pin_memory,
            bool(drop_last and (batch_size or not is_seeded)),
            timeout or 0,
            worker_init_fn,
            multiprocessing_context if num_workers else None,
            generator,
            prefetch_factor=prefetch_factor if num_workers else None,
            persistent_workers=bool(persistent_workers and num_workers),
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        advice = "Draw from the global generators of random, NumPy or torch, which are seeded"
        if not is_stream and not has_state(dataset):
            warn_of_generators(dataset, advice)
        warn_of_generators(collate_fn, advice, "collate_fn")
        self._may_be_unsharded = is_seeded and group is None
        self._start()

    def _start(self) -> None:
        order: Any
        if self._seeded:
            order = self.sampler.order
        elif isinstance(self.dataset, _data.IterableDataset):
            order = StreamOrder(self)
        else:
            order = SamplerOrder(self)
        pins = self.pin_memory and can_pin()
        self._epochs = epochs = Epochs(order, self.num_workers, window_of(self), pins)
        epochs.inspect(self)
        if self._seeded:
            self.sampler.epochs = epochs
        for name in ("state_dict", "load_state_dict"):
            if getattr(type(self), name) is getattr(Loader, name):
                self.__dict__[name] = getattr(epochs, name)  # Fabric's wrapper copies only these.

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        left_out = "_epochs", "__iter__", "state_dict", "load_state_dict"
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        moved = self.epoch or self.position
        return attributes, self._state_at(self._snapshot()) if moved else None

    def __setstate__(self, pickled: tuple[dict[str, Any], Any]) -> None:
        self.__dict__.update(pickled[0])
        self._start()
        if pickled[1]:
            self._epochs.load_state_dict(pickled[1])

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next batch belongs to, from 0.

        A stream, or a sampler without `len()`, stays in its epoch until the loop finds the end.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(2))
            >>> [loader.epoch for batch in loader]
            [0, 1]
        """
        held = self._epochs.shown()
        return int(held[0] if held else self._epochs.order.epoch)

    @property
    def position(self) -> int:
        """How many batches of the present epoch have been delivered.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(3))
            >>> [loader.position for batch in loader]
            [1, 2, 0]
        """
        held = self._epochs.shown()
        return int(held[1] if held else self._epochs.order.position)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is already in that epoch.

        Given a sampler or a stream, it also calls `set_epoch` on the sampler and the data set.

        Args:
            epoch: The number of the epoch, from 0. It decides the order and the random transforms.

        Raises:
            TypeError: If `epoch` is not an integer.
            ValueError: If `epoch` is negative.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(6), batch_size=2, shuffle=True)
            >>> loader.set_epoch(3)
            >>> loader.epoch, loader.position
            (3, 0)
        """
        self._epochs.set_epoch(epoch)

    def stats(self) -> list[dict[str, Any]]:
        """Report the batches loaded since the start or the last restore.

        Returns:
            One row, as those of `Iterator.stats`. Its `seconds` are those that the loop waited.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(6), batch_size=2)
            >>> len(list(loader)), loader.stats()[0]["elements"]
            (3, 3)
        """
        epochs = self._epochs
        return [{"stage": "DataLoader", "elements": epochs.batches, "seconds": epochs.seconds}]

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks this just before it rebuilds a loader."""
        if "accelerate" in sys.modules:
            importlib.import_module(".accelerate", __package__).install()
        return False

    def __len__(self) -> int:
        return int(_TorchLoader.__len__(self))

    def __iter__(self) -> Iterator[Any]:
        return Loop(self, rest_of_epoch=False)

    def _rest_of_epoch(self) -> Iterator[Any]:
        return Loop(self, rest_of_epoch=True)

    def __repr__(self) -> str:
        return f"<DataLoader at {self.position} in epoch {self.epoch}>"

    def check_worker_number_rationality(self) -> None:
        """Do nothing, where torch warns of more workers than cores.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> DataLoader(range(6), num_workers=999).check_worker_number_rationality()
        """

    def close(self) -> None:
        self._epochs.close()

    def _note_save(self) -> None:
        self._epochs.note_save()

    def _set_bookmark(self, is_restored: bool = False) -> None:
        self._epochs.set_bookmark(is_restored)

    def _clear_bookmark(self) -> None:
        self._epochs.bookmark = None

    def _passed_bookmark(self) -> Bookmark | None:
        bookmark = self._epochs.bookmark
        return bookmark if bookmark and bookmark.snapshot else None

    def _can_go_back(self) -> bool:
        bookmark = self._passed_bookmark()
        return not bookmark or bookmark.snapshot.states is not None

    def _go_back(self, bookmark: Bookmark) -> None:
        bookmarks.go_back(self._epochs, bookmark.snapshot)

    def _progress(self) -> tuple[int, float | None]:
        """The `len()` of a stream, or of a sampler that is not torch's own, may be a guess."""
        order = self._epochs.order
        if self._seeded:
            return self.position, None if order.at[0].altered else len(self)
        is_exact = type(getattr(order, "source", None)).__module__.startswith("torch.")
        return self.position, len(self) if is_exact and order.is_plain_batches else None

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        order = self._epochs.order
        if self._seeded:
            return order.ahead._pipelines()  # type: ignore[no-any-return]
        sampler: Any = getattr(order, "source", None)
        if type(sampler) is not _data.DistributedSampler:
            return []
        indices = constructors.range(len(sampler.dataset))  # This stands for the sampler's order.
        indices = indices.shuffle(seed=sampler.seed) if sampler.shuffle else indices
        return [(indices.shard(sampler.rank, sampler.num_replicas)._recipe, sampler.epoch)]

    def _snapshot(self) -> Any:
        return self._epochs._snapshot()

    def _rewind(self, snapshot: Any) -> None:
        self._epochs._rewind(snapshot)

    def _saved_form(self, snapshot: Any) -> Any:
        return self._epochs._saved_form(snapshot)

    def _shards(self) -> Any:
        return self._epochs._shards()

    def _prepare(self, states: list[Any], options: state.RestoreOptions) -> Callable[[], None]:
        return self._epochs._prepare(states, options)


def _check(dataset: Any, is_stream: bool, is_seeded: bool) -> None:
    if isinstance(dataset, _data.IterDataPipe | _data.MapDataPipe):
        raise TypeError("DataLoader takes no DataPipe. Wrap it in a Dataset or an IterableDataset")
    if is_seeded and not hasattr(dataset, "__len__"):
        raise TypeError(
            "the data set has no len(). Give a sampler or, for a stream, use an IterableDataset "
            "or its.from_iterable"
        )


def _is_rebuilt(sampler: Iterable[Any], batch_sampler: Iterable[Any]) -> bool:
    """Say whether a trainer is making this loader again, around the sampler of one with a group."""
    return isinstance(getattr(batch_sampler, "sampler", sampler), seeded_order.SeededSampler)
