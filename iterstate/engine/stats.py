"""The elements and the time of each stage, summed over its lanes, passes and workers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .counts import COUNTERS, Counts
from .recipe import Recipe

if TYPE_CHECKING:
    from .node import Node

# Where a stage stands: for each stage from the last one to it, the key under which that is read,
# and its kind. The key of a lone input is None, and the kind is empty if the plan is `implicit`.
Path: TypeAlias = tuple[tuple[str | None, str], ...]


class Figures(NamedTuple):
    elements: int = 0
    seconds: float = 0.0

    def minus(self, other: Figures) -> Figures:
        return Figures(self.elements - other.elements, self.seconds - other.seconds)

    def at_least(self, other: Figures) -> Figures:
        return Figures(max(self.elements, other.elements), max(self.seconds, other.seconds))


class Details(NamedTuple):
    """How a stage is set up, for `iterstate profile`. Some stages exist only in a worker."""

    function: str = ""
    workers: int = 0
    executor: str = ""  # "thread", "process", or the name of an executor's class.
    inputs: int = 0
    needs_processes: bool = False  # Whether threads cannot run its function.
    is_indexed: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> Details:
        options = recipe.plan.options
        function = next((_name_of(one) for one in options.values() if callable(one)), "")
        executor = options.get("executor", "")
        executor = executor if isinstance(executor, str) else type(executor).__name__
        workers = workers if type(workers := options.get("workers")) is int else 0
        flags = recipe.plan.needs_callers_thread, recipe.indexed
        return cls(function, workers, executor, len(recipe.inputs), *flags)


Update: TypeAlias = dict[Path, tuple[int, float, Details | None]]


class Row:
    """The running totals of one stage. Its open nodes have more elements to add."""

    __slots__ = ("distance", "elements", "seconds")

    def __init__(self, distance: int) -> None:
        self.distance = distance  # From the end of the pipeline, in stages.
        self.elements, self.seconds = 0, 0.0


class Stats:
    """The rows of one iterator, or of one pipeline in a worker.

    It takes no lock. Writers order their steps so that a reader on another thread may find too
    little but never too much, and `figures` keeps the highest that it has found.
    """

    def __init__(self) -> None:
        self.rows: dict[Path, Row] = {}
        self.details: dict[Path, Details] = {}
        self.nodes: set[Node] = set()  # The open ones.
        self.highest: dict[Path, Figures] = {}
        self.reported: dict[Path, Figures] = {}
        self.is_paused = False

    def row(self, path: Path) -> Row:
        return self.rows.get(path) or self.rows.setdefault(path, Row(len(path)))

    def figures(self) -> dict[Path, Figures]:
        was_paused, found = self.is_paused, self._measure()
        if not was_paused and not self.is_paused:
            known = self.highest
            self.highest = {p: f.at_least(known.get(p, f)) for p, f in found.items()}
        return self.highest

    def _measure(self) -> dict[Path, Figures]:
        rows = self.rows.copy()
        elements = {row: row.elements for row in rows.values()}
        for node in self.nodes.copy():
            if (meter := node.meter).row in elements and meter.counts:
                elements[meter.row] += meter.elements(node)
        return {path: Figures(elements[row], row.seconds) for path, row in rows.items()}

    def next_update(self) -> Update:
        """Return what each stage has done since the last call, and the details of a new one."""
        before, self.reported = self.reported, self.figures()
        return {
            path: (*now.minus(before[path]), None)
            if path in before
            else (*now, self.details.get(path, Details()))
            for path, now in self.reported.items()
        }

    def add(self, update: Update, below: Path) -> None:
        """Take in the work of a pipeline that is hosted by the stage at `below`."""
        for path, (elements, seconds, details) in update.items():
            if details:
                self.details.setdefault(below + path, details)
            self._add(below + path, elements, seconds)

    def _add(self, path: Path, elements: int, seconds: float) -> None:
        row = self.row(path)
        row.elements += elements
        row.seconds += seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what a restore reads again."""
        before, self.is_paused = self.figures(), True
        try:
            yield
        finally:
            for path, after in self._measure().items():
                self._add(path, *before.get(path, Figures()).minus(after))
            self.is_paused = False

    def stages(self) -> dict[Path, Figures]:
        """Return the figures of the stages that the user wrote, upstream first."""
        figures = self.figures().copy()
        paths = _upstream_first(figures)
        for path in paths:
            if not path[-1][1]:  # The time of an implicit stage goes to the one that put it there.
                elements, seconds = figures[path[:-1]]
                figures[path[:-1]] = Figures(elements, seconds + figures[path].seconds)
        return {path: figures[path] for path in paths if path[-1][1]}

    def report(self, find_counts: Callable[[], Counts]) -> list[dict[str, Any]]:
        """Return what `Iterator.stats` does. Finding the counts may mean asking the workers."""
        report, counts = list[dict[str, Any]](), functools.cache(find_counts)
        for path, figures in self.stages().items():
            kind = path[-1][1]
            report.append({"stage": kind} | figures._asdict())
            if kind in COUNTERS and COUNTERS[kind].has_sources:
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


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    if name == "<lambda>" and hasattr(function, "__code__"):
        return f"lambda at line {function.__code__.co_firstlineno}"
    return name if isinstance(name, str) else type(function).__name__
