"""`iterstate profile`: run a pipeline, and show which of its stages take the time."""

import contextlib
import math
import textwrap
import threading
from collections import defaultdict
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, NamedTuple

from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..engine.iterator import Iterator
from ..engine.roles import role_of
from ..engine.stats.counts import LANE, OPENED
from ..engine.stats.table import Details, Figures, Path, keys_in
from ..errors import printable, quoted
from ..progress import progress_bar
from .common import Report, Row, UsageError, call_target, failure, raised
from .profile_advice import Slowest, advice_for
from .profile_probe import behavior_of, time_limit

_BAR_WIDTH, _TEXT_WIDTH = 20, 90
_GRACE_SECONDS = 1.0  # How long a read may go on after the time is up.
_LEAST_EXPLAINED = 0.5  # The stages of a pipeline with no overhead explain all its time, or more.


class _Measured(NamedTuple):
    elements: int
    seconds: float
    first_seconds: float | None
    stages: dict[Path, Figures]
    details: dict[Path, Details]


def run(target: str, seconds: float, elements: int | None) -> Report:
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be a number above 0, not {seconds}")
    if elements is not None and elements < 1:
        raise UsageError(f"--elements must be at least 1, not {elements}")
    iterator = _iterator_of(target)
    try:
        measured = _measure(iterator, seconds, elements or math.inf)
    except (Exception, SystemExit) as error:
        return failure(f"{target} {raised(error)}")
    if not measured.elements and measured.seconds < seconds:
        return failure(f"{target} gave no elements, so there is nothing to profile")
    rows = _rows(measured)
    path = max(rows, key=lambda path: rows[path]["share"])
    behavior = behavior_of(iterator._recipe, path, max(seconds, _GRACE_SECONDS))
    data = {
        "ok": measured.elements > 0,
        "elements": measured.elements,
        "seconds": measured.seconds,
        "first_element_seconds": measured.first_seconds,
        "stages": list(rows.values()),
        "slowest": list(rows).index(path),
        "behavior": behavior,
        "advice": advice_for(_slowest(measured, path, behavior)),
    }
    return Report(measured.elements > 0, data, _lines(data))


def _iterator_of(target: str) -> Iterator[Any]:
    """Return the iterator of what the function makes. That of a loader gives one epoch."""
    made = call_target(target)[1]
    if isinstance(made, Pipeline):
        return made.iterate()
    iterator = getattr(made, "_iterator", None) if isinstance(made, Loader) else made
    if not isinstance(iterator, Iterator):
        raise UsageError(
            f"{quoted(target)} must return a Pipeline, or an Iterator or Loader of one, "
            f"not {type(made).__name__}"
        )
    return iterator


def _measure(iterator: Iterator[Any], seconds: float, elements: float) -> _Measured:
    stats, count, first_seconds = iterator._runner.stats, 0, None
    before = stats.stages()  # The function may have read from it.
    with iterator:
        with _progress_shown(seconds, lambda: count), time_limit(seconds + _GRACE_SECONDS):
            start = perf_counter()
            for _ in iterator:
                count += 1
                elapsed = perf_counter() - start
                first_seconds = first_seconds or elapsed
                if elapsed >= seconds or count >= elements:
                    break
        elapsed = perf_counter() - start
    stages = {path: now.minus(before.get(path, Figures())) for path, now in stats.stages().items()}
    details = defaultdict(Details, stats.details)
    for path, host in stats.details.items():
        if not path[-1][1]:  # The workers of `lanes` belong to an implicit stage around each lane.
            details[path[:-1]] = host._replace(inputs=stats.details[path[:-1]].inputs)
    return _Measured(count, elapsed, first_seconds, stages, details)


