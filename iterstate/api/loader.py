"""The Loader, which iterates over a pipeline for many epochs."""

import collections.abc
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .. import args
from ..engine.iterator import InlineIterator, Iterator, IteratorSnapshot
from ..engine.recipe import Recipe, recipe_of
from ..engine.resumable import LoopSource, RestoreOptions
from ..errors import Error
from ..store import frameworks, generators, trees
from .pipeline import Pipeline

T = TypeVar("T", covariant=True)
_NOTHING: Any = object()
# Looking at the global generators takes some 50 microseconds. So unless it has been seen to draw,
# a lookahead is watched only at first, and where elements are no quicker than a training step.
_FIRST_WATCHED, _WATCH_SECONDS = 16, 0.002


class Loader(LoopSource, Generic[T]):
    """Iterates over a pipeline for many epochs, each in its own order, and can be saved.

    A `for` loop runs from the present position to the end of the epoch. The epoch advances as its
    last element is delivered, so `for epoch in range(loader.epoch, n)` is right after any restore.
    `len(loader)` is the length of a whole epoch. As a context manager, it calls `close` on exit.

    Args:
        pipeline: The pipeline of one epoch.

    Raises:
        TypeError: If `pipeline` is not a Pipeline.

    Example:
        >>> import iterstate as its
        >>> loader = its.Loader(its.range(3))
        >>> next(iter(loader))
        0
        >>> resumed = its.Loader(its.range(3))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [list(resumed) for epoch in range(resumed.epoch, 2)]
        [[1, 2], [0, 1, 2]]
    """

    _kind = "Loader"
    _counted: tuple[Any, int] | None = None  # See `__len__`.
    _to_watch: float = _FIRST_WATCHED  # How many more lookaheads are watched in any case.
    _watch_at = 0.0  # The time from which the next one is.

    def __init__(self, pipeline: Pipeline[T]) -> None:
        self._iterator: Iterator[T] = _EpochIterator(recipe_of(pipeline, "pipeline"))
        self._pipeline = pipeline
        self._length: float | None = pipeline._recipe.length
        # The lookahead is an element that was read to find the epoch's end, and is not delivered.
        self._delivered, self._lookahead = self._iterator._snapshot(), _NOTHING
        self._set_bookmark()

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next element belongs to, from 0.

        Example:
            >>> import iterstate as its
            >>> loader = its.Loader(its.range(2))
            >>> [(x, loader.epoch) for x in loader]
            [(0, 0), (1, 1)]
        """
        return self._delivered[0].epoch

    @property
    def position(self) -> int:
        """How many elements of the present epoch have been delivered.

        Example:
            >>> import iterstate as its
            >>> loader = its.Loader(its.range(3))
            >>> [loader.position for _ in loader]
            [1, 2, 0]
        """
        return self._delivered[1]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is already in that epoch.

        Args:
            epoch: The number of the epoch, from 0.

        Raises:
            TypeError: If `epoch` is not an integer.
            ValueError: If `epoch` is negative.

        Example:
            >>> import iterstate as its
            >>> loader = its.Loader(its.range(3).shuffle())
            >>> loader.set_epoch(5)
            >>> loader.epoch, loader.position
            (5, 0)
        """
        if args.whole("epoch", epoch) != self.epoch:
            self._begin_epoch(int(epoch))
            self._set_bookmark()
        elif self._bookmark and self._bookmark.snapshot[0].epoch != epoch:
            self._set_bookmark()

    def _begin_epoch(self, epoch: int) -> None:
        try:
            has_lookahead = self._lookahead is not _NOTHING
            given = self._delivered if has_lookahead else self._iterator._snapshot()
            self._iterator._begin(epoch, after=given)
            self._delivered, self._lookahead = self._iterator._snapshot(), _NOTHING
        except BaseException:
            self._rewind(self._delivered)
            raise

    def stats(self) -> list[dict[str, Any]]:
        """Report what each stage has done, as `Iterator.stats` does, over all epochs.

        Returns:
            A dict for each stage, upstream first, with `stage`, `elements` and `seconds`.

        Example:
            >>> import iterstate as its
            >>> loader = its.Loader(its.range(3))
            >>> _ = list(loader), list(loader)
            >>> loader.stats()[0]["elements"]
            6
        """
        return self._stats()

    def _stats(self) -> list[dict[str, Any]]:
        return self._iterator._stats_at(self._delivered)

    def __len__(self) -> int:
        length, snapshot = len(self._pipeline), self._delivered
        if not snapshot[0].history:
            return length
        # Files changed during this epoch, so it has some of the old ones and some of the new.
        if self._counted is None or self._counted[0] is not snapshot[0]:
            with InlineIterator[T](self._pipeline._recipe) as rest:
                rest._rewind(snapshot)
                self._counted = snapshot[0], snapshot[1] + sum(iter(lambda: rest.skip(1 << 16), 0))
        return self._counted[1]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> collections.abc.Iterator[T]:
        if self._lent_to == "on_epoch_end":  # The coming epoch is the loop's, so this reads a copy.
            copy: Iterator[T] = Iterator(self._iterator._recipe, self.epoch)
            copy._rewind(self._delivered)
            return copy
        return _ReadInStep(self) if self._lent_to else self._rest_of_epoch()

    def _rest_of_epoch(self) -> collections.abc.Iterator[T]:
        """Iterate from the present position, even if a subclass's `__iter__` starts afresh."""
        return _RestOfEpoch(self)

    def close(self) -> None:
        self._iterator._close_at(self._delivered)

    def __repr__(self) -> str:
        return f"<Loader at {self.position} in epoch {self.epoch} of {self._pipeline!r}>"

    def _if_more(self, after: IteratorSnapshot) -> IteratorSnapshot | None:
        """Return the snapshot to stand at, or None if the epoch has no other element.

        If the length is unknown, that takes a look ahead. A save then finds the global generators
        past the draws of that element, so the snapshot keeps them as they were before it.
        """
        info, position, stages = after
        if self._length is not None and not info.altered:
            return after if position < self._length else None
        if self._to_watch <= 0 and time.monotonic() < self._watch_at:
            return after if self._look_ahead() else None
        self._iterator._runner.run.looks_ahead = True
        before, has_more = generators.capture(), self._look_ahead()
        if generators.drawn_since(before):
            self._to_watch = float("inf")
            after = info._replace(generators=before), position, stages
        self._to_watch, self._watch_at = self._to_watch - 1, time.monotonic() + _WATCH_SECONDS
        return after if has_more else None

    def _look_ahead(self) -> bool:
        try:
            self._lookahead = next(self._iterator, _NOTHING)
        except Exception:  # The error belongs to the next element, and is raised again in its turn.
            return True
        return self._lookahead is not _NOTHING

    def _snapshot(self) -> IteratorSnapshot:
        return self._delivered

    def _rewind(self, snapshot: IteratorSnapshot) -> None:
        self._delivered, self._lookahead = snapshot, _NOTHING
        self._iterator._rewind((snapshot[0]._replace(generators=None), *snapshot[1:]))

    def _saved_form(self, snapshot: IteratorSnapshot) -> Any:
        saved, drawn_with = self._iterator._saved_form(snapshot), snapshot[0].generators
        return saved | {"generators": drawn_with} if drawn_with else saved

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        return self._iterator._shards()

    def _progress(self) -> tuple[int, float | None]:
        info, position, _ = self._delivered
        return position, None if info.altered or info.history else self._length

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        return [(self._iterator._recipe, self.epoch)]

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        load = self._iterator._prepare(states, options)

        def commit() -> None:
            try:
                load()
            finally:  # The state is loaded even if a warning about it is raised as an error.
                info, position, stages = self._iterator._snapshot()
                if options.is_own and len(states) == 1:
                    info = info._replace(generators=states[0].get("generators"))
                self._delivered, self._lookahead = (info, position, stages), _NOTHING
                self._to_watch = _FIRST_WATCHED
                self._iterator._clear_bookmark()
                self._set_bookmark(is_restored=True)

        return commit


