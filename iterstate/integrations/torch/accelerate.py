"""What makes `accelerator.prepare`, `save_state` and `load_state` work with our DataLoader.

accelerate has no hook for this: it rebuilds every loader as one of torch's. So when it first meets
one of ours, four functions that its `Accelerator` calls are wrapped. They do nothing new for other
loaders. accelerate still divides the data, and its own wrapper then runs on a loader of ours.
"""

import functools
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import MismatchError, need, quoted, warn
from .loader import DataLoader
from .seeded_order import Shuffled

_data, _loaders = need("torch.utils.data", "torch"), need("accelerate.data_loader", "transformers")
_Shard: Any = _loaders.DataLoaderShard
_Dispatcher: Any = _loaders.DataLoaderDispatcher
_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


@functools.cache
def install() -> None:
    """Wrap accelerate's functions, once."""
    module = need("accelerate.accelerator", "transformers")
    for name, wrapper in [
        ("prepare_data_loader", _prepare),
        ("save_accelerator_state", _save),
        ("load_accelerator_state", _load),
        ("skip_first_batches", _skip),
    ]:
        setattr(module, name, functools.partial(wrapper, getattr(module, name)))


def _prepare(original: Any, loader: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(loader, DataLoader):
        return original(loader, *args, **options)
    options["use_stateful_dataloader"] = False
    keeps_order = loader._seeded and (loader.group is not None or options["num_processes"] == 1)
    if keeps_order or loader.group is False:
        options |= {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
        options |= {"dispatch_batches": False, "split_batches": False}
    template = loader
    if loader._seeded:
        shuffle = isinstance(loader.sampler, Shuffled)
        sampler = _data.DistributedSampler(loader.dataset, 1, 0, shuffle, loader.seed)
        template = _like(_data.DataLoader, loader, sampler=sampler)
    theirs = original(template, *args, **options)
    if not issubclass(type(theirs), _Shard | _Dispatcher):
        raise TypeError("accelerate cannot prepare this DataLoader for XLA. Use group= instead")
    if keeps_order:
        base = object.__new__(type(loader))  # It shares its position with the original.
        base.__dict__.update(vars(loader))
        theirs._drop_last |= bool(loader.group)  # A group repeats no sample, so none is cut off.
    else:
        ours = {"seed": loader.seed, "snapshot_every_n_steps": loader.snapshot_every_n_steps}
        base = _like(DataLoader, theirs.base_dataloader, group=False, **ours)
    prepared = object.__new__(_OurShard if issubclass(type(theirs), _Shard) else _OurDispatcher)
    vars(prepared).update(vars(theirs), base_dataloader=base, iteration=base.epoch)
    return prepared


def _like(kind: Any, loader: Any, **changes: Any) -> Any:
    options = {name: getattr(loader, name) for name in _OPTIONS}
    if loader.batch_size is None and loader.batch_sampler is not None:
        options["batch_sampler"] = loader.batch_sampler
    else:
        options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        if not isinstance(loader.dataset, _data.IterableDataset):
            options["sampler"] = loader.sampler
    return kind(loader.dataset, **options | changes)


class _Prepared:
    """Makes the state that of the last batch that was yielded, although accelerate reads ahead.

    What it adds to the state is in `epochs.notes`: whether the loop was at its last batch, and the
    generator states from before the reading ahead, which a restore needs in order to repeat it.
    """

    base_dataloader: Any
    end_of_dataloader: bool
    iteration: int
    _is_accelerate_prepared = True
    batches_per_step = 1

    @property
    def dataset(self) -> Any:
        """accelerate's `skip_first_batches` reads this to build a loader that is not saved."""
        if sys._getframe(1).f_code.co_name == "skip_first_batches":
            if self.base_dataloader._epochs.restored:
                raise TypeError(
                    "load_state has put this DataLoader at the saved batch already. Loop over the "
                    "loader itself, without skip_first_batches"
                )
            raise TypeError(
                "accelerate.skip_first_batches makes a loader whose position is not saved. Call "
                "the method accelerator.skip_first_batches instead"
            )
        return self.base_dataloader.dataset

    def state_dict(self) -> Any:
        return self.base_dataloader.state_dict()

    def load_state_dict(self, state: Any, **options: Any) -> None:
        self.base_dataloader.load_state_dict(state, **options)

    def set_epoch(self, epoch: int) -> None:
        self.base_dataloader._epochs.loops.undo_peek()
        self.base_dataloader._epochs.is_epoch_unset = False
        super().set_epoch(epoch)  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        base, epochs = self.base_dataloader, self.base_dataloader._epochs
        loop = iter(base)
        loop.enter()
        notes = epochs.notes = dict(epochs.notes)
        if epochs.is_epoch_unset:
            self.iteration = base.epoch
        if epochs.restored and notes.pop("at_last_batch", False) and self.iteration < base.epoch:
            self.iteration += 1
            return
        epochs.held = None
        if base._seeded:
            self.iteration = base.epoch - epochs.lag
        resumes = bool(epochs.restored and base.position and self.iteration <= base.epoch)
        if not resumes:
            notes.clear()
        reads = _Reads(loop, self.batches_per_step, notes.get("draws", {}))
        vars(base)["__iter__"] = lambda: reads  # accelerate calls this method by its name.
        try:
            for count, batch in enumerate(self.their_loop(resumes), 1):
                epochs.loops.count = count  # What accelerate has read ahead does not count.
                if count == 1 and epochs.loops.before:
                    epochs.watch_peek(epochs.loops.before)
                epochs.held = None if self.end_of_dataloader else reads.snapshot
                news = {"draws": reads.drawn(), "at_last_batch": self.end_of_dataloader}
                epochs.notes = epochs.notes | news
                yield batch
            epochs.notes = {}
            epochs.loops.forget_peek()
        finally:
            vars(base).pop("__iter__", None)

    def _rest_of_epoch(self) -> Iterator[Any]:
        if self.base_dataloader._epochs.held:
            self.load_state_dict(self.state_dict())
        return iter(self)

    def their_loop(self, resumes: bool) -> Iterator[Any]:
        raise NotImplementedError


class _OurShard(_Prepared, _Shard):  # type: ignore[misc]
    rng_types: Any

    def _update_state_dict(self) -> None:
        """The state is taken when it is asked for."""

    def their_loop(self, resumes: bool) -> Iterator[Any]:
        rng_types = self.rng_types
        self.rng_types = None if resumes else rng_types  # They were synchronized before the save.
        try:
            yield from _Shard.__iter__(self)
        finally:
            self.rng_types = rng_types


class _OurDispatcher(_Prepared, _Dispatcher):  # type: ignore[misc]
    slice_fn: Any

    def _update_state_dict(self) -> None:
        """The state is taken when it is asked for."""

    @property
    def batches_per_step(self) -> int:  # type: ignore[override]
        return 1 if self.split_batches or self.submesh_tp else int(self.state.num_processes)

    def their_loop(self, resumes: bool) -> Iterator[Any]:
        """Keep the epoch's first rows in the state: accelerate fills the last batch with them."""
        epochs, cut = self.base_dataloader._epochs, self.slice_fn

        def first_rows(*args: Any, **options: Any) -> Any:
            self.slice_fn = cut
            if "first_rows" not in epochs.notes:
                rows = cut(*args, **options)
                epochs.notes["first_rows"] = dict(rows) if isinstance(rows, Mapping) else rows
            return _loaders.send_to_device(epochs.notes["first_rows"], self.state.device)

        self.slice_fn = cut if self._drop_last else first_rows
        try:
            for batch in _Dispatcher.__iter__(self):
                if self.state.process_index:  # Only rank 0 reads, so the others keep count here.
                    if epochs.restored:
                        epochs.start_loop(rest_of_epoch=True)
                    epochs.order.set_epoch(self.iteration + self.end_of_dataloader)
                yield batch
        finally:
            self.slice_fn = cut


class _Reads(Iterator[Any]):
    """accelerate's iterator over our loader. It takes a snapshot before each step's reads."""

    def __init__(self, loop: Any, per_step: int, saved_draws: dict[str, Any]) -> None:
        self.batches, self.epochs = loop, loop.loader._epochs
        self.per_step, self.saved_draws, self.count = per_step, saved_draws, 0
        self.parts = getattr(self.epochs.order, "parts", None)
        self.snapshot: Any = None
        self.before: dict[str, Any] = {}

    def __next__(self) -> Any:
        self.epochs.held = self.snapshot
        if self.count % self.per_step == 0 and self.count:
            self.epochs.held = None
            self.snapshot = self.epochs.held = self.epochs._snapshot()
            self.before = self.parts.read_globals() if self.parts else {}
        self.count += 1
        if self.count > self.per_step or not (self.saved_draws and self.parts):
            return next(self.batches)
        # Before the save this batch was read already, so what it draws has been drawn.
        now = self.parts.read_globals()
        self.parts.write(self.saved_draws)
        try:
            return next(self.batches)
        finally:
            self.saved_draws = self.parts.read_globals()
            self.parts.write(now)

    def drawn(self) -> dict[str, Any]:
        """Return the earlier states of the global generators that reading ahead drew from."""
        now = self.parts.read_globals() if self.parts else {}
        return {name: state for name, state in self.before.items() if state != now[name]}


def _files(folder: Any, loaders: list[Any], rank: int) -> Iterator[tuple[Any, Path, Path]]:
    """Yield each loader of ours with the file of this rank's state and that of rank 0's."""
    for number, loader in enumerate(loaders):
        if issubclass(type(loader), _Prepared):
            own, first = (Path(folder, f"iterstate_loader_{number}_{r}.json") for r in (rank, 0))
            yield loader, own, first


def _ranks(loader: Any) -> int | None:
    return int(loader.batches_per_step) if type(loader) is _OurDispatcher else None


def _save(original: Any, folder: Any, *args: Any, **options: Any) -> Any:
    """Write our files first, so that a save that was cut short is not whole without them."""
    for loader, own, first in _files(folder, args[3], args[4]):
        if own == first or type(loader) is _OurShard:
            own.write_text(
                json.dumps({"dispatched_to": _ranks(loader), "state": loader.state_dict()})
            )
    return original(folder, *args, **options)


def _load(original: Any, folder: Any, *args: Any, allow: Iterable[str] = (), **options: Any) -> Any:
    """`load_state` passes its other keyword arguments on to here, and `allow` with them."""
    for loader, own, first in _files(folder, args[3], args[4]):
        path = own if own.exists() and type(loader) is _OurShard else first
        if not path.exists():
            text = f"{quoted(path)} is missing, so that DataLoader"
            if "data" not in allow:
                advice = 'To accept that, call load_state(..., allow={"data"})'
                raise MismatchError(f"{text} would start afresh. {advice}")
            warn(f"{text} starts afresh")
            continue
        saved = json.loads(path.read_text())
        if saved["dispatched_to"] != _ranks(loader):
            raise MismatchError(
                f"{quoted(path)} was saved with another world size, dispatch_batches or "
                "split_batches. Resume with the saved ones"
            )
        loader.load_state_dict(saved["state"], allow=allow)
    return original(folder, *args, **options)


def _skip(original: Any, loader: Any, num_batches: int = 0) -> Any:
    """A restored loader stands at the right batch already."""
    if issubclass(type(loader), _Prepared):
        loader.base_dataloader._epochs.loops.undo_peek()
        if loader.base_dataloader._epochs.restored or not num_batches:
            return loader
        return _Skipping(loader, num_batches)
    return original(loader, num_batches=num_batches)


class _Skipping:
    """Reads a prepared loader past its first batches, so that its own position is what is saved."""

    def __init__(self, loader: Any, count: int) -> None:
        self.loader, self.count = loader, count

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return max(len(self.loader) - self.count, 0)

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.loader, self.count, None)
