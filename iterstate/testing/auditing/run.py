"""Running all ranks' pipelines for an audit."""

import time
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

from ... import args
from ...api.pipeline import Pipeline
from ...engine.context import Context
from ...engine.recipe import ENDLESS, Recipe, recipe_of
from ...engine.resumable import LoopSource
from ...progress import progress_bar
from .counting import Counts
from .epoch import Books, Epoch
from .findings import Findings
from .following import FollowingNode, Scope
from .observing import EndlessError
from .places import Place, Worker
from .report import AuditReport
from .tally import HELD_OUT, TRAINED
from .unlisted import unlisted_files

MakePipeline = Callable[[int, int], Pipeline[Any]]

# Steps are read several at a time while that is quick, which also bounds the memory that they take.
_QUICK_SECONDS, _MOST_STEPS, _MOST_RECORDS = 0.002, 1024, 4096
_REPORTED = ".*(has run dry|follows a repeat of too few files)"  # The report has these warnings.


def audit(
    make_pipeline: MakePipeline,
    *,
    world_size: int = 1,
    epochs: int = 1,
    steps: int | None = None,
    against: MakePipeline | Pipeline[Any] | None = None,
) -> AuditReport:
    """Run a pipeline for all ranks in this process, and report which records it delivers.

    It finds ranks that overlap, records that never come, a starved source, a leak into validation,
    and a poor shuffle. A record is known by its file and number, or by its position in another
    source, and never by its value.

    Args:
        make_pipeline: Gives the pipeline of one rank, as `make_pipeline(rank, world_size)`. If
            the ranks list different files, it is also called with `(0, 1)`, to find any that none
            of them lists.
        world_size: The number of ranks.
        epochs: How many epochs to run, as a `Loader` would. Some mistakes need 2 to show.
        steps: The most steps to run on each rank, in all epochs together. An endless pipeline
            needs it.
        against: What must share no record with it, such as the validation set. It is a function
            like `make_pipeline`, or a pipeline.

    Returns:
        A report that prints well. Its `problems` are sentences, and a sound pipeline has none.

    Raises:
        TypeError: If `make_pipeline` is not a function that returns a pipeline.
        ValueError: If a pipeline is endless and `steps` is not given.

    Example:
        >>> import iterstate as its
        >>> from iterstate.testing import audit
        >>> def make_pipeline(rank, world_size):
        ...     return its.range(1000).shuffle().shard(rank, world_size).batch(10)
        >>> report = audit(make_pipeline, world_size=4)
        >>> report.records, report.missed, report.repeated, report.steps, report.problems
        (1000, 0, 0, [25, 25, 25, 25], [])
    """
    world_size, epochs = args.whole("world_size", world_size, 1), args.whole("epochs", epochs, 1)
    steps = args.whole_or_none("steps", steps, 1)
    if isinstance(make_pipeline, Pipeline):
        raise TypeError(
            "audit takes a function of the rank and the world size, not a pipeline. For one rank, "
            "write audit(lambda rank, world_size: pipeline)"
        )
    books = Books()
    ours = Job("make_pipeline", make_pipeline, world_size, steps)
    findings = Findings(books, ours.last, [recipe.length for recipe in ours.recipes])
    theirs = None if against is None else Job("against", against, world_size, steps)
    findings.last_of_against = theirs.last if theirs else None
    total = sum(job.total_steps(epochs) for job in (ours, theirs) if job)
    bar = progress_bar("audit", total if total < ENDLESS else None, unit=" steps", delay=1)
    with bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", _REPORTED)
        for number in range(epochs):
            if ours.has_steps_left:
                books.tally.start_epoch()
                findings.counts.append(Counts(ours.run(Epoch(books, number), bar)))
            if theirs and theirs.has_steps_left:
                findings.against.append(theirs.run(Epoch(books, number, is_against=True), bar))
            if theirs:
                findings.in_both.append(books.tally.count_by_set(TRAINED | HELD_OUT))
    if world_size > 1 and findings.slices:
        findings.unlisted = unlisted_files(make_pipeline, ours.recipes)
    return AuditReport(findings)


def what_to_return(made: object) -> str:
    """Return the end of a message about a function that has not returned a pipeline."""
    text = f", not {type(made).__name__}"
    if isinstance(made, LoopSource):
        return (
            f"{text}. Return the pipeline itself, without Loader(...) or iter(...) around it. A "
            "DataLoader has no pipeline, and cannot be audited"
        )
    return text + ". Add a return statement" * (made is None)


class Job:
    """The pipelines of all ranks. In each epoch they run one after another."""

    def __init__(self, name: str, make: Any, world_size: int, steps: int | None) -> None:
        if isinstance(make, Pipeline):
            self.recipes: list[Recipe] = [make._recipe]
        else:
            made = [args.function(name, make)(rank, world_size) for rank in range(world_size)]
            if isinstance(made[0], LoopSource):
                raise TypeError(f"{name} must return a Pipeline{what_to_return(made[0])}")
            self.recipes = [recipe_of(pipeline, f"what {name} returns") for pipeline in made]
        if steps is None and any(recipe.endless for recipe in self.recipes):
            raise EndlessError("against" if name == "against" else "the pipeline")
        self.last, self.is_limited = Place(self.recipes[0]), steps is not None
        self.steps_left = [steps or ENDLESS] * len(self.recipes)

    @property
    def has_steps_left(self) -> bool:
        return all(self.steps_left)

    def total_steps(self, epochs: int) -> float:
        lengths = (ENDLESS if r.length is None else r.length * epochs for r in self.recipes)
        return sum(map(min, lengths, self.steps_left))

    def run(self, epoch: Epoch, bar: Any) -> Epoch:
        epoch.is_limited = self.is_limited
        for rank, recipe in enumerate(self.recipes):
            context = Context.at_start(epoch.number, is_inline=True)
            epoch.start_rank()
            with closing(context.run), closing(FollowingNode(recipe, context)) as node:
                node.clock.is_on = False  # Nobody asks for its stats.
                node.attach(epoch, self.last, Scope(Worker(rank)), [])
                self.read(node, self.steps_left[rank], bar)
            epoch.end_rank()
            self.steps_left[rank] -= epoch.steps[rank]
        return epoch

    def read(self, node: FollowingNode, limit: float, bar: Any) -> None:
        epoch, count = node.epoch, 1
        while not node.ended and node.position < limit:
            start = time.perf_counter()
            bar.update(len(node.read(int(min(count, limit - node.position)))))
            is_quick = time.perf_counter() - start < _QUICK_SECONDS
            is_small = epoch.deliver(node.out) < _MOST_RECORDS
            node.out.clear()
            count = min(2 * count, _MOST_STEPS) if is_quick and is_small else max(1, count // 2)
        length = node.recipe.length
        if not node.recipe.endless and (length is None or node.position >= length):
            node.read(1)  # The limit may have fallen on the last step.
        if node.ended:
            node.meter.stats.end_epoch()
        else:
            epoch.is_complete = False