class _EpochIterator(Iterator[T]):
    """An iterator that stays open at its end, so that the next epoch can reuse its workers."""

    _has_later_epochs = True

    def _finish(self) -> None:
        self._finished = True


class _RestOfEpoch(collections.abc.Iterator[Any]):
    """What `iter(loader)` returns. Unlike a generator, it can go on after an exception."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._ended = loader, False

    def __next__(self) -> Any:
        if self._ended:
            self._loader._note_end()
            raise StopIteration
        loader = self._loader
        before, iterator = loader._delivered, loader._iterator
        try:
            element, loader._lookahead = loader._lookahead, _NOTHING
            if element is _NOTHING and before[0].generators:  # It is made for the second time.
                with generators.preserved(before[0].generators):
                    element = next(iterator, _NOTHING)
            elif element is _NOTHING:
                element = next(iterator, _NOTHING)
            elif iterator._runner.run.moves_to_device:  # It was read under an earlier stream.
                frameworks.hand_over(trees.leaves(element))
            if element is not _NOTHING and (after := loader._if_more(iterator._snapshot())):
                loader._delivered = after
                return element
            loader._begin_epoch(loader.epoch + 1)
        except BaseException:
            loader._rewind(before)
            raise
        self._ended = True
        if element is _NOTHING:
            loader._note_end()
            raise StopIteration
        return element


class _ReadInStep(_RestOfEpoch):
    """A step of `Saver.loop` may take further batches from its loader, but not make a pass."""

    def __init__(self, loader: Loader[Any]) -> None:
        super().__init__(loader)
        self._start = self._latest = loader._delivered

    def __next__(self) -> Any:
        loader = self._loader
        is_only_reader = self._latest is loader._delivered
        try:
            element = super().__next__()
        except StopIteration:
            if not is_only_reader or loader._lent_to != "step":
                raise
            loader._rewind(self._start)
            raise Error(
                "a pass over the loop's loader inside a step would use up the rest of the epoch's "
                "training data. Iterate over its pipeline, or over another Loader. To end the "
                "epoch early, call set_epoch, and for several batches a step, give accumulate=. "
                "If you have left the loop, call saver.close() first"
            ) from None
        if is_only_reader:
            self._latest = loader._delivered
        return element
