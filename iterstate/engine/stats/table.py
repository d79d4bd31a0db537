"""The elements and the time of each stage, summed over its lanes, passes and workers."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..recipe import Recipe
from ..roles import Counts, role_of

# Where a stage stands: for each stage from the last one to it, the key under which that is read,
# and its kind. The key of a lone input is None, and the kind is empty if the plan is `implicit`.
Path: TypeAlias = tuple[tuple[str | None, str], ...]


class Figures(NamedTuple):
    elements: int = 0
    seconds: float = 0.0
    skipped: int = 0

    def minus(self, other: Figures) -> Figures:
        return Figures(*map(operator.sub, self, other))

    def at_least(self, other: Figures) -> Figures:
        return Figures(*map(max, self, other))  # type: ignore[arg-type]


_NOTHING = Figures()


class Failure(NamedTuple):
    """The first failure of a stage."""

    failed: Any  # It has the exception as `error`, and can be pickled.
    is_only_copy: bool  # If not, a copy that ended before a restore may have given elements.


class Details(NamedTuple):
    """How a stage is set up, for `iterstate profile`. Some stages exist only in a worker."""

    function: str = ""
    workers: int = 0
    executor: str = ""  # "thread", "process", or the name of an executor's class.
    inputs: int = 0
    needs_processes: bool = False  # Whether threads cannot run its function.
    is_indexed: bool = False
    skips: bool = False  # Whether it leaves out elements that it fails on.

    @classmethod
    def of(cls, recipe: Recipe) -> Details:
        options, settings = recipe.plan.options, recipe.plan.settings
        first = next(filter(callable, options.values()), None)
        function = "" if first is None else _name_of(first)
        executor = options.get("executor", "")
        executor = executor if isinstance(executor, str) else type(executor).__name__
        workers = workers if type(workers := options.get("workers")) is int else 0
        skips = _is_skip(settings.get("on_error")) or _is_skip(settings.get("too_long"))
        flags = recipe.plan.needs_callers_thread, recipe.indexed, skips
        return cls(function, workers, executor, len(recipe.inputs), *flags)


Update: TypeAlias = dict[Path, tuple[Figures, Details | None, Failure | None]]


class Row:
    """The running totals of one stage. Its open nodes have more elements to add."""

    __slots__ = ("distance", "elements", "failure", "has_given", "seconds", "skipped")

    def __init__(self, distance: int) -> None:
        self.distance = distance  # From the end of the pipeline, in stages.
        self.elements, self.seconds, self.skipped = 0, 0.0, 0
        self.failure: Failure | None = None  # See `Stats.raise_if_all_failed`.
        self.has_given = False  # Whether it is known to have given an element in this run.


class Gauge(Protocol):
    """The meter of an open node, whose elements are not yet in its row."""

    row: Row
    node: Any  # It is None once the node is closed.

    def elements(self) -> int: ...


class Stats:
    """The rows of one iterator, or of one pipeline in a worker.

    It takes no lock. Writers order their steps so that a reader on another thread may find too
    little but never too much, and `figures` keeps the highest that it has found.
    """

    def __init__(self) -> None:
        self.rows: dict[Path, Row] = {}
        self.details: dict[Path, Details] = {}
        self.gauges: set[Gauge] = set()
        self.highest: dict[Path, Figures] = {}
        self.reported: dict[Path, Figures] = {}
        self.is_paused = False
        self.began_midway = False  # Whether a part of this epoch was read before a restore.

    def row(self, path: Path) -> Row:
        return self.rows.get(path) or self.rows.setdefault(path, Row(len(path)))

    def figures(self) -> dict[Path, Figures]:
        was_paused, found = self.is_paused, self._measure()
        if not was_paused and not self.is_paused:
            for path, known in self.highest.items():
                found[path] = found.get(path, known).at_least(known)
            self.highest = found
        return self.highest

    def _measure(self) -> dict[Path, Figures]:
        rows = self.rows.copy()
        elements = {row: row.elements for row in rows.values()}
        for gauge in self.gauges.copy():
            if gauge.row in elements:
                elements[gauge.row] += gauge.elements()
        return {at: Figures(elements[row], row.seconds, row.skipped) for at, row in rows.items()}

    def next_update(self) -> Update:
        """Return what each stage has done since the last call, and the details of a new one."""
        before, self.reported = self.reported, self.figures()
        update: Update = {}
        for path, now in self.reported.items():
            added = now.minus(before[path]) if path in before else now
            details = None if path in before else self.details.get(path, Details())
            failure = self.rows[path].failure if added.skipped and not now.elements else None
            update[path] = added, details, failure
        return update

    def add(self, update: Update, below: Path) -> None:
        """Take in the work of a pipeline that is hosted by the stage at `below`."""
        for path, (figures, details, failure) in update.items():
            if details:
                self.details.setdefault(below + path, details)
            self._add(below + path, *figures)
            row = self.row(below + path)
            row.failure = row.failure or failure

    def _add(self, path: Path, elements: int, seconds: float, skipped: int) -> None:
        row = self.row(path)
        row.elements += elements
        row.seconds += seconds
        row.skipped += skipped

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what a restore reads again."""
        before, self.is_paused = self.figures(), True
        is_new = not any(figures.elements for figures in before.values())
        was_midway = self.began_midway
        self.began_midway |= is_new
        try:
            yield
            nodes = (gauge.node for gauge in self.gauges.copy())
            self.began_midway &= was_midway or any(node and node.position for node in nodes)
        finally:
            for path, after in self._measure().items():
                if after != (earlier := before.get(path, _NOTHING)):
                    self._add(path, *earlier.minus(after))
            self.is_paused = False

    def raise_if_all_failed(self, below: Path = (), exactly: bool = False) -> None:
        """Raise the first failure of a stage at or before `below` that has never given an element.

        A stage that skips failures, but fails on everything, has a bug and not bad data. Lanes,
        passes and the inputs of an interleave each run their own copy of it, so the copies are
        judged together, by their row.
        """
        for path, row in self.rows.copy().items():
            is_meant = below == (path if exactly else path[: len(below)])
            if row.failure and not row.has_given and is_meant:
                row.has_given = self.figures()[path].elements > 0
                if not row.has_given and (row.failure.is_only_copy or not self.began_midway):
                    raise row.failure.failed.error.with_traceback(None)

    def end_epoch(self) -> None:
        self.raise_if_all_failed()
        self.began_midway = False
        for row in self.rows.copy().values():
            row.failure = None

    def stages(self) -> dict[Path, Figures]:
        """Return the figures of the stages that the user wrote, upstream first."""
        figures = self.figures().copy()
        paths = _upstream_first(figures)
        for path in paths:
            if not path[-1][1]:  # The time of an implicit stage goes to the one that put it there.
                own = figures[path[:-1]]
                figures[path[:-1]] = own._replace(seconds=own.seconds + figures[path].seconds)
        return {path: figures[path] for path in paths if path[-1][1]}

    def report(self, find_counts: Callable[[], Counts]) -> list[dict[str, Any]]:
        """Return what `Iterator.stats` does. Finding the counts may mean asking the workers."""
        report, counts = list[dict[str, Any]](), functools.cache(find_counts)
        for path, figures in self.stages().items():
            kind = path[-1][1]
            report.append({"stage": kind, "elements": figures.elements, "seconds": figures.seconds})
            if figures.skipped or self.details.get(path, Details()).skips:
                report[-1]["skipped"] = figures.skipped
            if role_of(kind, {}).mixes:
                report[-1]["sources"] = counts().get(keys_in(path), {})
        return report


def keys_in(path: Path) -> tuple[str, ...]:
    return tuple(key for key, _ in path if key is not None)


def _upstream_first(paths: Iterable[Path]) -> list[Path]:
    """Put each stage after its inputs. The paths come in the order in which they were made."""
    chains: dict[Path, list[int]] = {}
    for number, path in enumerate(paths):
        chains[path] = [*chains.get(path[:-1], ()), number]
    return sorted(chains, key=lambda path: [*chains[path], sys.maxsize])


def _is_skip(policy: Any) -> bool:
    return type(policy) is str and policy == "skip"


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    if name == "<lambda>" and hasattr(function, "__code__"):
        return f"lambda at line {function.__code__.co_firstlineno}"
    return name if isinstance(name, str) else type(function).__name__
