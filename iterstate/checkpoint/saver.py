"""The Saver: the public interface for saving, restoring and running a training loop."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, SupportsFloat, TypeAlias, TypeVar, Unpack, overload

from .. import args
from ..engine.resumable import Group, allowances
from ..engine.watch import items_of_savers
from ..store.storage import open_store
from .coordinator import Coordinator
from .folder.catalog import Catalog
from .folder.read import open_source
from .folder.write import Writer
from .items.collection import Items
from .loop.bookmarks import Bookmarks
from .loop.loop import Accumulate, Loop, LoopOptions, StepIterator
from .ranks import Ranks
from .scores.files import DEFAULT_BEST_IS, SIGNS, Rule
from .scores.scoring import Scoring, agree_on_score

T = TypeVar("T")
Names: TypeAlias = Iterable[str]


class Saver:
    """Saves named items, such as iterators, a model and an optimizer, in one atomic checkpoint.

    Use `loop` to have it save and restore for you, or call `save` and `restore` yourself. As a
    context manager, it calls `close` on exit.

    Args:
        directory: The folder for the checkpoints, as a path or an fsspec URL.
        items: What to save, by name. An item is anything with `state_dict` and `load_state_dict`;
            a dict, list, deque, set, array or tensor; a random generator; a dataclass, `Namespace`
            or plain object; a Keras 3 model; or a `Ref`, `Config` or `External`.
        keep: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also keep every checkpoint whose step is a multiple of this.
        keep_best: Also keep this many checkpoints with the best scores. See `score`.
        best_is: Which score is the best: "lowest" or "highest".
        group: The ranks of a distributed job, as an object with `rank`, `world_size` and
            `all_gather(value)`. All ranks must then make the same calls on their savers.
        replicated: The names of the items that are the same on all ranks. Only rank 0 writes
            them, and they can be restored at any world size.
        storage_options: Options for the fsspec file system of a URL.

    Raises:
        TypeError: If an item has no state that can be saved, or an argument has the wrong type.
        ValueError: If `keep` or `keep_every` is below 1, `keep_best` is negative, `best_is` is
            another word, or `replicated` names an unknown item or a sharded pipeline.

    Example:
        >>> import iterstate as its
        >>> data = iter(its.range(5))
        >>> saver = its.Saver("checkpoints", {"data": data})
        >>> next(data)
        0
        >>> saver.save(1)
        >>> resumed = iter(its.range(5))
        >>> its.Saver("checkpoints", {"data": resumed}).restore()
        1
        >>> list(resumed)
        [1, 2, 3, 4]
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        items: Mapping[str, Any],
        *,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: int = 0,
        best_is: str = DEFAULT_BEST_IS,
        group: Group | None = None,
        replicated: Names = (),
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(items, Mapping):
            raise TypeError('items must be a dict by name, as in {"train": iterator}')
        replicated = args.names("replicated", replicated, items)
        store, ranks = open_store(directory, storage_options), Ranks(group)
        items = Items(items, replicated)
        keep = args.whole_or_none("keep", keep, 1)
        keep_every = args.whole_or_none("keep_every", keep_every, 1)
        if not isinstance(best_is, str) or best_is not in SIGNS:
            raise ValueError(f'best_is must be "lowest" or "highest", not {best_is!r}')
        rule = Rule(args.whole("keep_best", keep_best), best_is)
        self._coordinator = Coordinator(Writer(store, ranks, keep, keep_every), items)
        self._bookmarks = Bookmarks(self._coordinator)
        self._scoring = Scoring(rule, self._coordinator)
        self._coordinator.listeners += self._bookmarks, self._scoring
        self._storage_options = storage_options
        self._loop: weakref.ref[Loop] | None = None  # The latest one. It refers to this saver.
        items_of_savers[self._coordinator] = items
        # The coordinator is in a reference cycle, so it may outlive the saver by a long time.
        weakref.finalize(self, self._coordinator.writer.buffers.drop_all).atexit = False

    @property
    def step(self) -> int:
        """The step that was last restored, saved or yielded by `loop`.

        Example:
            >>> import iterstate as its
            >>> its.Saver("checkpoints", {"stats": {}}).step
            0
        """
        return self._coordinator.step

    @step.setter
    def step(self, value: int) -> None:
        self._coordinator.step = value

    def save(self, step: int, *, wait: bool = True, score: SupportsFloat | None = None) -> None:
        """Save all items as the checkpoint of `step`, and prune old checkpoints.

        Saving the same step again replaces its checkpoint.

        Args:
            step: The step number. It may not be below `self.step`.
            wait: If False, return once the items are copied, and write in the background. The
                next `save`, `wait` or `close` raises any failure. If the program ends before
                any of those, a failure makes its exit code 1. The memory of the copy is kept for
                the next save, until `close`.
            score: The checkpoint's score, as for `score`. No kill can come between the two.

        Raises:
            ValueError: If `step` is before the step that was last saved or restored.
            UnstorableError: If an item holds a value that cannot be stored.
            Error: If the folder holds checkpoints and `restore` was not called first, if another
                job is saving into it, or if the storage fails. The last is also an OSError.

        Example:
            >>> import iterstate as its
            >>> saver = its.Saver("checkpoints", {"stats": {"loss": 0.5}})
            >>> saver.save(100)
            >>> saver.step
            100
        """
        step, ranks = args.whole("step", step), self._coordinator.ranks
        with self._coordinator.lock:
            self.wait()
            number = None if score is None else agree_on_score(ranks, step, score)
            self._coordinator.save(step, wait, number)

    def score(self, value: SupportsFloat, *, step: int | None = None) -> None:
        """Give a checkpoint a score, such as its validation loss, for `keep_best` and `best`.

        If the present step has been neither saved nor restored, this saves it. An evaluator in
        another process may call it after `follow`, `restore` or `load`. It warns if the checkpoint
        is gone, is being pruned, or was saved again since it was read. With a `group`, all ranks
        must call it.

        Args:
            value: A number, or an array or tensor that holds one. NaN is never the best.
            step: The step to score. By default it is `self.step`.

        Raises:
            TypeError: If `value` is not one number.
            ValueError: If `step` has not been saved yet, and is not the present step; or if it is
                left out, and an optimizer has stepped since the present step was saved.
            Error: If the save or the storage fails. See `save`.

        Example:
            >>> import iterstate as its
            >>> losses = iter(its.from_sequence([0.9, 0.2, 0.5, 0.7]))
            >>> saver = its.Saver("checkpoints", {"data": losses}, keep=1, keep_best=1)
            >>> for step, loss in saver.loop(losses):
            ...     saver.score(loss)
            >>> saver.best, saver.steps()
            (2, [2, 4])
        """
        with self._coordinator.lock:
            self.wait()
            step = args.whole_or_none("step", step)
            self._scoring.score(self._coordinator, self.save, value, step)

    @property
    def best(self) -> int | None:
        """The step of the checkpoint with the best score, or None if none has a score.

        Of equal scores the earlier step wins. It reads the folder, and so sees an evaluator's
        scores. A saver that leaves out `best_is` goes by the trainer's.

        Example:
            >>> import iterstate as its
            >>> saver = its.Saver("checkpoints", {"stats": {}}, keep_best=1, best_is="highest")
            >>> for step, accuracy in [(10, 0.8), (20, 0.7)]:
            ...     saver.save(step)
            ...     saver.score(accuracy)
            >>> saver.best
            10
        """
        return self._scoring.best()

    def wait(self) -> None:
        """Wait until the background save, if there is one, is committed.

        Raises:
            Error: If that save failed. See `save` for the causes.

        Example:
            >>> import iterstate as its
            >>> saver = its.Saver("checkpoints", {"stats": {"loss": 0.5}})
            >>> saver.save(1, wait=False)
            >>> saver.wait()
            >>> saver.steps()
            [1]
        """
        self._coordinator.wait()

    def close(self) -> None:
        """Wait for the background save, and free the memory that is kept for such saves.

        It also removes the signal handlers of an unfinished `loop`. The saver can still be used
        afterwards.

        Raises:
            Error: If the background save failed.

        Example:
            >>> import iterstate as its
            >>> with its.Saver("checkpoints", {"stats": {"loss": 0.5}}) as saver:
            ...     saver.save(1, wait=False)
            >>> saver.steps()
            [1]
        """
        try:
            self._leave_loop()
        finally:
            self._coordinator.writer.buffers.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or self._coordinator.ranks.size == 1:  # After an error, waiting could hang.
            self.close()
        else:
            self._coordinator.writer.buffers.free()

    def steps(self) -> list[int]:
        """List the committed checkpoints, without verifying their contents.

        Returns:
            Their steps, in ascending order.

        Raises:
            Error: If the folder cannot be listed. It is also an OSError.

        Example:
            >>> import iterstate as its
            >>> saver = its.Saver("checkpoints", {"stats": {}}, keep=2)
            >>> for step in (10, 20, 30):
            ...     saver.save(step)
            >>> saver.steps()
            [20, 30]
        """
        return Catalog(self._coordinator.store).steps

    def restore(
        self,
        step: int | None = None,
        *,
        only: Names | None = None,
        allow: Names = (),
        source: str | os.PathLike[str] | None = None,
    ) -> int | None:
        """Load a checkpoint into the items.

        Checksums, item names and pipelines are checked before any item is changed.

        Args:
            step: The step to restore. By default it is the newest intact checkpoint of a finished
                step, and each newer, damaged one causes a warning.
            only: The names of the items to load. By default all are loaded, and the checkpoint
                must hold the same names as this saver.
            allow: The changes to accept in a pipeline: "data" for changed input data, "mix" for
                changed sources or weights of a mix, "stages" for stages that were added, removed
                or resized, and "functions" to vouch that edited functions give the same results.
                Each gives a warning, and later checkpoints record it.
            source: Another run's folder or URL to start this run from. It is never written, and
                the step count goes on from its checkpoint. So that a rerun goes on from its own
                checkpoints, write `saver.restore() or saver.restore(1000, source="runs/a")`.

        Returns:
            The restored step, or None if this saver's folder holds no checkpoint.

        Raises:
            MismatchError: If the checkpoint does not fit the items.
            CorruptError: If `step` is damaged or, without `step`, if every checkpoint is.
            ValueError: If `step` or `source` has no checkpoint, or `only` or `allow` has an
                unknown name.

        Example:
            >>> import iterstate as its
            >>> stats = {"loss": 0.5}
            >>> saver = its.Saver("checkpoints", {"stats": stats})
            >>> saver.save(1)
            >>> stats["loss"] = 9.0
            >>> saver.restore(), stats
            (1, {'loss': 0.5})
            >>> branch = its.Saver("branch", {"stats": stats})
            >>> branch.restore() or branch.restore(1, source="checkpoints")
            1
        """
        step = args.whole_or_none("step", step)
        only, allow, store = self._item_names(only), allowances(allow), None
        if source is not None:
            store = open_source(source, self._coordinator.store, self._storage_options)
        with self._coordinator.lock:
            self.wait()
            return self._coordinator.restore(step, only, allow, store)

    def follow(self, *, only: Names | None = None, timeout: float | None = None) -> Iterator[int]:
        """Watch the folder and restore each new checkpoint, as an evaluation job does.

        It always takes the newest checkpoint, so a slow reader skips some. It never writes.

        Args:
            only: The names of the items to load. By default all are loaded.
            timeout: Stop after this many seconds without a new checkpoint. None waits forever.

        Returns:
            An iterator that yields the step of each checkpoint after restoring it.

        Raises:
            ValueError: If `only` has an unknown name, or `timeout` is negative.
            MismatchError: During iteration, if a checkpoint does not fit the items.

        Example:
            >>> import iterstate as its
            >>> its.Saver("checkpoints", {"model": {"w": 3}}).save(100)
            >>> model = {}
            >>> for step in its.Saver("checkpoints", {"model": model}).follow(timeout=0):
            ...     print(step, model)
            100 {'w': 3}
        """
        return self._coordinator.follow(self._item_names(only), args.seconds("timeout", timeout))

    @overload
    def loop(
        self, source: Iterable[T], *, accumulate: None = None, **options: Unpack[LoopOptions]
    ) -> Iterator[tuple[int, T]]: ...

    @overload
    def loop(
        self, source: Iterable[T], *, accumulate: Accumulate, **options: Unpack[LoopOptions]
    ) -> Iterator[tuple[int, list[T]]]: ...

    def loop(
        self,
        source: Iterable[T],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        until: int | None = None,
        epochs: int | None = None,
        on_epoch_end: Callable[[int], object] | None = None,
        accumulate: Accumulate | None = None,
        allow: Names = (),
        uneven: str = "raise",
    ) -> Iterator[tuple[int, Any]]:
        """Run a training loop that resumes from the newest checkpoint and saves as it goes.

        It first calls `restore`, unless this saver has already saved or restored. It saves in the
        background at the given intervals, and once more at the end, but not after a `break` or an
        exception. On SIGTERM or SIGUSR1 it lets the current step finish, saves, and exits. A save
        waits while an optimizer accumulates gradients. A peek or a count before it is taken back.

        Args:
            source: The data to iterate over. It must be one of this saver's items.
            every_steps: Save after each step that is a multiple of this.
            every_seconds: Save after a step if this many seconds have passed since the last save.
            until: Stop after this step.
            epochs: For a `Loader`, the total number of epochs. It is 1 if there is no `until`.
            on_epoch_end: For a `Loader`, a function that is called with the epoch's number after
                its last step, and before that step is saved.
            accumulate: For gradient accumulation, the number of elements in a step, or a function
                that gives it from the step's number. Each step then gets a list, which is shorter
                at the end of the data or of an epoch.
            allow: The changes that its call of `restore` accepts. If you call `restore` yourself,
                give them to that.
            uneven: What to do when one rank runs out of data before the others. "raise" drops up
                to 5% of the epoch or one step a rank, and with more saves and raises. "drop" drops
                any remainder. "pad" goes on, with None for each element that a rank lacks.

        Returns:
            An iterator of `(step, element)` pairs, starting at step `self.step + 1`.

        Raises:
            ValueError: If `source` is not an item that keeps its place, if `epochs` or
                `on_epoch_end` is given without a `Loader`, if `accumulate` is below 1, or if
                `allow` or `uneven` has an unknown name.
            MismatchError: At the first step, if the ranks do not divide the data among them.
            Preempted: During iteration, after a signal, once the checkpoint is saved.
            Error: If a restore or a save fails, if the ranks are too uneven, or if what was read
                before the loop cannot be taken back.

        Example:
            >>> import iterstate as its
            >>> data = iter(its.range(100))
            >>> saver = its.Saver("checkpoints", {"data": data})
            >>> list(saver.loop(data, every_steps=2, until=3))
            [(1, 0), (2, 1), (3, 2)]
            >>> saver.steps()
            [2, 3]
        """
        items, writer = self._coordinator.items, self._coordinator.writer
        name = items.name_of_source(source)
        options = every_steps, every_seconds, until, epochs, on_epoch_end, accumulate, uneven
        loop = Loop(self._coordinator, self._bookmarks, self.save, name, *options)
        allow = allowances(allow)
        self._leave_loop()
        if items.is_partly_loaded or (writer.last_step is None and not writer.just_restored):
            self.restore(allow=allow)
        if writer.last_step is None and not self.step:
            self._bookmarks.warn_if_branching(name)
        self._bookmarks.rewind(name)
        self._loop = weakref.ref(loop)
        return StepIterator(loop)

    def replay(self, step: int, item: str, *, rank: int | None = None) -> Any:
        """Return the element that `loop` gave at a step, by reading it again from a checkpoint.

        It writes nothing and moves no item, so it can be called in the loop, or in a lone process
        beside a running job. A step after the newest checkpoint may be one that is still to come.
        An edited function is refused, even one that a restore accepts with `allow={"functions"}`.

        Args:
            step: The step, as `loop` gave it.
            item: The name of the loop's source, which must be an Iterator or a `Loader`.
            rank: Whose element to give. By default it is this saver's rank or, without a group,
                the rank that the pipeline was built for.

        Returns:
            The element, or the list of them if the loop had `accumulate`.

        Raises:
            Error: If the element cannot be found out. The message says why. It is also a
                ValueError.
            MismatchError: If the pipeline is not the one that the run had at that step.

        Example:
            >>> import iterstate as its
            >>> data = iter(its.range(100).shuffle())
            >>> saver = its.Saver("checkpoints", {"data": data})
            >>> given = dict(saver.loop(data, every_steps=5, until=12))
            >>> saver.replay(7, "data") == given[7]
            True
        """
        from ..replay import replay  # It is a layer on top of the saver.

        return replay.run(self._coordinator, step, item, rank, replay.Replay.element)

    def origins(self, step: int, item: str, *, rank: int | None = None) -> list[dict[str, Any]]:
        """Return the records that went into the element that `loop` gave at a step.

        It works as `replay` does, but reads from as far back as it must to see those records.

        Args:
            step: The step, as `loop` gave it.
            item: The name of the loop's source, which must be an Iterator or a `Loader`.
            rank: Whose element to trace, as for `replay`.

        Returns:
            A dict for each record, with its `file` and the number of the `record` in it, from 0.
            `file` is None for a source without files, and `record` for what cannot be traced.

        Raises:
            Error: If the step cannot be replayed. See `replay`.

        Example:
            >>> import iterstate as its
            >>> data = iter(its.range(100).batch(2))
            >>> saver = its.Saver("checkpoints", {"data": data})
            >>> given = dict(saver.loop(data, every_steps=2, until=5))
            >>> saver.origins(3, "data")
            [{'file': None, 'record': 4}, {'file': None, 'record': 5}]
        """
        from ..replay import replay

        return replay.run(self._coordinator, step, item, rank, replay.Replay.origins)

    def stop(self) -> None:
        """End `loop` after the present step, on all ranks, as for early stopping.

        Call it on any rank, in a step or in `on_epoch_end`. The loop saves that step and ends. The
        checkpoint records the stop, so the loop of a rerun ends at once. See `stopped` to go on.

        Example:
            >>> import iterstate as its
            >>> data = iter(its.range(100))
            >>> saver = its.Saver("checkpoints", {"data": data})
            >>> for step, element in saver.loop(data):
            ...     if element == 2:
            ...         saver.stop()
            >>> saver.steps()
            [3]
        """
        self._coordinator.stopped = True

    @property
    def stopped(self) -> bool:
        """Whether `stop` was called, in this run or before the restored checkpoint was saved.

        To train on, set it to False on all ranks, after `restore` and before `loop`.

        Example:
            >>> import iterstate as its
            >>> data = iter(its.range(2))
            >>> saver = its.Saver("checkpoints", {"data": data})
            >>> saver.stop()
            >>> saver.stopped
            True
            >>> saver.stopped = False
            >>> list(saver.loop(data))
            [(1, 0), (2, 1)]
        """
        return self._coordinator.stopped

    @stopped.setter
    def stopped(self, value: bool) -> None:
        self._coordinator.stopped = bool(value)

    def _leave_loop(self) -> None:
        self.wait()
        if self._loop and (loop := self._loop()):
            loop.leave()

    def _item_names(self, only: Names | None) -> frozenset[str] | None:
        return None if only is None else args.names("only", only, self._coordinator.items)
