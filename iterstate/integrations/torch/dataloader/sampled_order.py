"""torch's order: that of a sampler, or of a stream."""

import contextlib
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import xxhash

from ....engine import draws
from ....errors import need
from .cursor import Cursor, Failure, Source
from .owned import Owned
from .readers import Stream

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")

# Watching the generators takes time, and these draw all their indices with the first.
_DRAW_AT_FIRST = _data.DistributedSampler, _data.SequentialSampler, _data.WeightedRandomSampler


class _Indices(Source):
    def finish(self, items: Any) -> tuple[Any, str]:
        return (batch := list(items) if hasattr(items, "__next__") else items), _text(batch)


class SampledOrder:
    """Makes the calls on a sampler, or on a stream that has no workers, when torch would."""

    def __init__(self, loader: Any) -> None:
        self.sampler, every = loader._index_sampler, loader.snapshot_every_n_steps
        self.is_stream = isinstance(loader.dataset, _data.IterableDataset)
        self.is_plain_batches = type(self.sampler) is _data.BatchSampler and not self.is_stream
        self.source: Source
        if self.is_stream and not loader.num_workers:
            self.source = Stream(loader).look(generator=loader.generator)
        elif self.is_stream:  # The tasks are endless. The workers start from this data set.
            owned = Owned(loader.dataset, generator=loader.generator)
            self.source = _Indices(repeat(True), owned, every)
            self.source.draws_at_first = True
        else:
            owned = Owned(self.sampler, loader.dataset, generator=loader.generator)
            self.source = _Indices(self.sampler, owned, every)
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
        cursor = Cursor(self.source, self.at_rest(), calls)
        if calls and not self.is_stream:
            cursor.draw()
        if base_seed is None:
            base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        while cursor.steps < calls:
            cursor.draw()
        return SampledPass(self, cursor), base_seed

    def parked(self, state: Any) -> "SampledPass":
        self.owned.set_epochs(state["start"]["epochs"])
        return SampledPass(self, None, state)

    def at_rest(self) -> Any:
        return self.source.at_rest()

    def rest(self, state: Any) -> None:
        self.source.rest(state)

    def go_to(self, epoch: int, after: Any = None) -> None:
        """This order does not follow from a number."""


class SampledPass:
    """The tasks of one pass. It is `parked` at a saved state until they are needed."""

    def __init__(self, order: SampledOrder, cursor: Any, parked: Any = None) -> None:
        self.order, self.cursor, self.parked = order, cursor, parked

    def wake(self, **changes: Any) -> None:
        if not self.cursor or self.cursor.is_broken:
            self.cursor, self.parked = self.order.source.resume(self.state() | changes), None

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
        return self.parked or self.cursor.state()


def _text(index: Any) -> str:
    """Describe indices in a way that is the same in every process."""
    if isinstance(index, list | tuple | range):
        return ",".join([f"{part}" if type(part) is int else _text(part) for part in index])
    if hasattr(index, "tolist"):
        return _text(index.tolist())
    return ascii(index) if isinstance(index, int | float | str | bytes | slice) else ""
