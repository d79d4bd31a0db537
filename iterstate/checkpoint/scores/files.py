"""The files that give checkpoints their scores, and the rule that says which are the best.

They are empty, and their names say everything. So they appear atomically, and a listing reads them.
"""

import math
import re
from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple, Self

SIGNS = {"lowest": 1, "highest": -1}
_NUMBER = r"nan|-?inf|-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?"
_SCORE = re.compile(rf"([0-9]{{12,}})\.([0-9a-f]{{16}})\.([0-9]+)_({_NUMBER})\.score")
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
    """The scores and rules in a listing. They are kept in order, so that a save need not sort."""

    def __init__(self, previous: Self | None = None) -> None:
        self.rules: set[Rule] = set(previous.rules) if previous else set()
        self.by_step: dict[int, frozenset[Score]] = dict(previous.by_step) if previous else {}
        self._ranked: dict[str, list[tuple[float, Score]]] = {
            best_is: list(previous._ranked[best_is]) if previous else [] for best_is in SIGNS
        }

    def toggle(self, name: str) -> None:
        """Take note of a file that has appeared or gone. Other kinds of file are ignored."""
        if found := _RULE.fullmatch(name):
            self.rules ^= {Rule(int(found[1]), found[2])}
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

    def ranked(self, best_is: str) -> Iterator[Score]:
        """Yield all scores but NaN, the best first. Of equal ones, the earlier step is better."""
        return (score for _, score in self._ranked[best_is])

    def latest(self, step: int, digest: str | None) -> Score | None:
        return max((s for s in self.by_step.get(step, ()) if s.digest == digest), default=None)

    def following(self, step: int, digest: str, value: float) -> Score:
        """Return a score that takes the place of any that this checkpoint has."""
        latest = self.latest(step, digest)
        return Score(step, digest, latest.number + 1 if latest else 1, repr(value))
