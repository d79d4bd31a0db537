"""One pass over a pipeline."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from itertools import islice
from operator import length_hint
from typing import Any, Generic, NamedTuple, Self, TypeVar

from .. import args
from ..errors import MismatchError, warn
from .recipe import CLOSED, Context, Node, Run
from .restore import OtherShardError, Rules, Saved, Snapshot, describe, flatten, regroup, unflatten
from .stage import Builtin
from .state import RestoreOptions, Resumable

T = TypeVar("T", covariant=True)


class Pass(NamedTuple):
    """What the state holds besides the stages and the position."""

    epoch: int
    altered: bool = False  # Something changed part of the way, so the length may not hold.
    excused: frozenset[tuple[int, int]] = frozenset()


Mark = tuple[Pass, int, Snapshot]


class Running:
    """The stages that run, and their pools. Apart from the iterator, so that it can be dropped."""

    def __init__(self) -> None:
        self.stage: Builtin | None = None
        self.run = Run()
        self.files: dict[str, Any] = {}

    def build(self, node: Node, about: Pass) -> Builtin:
        self.halt()
        if self.run.closed:
            self.run.close()  # Ctrl-C may have cut the last call short.
            self.run = Run()
        stage: Builtin = node.build(Context(self.run, self.files, about.excused, (about.epoch,)))
        return stage

    def load(self, node: Node, about: Pass, tree: Saved, rules: Rules) -> Builtin:
        stage = self.build(node, about)
        try:
            stage.load(tree, rules)
        except BaseException:
            stage.shutdown()
            raise
        self.stage = stage
        return stage

    def halt(self) -> None:
        stage, self.stage = self.stage, None
        if stage:
            stage.shutdown()

    def close(self) -> None:
        self.run.close()
        self.halt()


class Iterator(Resumable, Generic[T]):
    """One pass over a pipeline, from `iter(pipeline)` or `pipeline.iterate(epoch)`.

    It holds a snapshot from after the last element that it delivered. Whatever goes wrong in the
    stages, it throws them away and builds new ones from that snapshot.
    """

    _kind = "Iterator"
    _now: Mark
    _busy = False  # Whether the stages may stand elsewhere than `_now`, as they do during a read.
    _loan: Any = ()  # An iterator over elements that the last stage has lent...
    _lent: Callable[[], Mark] | None = None  # ...and what gives the mark while it is in use.

    def __init__(
        self, node: Node, epoch: int = 0, on_end: Callable[[], None] | None = None
    ) -> None:
        self._node, self._on_end = node, on_end
        self._lock = threading.RLock()
        self._running = Running()
        self._finalizer = weakref.finalize(self, self._running.close)
        self._begin(args.whole("epoch", epoch))
        _iterators.add(self)

    @property
    def position(self) -> int:
        """How many elements it has delivered or skipped."""
        return self._snapshot()[1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        element: T
        for element in self._loan:
            return element
        before = after = None
        try:  # It is outside the lock, as Python looks for Ctrl-C just after releasing one.
            with self._lock:
                if self._lent:
                    for element in self._loan:  # Another thread has borrowed in the meantime.
                        return element
                    self._end_loan()
                before, running = self._now, self._running
                if self._busy or running.run.closed:
                    running.halt()
                self._busy = True
                stage = running.stage or self._revive()
                if stage and (block := stage.read(1)):
                    element = block[0]
                    self._now = after = (before[0], before[1] + 1, stage.snapshot())
                    if stage.lends and (loan := stage.lend()):
                        self._borrow(*loan)
                    self._busy = False
                    if running.run.closed:
                        self.close()
                    return element
                self._busy = False
                self._finish()
        except BaseException as error:
            with self._lock:
                if before and (self._now is before or self._now is after):
                    self._rewind(before)
            if isinstance(error, StopIteration):
                raise RuntimeError("a stage raised StopIteration") from error
            if isinstance(error, CancelledError) and self._running.run.closed:
                raise RuntimeError(CLOSED) from None
            raise
        raise StopIteration

    def skip(self, n: int) -> int:
        """Pass `n` elements, computing as little as it can, and return how many there were.

        An element that a map fails on counts as one, so `skip(1)` gets past it.
        """
        n = args.whole("n", n)
        before = None
        try:
            with self._lock:
                before, self._on_end = self._snapshot(), None
                lent = len(list(islice(self._loan, min(n, sys.maxsize))))
                if lent == n:
                    return n
                self._end_loan()
                n, failures = n - lent, 0
                while (passed := self._try_skip(n - failures)) is None:
                    failures += 1
                about, position, snapshot = self._now
                self._now = (about, position + passed + failures, snapshot)
                self._busy = False
                if self._running.run.closed:
                    self.close()
                return lent + passed + failures
        except BaseException:
            if before:
                self._rewind(before)
            raise

    def close(self) -> None:
        self._running.run.close()
        # Stages that are being read must be left alone. That read closes them when it is over.
        if not self._busy and self._lock.acquire(blocking=False):
            try:
                self._end_loan()
                self._running.close()
                self._busy = False
            finally:
                self._lock.release()

    def __repr__(self) -> str:
        return f"<Iterator at {self.position} of {self._node!r}>"

    def _borrow(self, block: list[Any], snapshot_at: Callable[[int], Snapshot]) -> None:
        loan, (about, position, _) = iter(block), self._now

        def mark() -> Mark:
            count = len(block) - length_hint(loan)
            return about, position + count, snapshot_at(count)

        self._lent = mark
        self._loan = loan

    def _end_loan(self, mark: Mark | None = None) -> None:
        if self._lent:  # The stages have moved past all that they lent.
            self._busy |= bool(length_hint(self._loan))
        self._loan = ()  # First, so that no other thread takes an element after the count.
        self._now = mark or self._snapshot()
        self._lent = None

    def _try_skip(self, n: int) -> int | None:
        """Pass `n` elements, or return None after excusing the one that failed."""
        about, position, snapshot = self._now
        # What has been read ahead stands in the way of passing for free.
        if self._node.ahead or self._busy or self._running.run.closed:
            self._running.halt()
        self._busy = True
        try:
            stage = self._running.stage or self._revive()
            if not stage or not n:
                return 0
            passed = stage.pick(n)[1]
        except Exception as error:
            failure = getattr(error, "_iterstate_failure", None)
            if failure is None or failure in about.excused:
                error.add_note(
                    "skip() cannot get past this. It can leave out what a map fails on, unless a "
                    "zip, shard or full shuffle follows: move the map after those"
                )
                raise
            self._rewind((Pass(about.epoch, True, about.excused | {failure}), position, snapshot))
            return None
        if passed:
            self._now = (about, position, stage.snapshot())
        return passed

    def _begin(self, epoch: int) -> None:
        about = Pass(epoch)
        stage = self._running.build(self._node, about)
        self._end_loan((about, 0, stage.snapshot()))
        self._running.stage, self._finished, self._busy = stage, False, False

    def _revive(self) -> Builtin | None:
        if self._finished:
            return None
        about, _, snapshot = self._now
        return self._running.load(self._node, about, describe(snapshot), Rules())

    def _finish(self) -> None:
        on_end, self._on_end, self._finished = self._on_end, None, True
        self.close()
        if on_end:
            on_end()

    def _snapshot(self) -> Mark:
        lent = self._lent
        return lent() if lent else self._now

    def _rewind(self, mark: Mark) -> None:
        self._busy, self._finished = True, False
        self._end_loan(mark)
        self._running.halt()
        self._busy = False

    def _after_fork(self) -> None:
        """A forked child has none of the threads, and the worker processes are its parent's."""
        self._lock = threading.RLock()
        if self._running.run.pools:
            self._finalizer.detach()
            _inherited.append(self._running)
            self._running = Running()
            self._finalizer = weakref.finalize(self, self._running.close)

    def _saved_form(self, mark: Mark) -> Any:
        about, position, snapshot = mark
        return {
            "epoch": about.epoch,
            "position": position,
            "altered": about.altered,
            "excused": sorted(about.excused),
            "stages": flatten(describe(snapshot)),
        }

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        return [self._node.cuts]

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        trees = [unflatten(state["stages"]) for state in states]
        rules = Rules(options.allow, states[0]["epoch"])

        @functools.cache
        def all_ranks() -> list[Saved]:
            others = options.all_states() if options.all_states and len(states) == 1 else []
            return trees + [unflatten(state["stages"]) for state in others]

        if (tree := regroup(self._node, trees, rules)) is not None:
            if len({state["epoch"] for state in states}) > 1 or any(s["excused"] for s in states):
                raise MismatchError(
                    "its ranks were saved in different epochs, or after skipping failures. "
                    "Resume at the saved world size"
                )
            state = max(states, key=lambda state: state["position"])
            return self._try(state | {"altered": True}, tree, options, all_ranks)
        fitting, refusals = [], []
        for state, tree in zip(states, trees, strict=True):
            try:
                fitting.append(
                    (self._try(state, tree, options, all_ranks), state["epoch"], state["position"])
                )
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

    def _try(
        self, state: Any, tree: Saved, options: RestoreOptions, all_ranks: Callable[[], list[Saved]]
    ) -> Callable[[], None]:
        """Load into new stages. The present ones are left alone until the result is called."""
        rules, running = Rules(options.allow, state["epoch"], all_ranks=all_ranks), Running()
        about = Pass(state["epoch"], state["altered"], frozenset(state["excused"]))

        def commit() -> None:
            with self._lock:
                self._running.close()
                self._finalizer.detach()
                self._busy, self._finished, self._on_end = True, False, None
                self._running, self._finalizer = running, weakref.finalize(self, running.close)
                unused.detach()
                self._end_loan(now)
                self._busy = False
            for text in rules.findings.warnings:
                warn(f"restored although {text}")

        unused = weakref.finalize(commit, running.close)
        snapshot = running.load(self._node, about, tree, rules).snapshot()
        about = about._replace(altered=about.altered or rules.findings.altered)
        now = (about, state["position"], snapshot)
        return commit


_iterators: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()
_inherited: list[Running] = []  # A child must not even free these, which would run their clean-up.


def _after_fork() -> None:
    for iterator in _iterators:
        iterator._after_fork()


os.register_at_fork(after_in_child=_after_fork)
