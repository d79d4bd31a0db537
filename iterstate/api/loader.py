"""Epoch after epoch over a pipeline."""

import collections.abc
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from .. import args
from ..engine.iterator import Iterator, IteratorSnapshot
from ..engine.recipe import recipe_of
from ..engine.state import Epochs, RestoreOptions
from .pipeline import Pipeline

T = TypeVar("T", covariant=True)


class Loader(Epochs, Generic[T]):
    """A pipeline with epochs. A `for` loop goes on from where it stands to the epoch's end.

    The epoch advances as its last element is delivered, so `for epoch in range(loader.epoch, n)`
    is right after any restore.
    """

    _kind = "Loader"

    def __init__(self, pipeline: Pipeline[T]) -> None:
        self._length = recipe_of(pipeline, "pipeline").length
        self._pipeline = pipeline
        self._iterator: Iterator[T] = _EpochIterator(pipeline._recipe)
        self._delivered = self._iterator._snapshot()
        self._peeked: list[T] = []  # An element that the iterator has delivered and we have not.

    @property
    def epoch(self) -> int:
        return self._delivered[0].epoch

    @property
    def position(self) -> int:
        """How many elements of this epoch it has delivered."""
        return self._delivered[1]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless that is the current one."""
        if args.whole("epoch", epoch) != self.epoch:
            try:
                self._iterator._begin(int(epoch))
                self._delivered, self._peeked = self._iterator._snapshot(), []
            except BaseException:
                self._rewind(self._delivered)
                raise

    def __len__(self) -> int:
        return len(self._pipeline)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> collections.abc.Iterator[T]:
        return self._rest_of_epoch()

    def _rest_of_epoch(self) -> collections.abc.Iterator[T]:
        return _Epoch(self._step)

    def close(self) -> None:
        self._iterator.close()

    def __repr__(self) -> str:
        return f"<Loader at {self.position} in epoch {self.epoch} of {self._pipeline!r}>"

    def _step(self) -> tuple[list[T], bool]:
        """The next element, if this epoch has one, and whether the epoch is over after it."""
        before, iterator = self._delivered, self._iterator
        try:
            block = self._peeked or self._read()
            after, self._peeked = iterator._snapshot(), []
            if block and self._has_more(after):
                self._delivered = after
                return block, False
            self.set_epoch(self.epoch + 1)
            return block, True
        except BaseException:
            self._rewind(before)
            raise

    def _read(self) -> list[T]:
        for element in self._iterator:
            return [element]
        return []

    def _has_more(self, after: IteratorSnapshot) -> bool:
        info, position, _ = after
        if self._length is not None and not info.altered:
            return bool(position < self._length)
        try:
            self._peeked = self._read()
        except Exception:  # It belongs to the next element, and comes again when that is due.
            return True
        return bool(self._peeked)

    def _snapshot(self) -> IteratorSnapshot:
        return self._delivered

    def _rewind(self, snapshot: IteratorSnapshot) -> None:
        self._delivered, self._peeked = snapshot, []
        self._iterator._rewind(snapshot)

    def _saved_form(self, snapshot: IteratorSnapshot) -> Any:
        return self._iterator._saved_form(snapshot)

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        return self._iterator._shards()

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        load = self._iterator._prepare(states, options)

        def commit() -> None:
            try:
                load()
            finally:  # A warning may have been turned into an error.
                self._delivered, self._peeked = self._iterator._snapshot(), []

        return commit


class _EpochIterator(Iterator[T]):
    """An iterator that keeps its workers for the next epoch."""

    def _finish(self) -> None:
        self._finished = True


class _Epoch(Generic[T]):
    def __init__(self, step: Callable[[], tuple[list[T], bool]]) -> None:
        self._step, self._over = step, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._over:
            block, self._over = self._step()
            if block:
                return block[0]
        raise StopIteration
