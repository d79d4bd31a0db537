"""Finding the checkpoint that a run goes on from."""

import contextlib
import logging

from ..errors import CorruptError
from .folder.catalog import read_manifest, storage_errors
from .folder.manifest import decode
from .folder.read import Restore

log = logging.getLogger("iterstate")


class Resume(Restore):
    """Restores the newest checkpoint whose step was over when it was saved.

    `score` saves in the middle of a step of the loop, which saves again when that step is over. A
    run that went on from the first of the two would miss the rest of the step.
    """

    def steps(self) -> list[int]:
        return self.ranks.run_on_rank_zero("list", self.finished_steps)

    def finished_steps(self) -> list[int]:
        catalog = self.list_again()
        steps = list(catalog.steps)
        while steps and steps[-1] in catalog.scores.by_step and self.is_unfinished(steps[-1]):
            if len(steps) == 1 and self.only is not None:  # An evaluator has nothing better.
                break
            step = steps.pop()
            log.warning(
                "checkpoint %d is passed over, as score() saved it in the middle of training. To "
                "load it all the same, call restore(%d)",
                *(step, step),
            )
        return steps

    def is_unfinished(self, step: int) -> bool:
        with storage_errors(self.store, f"read step {step}"), contextlib.suppress(CorruptError):
            manifest = decode(read_manifest(self.store, step) or b"", step)
            return bool(manifest.journal.get("unfinished"))
        return False
