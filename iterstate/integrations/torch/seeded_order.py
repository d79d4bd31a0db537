"""The order of a loader without a sampler, which follows from `seed` and the epoch alone."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ... import args
from ...api import constructors
from ...api.loader import Loader
from ...engine import Change, Node, Plan, Recipe, RestoreRules, SavedStage, Stage, draws
from ...engine.blocks import Block
from ...engine.state import RestoreOptions
from ...errors import DataError, MismatchError, need, warn
from ...sources.sample import check_sample, sample_of
from ...stages.shard import Shard

_data = need("torch.utils.data", "torch")
_Random: Any = _data.RandomSampler
_Sequential: Any = _data.SequentialSampler
_Distributed: Any = _data.DistributedSampler


class SeededOrder:
    """Runs a pipeline of indices ahead of the batches that have been delivered."""

    base_seed = 0

    def __init__(
        self, dataset: Any, size: int, shuffle: bool, drop_last: bool, seed: int, group: Any
    ) -> None:
        self.arguments = dataset, size, shuffle, drop_last, seed, group
        self.dataset, self.size, self.seed = dataset, len(dataset), seed
        self.shuffles = shuffle
        self.rank: int = group.rank if group else 0
        self.world_size: int = group.world_size if group else 1
        left = self.size % (size * self.world_size)
        if uneven := (0 < left < self.world_size and not drop_last):
            warn(
                f"each epoch leaves out {left} of {self.size} samples, as the last batch is too "
                f"small to give one to each of {self.world_size} ranks. drop_last=True accepts that"
            )
        indices = constructors.range(self.size)
        indices = indices.shuffle(seed=seed) if shuffle else indices
        self.indices = indices.apply(_BatchShard, self.rank, self.world_size, drop_last or uneven)
        batches = self.indices.batch(size, drop_remainder=drop_last, collate=list)
        # Stored states have a map as their last stage.
        self.ahead = Loader(batches.apply(_WithEpochKey, seed, dataset).map(tuple))
        self.at = self.ahead._snapshot()
        self.pending: deque[Any] = deque()  # The snapshot after each task that is not delivered.

    def __reduce__(self) -> Any:
        return SeededOrder, self.arguments

    @property
    def epoch(self) -> int:
        return self.at[0].epoch

    @property
    def position(self) -> int:
        return self.at[1]

    @property
    def is_under_way(self) -> bool:
        return self.at[1] > 0

    def set_epoch(self, epoch: int) -> None:
        self.rewind(self.at)
        self.ahead.set_epoch(epoch)
        self.at = self.ahead._snapshot()

    def tell_epoch(self, epoch: int) -> None:
        """There is no sampler to tell."""

    def resume(self, finishing: bool) -> str:
        """The script's epoch reaches this order through `sampler.set_epoch`, and not here."""
        return "go on"

    def begin(self, loader: Any) -> None:
        if len(self.dataset) != self.size:
            text = f"the data set had {self.size} samples and now has {len(self.dataset)}"
            raise DataError(
                f"{text}. Make a new DataLoader and call set_epoch on it, or pass a sampler or "
                "generator=torch.Generator(), with which the length may change between epochs"
            )
        self.base_seed = (
            int(draws.words(draws.make_key("workers", self.seed), [self.epoch])[0]) >> 2
        )
        if self.pending:
            self.rewind(self.at)

    def tasks(self) -> Iterator[Any]:
        batches = iter(self.ahead)
        while True:  # Making many at once is quicker than taking turns with the data set.
            tasks = []
            for key, indices in islice(batches, 64):
                self.pending.append(self.ahead._delivered)
                tasks.append((key, indices, None))
            if not tasks:
                return
            yield from tasks

    def advance(self) -> bool:
        """Count a batch as delivered, and say whether it was the epoch's last."""
        self.at = self.pending.popleft()
        return not self.at[1]

    def finish(self, epoch: int) -> None:
        if self.epoch == epoch:
            self.set_epoch(epoch + 1)

    def snapshot(self) -> Any:
        return self.at

    def rewind(self, snapshot: Any) -> None:
        self.pending.clear()
        self.ahead._rewind(snapshot)
        self.at = snapshot

    def saved_form(self, snapshot: Any) -> Any:
        return self.ahead._saved_form(snapshot)

    def shards(self) -> Any:
        return self.ahead._shards()

    def prepare(self, states: list[Any], options: RestoreOptions) -> tuple[Any, Callable[[], None]]:
        """Check the states, and return the one that is this rank's and a function that loads it."""
        if any("split" in state for state in states):
            raise MismatchError(
                "it was saved with a sampler, a generator or an iterable data set, which a trainer "
                "may have added, and now has none. Make the loader as it was"
            )
        load = self.ahead._prepare(states, options)

        def commit() -> None:
            try:
                load()
            finally:  # The state is loaded even if a warning about it is raised as an error.
                self.pending.clear()
                self.at = self.ahead._snapshot()

        return states[self.rank if len(states) == self.world_size else 0], commit


class SeededSampler:
    """What `loader.sampler` is for this order. Trainers go by its subclasses' other bases."""

    epochs: Any = None  # The loader's Epochs.

    def __init__(self, order: SeededOrder) -> None:
        self.order, self.data_source, self.dataset = order, order.dataset, order.dataset
        self.replacement, self._num_samples = False, None

    def __iter__(self) -> Iterator[int]:
        return self.order.indices.iterate(self.order.epoch)

    def __len__(self) -> int:
        return len(self.order.indices)

    def set_epoch(self, epoch: int) -> None:
        if self.epochs:
            self.epochs.follow_script(epoch)
        else:
            self.order.set_epoch(epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"epochs": None}


class Shuffled(SeededSampler, _Random):  # type: ignore[misc]
    """A trainer replaces it with a shuffling DistributedSampler."""


class InOrder(SeededSampler, _Sequential):  # type: ignore[misc]
    """A trainer replaces it with a DistributedSampler that does not shuffle."""


class Divided(SeededSampler, _Distributed):  # type: ignore[misc]
    """The loader has a `group`, so a trainer leaves it alone."""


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
