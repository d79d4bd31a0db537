"""What a script touches: a DataLoader that resumes exactly, and its iterator."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from types import MethodType
from typing import Any, ClassVar, Literal, TypeVar

from .... import args
from ....api import constructors
from ....api.loader import Loader
from ....engine import resumable as state
from ....engine.recipe import Recipe
from ....errors import Error, need, warn
from ....store import generators
from . import checks, seeded
from .owned import GLOBALS
from .passes import Passes
from .sampled import END, Failure

T = TypeVar("T", covariant=True)
_data = need("torch.utils.data", "torch")
_TorchLoader: Any = _data.DataLoader
_numbers, _NOTHING = itertools.count(), contextlib.nullcontext()
_waiting: "weakref.WeakValueDictionary[Passes, PassIterator]" = weakref.WeakValueDictionary()
_TORCHDATA = "torchdata.stateful_dataloader"


class DataLoader(Loader[T], _TorchLoader):  # type: ignore[misc]
    """torch's DataLoader, with a state that resumes exactly. It also stands in for torchdata's.

    It gives the batches that torch's would, unless `seed` or `group` selects an order of our own.
    Each `iter()` starts a new pass, but the first after a load goes on from the saved place. Random
    transforms of map-style data are the same with any number of workers.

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
        seed: The seed of the random transforms, and of our own order if there is no sampler,
            generator or stream. That order follows from the seed and the epoch alone.
        group: A `Group` whose ranks divide our own order among them, in place of a sampler.
            False keeps accelerate from dividing the data.

    Raises:
        TypeError: If `dataset` is a DataPipe, or a stream that is not an `IterableDataset`.
        ValueError: If arguments exclude each other, such as `sampler` and `group`.
        DataError: While iterating in our own order, if the data set's length has changed.
        MismatchError: While iterating after a restore, if a replayed stream gives other data.
        WorkerError: While iterating, if workers die three times before one batch is delivered.

    Example:
        >>> from iterstate.integrations.torch import DataLoader
        >>> loader = DataLoader(range(6), batch_size=2, sampler=[5, 4, 3, 2, 1, 0])
        >>> next(batches := iter(loader))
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
        seed: int | None = None,
        group: state.Group | Literal[False] | None = None,
    ) -> None:
        is_stream = isinstance(dataset, _data.IterableDataset)
        is_plain = not is_stream and sampler is batch_sampler is generator is None
        if isinstance(dataset, _data.IterDataPipe | _data.MapDataPipe):
            raise TypeError("DataLoader takes no DataPipe. Wrap it in a Dataset or IterableDataset")
        if is_plain and not hasattr(dataset, "__len__"):
            raise TypeError("the data set has no len(). Use a sampler, or see its.from_iterable")
        inner = getattr(batch_sampler, "sampler", sampler)  # A trainer may be making it again.
        if group and not is_plain and not isinstance(inner, seeded.SeededSampler):
            raise ValueError(
                "group= divides the loader's own order, so it excludes a sampler, a generator and "
                "an iterable data set. Use a DistributedSampler, or leave those out"
            )
        self.seed, self.group = None if seed is None else int(args.whole("seed", seed, None)), group
        every = args.whole_or_none("snapshot_every_n_steps", snapshot_every_n_steps)
        options = dataset, batch_size, bool(shuffle), bool(drop_last), self.seed or 0, group
        self._own_order: Any = is_plain and functools.partial(seeded.SeededOrder, *options)
        self.snapshot_every_n_steps = every
        if self._own_order and (seed is not None or group):
            kind: Any = seeded.Shuffled if shuffle else seeded.InOrder
            kind = kind if group is None else seeded.Divided
            sampler, shuffle = kind(self._own_order()), None
            drop_last = bool(drop_last and batch_size)
        order = dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn
        rest = pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator
        named = {"prefetch_factor": prefetch_factor, "persistent_workers": persistent_workers}
        _TorchLoader.__init__(
            self, *order, *rest, **named, pin_memory_device=pin_memory_device, in_order=in_order
        )
        self._start()

    def _start(self) -> None:
        order = self.sampler.order if self._own_order and hasattr(self.sampler, "order") else None
        self._passes = Passes(self, order)
        if order:
            order.passes = weakref.ref(self._passes)
        for name in ("state_dict", "load_state_dict"):  # Fabric's wrapper copies only attributes.
            if isinstance(getattr(type(self), name), property):
                self.__dict__[name] = getattr(self._passes, name)

    # As properties they go before those attributes, which would not keep the loader alive.
    state_dict = property(lambda self: MethodType(Loader.state_dict, self))
    load_state_dict = property(lambda self: MethodType(Loader.load_state_dict, self))

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        left_out = "_passes", "__iter__", "state_dict", "load_state_dict"
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        moved = any(self._passes.where())
        return attributes, self._state_at(self._snapshot()) if moved else None

    def __setstate__(self, pickled: tuple[dict[str, Any], Any]) -> None:
        self.__dict__.update(pickled[0])
        self._start()
        if pickled[1]:
            with generators.borrowed():
                self.load_state_dict(pickled[1])

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next, from 0.

        A pass is under way until its loop has seen the end. A look at one batch does not count.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(2))
            >>> [loader.epoch for batch in loader], loader.epoch
            ([0, 0], 1)
        """
        self._passes.checks.note_epoch_read(self._passes.memory)
        return self._passes.where()[0]

    @property
    def position(self) -> int:
        """How many batches of the present pass have been delivered.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(3))
            >>> [loader.position for batch in loader], loader.position
            ([1, 2, 3], 0)
        """
        return self._passes.where()[1]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is already in that epoch.

        It also calls `set_epoch` on the sampler and the data set, if they have it.

        Args:
            epoch: The number of the epoch, from 0.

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
        self._passes.set_epoch(int(args.whole("epoch", epoch)))

    def _stats(self) -> list[dict[str, Any]]:
        passes = self._passes
        return [{"stage": "DataLoader", "elements": passes.batches, "seconds": passes.seconds}]

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks this just before it rebuilds a loader."""
        if "accelerate" in sys.modules:
            _wrap_accelerate()
        return False

    __len__ = _TorchLoader.__len__

    def __iter__(self) -> Iterator[T]:
        return PassIterator(self)

    def _rest_of_epoch(self) -> Iterator[T]:
        return PassIterator(self, is_for_loop=True)

    def __repr__(self) -> str:
        return "<DataLoader at {1} in epoch {0}>".format(*self._passes.where())

    def _has_moved_since(self, snapshot: Any) -> bool:
        return bool(snapshot[:2] != self._passes.where())

    def close(self) -> None:
        self._passes.close()

    def _progress(self) -> tuple[int, float | None]:
        """The `len()` of a stream, or of a sampler that is not torch's own, may be a guess."""
        passes = self._passes
        now, position = passes.current, passes.where()[1]
        if passes.is_seeded:
            return position, None if now and now.indices.at[0].altered else len(self)
        is_torch_s = type(passes.order.iterable).__module__.startswith("torch.")
        return position, len(self) if is_torch_s and passes.reader else None

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        order = self._passes.order
        if self._passes.is_seeded:
            return order.next_pass._pipelines()  # type: ignore[no-any-return]
        if type(sampler := order.iterable) is not _data.DistributedSampler:
            return []
        indices = constructors.range(len(sampler.dataset))  # This stands for the sampler's order.
        indices = indices.shuffle(seed=sampler.seed) if sampler.shuffle else indices
        return [(indices.shard(sampler.rank, sampler.num_replicas)._recipe, int(sampler.epoch))]


