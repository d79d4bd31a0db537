"""The two orders of a loader: torch's, from a sampler or a stream, and that of `seed=` or `group=`.

They have the same methods. `begin` starts a pass, and `resume_later` makes one at a saved place,
which it reaches in `catch_up`. A pass yields `tasks` ahead of the loop, and `advance` counts one as
delivered.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import xxhash

from .... import args
from ....api import constructors
from ....api.loader import Loader
from ....engine import Change, Node, Plan, Recipe, RestoreRules, SavedStage, Stage, draws
from ....engine.blocks import Block
from ....errors import DataError, need, warn
from ....sources.memory.sample import check_sample, sample_of
from ....stages.shard import Shard
from .cursor import Cursor, Failure, Source
from .owned import Owned
from .readers import Stream

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")

# Watching the generators takes time, and these draw all their indices with the first.
_DRAW_AT_FIRST = _data.DistributedSampler, _data.SequentialSampler, _data.WeightedRandomSampler


class SampledOrder:
    """Makes the calls on a sampler, or on a stream that has no workers, when torch would."""

    def __init__(self, loader: Any) -> None:
        self.sampler, every = loader._index_sampler, loader.snapshot_every_n_steps
        self.is_stream = isinstance(loader.dataset, _data.IterableDataset)
        self.is_plain_batches = type(self.sampler) is _data.BatchSampler and not self.is_stream
        if self.is_stream and not loader.num_workers:
            self.source: Source = Stream(loader).look(generator=loader.generator)
        elif self.is_stream:  # The tasks are endless. The workers start from this data set.
            owned = Owned(loader.dataset, generator=loader.generator)
            self.source = Source(repeat(True), owned, every)
            self.source.draws_at_first = True
        else:
            owned = Owned(self.sampler, loader.dataset, generator=loader.generator)
            self.source = Source(self.sampler, owned, every)
        self.owned, base = self.source.owned, loader.generator or torch.default_generator
        self.owned.used |= {name for name, one in self.owned.generators.items() if one is base}
        self.look_at_sampler()

    def look_at_sampler(self) -> None:
        source, batches = self.source, self.sampler
        if self.is_plain_batches:  # This gives access to the state methods of the inner sampler.
            source.iterable, source.size = batches.sampler, batches.batch_size
            source.drop_last = batches.drop_last
        is_random = type(inner := source.iterable) is _data.RandomSampler
        is_one_draw = is_random and not (
            inner.generator and (inner.replacement or inner._num_samples)
        )
        source.draws_at_first |= is_one_draw or type(inner) in _DRAW_AT_FIRST

    def begin(self, loader: Any, base_seed: int | None) -> tuple["SampledPass", int]:
        """Start a pass. Return it and its base seed, which is drawn unless one is given."""
        self.look_at_sampler()
        self.owned.find()
        # With new workers, torch calls iter() on the sampler a second time.
        calls = 0 if self.is_plain_batches else 1 + bool(loader.num_workers and base_seed is None)
        cursor = Cursor(self.source, self.state_between_passes(), calls)
        if calls and not self.is_stream:
            cursor.draw()
        if base_seed is None:
            base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        while cursor.steps < calls:
            cursor.draw()
        return SampledPass(self, cursor), base_seed

    def resume_later(self, state: Any) -> "SampledPass":
        self.owned.set_epochs(state["start"]["epochs"])
        return SampledPass(self, None, state)

    def state_between_passes(self) -> Any:
        return self.source.state_between_passes()

    def load_between_passes(self, state: Any) -> None:
        self.source.load_between_passes(state)

    def go_to(self, epoch: int, after: Any = None) -> None:
        """This order does not follow from a number."""


class SampledPass:
    """The tasks of one pass. A restored one keeps its `saved` state until they are needed."""

    def __init__(self, order: SampledOrder, cursor: Any, saved: Any = None) -> None:
        self.order, self.cursor, self.saved = order, cursor, saved

    def catch_up(self, **changes: Any) -> None:
        if not self.cursor or self.cursor.is_broken:
            self.cursor, self.saved = self.order.source.resume(self.state() | changes), None

    def tasks(self, memory: Any, epoch: int) -> Iterator[Any]:
        key = memory.fixed_seeds and draws.make_key("DataLoader", *memory.fixed_seeds, epoch)
        cursor, text = self.cursor, f"{memory.base_seed} {memory.seed_age}".encode()
        number = cursor.delivered
        while number - cursor.delivered < len(cursor.pending) or not cursor.has_ended:
            if number - cursor.delivered == len(cursor.pending):
                cursor.draw()
                continue
            batch, digest = cursor.pending[number - cursor.delivered]
            number, is_ready = number + 1, self.order.is_stream or type(batch) is Failure
            seed = key or xxhash.xxh3_64_intdigest(text, digest) >> 1  # It fits in an int64.
            yield batch if is_ready else (batch, seed, digest)

    def advance(self) -> None:
        self.cursor.deliver()

    def is_at_end(self) -> bool:
        """Say whether the last batch is delivered. A sampler is asked only at its `len()`."""
        cursor, length = self.cursor, None
        if self.order.is_stream or cursor.pending:
            return False
        with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
            length = len(self.order.sampler)
        if not cursor.has_ended and cursor.delivered == length:
            cursor.draw()
        return bool(cursor.has_ended and not cursor.pending)

    def state(self) -> Any:
        return self.saved or self.cursor.state()


class SeededOrder:
    """A pipeline of indices, which follows from the seed and a number.

    Its state is that of a Loader, and `next_pass` stands between two passes.
    """

    is_stream = False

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

    def __reduce__(self) -> Any:
        return SeededOrder, self.arguments

    def begin(self, loader: Any, base_seed: int | None) -> tuple["SeededPass", int]:
        if len(self.dataset) != self.length:
            raise DataError(
                f"the data set had {self.length} samples and now has {len(self.dataset)}. Make a "
                "new DataLoader and call set_epoch on it, or leave out seed= and group="
            )
        self.go_to(number := self.next_pass.epoch)
        seed = int(draws.words(draws.make_key("workers", self.seed), [number])[0]) >> 2
        return SeededPass(
            self, number, self.state_between_passes()
        ), seed if base_seed is None else base_seed

    def resume_later(self, state: Any) -> "SeededPass":
        self.load_between_passes(state[1])
        return SeededPass(self, *state)

    def state_between_passes(self) -> Any:
        return self.next_pass._snapshot()

    def load_between_passes(self, state: Any) -> None:
        self.next_pass._rewind(state)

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

    def catch_up(self, **changes: Any) -> None:
        """The pipeline seeks when it is read."""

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

    def advance(self) -> None:
        self.at = self.pending.popleft()

    def is_at_end(self) -> bool:
        return bool(self.at[0].epoch != self.number)

    def state(self) -> Any:
        return self.number, self.at


class SeededSampler:
    """What `loader.sampler` is for this order. Trainers go by its subclasses' other bases."""

    passes: Any = None  # The loader's Passes.

    def __init__(self, order: SeededOrder) -> None:
        self.order, self.data_source, self.dataset = order, order.dataset, order.dataset
        self.replacement, self._num_samples = False, None

    def __iter__(self) -> Iterator[int]:
        return self.order.indices.iterate(self.order.next_pass.epoch)

    def __len__(self) -> int:
        return len(self.order.indices)

    def set_epoch(self, epoch: int) -> None:
        if passes := self.passes and self.passes():
            passes.follow_script(args.whole("epoch", epoch))
        else:
            self.order.go_to(epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"passes": None}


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
