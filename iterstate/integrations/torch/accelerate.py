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

_data, _loaders = need("torch.utils.data", "torch"), need("accelerate.data_loader", "transformers")
_Shard: Any = _loaders.DataLoaderShard
_Dispatcher: Any = _loaders.DataLoaderDispatcher
_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


@functools.cache
def install(our_class: type) -> None:
    """Wrap accelerate's functions, once. `our_class` is the DataLoader."""
    module = need("accelerate.accelerator", "transformers")
    module.prepare_data_loader = functools.partial(_prepare, our_class, module.prepare_data_loader)
    module.save_accelerator_state = functools.partial(_save, module.save_accelerator_state)
    module.load_accelerator_state = functools.partial(_load, module.load_accelerator_state)
    module.skip_first_batches = functools.partial(_skip, module.skip_first_batches)


def _prepare(our_class: Any, original: Any, loader: Any, *args: Any, **options: Any) -> Any:
    is_ours = isinstance(loader, our_class)
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    is_replaced = getattr(torchdata, "StatefulDataLoader", None) is our_class
    if not is_ours and not (is_replaced and options.get("use_stateful_dataloader")):
        return original(loader, *args, **options)
    options["use_stateful_dataloader"] = False
    is_seeded, group = is_ours and loader._passes.is_seeded, getattr(loader, "group", None)
    # On one rank the loader itself does the same, and can load the states of format 2.
    is_plain = is_ours and loader._own_order and not options.get("use_seedable_sampler")
    keeps_order = (is_seeded or is_plain) and (group is not None or options["num_processes"] == 1)
    if keeps_order or group is False:
        options |= {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
        options |= {"dispatch_batches": False, "split_batches": False}
    template = loader
    if is_seeded:  # This order also follows from the seed, and accelerate can divide it.
        shuffle = isinstance(loader.sampler, _data.RandomSampler)
        sampler = _data.DistributedSampler(loader.dataset, 1, 0, shuffle, loader.seed or 0)
        template = _like(_data.DataLoader, loader, sampler=sampler)
    theirs = original(template, *args, **options)
    if not issubclass(type(theirs), _Shard | _Dispatcher):
        raise TypeError("accelerate cannot prepare this DataLoader for XLA. Use group= instead")
    if keeps_order:
        base = loader
        theirs._drop_last |= bool(group)  # A group repeats no sample, so none is cut off.
    else:
        ours = {k: getattr(loader, k) for k in ("seed", "snapshot_every_n_steps") if is_ours}
        base = _like(our_class, theirs.base_dataloader, group=False, **ours)
    prepared = object.__new__(_OurShard if issubclass(type(theirs), _Shard) else _OurDispatcher)
    vars(prepared).update(vars(theirs), base_dataloader=base, iteration=base._passes.epoch)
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

    `passes.notes` has accelerate's count of epochs, and whether the loop was at its last batch.
    """

    base_dataloader: Any
    end_of_dataloader: bool
    iteration: int
    changes_for_loop: Any  # Gives the attributes that are replaced while the loop runs.
    _is_accelerate_prepared = True
    dispatched_to: int | None = None  # How many batches rank 0 reads for a step, if it reads all.
    told_after: int | None = None  # The loader's count of moves when the script last set the epoch.

    @property
    def dataset(self) -> Any:
        """accelerate's `skip_first_batches` reads this to build a loader that is not saved."""
        if sys._getframe(1).f_code.co_name == "skip_first_batches":
            raise TypeError(
                "accelerate.skip_first_batches makes a loader whose position is not saved. Loop "
                "without skip_first_batches, or call the method accelerator.skip_first_batches"
            )
        return self.base_dataloader.dataset

    def _update_state_dict(self) -> None:
        """The state is taken when it is asked for."""

    def state_dict(self) -> Any:
        return self.base_dataloader.state_dict()

    def load_state_dict(self, state: Any, **options: Any) -> None:
        """A state from the last batch is in the next epoch, as accelerate has seen the end."""
        self.base_dataloader.load_state_dict(state, **options)
        if (passes := self.base_dataloader._passes).notes.get("at_last_batch"):
            passes.leave(is_finished=True)

    def set_epoch(self, epoch: int) -> None:
        passes = self.base_dataloader._passes
        passes.undo_peek()
        self.told_after = passes.moves
        super().set_epoch(epoch)  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        base, passes = self.base_dataloader, self.base_dataloader._passes
        passes.undo_peek()
        notes, is_told = passes.notes if passes.is_resuming else {}, self.told_after == passes.moves
        saved, self.told_after = notes.get("iteration", passes.epoch), None
        if passes.is_resuming and not is_told:
            self.iteration = saved
        if notes.get("at_last_batch") and self.iteration < saved:
            self.iteration, passes.notes = saved, {"iteration": saved}
            return
        resumes = bool(passes.is_resuming and passes.current and self.iteration <= saved)
        if passes.is_seeded and not is_told and not resumes:
            self.iteration = passes.epoch + bool(passes.current and passes.current.counts)
        if passes.is_resuming and not resumes:
            passes.leave()
        reads: list[Any] = []

        def start() -> Any:
            reads.append(type(base).__iter__(base))
            reads[0].is_wrapped, passes.notes = True, notes if resumes else {}
            return reads[0]

        vars(base)["__iter__"] = start  # accelerate calls this method by its name.
        changes = self.changes_for_loop(resumes)
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            for batch in super().__iter__():  # type: ignore[misc]
                is_last = self.end_of_dataloader
                reads[0].give(self.dispatched_to or 1)
                news = {"at_last_batch": is_last, "iteration": self.iteration + is_last}
                passes.notes = passes.notes | news
                yield batch
            reads[0].end()
            self.iteration = max(self.iteration, saved + resumes)
            passes.notes = {"iteration": self.iteration}
        finally:
            vars(self).update(before, told_after=None)
            vars(base).pop("__iter__", None)

    def _rest_of_epoch(self) -> Iterator[Any]:
        passes = self.base_dataloader._passes
        if passes.current:
            passes._rewind(passes._snapshot())
            passes.is_resuming = True
        return iter(self)


class _OurShard(_Prepared, _Shard):  # type: ignore[misc]
    def changes_for_loop(self, resumes: bool) -> dict[str, Any]:
        return {"rng_types": None} if resumes else {}  # They were synchronized before the save.


class _OurDispatcher(_Prepared, _Dispatcher):  # type: ignore[misc]
    slice_fn: Any

    @property
    def dispatched_to(self) -> int:  # type: ignore[override]
        return 1 if self.split_batches or self.submesh_tp else int(self.state.num_processes)

    def changes_for_loop(self, resumes: bool) -> dict[str, Any]:
        """Keep the epoch's first rows in the state: accelerate fills the last batch with them."""
        passes, cut = self.base_dataloader._passes, self.slice_fn

        def first_rows(*args: Any, **options: Any) -> Any:
            self.slice_fn = cut
            if "first_rows" not in passes.notes:
                rows = cut(*args, **options)
                rows = dict(rows) if isinstance(rows, Mapping) else rows
                passes.notes = passes.notes | {"first_rows": rows}
            return _loaders.send_to_device(passes.notes["first_rows"], self.state.device)

        return {} if self._drop_last else {"slice_fn": first_rows}


def _files(folder: Any, loaders: list[Any], rank: int) -> Iterator[tuple[Any, Path, Path]]:
    """Yield each loader of ours with the file of this rank's state and that of rank 0's."""
    for number, loader in enumerate(loaders):
        if issubclass(type(loader), _Prepared):
            own, first = (Path(folder, f"iterstate_loader_{number}_{r}.json") for r in (rank, 0))
            yield loader, own, first


def _save(original: Any, folder: Any, *args: Any, **options: Any) -> Any:
    """Write our files first, so that a save that was cut short is not whole without them."""
    for loader, own, first in _files(folder, args[3], args[4]):
        if own == first or type(loader) is _OurShard:
            saved = {"dispatched_to": loader.dispatched_to, "state": loader.state_dict()}
            own.write_text(json.dumps(saved))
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
        if saved["dispatched_to"] != loader.dispatched_to:
            raise MismatchError(
                f"{quoted(path)} was saved with another world size, dispatch_batches or "
                "split_batches. Resume with the saved ones"
            )
        loader.load_state_dict(saved["state"], allow=allow)
    return original(folder, *args, **options)


def _skip(original: Any, loader: Any, num_batches: int = 0) -> Any:
    """A restored loader stands at the right batch already."""
    if issubclass(type(loader), _Prepared):
        if loader.base_dataloader._passes.is_resuming or not num_batches:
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