def _of_passes(name: str) -> Any:
    return lambda self, *args, **options: getattr(self._passes, name)(*args, **options)


# The state is that of the passes.
for _name in (
    *("_snapshot", "_rewind", "_saved_form", "_shards", "_prepare", "_go_back"),
    *("_note_save", "_set_bookmark", "_clear_bookmark", "_passed_bookmark", "_can_go_back"),
):
    setattr(DataLoader, _name, _of_passes(_name))


class PassIterator(Iterator[Any]):
    """The batches of one pass. Its workers stop when it is dropped, unless they are persistent.

    It starts its pass at once, as torch's does. The first after a load that has ended a pass waits
    until it is read, as the script may only be finishing that pass's loop, and later ones wait
    with it. One that `is_for_loop` reads the rest of the epoch for a saver or trainer, and ends it
    with its last batch if it can.
    """

    now: Any = None  # The pass.
    has_ended = is_resumed = False
    is_extra = False  # Whether it is a second pass inside a saver's loop, which does not count.
    unread: ClassVar[Any] = weakref.WeakSet()  # Those made since any was read.
    is_wrapped = False  # Whether a wrapper reads ahead, and calls `give` and `end` itself.

    def __init__(self, loader: Any, is_for_loop: bool = False) -> None:
        self.loader, self.is_for_loop, self.number = loader, is_for_loop, next(_numbers)
        self.passes: Passes = loader._passes
        self.site = None if is_for_loop else checks.site_of_loop()
        self.claimed_length, self.count = loader._IterableDataset_len_called, 0
        self.made_with = PassIterator.unread
        self.made_with.add(self)
        _waiting.pop(self.passes, None)
        if not is_for_loop and (self.passes.may_be_over or _waiting):
            self.passes.undo_peek()
            self.may_be_over, self.passes.may_be_over = self.passes.may_be_over, False
            self.draws = generators.read(GLOBALS)
            _waiting[self.passes] = self
        elif not is_for_loop:
            self.start(goes_on=False)

    def start(self, goes_on: bool) -> None:
        passes = self.passes
        passes.checks.before_pass(self.loader, self.site)
        self.is_extra = not goes_on and bool(self.loader._lent_to)
        self.now = passes.go_on(self.is_for_loop) if goes_on else passes.start(self.site)
        self.moves, self.has_ended = passes.moves, self.now is None
        self.is_resumed = bool(passes.trial and passes.trial.is_open)
        if self.now:
            self.now.iterator, self.now.is_dropped = weakref.ref(self), False
            self.now.is_for_loop = self.is_for_loop
        if self.is_extra:
            self.now.open()
        elif passes.checks.awaits_data:
            passes.checks.compare_data(passes)

    def start_waiting(self) -> None:
        """Before a pass draws its order, start those that `iter()` was called for with it."""
        waiting = [it for it in _waiting.values() if it.number >= self.number]
        if waiting and waiting[0].draws != generators.read(GLOBALS):
            raise Error(
                "this DataLoader was saved where its loop usually stops, and cannot tell in time "
                "whether that loop was over. Call loader.set_epoch(loader.epoch + 1) after the loop"
            )
        for iterator in waiting:
            _waiting.pop(iterator.passes).start(goes_on=False)
            iterator.passes.may_be_over = iterator.may_be_over  # This may be only a peek.

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        passes = self.passes
        if _waiting and not (self.has_ended or (self.now and self.now.position)):
            self.start_waiting()
        if self.has_ended:
            if self.is_for_loop and self.moves == passes.moves:
                passes.memory = passes.memory._replace(finishing=False)
            raise StopIteration
        if not self.now or (self.moves != passes.moves and not self.is_extra):
            passes.checks.before_following(self)
            self.start(goes_on=True)  # If the loader has been moved, it follows.
        elif self.now is not passes.current and not self.is_extra:
            passes.return_to(self.now)
        if passes._bookmark and not (self.is_for_loop or self.is_extra):
            passes.note_read()
        now, start = self.now, perf_counter()
        # A batch that raised counts only now, so that a job which ends on the error loses nothing.
        if now.uncounted and not self.is_wrapped:
            self.give(1)
        is_first = (not self.count or passes.trial) and not self.is_extra
        with passes.noting_draws() if is_first else _NOTHING:
            batch = now.read(passes.reader_state() if self.is_wrapped else None)
        passes.seconds += perf_counter() - start
        if is_first:
            passes.note_left()
            PassIterator.unread = weakref.WeakSet()
        if type(batch) is Failure:
            _raise(batch.error)
        if batch is END:
            hints = [checks.EMPTY_PASS] if passes.trial and not self.count else []
            if not self.is_wrapped:
                self.end()
            raise StopIteration(*hints)
        if not self.is_wrapped:
            self.give(1)
        if self.claimed_length is not None and now.position > self.claimed_length:
            warn(
                f"Length of IterableDataset {self.loader.dataset} was reported to be "
                f"{self.claimed_length}, but {now.position} samples have been fetched. For "
                "multiprocessing data-loading, this means that each worker must read only its part"
            )
        if self.is_for_loop and now.indices.is_at_end():
            self.end()
            passes.memory = passes.memory._replace(finishing=True)
        return batch

    def give(self, batches: int) -> None:
        """Count so many of the batches that were read as one step of the script's."""
        self.now.count(batches)
        self.count, self.passes.batches = self.count + 1, self.passes.batches + batches
        if self.count == 2:
            self.passes.confirm(self.now)
            self.passes.checks.note_reader(self)

    def end(self) -> None:
        self.has_ended = True
        self.passes.checks.look_for_cycle(self)
        if self.count < 2:
            self.passes.checks.note_reader(self)
        self.passes.finish(self.now)
        for other in list(self.made_with) if self.is_resumed else ():  # As under zip, no peeks.
            if other.now and other.passes.trial:
                other.passes.confirm(other.now)

    def __del__(self) -> None:
        if (now := self.now) and now.iterator() in (None, self):
            now.is_dropped = not now.is_for_loop
            if self.is_extra or not now.is_persistent:
                now.close()


