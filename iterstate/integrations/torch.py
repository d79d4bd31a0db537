"""torch.distributed's ranks, and a DataLoader that resumes exactly."""

import dataclasses
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

from .. import args
from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..engine import draws, state
from ..engine.recipe import Node
from ..engine.restore import Rules, Saved
from ..engine.stage import Block, Unary
from ..errors import DataError, need, warn
from ..sources import range as range_source
from ..sources.held_generators import warn_of_generators
from ..sources.sample import check_sample, sample_of
from ..store import trees
from ._fetch import Fetch
from ._unsharded import check_unsharded

torch = need("torch", "torch")

__all__ = ["DataLoader", "Group"]


class Group:
    """The ranks of a process group, by default the whole job's. All of them must make it at once.

    Without torch.distributed it is a group of one.
    """

    def __init__(self, process_group: Any = None) -> None:
        dist = torch.distributed
        self.rank, self.world_size, self._group = 0, 1, process_group
        if dist.is_available() and dist.is_initialized():
            self.rank, self.world_size = (
                dist.get_rank(process_group),
                dist.get_world_size(process_group),
            )
            if (
                process_group is None
                and "gloo" not in dist.get_backend()
                and dist.is_gloo_available()
            ):
                # Saver.loop gathers at every step. Over NCCL, that would wait for the GPU.
                self._group = dist.new_group(backend="gloo")
        elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError("call torch.distributed.init_process_group() before making a Group")

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value, self._group)
        return values


class DataLoader(Loader[Any]):
    """torch's loader for map-style data, with state, sharding and exact augmentation.

    Each `for` loop starts a new epoch, except the first after a restore, which goes on. The global
    generators are seeded for each sample from `seed`, the epoch and the sample's index.

    `group` shards the data among its ranks. In a job of several ranks, pass `group=False` to say
    that the data is not to be sharded.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        pin_memory: bool = False,
        *,
        seed: int = 0,
        group: state.Group | Literal[False] | None = None,
        **others: Any,
    ) -> None:
        _check(dataset, others)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.num_workers = args.whole("num_workers", num_workers)
        size = args.whole_or_none("batch_size", batch_size, 1) or 1
        data = torch.utils.data
        self.collate_fn = collate_fn or (
            data.default_collate if batch_size else data.default_convert
        )
        advice = "Draw from the global generators of random, NumPy or torch, which are seeded"
        warn_of_generators(dataset, advice)
        warn_of_generators(collate_fn, advice, "collate_fn")
        self._may_be_unsharded = group is None
        rank, world_size = (group.rank, group.world_size) if group else (0, 1)
        left = len(dataset) % (size * world_size)
        if uneven := (0 < left < world_size and not drop_last):
            warn(
                f"each epoch leaves out {left} of {len(dataset)} samples, as the last batch is too "
                f"small to give one to each of {world_size} ranks. drop_last=True accepts that"
            )
        indices: Pipeline[Any] = Pipeline(range_source.plan(len(dataset), None, 1))
        indices = indices.shuffle(seed=seed) if shuffle else indices
        indices = indices.shard(rank, world_size, drop_remainder=bool(drop_last or uneven))
        indices._node.resizable = ("drop_remainder",)  # It follows from the batch size.
        node = indices.batch(size, drop_remainder=drop_last, collate=list)._node
        node = Node(
            "epoch",
            _WithEpoch,
            (node,),
            {"seed": args.whole("seed", seed, None)},
            data={"_length": len(dataset), "_sample": sample_of(dataset)},
            length=node.length,
        )
        node.passive = node.reshards = True
        fetch = Fetch(dataset, args.function("collate_fn", self.collate_fn), bool(batch_size))
        batches = Pipeline[Any](node).map(fetch, workers=num_workers, executor="process")
        self._map, self._persistent = batches._node, bool(others.get("persistent_workers"))
        if pin_memory and _can_pin():
            batches = batches.to_device(_pin).prefetch(2 if num_workers else 0)
        super().__init__(batches)
        self._restored, self._size = False, len(dataset)

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, where Lightning and many DDP scripts look for that method."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        if not self._persistent:  # A new job is sent to the workers anew, with the data set in it.
            self._map.payload = dataclasses.replace(self._map.payload)
        super().set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that nothing happens before the first batch is asked for.
        if len(self.dataset) != self._size:
            text = f"the data set had {self._size} samples and now has {len(self.dataset)}"
            raise DataError(f"{text}. Make a new DataLoader")
        if self.position and not self._restored:
            self.set_epoch(self.epoch + 1)
        self._restored = False
        yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Iterator[Any]:
        if self._may_be_unsharded:  # Not in __init__: the process group may start after that.
            check_unsharded()
            self._may_be_unsharded = False
        return super()._rest_of_epoch()

    def _prepare(self, states: list[Any], options: state.RestoreOptions) -> Callable[[], None]:
        load = super()._prepare(states, options)

        def commit() -> None:
            self._restored = True
            load()

        return commit


_HARMLESS = {"prefetch_factor", "persistent_workers", "in_order"}
_INSTEAD = {
    "sampler": "Use shuffle= and group=, or build a pipeline on its.from_sequence",
    "batch_sampler": "Build a pipeline on its.from_sequence, with bucket() for similar lengths",
    "generator": "Use seed=",
    "worker_init_fn": "Workers hold no state, and the generators are seeded for each sample",
    "multiprocessing_context": "Workers are always fresh processes",
    "timeout": "It waits for its workers without limit",
    "pin_memory_device": "Memory is pinned for the current accelerator",
}


def _check(dataset: Any, others: dict[str, Any]) -> None:
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError("DataLoader takes map-style data. For a stream, use its.from_iterable")
    for name, value in others.items():
        if name not in _HARMLESS and name not in _INSTEAD:
            raise TypeError(f"DataLoader has no argument {name!r}")
        if name in _INSTEAD and value is not None and not (type(value) in (int, str) and not value):
            raise ValueError(f"DataLoader cannot honour {name}=. {_INSTEAD[name]}")


def _can_pin() -> bool:
    if not torch.accelerator.is_available():
        return False
    if torch.accelerator.current_accelerator().type == "mps":
        warn("pin_memory=True has no effect: torch cannot pin memory for MPS")
        return False
    return True


def _pin(batch: Any) -> Any:
    return trees.map_leaves(lambda x: x.pin_memory() if hasattr(x, "pin_memory") else x, batch)


class _WithEpoch(Unary):
    """Gives each list of indices the epoch's key, which is the same on all ranks."""

    def produce(self, n: int) -> Block:
        key = draws.make_key("DataLoader", self.node.settings["seed"], self.context.time[0])
        return [(key, indices) for indices in self.upstream.read(n)]

    def resume(self, saved: Saved, rules: Rules) -> None:
        super().resume(saved, rules)
        if saved.data.get("_length") == self.node.data["_length"]:
            check_sample(self.node, saved, rules)
