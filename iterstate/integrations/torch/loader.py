"""A DataLoader that resumes exactly."""

import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

from ... import args
from ...api import constructors
from ...api.loader import Loader
from ...api.pipeline import Pipeline
from ...engine import Change, Node, Plan, Recipe, RestoreRules, SavedStage, Stage, draws, state
from ...engine.blocks import Block
from ...errors import DataError, need, warn
from ...sources.inspection import warn_of_generators
from ...sources.sample import check_sample, sample_of
from ...stages.shard import Shard
from ...store import trees
from .fetch import Fetch
from .unsharded import check_unsharded

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")


class DataLoader(Loader[Any]):
    """A replacement for torch's DataLoader that resumes exactly, random transforms included.

    Each `for` loop starts a new epoch, except the first after a restore, which finishes the saved
    one. The global generators of `random`, NumPy and torch are seeded for each sample from `seed`,
    the epoch and the sample's index, and are then put back as they were.

    Args:
        dataset: A map-style data set: anything with `__len__` and `__getitem__`.
        batch_size: The number of samples in one rank's batch, or None for single samples.
        shuffle: Whether each epoch has a new random order.
        num_workers: The number of processes that load and collate. It does not change the batches.
        collate_fn: The function that turns a list of samples into a batch. By default, torch's.
        drop_last: Whether to leave out the last batch of an epoch if it is not full.
        pin_memory: Whether to copy batches to pinned memory, if there is an accelerator.
        seed: The seed of the order and of the random transforms.
        group: A `Group` whose ranks divide the data among them. In a job of several ranks, pass
            False to say that the data is not to be divided.
        **others: torch's other arguments. `persistent_workers=True` sends the data set to the
            workers only once. `prefetch_factor` and `in_order` have no effect.

    Raises:
        TypeError: If `dataset` is a stream, or an argument is unknown.
        ValueError: If an argument such as `sampler` or `generator` cannot be honoured. Iterating
            raises it if a trainer runs on several ranks and `group` was left out.
        DataError: While iterating, if the data set's length has changed.

    Example:
        >>> from iterstate.integrations.torch import DataLoader
        >>> loader = DataLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = DataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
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
        default = _data.default_collate if batch_size else _data.default_convert
        self.collate_fn = collate_fn or default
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
        indices = constructors.range(len(dataset))
        indices = indices.shuffle(seed=seed) if shuffle else indices
        indices = indices.apply(_BatchShard, rank, world_size, bool(drop_last or uneven))
        batches = indices.batch(size, drop_remainder=drop_last, collate=list)
        self._indices = batches.apply(_WithEpochKey, seed, dataset)
        self._fetch = Fetch(dataset, args.function("collate_fn", self.collate_fn), bool(batch_size))
        self._persistent, self._pins = others.get("persistent_workers"), pin_memory and _can_pin()
        super().__init__(self._batches())
        self._restored, self._size = False, len(dataset)

    def _batches(self) -> Pipeline[Any]:
        batches = self._indices.map(self._fetch, workers=self.num_workers, executor="process")
        ahead = 2 if self.num_workers else 0
        return batches.to_device(_pin).prefetch(ahead) if self._pins else batches

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, where Lightning and many DDP scripts look for that method."""
        return types.SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is already in that epoch.

        Args:
            epoch: The number of the epoch, from 0. It decides the order and the random transforms.

        Example:
            >>> from iterstate.integrations.torch import DataLoader
            >>> loader = DataLoader(range(6), batch_size=2, shuffle=True)
            >>> loader.set_epoch(3)
            >>> loader.epoch, loader.position
            (3, 0)
        """
        if not self._persistent:  # The function of a new map is sent anew, with the data set in it.
            self._iterator._recipe = self._batches()._recipe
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
    if isinstance(dataset, _data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError("DataLoader takes map-style data. For a stream, use its.from_iterable")
    for name, value in others.items():
        if name not in _HARMLESS and name not in _INSTEAD:
            raise TypeError(f"DataLoader has no argument {name!r}")
        if name in _INSTEAD and value is not None and not (type(value) in (int, str) and not value):
            raise ValueError(f"DataLoader cannot honour {name}=. {_INSTEAD[name]}")


def _can_pin() -> bool:
    kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else ""
    if kind == "mps":
        warn("pin_memory=True has no effect: torch cannot pin memory for MPS")
    return kind not in ("", "mps")


def _pin(batch: Any) -> Any:
    return trees.map_leaves(lambda x: x.pin_memory() if hasattr(x, "pin_memory") else x, batch)


class _BatchShard(Shard):
    """A shard whose `drop_remainder` follows from the batch size, and so may change with it."""

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        return change.name == "drop_remainder" or super().accept_change(change, rules)


class _WithEpochKey(Stage):
    """Gives each list of indices the epoch's random key, which is the same on all ranks."""

    @classmethod
    def plan(cls, upstream: Recipe, seed: int, dataset: Any) -> Plan:
        settings = {"seed": args.whole("seed", seed, None)}
        data = {"_length": len(dataset), "_sample": sample_of(dataset)}
        plan = Plan("epoch", settings, data=data, arguments=(), length=upstream.length)
        return plan._replace(allows_resizing=True, allows_resharding=True)

    def __init__(self, upstream: Node) -> None:
        self.upstream, seed = upstream, self.node.recipe.settings["seed"]
        self.key = draws.make_key("DataLoader", seed, self.node.context.passes[0])

    def read(self, n: int) -> Block:
        return [(self.key, indices) for indices in self.upstream.read(n)]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        recipe = self.node.recipe
        self.upstream.load(saved.inputs[0], rules)
        if saved.data.get("_length") == recipe.data["_length"]:  # Else the range has reported it.
            check_sample(recipe, saved, rules)
