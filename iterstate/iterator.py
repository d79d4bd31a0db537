"""One pass over a pipeline."""

import sys
import threading
import weakref
from collections.abc import Callable
from itertools import islice
from operator import length_hint
from typing import Any, Generic, NamedTuple, Self, TypeVar

from .core import args
from .core.errors import MismatchError, warn
from .core.node import Context, Node, Run
from .core.restore import (
    OtherShardError,
    Rules,
    Saved,
    Snapshot,
    describe,
    flatten,
    regroup,
    unflatten,
)
from .core.stage import Builtin
from .core.state import Resumable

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
        run, self.run = self.run, Run()
        run.close()  # First, as that wakes any stage that waits for a worker.
        self.halt()


class Iterator(Resumable, Generic[T]):
    """One pass over a pipeline, from `iter(pipeline)` or `pipeline.iterate(epoch)`.

    It holds a snapshot from after the last element that it delivered. Whatever goes wrong in the
    stages, it throws them away and builds new ones from that snapshot.
    """

    _kind = "Iterator"
    _now: Mark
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

    @property
    def position(self) -> int:
        """How many elements it has delivered or skipped."""
        return self._mark()[1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        element: T
        for element in self._loan:
            return element
        with self._lock:
            if self._lent:
                self._end_loan(self._lent())
            before = self._now
            try:
                stage = self._running.stage or self._revive()
                if stage and (block := stage.read(1)):
                    element = block[0]
                    self._now = (before[0], before[1] + 1, stage.snapshot())
                    if stage.lends and (loan := stage.lend()):
                        self._borrow(*loan)
                    return element
            except BaseException as error:
                self._rewind(before)
                if isinstance(error, StopIteration):
                    raise RuntimeError("a stage raised StopIteration") from error
                raise
            self._finish()
            raise StopIteration

    def skip(self, n: int) -> int:
        """Pass `n` elements, computing as little as it can, and return how many there were.

        An element that a map fails on counts as one, so `skip(1)` gets past it.
        """
        n = args.whole("n", n)
        with self._lock:
            self._on_end = None
            lent = len(list(islice(self._loan, min(n, sys.maxsize))))
            if lent == n:
                return n
            self._end_loan(before := self._mark())
            n, failures = n - lent, 0
            try:
                while (passed := self._try_skip(n - failures)) is None:
                    failures += 1
            except BaseException:
                self._rewind(before)
                raise
            about, position, snapshot = self._now
            self._now = (about, position + passed + failures, snapshot)
            return lent + passed + failures

    def close(self) -> None:
        if self._lent:
            self._end_loan(self._lent())
        self._running.close()

    def __repr__(self) -> str:
        return f"<Iterator at {self.position} of {self._node!r}>"

    def _borrow(self, block: list[Any], snapshot_at: Callable[[int], Snapshot]) -> None:
        loan, (about, position, _) = iter(block), self._now

        def mark() -> Mark:
            count = len(block) - length_hint(loan)
            return about, position + count, snapshot_at(count)

        self._lent = mark
        self._loan = loan

    def _end_loan(self, mark: Mark) -> None:
        self._loan = ()
        self._now = mark
        self._lent = None

    def _try_skip(self, n: int) -> int | None:
        """Pass `n` elements, or return None after excusing the one that failed."""
        about, position, snapshot = self._now
        if self._node.ahead:  # What has been read ahead stands in the way of passing for free.
            self._running.halt()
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
        self._running.stage, self._finished = stage, False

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

    def _mark(self) -> Mark:
        lent = self._lent
        return lent() if lent else self._now

    def _rewind(self, mark: Mark) -> None:
        self._end_loan(mark)
        self._finished = False
        self._running.halt()

    def _describe(self, mark: Mark) -> Any:
        about, position, snapshot = mark
        return {
            "epoch": about.epoch,
            "position": position,
            "altered": about.altered,
            "excused": sorted(about.excused),
            "stages": flatten(describe(snapshot)),
        }

    def _cuts(self) -> list[tuple[tuple[int, int], ...]]:
        return [self._node.cuts]

    def _prepare(self, states: list[Any], allow: frozenset[str]) -> Callable[[], None]:
        trees = [unflatten(state["stages"]) for state in states]
        rules = Rules(allow, states[0]["epoch"])
        if (tree := regroup(self._node, trees, rules)) is not None:
            if len({state["epoch"] for state in states}) > 1 or any(s["excused"] for s in states):
                raise MismatchError(
                    "its ranks were saved in different epochs, or after skipping failures. "
                    "Resume at the saved world size"
                )
            state = max(states, key=lambda state: state["position"])
            return self._try(state | {"altered": True}, tree, allow)
        fitting, refusals = [], []
        for state, tree in zip(states, trees, strict=True):
            try:
                fitting.append((self._try(state, tree, allow), state["epoch"], state["position"]))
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

    def _try(self, state: Any, tree: Saved, allow: frozenset[str]) -> Callable[[], None]:
        """Load into new stages. The present ones are left alone until the result is called."""
        rules, running = Rules(allow, state["epoch"]), Running()
        about = Pass(state["epoch"], state["altered"], frozenset(state["excused"]))

        def commit() -> None:
            with self._lock:
                self._finalizer()
                unused.detach()
                self._running, self._finalizer = running, weakref.finalize(self, running.close)
                self._end_loan(now)
                self._finished, self._on_end = False, None
            for text in rules.findings.warnings:
                warn(f"restored although {text}")

        unused = weakref.finalize(commit, running.close)
        snapshot = running.load(self._node, about, tree, rules).snapshot()
        about = about._replace(altered=about.altered or rules.findings.altered)
        now = (about, state["position"], snapshot)
        return commit