def _raise(error: Any) -> None:
    """Raise what a data set raised, here or in a worker. Its StopIteration must not end a loop."""
    try:
        raise error if isinstance(error, BaseException) else error.reraise()
    except StopIteration as stop:
        raise RuntimeError("the data set or collate_fn raised StopIteration") from stop


def replace_torchdata() -> None:
    """Make `torchdata.stateful_dataloader.StatefulDataLoader` our DataLoader.

    It is for frameworks that make or test for that class themselves. Call it first in each
    process, before you import them. torchdata need not be installed.

    Example:
        >>> from iterstate.integrations.torch import DataLoader, replace_torchdata
        >>> replace_torchdata()
        >>> from torchdata.stateful_dataloader import StatefulDataLoader
        >>> StatefulDataLoader is DataLoader
        True
    """
    for name in "torchdata", _TORCHDATA, f"{_TORCHDATA}.stateful_dataloader":
        try:
            module = importlib.import_module(name)
        except ImportError:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, module)
        if name != "torchdata":
            vars(module)["StatefulDataLoader"] = DataLoader
    if importlib.util.find_spec("accelerate"):  # Its use_stateful_dataloader makes one too.
        _wrap_accelerate()


def _wrap_accelerate() -> None:
    from .. import accelerate

    accelerate.install(DataLoader)
