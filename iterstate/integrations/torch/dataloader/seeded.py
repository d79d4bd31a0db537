"""Our own order, which `seed=` or `group=` selects: a pipeline of indices."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .... import args
from ....api import constructors
from ....api.loader import Loader
from ....engine import Change, Node, Plan, Recipe, RestoreRules, SavedStage, Stage, draws
from ....engine.blocks import Block
from ....errors import DataError, need, warn
from ....sources.memory.sample import check_sample, sample_of
from ....stages.shard import Shard
from .owned import Owned

_data = need("torch.utils.data", "torch")


class SeededOrder:
    """A pipeline of indices, which follows from the seed and a number.

    Its state is that of a Loader, and `next_pass` stands between two passes.
    """

    is_stream = False
    passes: Any = None  # A weak reference to the Passes that use it.

    def __init__(
        self, dataset: Any, size: Any, shuffle: bool, drop_last: bool, seed: int, group: Any
    ) -> None:
        self.arguments = dataset, size, shuffle, drop_last, seed, group
        self.dataset, self.length, self.seed = dataset, len(dataset), seed
        self.is_batched, size = size is not None, size or 1
        self.rank: int = group.rank if group else 0
        self.world_size: int = group.world_size if group else 1
        left = self.length % (size * self.world_size)
        if uneven := (0 < left < self.world_size and not drop_last):
            warn(
                f"each epoch leaves out {left} of {self.length} samples, as the last batch is too "
                f"small to give one to each of {self.world_size} ranks. drop_last=True accepts that"
            )
        indices = constructors.range(self.length)
        indices = indices.shuffle(seed=seed) if shuffle else indices
        self.indices = indices.apply(_BatchShard, self.rank, self.world_size, drop_last or uneven)
        batches = self.indices.batch(size, drop_remainder=drop_last, collate=list)
        # Stored states have a map as their last stage.
        self.pipeline = batches.apply(_WithEpochKey, seed, dataset).map(tuple)
        self.next_pass, self.owned = Loader(self.pipeline), Owned(None)
        self.state_between_passes = self.next_pass._snapshot
        self.load_between_passes = self.next_pass._rewind

    def __reduce__(self) -> Any:
        return SeededOrder, self.arguments

    def begin(self, loader: Any, base_seed: int | None) -> tuple["SeededPass", int]:
        if len(self.dataset) != self.length:
            raise DataError(
                f"the data set had {self.length} samples and now has {len(self.dataset)}. Make a "
                "new DataLoader and call set_epoch on it, or leave out seed= and group="
            )
        self.go_to(number := self.next_pass.epoch)
        if base_seed is None:
            base_seed = int(draws.words(draws.make_key("workers", self.seed), [number])[0]) >> 2
        return SeededPass(self, number, self.state_between_passes()), base_seed

    def resume_later(self, state: Any) -> "SeededPass":
        self.load_between_passes(state[1])
        return SeededPass(self, *state)

    def go_to(self, epoch: int, after: Any = None) -> None:
        """Go to the start of the order of an epoch, or of the one after a pass."""
        if after:
            self.load_between_passes(after.at)
        number = after.number + 1 if after else epoch
        self.next_pass.set_epoch(number + bool(self.next_pass.position))  # It rewinds on a change.
        self.next_pass.set_epoch(number)


class SeededPass:
    """The tasks of one pass. `at` is the Loader's snapshot after the last that was delivered."""

    def __init__(self, order: SeededOrder, number: int, at: Any) -> None:
        self.order, self.number, self.at, self.pending = order, number, at, deque[Any]()

    def caught_up(self, **changes: Any) -> "SeededPass":
        return self  # The pipeline seeks when it is read.

    def tasks(self, memory: Any, epoch: int) -> Iterator[Any]:
        self.pending.clear()
        with Loader(self.order.pipeline) as ahead:
            ahead._rewind(self.at)
            batches = iter(()) if self.is_at_end() else iter(ahead)
            while True:  # Making many at once is quicker than taking turns with the data set.
                tasks = []
                for key, indices in islice(batches, 64):
                    self.pending.append(ahead._snapshot())
                    tasks.append((indices if self.order.is_batched else indices[0], key, None))
                if not tasks:
                    return
                yield from tasks

    def deliver(self) -> None:
        self.at = self.pending.popleft()

    def is_at_end(self) -> bool:
        return bool(self.at[0].epoch != self.number)

    def state(self) -> Any:
        return self.number, self.at


class SeededSampler:
    """What `loader.sampler` is for this order. Trainers go by its subclasses' other bases."""

    def __init__(self, order: SeededOrder) -> None:
        self.order, self.data_source, self.dataset = order, order.dataset, order.dataset
        self.replacement, self._num_samples = False, None

    def __iter__(self) -> Iterator[int]:
        return self.order.indices.iterate(self.order.next_pass.epoch)

    def __len__(self) -> int:
        return len(self.order.indices)

    def set_epoch(self, epoch: int) -> None:
        if passes := self.order.passes and self.order.passes():
            passes.follow_script(args.whole("epoch", epoch))
        else:
            self.order.go_to(epoch)


class Shuffled(SeededSampler, _data.RandomSampler):  # type: ignore[misc, name-defined]
    """A trainer replaces it with a shuffling DistributedSampler."""


class InOrder(SeededSampler, _data.SequentialSampler):  # type: ignore[misc, name-defined]
    """A trainer replaces it with a DistributedSampler that does not shuffle."""


class Divided(SeededSampler, _data.DistributedSampler):  # type: ignore[misc, name-defined]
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
