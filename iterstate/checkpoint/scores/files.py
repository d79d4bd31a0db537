"""The files that give checkpoints their scores, and the rule that says which are the best.

They are empty, and their names say everything. So they appear atomically, and a listing reads them.
"""

import math
import re
from bisect import bisect_left, insort
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple, Self

from ..folder.catalog import Catalog

SIGNS = {"lowest": 1, "highest": -1}
_NUMBER = r"nan|-?inf|-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?"
_SCORE = re.compile(rf"([0-9]{{12,}})\.([0-9a-f]{{16}})\.([0-9]+)_({_NUMBER})\.score")
_MARK = re.compile(r"([0-9]{12}|[1-9][0-9]{12,})\.pruning")
_RULE = re.compile(r"keep-best-(0|[1-9][0-9]*)-(lowest|highest)")


class _Default(str):
    """Tells the default of `best_is` from the same word given by the user."""


DEFAULT_BEST_IS: str = _Default("lowest")


class Rule(NamedTuple):
    """A saver's `keep_best` and `best_is`. The folder records it, for reruns and evaluators."""

    keep: int = 0
    best_is: str = "lowest"

    @property
    def name(self) -> str:
        return f"keep-best-{self.keep}-{self.best_is}"

    def __str__(self) -> str:
        return f'keep_best={self.keep}, best_is="{self.best_is}"'


class Score(NamedTuple):
    """The score of the checkpoint of `step` whose contents have this `digest`."""

    step: int
    digest: str
    number: int  # A checkpoint may be scored again, and the highest number counts.
    text: str  # The value. As a float, a NaN would not equal itself.

    @property
    def value(self) -> float:
        return float(self.text)

    @property
    def name(self) -> str:
        return f"{self.step:012}.{self.digest}.{self.number}_{self.text}.score"


class Scores:
    """The scores and rules in one listing of the folder.

    Given the `previous` ones, it parses only the names that changed. It keeps the scores in order,
    so that a save need not sort.

    Attributes:
        marked: The steps that a save is about to prune, or was when it was killed.
    """

    def __init__(self, catalog: Catalog, previous: Self | None = None) -> None:
        self.catalog = catalog
        self.marked: set[int] = set(previous.marked) if previous else set()
        self.rules: set[Rule] = set(previous.rules) if previous else set()
        self.by_step: dict[int, frozenset[Score]] = dict(previous.by_step) if previous else {}
        self._ranked: dict[str, list[tuple[float, Score]]] = {
            best_is: list(previous._ranked[best_is]) if previous else [] for best_is in SIGNS
        }
        for name in catalog.others ^ previous.catalog.others if previous else catalog.others:
            self.toggle(name)

    def toggle(self, name: str) -> None:
        """Take note of a file that has appeared or gone. Other kinds of file are ignored."""
        if found := _RULE.fullmatch(name):
            self.rules ^= {Rule(int(found[1]), found[2])}
        elif found := _MARK.fullmatch(name):
            self.marked ^= {int(found[1])}
        elif found := _SCORE.fullmatch(name):
            score = Score(int(found[1]), found[2], int(found[3]), found[4])
            if scores := self.by_step.pop(score.step, frozenset()) ^ {score}:
                self.by_step[score.step] = scores
            for best_is, ranked in () if math.isnan(score.value) else self._ranked.items():
                row = SIGNS[best_is] * score.value, score
                if score in scores:
                    insort(ranked, row)
                else:
                    del ranked[bisect_left(ranked, row)]

    def listed_again(self) -> Self:
        return type(self)(Catalog(self.catalog.store, self.catalog), self)

    def latest(self, step: int, digest: str | None) -> Score | None:
        return max((s for s in self.by_step.get(step, ()) if s.digest == digest), default=None)

    def of(self, step: int) -> Score | None:
        is_scored = step in self.catalog.manifests and step in self.by_step
        return self.latest(step, self.catalog.digest(step)) if is_scored else None

    def best(self, rule: Rule) -> list[int]:
        """Return the steps that a rule keeps, the best first. Only their manifests are read.

        NaN is never the best. Of equal scores, the earlier step is better.
        """
        ranked = (score for _, score in self._ranked[rule.best_is])
        return list(islice((s.step for s in ranked if s == self.of(s.step)), rule.keep))

    def without_best(self, steps: Iterable[int]) -> list[int]:
        best = {step for rule in self.rules for step in self.best(rule)}
        return [step for step in steps if step not in best]

    def write(self, step: int, digest: str, value: float) -> None:
        """Write a score that takes the place of any that this checkpoint has."""
        number = latest.number + 1 if (latest := self.latest(step, digest)) else 1
        self.catalog.touch(Score(step, digest, number, repr(value)).name)


def mark_name(step: int) -> str:
    return f"{step:012}.pruning"
