"""One pass over a pipeline."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import CancelledError
from itertools import islice
from operator import length_hint
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from .. import args
from ..errors import MismatchError, warn
from ..store import frameworks, trees
from . import history
from .blocks import LazyBlock
from .context import CLOSED, Context, Run
from .history import NO_HISTORY, History, Past
from .node import Node
from .recipe import Recipe
from .restore.explain import with_advice
from .restore.outcome import Outcome
from .restore.restart import restarted
from .restore.rules import OtherShardError, RestoreRules, reshard
from .resumable import Action, LoopSource, RestoreOptions
from .saved import SavedStage, Snapshot, flatten, forget_values, to_saved, unflatten
from .stats import counts
from .stats.clock import Clock
from .stats.meter import Meter
from .stats.table import Stats

T = TypeVar("T", covariant=True)


class PassInfo(NamedTuple):
    """What the state holds besides the stages and the position."""

    epoch: int
    altered: bool = False  # Something changed part of the way, so the length may not hold.
    skipped_failures: frozenset[tuple[int, int]] = frozenset()
    history: History = NO_HISTORY
    unclaimed: Mapping[str, bytes] = {}  # See `Past.unclaimed`.
    earlier_counts: counts.Counts = counts.NO_COUNTS  # Of the mixes, in the epochs before this one.
    # In a Loader's snapshot: the global generators that the next element was made with, if it was
    # read ahead and drew from them.
    generators: dict[str, Any] | None = None


IteratorSnapshot: TypeAlias = tuple[PassInfo, int, Snapshot]  # The int is the position.


class Runner:
    """Owns the running stages. It is apart from the iterator, so that dropping that closes them."""

    def __init__(self, stats: Stats | None = None) -> None:
        self.node: Node | None = None
        self.stats = stats or Stats()
        self.clock = Clock()  # That of `node`.
        self.run = Run()
        self.seen_files: dict[str, Any] = {}

    def start(self, owner: "Iterator[Any]", info: PassInfo) -> Node:
        """Replace the stages with new ones, which stand at the start of the pass."""
        self.discard()
        if self.run.closed:
            self.run.close()  # Ctrl-C may have cut the last call short.
            self.run = Run()
        place = self.run, self.seen_files, info.skipped_failures, (info.epoch,)
        context = Context(*place, history=info.history, is_inline=owner._is_inline)
        meter = Meter.for_last(owner._recipe, self.stats)
        self.node = node = owner._node_class(owner._recipe, context, False, meter)
        self.clock = node.meter.clock
        return node

    def discard(self) -> None:
        node, self.node = self.node, None
        if node:
            node.close()

    def close(self) -> None:
        self.run.close()
        self.discard()


class OpenBlock:
    """A block from `read_available`, which the iterator hands out one element at a time."""

    def __init__(self, block: LazyBlock, before: IteratorSnapshot) -> None:
        self.block, self.before, self.elements = block, before, iter(block)
        self.is_ready = type(block.items) is list  # If not, each element runs users' functions.
        self.count = 0  # How many have been handed out, where they are not computed.

    def snapshot(self) -> IteratorSnapshot:
        count = len(self.block) - length_hint(self.elements) if self.is_ready else self.count
        info, position, _ = self.before
        return (info, position + count, self.block.save_after(count)) if count else self.before


class _AllRanks:
    """The states that are being loaded, and then those of all ranks, which are read on demand."""

    def __init__(self, states: list[Any], trees: list[SavedStage], options: RestoreOptions) -> None:
        self.states, self.trees = states, trees
        self.read_others = options.all_states if len(states) == 1 else None

    def get_states(self) -> list[Any]:
        if self.read_others:
            self.states, self.read_others = [*self.states, *self.read_others()], None
        return self.states

    def get_trees(self) -> list[SavedStage]:
        if rest := self.get_states()[len(self.trees) :]:
            self.trees = self.trees + [unflatten(state["stages"]) for state in rest]
        return self.trees


class Iterator(LoopSource, Generic[T]):
    """One pass over a pipeline. Get one from `iter(pipeline)` or `pipeline.iterate(epoch)`.

    Nothing starts before the first `next()`. After an exception the iterator stands where it
    stood, and `next()` tries again. That is because it keeps the snapshot from after the last
    element that it delivered, and builds new stages from it whatever goes wrong. Closing or
    dropping it frees its threads, processes and files.

    Example:
        >>> import iterstate as its
        >>> pipeline = its.range(10).shuffle()
        >>> first, second = iter(pipeline), iter(pipeline)
        >>> _ = next(first), next(first)
        >>> second.load_state_dict(first.state_dict())
        >>> second.position, list(second) == list(first)
        (2, True)
    """

    _kind = "Iterator"
    _last_snapshot: IteratorSnapshot
    _open_block: OpenBlock | None = None  # While there is one, it has the snapshot.
    _ready_elements: Any = ()  # The rest of its elements, if they are computed already.
    _dirty = False  # Whether the stages may stand elsewhere than the snapshot, as during a read.
    _uses_blocks = True
    _is_inline = False
    _node_class: type[Node] = Node
    _has_later_epochs = False  # Whether it will be moved on to them, with its history.

    def __init__(self, recipe: Recipe, epoch: int = 0, on_end: Action | None = None) -> None:
        self._recipe, self._on_end = recipe, on_end
        self._may_have_counts = counts.may_have_counts(recipe)
        self._lock = threading.RLock()
        self._use(Runner())
        self._begin(args.whole("epoch", epoch))
        self._set_bookmark()
        _iterators.add(self)

    @property
    def position(self) -> int:
        """How many elements it has delivered or skipped."""
        return self._snapshot()[1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        element: T
        for element in self._ready_elements:  # This is the quickest way to take one, if any.
            return element
        before = after = opened = None
        try:  # It is outside the lock, as Python looks for Ctrl-C just after releasing one.
            with self._lock:
                if self._open_block:
                    opened, count = self._open_block, self._open_block.count
                    self._dirty = True
                    for element in opened.elements:
                        opened.count, self._dirty = count + 1, False
                        return element
                    self._leave_block()
                    self._dirty = False
                before, runner = self._last_snapshot, self._runner
                if self._dirty or runner.run.closed:
                    runner.discard()
                self._dirty = True
                node = runner.node or self._rebuild()
                if node and node.position >= runner.clock.due:
                    runner.clock.tick(node.position)
                if node and (block := node.read(1)):
                    element = block[0]
                    if runner.run.moves_to_device:
                        frameworks.hand_over(trees.leaves(element))
                    self._last_snapshot = after = (before[0], before[1] + 1, node.snapshot())
                    uses_blocks = node.has_available and self._uses_blocks
                    if uses_blocks and (more := node.read_available()) is not None:
                        self._open_block = new = OpenBlock(more, after)
                        self._ready_elements = new.elements if new.is_ready else ()
                    self._dirty = False
                    if runner.run.closed:  # Another thread has left the closing to us.
                        self.close()
                    return element
                if node:
                    runner.stats.end_epoch()
                self._dirty = False
                self._finish()
        except BaseException as error:
            with self._lock:  # Each test fails if another thread has read on since.
                if before and (self._last_snapshot is before or self._last_snapshot is after):
                    self._rewind(before)
                elif opened and opened is self._open_block:
                    opened.count = count
                    self._rewind(opened.snapshot())
            if isinstance(error, StopIteration):
                raise RuntimeError("a stage raised StopIteration") from error
            if isinstance(error, CancelledError) and self._runner.run.closed:
                raise RuntimeError(CLOSED) from None
            raise
        self._note_end()
        raise StopIteration

    def skip(self, n: int) -> int:
        """Move past `n` elements, computing as little as it can.

        An element that a `map` fails on counts as one, so `skip(1)` gets past it.

        Args:
            n: How many elements to leave out.

        Returns:
            How many there were, which is below `n` only at the end.

        Raises:
            Exception: The map's own error, if leaving its element out would shift a later `zip`,
                `shard` or full shuffle.

        Example:
            >>> import iterstate as its
            >>> numbers = iter(its.range(10))
            >>> numbers.skip(7), next(numbers), numbers.skip(7)
            (7, 7, 2)
        """
        passed = self._skip(args.whole("n", n))
        self._set_bookmark()
        return passed

    def _skip(self, n: int) -> int:
        before = None
        try:
            with self._lock:
                before, self._on_end = self._snapshot(), None
                at_hand = len(list(islice(self._ready_elements, min(n, sys.maxsize))))
                if at_hand == n:
                    return n
                if self._open_block and not self._open_block.is_ready:
                    # Leaving such a block means building new stages, so do that only once.
                    self._dirty, self._uses_blocks = True, False
                self._leave_block()
                n, failures = n - at_hand, 0
                while (passed := self._try_skip(n - failures)) is None:
                    failures += 1
                info, position, snapshot = self._last_snapshot
                self._last_snapshot = (info, position + passed + failures, snapshot)
                self._dirty = False
                if self._runner.run.closed:
                    self.close()
                return at_hand + passed + failures
        except BaseException:
            if before:
                self._rewind(before)
            raise

    def stats(self) -> list[dict[str, Any]]:
        """Report what each stage has done on this rank since the start or the last restore.

        It includes lanes, workers and what was read ahead. It may be called from any thread.

        Returns:
            A dict for each stage, upstream first. `stage` is its kind, `elements` how many it has
            made, and `seconds` its own time, which is sampled where calls are very quick. A mix
            adds `sources`: by name, the `elements` (and `size`) given since the run began. A stage
            that skips failures adds their count as `skipped`.

        Example:
            >>> import iterstate as its
            >>> batches = iter(its.range(10).batch(4))
            >>> _ = next(batches)
            >>> [(row["stage"], row["elements"]) for row in batches.stats()]
            [('range', 4), ('batch', 1)]
        """
        return self._stats_at(self._snapshot())

    def _stats_at(self, snapshot: IteratorSnapshot) -> list[dict[str, Any]]:
        return self._runner.stats.report(lambda: self._counts_at(snapshot))

    def _counts_at(self, snapshot: IteratorSnapshot) -> counts.Counts:
        if not self._may_have_counts:
            return {}
        return counts.summed(snapshot[0].earlier_counts, counts.counts_in(snapshot[2]))

    def close(self) -> None:
        self._close_at(self._snapshot())

    def _close_at(self, snapshot: IteratorSnapshot) -> None:
        """Close, after fetching from the workers whatever only they know of `snapshot`."""
        run = self._runner.run
        try:
            if run.has_remote_state and not run.closed:
                with contextlib.suppress(Exception):  # It will be raised where the state is taken.
                    to_saved(snapshot[2])
        finally:
            run.close()
        # Stages that are being read must be left alone. That read closes them when it is over.
        if not self._dirty and self._lock.acquire(blocking=False):
            try:
                self._dirty = True
                self._leave_block()
                self._runner.close()
                self._dirty = False
            finally:
                self._lock.release()

    def __repr__(self) -> str:
        return f"<Iterator at {self.position} of {self._recipe!r}>"

    def _leave_block(self, snapshot: IteratorSnapshot | None = None) -> None:
        self._ready_elements = ()  # First, so that no other thread takes one after the count.
        self._last_snapshot = snapshot or self._snapshot()
        self._open_block = None

    def _try_skip(self, n: int) -> int | None:
        """Move past `n` elements, or return None after recording the one that failed."""
        info, position, snapshot = self._last_snapshot
        # What has been read ahead stands in the way of skipping for free.
        reads_ahead = self._recipe.has("reads_ahead") and not self._is_inline
        if reads_ahead or self._dirty or self._runner.run.closed:
            self._runner.discard()
        self._dirty = True
        try:
            node = self._runner.node or self._rebuild()
            passed = node.read_selected(n)[1] if node else 0
        except Exception as error:
            failure = getattr(error, "_iterstate_failure", None)
            if failure is None or failure in info.skipped_failures:
                error.add_note(
                    "skip() cannot get past this. It can leave out what a map fails on, unless a "
                    "zip, shard or full shuffle follows: move the map after those"
                )
                raise
            info = info._replace(altered=True, skipped_failures=info.skipped_failures | {failure})
            self._rewind((info, position, snapshot))
            return None
        if node and passed:
            self._last_snapshot = (info, position, node.snapshot())
        return passed

    def _use(self, runner: Runner) -> None:
        self._runner, self._finalizer = runner, weakref.finalize(self, runner.close)

    def _begin(self, epoch: int, after: IteratorSnapshot | None = None) -> None:
        """Go to the start of an epoch. The mixes count on from `after`, if it is given."""
        info = PassInfo(epoch)
        if hasattr(self, "_last_snapshot") and epoch > (before := self._snapshot()[0]).epoch:
            remaining = history.from_epoch(before.history, epoch)
            info = PassInfo(epoch, altered=bool(remaining), history=remaining)
        if after:
            info = info._replace(earlier_counts=self._counts_at(after))
        self._dirty, self._finished = True, False
        self._leave_block((info, 0, self._runner.start(self, info).snapshot()))
        self._dirty = False

    def _rebuild(self) -> Node | None:
        if self._finished:
            return None
        info, _, snapshot = self._last_snapshot
        node = self._runner.start(self, info)
        with self._runner.stats.paused():
            node.load(to_saved(snapshot))
        return node

    def _finish(self) -> None:
        on_end, self._on_end, self._finished = self._on_end, None, True
        self.close()
        if on_end:
            on_end()

    def _snapshot(self) -> IteratorSnapshot:
        opened = self._open_block
        return opened.snapshot() if opened else self._last_snapshot

    def _rewind(self, snapshot: IteratorSnapshot) -> None:
        self._dirty, self._finished = True, False
        self._leave_block(snapshot)
        self._runner.discard()
        self._dirty = False

    def _after_fork(self) -> None:
        """A forked child has none of the threads. Workers and connections are its parent's."""
        self._lock, run = threading.RLock(), self._runner.run
        if run.resources or run.has_connections or self._dirty:
            self._finalizer.detach()
            _inherited.append((self._runner, self._open_block))
            self._leave_block()
            self._use(Runner(self._runner.stats))

    def _saved_form(self, snapshot: IteratorSnapshot) -> Any:
        for watch in list((run := self._runner.run).watches.values()):
            watch.check_save(run.looks_ahead)
        info, position, stages = snapshot
        failures = sorted(info.skipped_failures)  # Their stored key is that of format 1.
        saved = {"epoch": info.epoch, "position": position, "altered": info.altered}
        tree = to_saved(stages)
        saved |= history.saved_form(info.history, info.unclaimed, stages, tree)
        earlier = {"counts": counts.saved_form(info.earlier_counts)} if info.earlier_counts else {}
        return saved | earlier | {"excused": failures, "stages": flatten(tree)}

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        return [self._recipe.shards]

    def _progress(self) -> tuple[int, float | None]:
        info, position, _ = self._snapshot()
        return position, None if info.altered or info.history else self._recipe.length

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        return [(self._recipe, self._snapshot()[0].epoch)]

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Action:
        return with_advice(
            lambda allow: self._fit(states, options._replace(allow=allow)), options.allow
        )

    def _fit(self, states: list[Any], options: RestoreOptions) -> Action:
        """Given several ranks' states, reshard them into one, or else pick the one that fits."""
        given = [unflatten(state["stages"]) for state in states]
        if not options.is_own:
            given = list(map(forget_values, given))

        ranks = _AllRanks(states, given, options)
        all_states, all_ranks = ranks.get_states, ranks.get_trees

        def load(tree: SavedStage, state: Any, past: Past) -> Action:
            def attempt() -> Action:
                rules = RestoreRules(Outcome(), options.allow, state["epoch"], all_ranks, past=past)
                return self._load_tree(state, tree, rules, past, options)

            return past.until_settled(attempt)

        past = Past(states, all_states)
        rules = RestoreRules(Outcome(), options.allow, states[0]["epoch"], all_ranks, past=past)
        if start := restarted(self._recipe, given, rules):
            state = states[0] | {"position": 0, "altered": True, "excused": []}
            return self._load_tree(state, start, rules, Past([], all_states), options)
        if (tree := past.until_settled(lambda: reshard(self._recipe, given, rules))) is not None:
            if len({state["epoch"] for state in states}) > 1 or any(s["excused"] for s in states):
                raise MismatchError(
                    "its ranks were saved in different epochs, or after skipping failures. "
                    "Resume at the saved world size"
                )
            state = max(states, key=lambda state: state["position"])
            own, *earlier = (counts.from_saved(s.get("counts", ())) for s in [state, *states])
            own_counts = counts.saved_form(counts.resharded(own, earlier, self._recipe.shards))
            return load(forget_values(tree), state | {"altered": True, "counts": own_counts}, past)
        fitting, refusals = [], []
        for state, tree in zip(states, given, strict=True):
            try:
                commit = load(tree, state, Past([state], all_states))
                fitting.append((commit, state["epoch"], state["position"]))
            except MismatchError as error:
                refusals.append(error)
        if not fitting:
            raise min(refusals, key=lambda error: isinstance(error, OtherShardError))
        if len({found[1:] for found in fitting}) > 1:
            raise MismatchError(
                "the states of several ranks fit, and they stood at different places. "
                "Load this rank's own state"
            )
        return fitting[0][0]

    def _load_tree(
        self, state: Any, tree: SavedStage, rules: RestoreRules, past: Past, options: RestoreOptions
    ) -> Action:
        """Load into new stages, and return the function that swaps them in."""
        runner = Runner()
        failures, earlier = frozenset(state["excused"]), counts.from_saved(state.get("counts", ()))
        info = PassInfo(state["epoch"], state["altered"], failures, dict(past.history), {}, earlier)

        def commit() -> None:
            with self._lock:
                self._dirty, self._finished, self._on_end = True, False, None
                self._runner.close()
                self._finalizer.detach()
                self._use(runner)
                close_if_unused.detach()
                self._leave_block(snapshot)
                self._dirty = False
                self._set_bookmark(is_restored=True)
            warnings = rules.outcome.all_warnings()
            if options.changes is not None:
                options.changes.extend(dict.fromkeys(warnings + rules.outcome.notes))
            for text in warnings:
                warn(f"restored although {text}")

        close_if_unused = weakref.finalize(commit, runner.close)
        try:
            node = runner.start(self, info)
            with runner.stats.paused():
                node.load(tree, rules)
            if rules.outcome.file_changes and not self._has_later_epochs:
                history.check_ends_with_epoch(info.history, info.epoch, self._recipe.shards)
        except BaseException:
            close_if_unused()
            raise
        altered, unclaimed = info.altered or rules.outcome.altered, past.unclaimed(node.snapshot())
        if altered or unclaimed:
            info = info._replace(altered=altered, unclaimed=unclaimed)
        snapshot = (info, state["position"], node.snapshot())
        return commit


class InlineIterator(Iterator[T]):
    """An iterator with the usual stream and states, which can run beside a live one.

    It starts no threads or workers, and writes to no cache.
    """

    _is_inline, _uses_blocks = True, False


_iterators: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()
_inherited: list[Any] = []  # A forked child must not even free these: that runs their clean-up.


def _after_fork() -> None:
    for iterator in _iterators:
        iterator._after_fork()


os.register_at_fork(after_in_child=_after_fork)
