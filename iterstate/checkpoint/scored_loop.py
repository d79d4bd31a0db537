"""The part that the training loop plays in scoring."""

import contextlib
from collections.abc import Generator
from typing import Any

from .loop import Loop


class ScoredLoop(Loop):
    """Saves a scored step again once it is over, and keeps its score.

    `score` saves in the middle of a step, so a rerun from there would miss the rest of that step.
    """

    def run(self, expects_steps: bool) -> Generator[tuple[int, Any], None, None]:
        scoring = self.saver._context.scoring
        scoring.is_unfinished = False
        with contextlib.closing(super().run(expects_steps)) as steps:
            while True:
                try:
                    scoring.in_loop = True
                    pair = [next(steps)]
                except StopIteration:
                    return
                finally:
                    scoring.in_loop = False
                yield pair.pop()  # A variable would keep the element alive during the next fetch.

    def elements_wanted(self) -> int:
        """The loop calls this between any two steps."""
        step, scoring = self.saver.step, self.context.scoring
        if scoring.is_unfinished and scoring.scored == step:
            self.saver.save(step, wait=False)
            self.saved_step = step
        return super().elements_wanted()