@contextlib.contextmanager
def _progress_shown(seconds: float, count: Callable[[], int]) -> Generator[None, None, None]:
    """Show how far the run has come. Another thread draws it, so a long read does not stop that."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    done = threading.Event()

    def draw(start: float) -> None:
        while not done.wait(0.2):
            bar.n = min(perf_counter() - start, seconds)
            bar.set_postfix_str(f"{count():,} elements")

    with progress_bar("Profiling", seconds, bar_format=layout) as bar:
        (thread := threading.Thread(target=draw, args=[perf_counter()], daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _rows(measured: _Measured) -> dict[Path, Row]:
    """A stage's share is of the seconds for each worker, as workers run side by side."""
    rows = dict[Path, Row]()
    for path, figures in measured.stages.items():
        rows[path] = {
            "stage": path[-1][1],
            "function": measured.details[path].function or None,
            "branch": [key for key in keys_in(path) if key not in (LANE, OPENED)],
            "workers": _workers(path, measured.details),
            "elements": figures.elements,
            "seconds": figures.seconds,
        }
    loads = [row["seconds"] / max(row["workers"], 1) for row in rows.values()]
    total = sum(loads) or 1.0
    for row, load in zip(rows.values(), loads, strict=True):
        row["share"] = load / total
    return rows


def _workers(path: Path, details: dict[Path, Details]) -> int:
    """Return how many workers run a stage: its own, times those of the lanes that it is in."""
    is_lanes = any(other[:-1] == path and other[-1][0] == LANE for other in details)
    workers = 0 if is_lanes else details[path].workers
    for at, (key, _) in enumerate(path):
        if key == LANE:
            lanes = details[path[:at]]
            each_has_a_thread = any(role_of(kind, {}).prefetches for _, kind in path[at:-1])
            if side_by_side := lanes.inputs if each_has_a_thread else lanes.workers:
                workers = max(workers, 1) * side_by_side
    return workers


def _slowest(measured: _Measured, path: Path, behavior: Any) -> Slowest:
    details, (elements, seconds, _) = measured.details, measured.stages[path]
    lanes = [details[path[:at]] for at, (key, _) in enumerate(path) if key == LANE]
    later = [path[:at] for at in range(1, len(path))]
    feeds_full_shuffle = any(role_of(p[-1][1], {}).shuffles for p in later if details[p].is_indexed)
    seconds_each = seconds / max(elements, 1)
    inner = lanes[-1] if lanes else None
    return Slowest(path[-1][1], details[path], seconds_each, behavior, inner, feeds_full_shuffle)


def _label(row: Row) -> str:
    branch = "".join(f"[{key}] " for key in row["branch"])
    return printable(branch + row["stage"] + f"({row['function']})" * bool(row["function"]))


def _lines(data: Row) -> list[str]:
    rows, count, seconds = data["stages"], data["elements"], data["seconds"]
    if count:
        rate, first = count / seconds, data["first_element_seconds"]
        headline = (
            f"{count:,} element{'s' * (count != 1)} in {seconds:.2f} s, "
            f"or {rate:,.{2 * (rate < 100)}f} a second. The first took {first:.2f} s."
        )
    else:
        headline = f"No element came in {seconds:.2f} s. This is where that time went."
    width = max(5, *(len(_label(row)) for row in rows))
    lines = [headline, "", f"{'stage':{width}}  {'elements':>11}  seconds  workers  share"]
    for row in rows:
        figures = f"{row['elements']:>11,}  {row['seconds']:7.2f}  {row['workers'] or '':>7}"
        bar = "#" * round(_BAR_WIDTH * row["share"])
        lines.append(f"{_label(row):{width}}  {figures}  {row['share']:5.0%}  {bar}".rstrip())
    lines.append("")
    explained = sum(row["seconds"] / max(row["workers"], 1) for row in rows) / seconds
    if explained < _LEAST_EXPLAINED:
        note = (
            f"The stages explain only {explained:.0%} of the time. The rest went to starting "
            "workers, to handing elements over, or to work that had not finished."
        )
        lines += textwrap.wrap(note, _TEXT_WIDTH)
    behavior = f" It {data['behavior']}." if data["behavior"] else ""
    return [*lines, f"Slowest: {_label(rows[data['slowest']])}.{behavior}", data["advice"]]
