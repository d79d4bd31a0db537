"""Noticing scripts that would not resume exactly. These only warn or raise, and change no batch."""

import dis
import gc
import itertools
import sys
import time
import traceback
from typing import Any

from ....checkpoint import branching
from ....errors import Error, warn
from .seeded_order import Shuffled

_SECOND = "Make a second DataLoader for the other loop"
_TWO_LOOPS = (
    "two different loops read this DataLoader, and each pass counts, so loader.epoch is not the "
    f"script's epoch. {_SECOND}, or call loader.set_epoch after it, or count the epochs yourself"
)


def site_of_loop() -> list[tuple[Any, int, int]]:
    """Return the calls that have led to this `iter()`, from the outermost."""
    frames = traceback.walk_stack(sys._getframe(2))
    return [(frame.f_code, line, frame.f_lasti) for frame, line in frames][::-1]


def _share_a_loop(first: Any, second: Any) -> bool:
    """Say whether two different sites lie in the body of one loop, as that of the epochs."""
    for (code, line, a), (other, other_line, b) in zip(first, second, strict=False):
        if line != other_line or code is not other:
            jumps = (x for x in dis.get_instructions(code) if "BACKWARD" in x.opname)
            return code is other and any(
                x.argval <= min(a, b) < max(a, b) < x.offset for x in jumps
            )
    return False


class Checks:
    """What one loader's checks remember."""

    site: Any = None  # Where the last pass that counts as an epoch began.
    outer: Any = None  # A pass whose iterator the script still had when another began.
    counts_epochs = False  # Whether the script has read `loader.epoch` before any such pass.
    may_cycle = is_saved_inside = False
    problem = ""  # Why no state of this loader would be exact.

    def before_pass(self, loader: Any, site: Any) -> None:
        if isinstance(loader.sampler, Shuffled) or loader.generator or loader.persistent_workers:
            branching.unsaved[loader._passes] = time.monotonic()
        self.may_cycle |= any("cycle" in code.co_names for code, *_ in (site or ())[-3:])
        if any("keras/src/trainers" in code.co_filename for code, *_ in site or ()):
            self.problem = "Keras's fit reads ahead. Use saver.loop and model.train_on_batch"

    def warn_of_unfinished_pass(self, epoch: int) -> None:
        warn(
            f"this DataLoader was saved after its loop was left in epoch {epoch}, and goes on with "
            "the rest of that epoch. To end it, call loader.set_epoch(loader.epoch + 1) first"
        )

    def note_pass(self, site: Any, memory: Any) -> Any:
        before, self.site = self.site, site or self.site
        is_second = site and before and site is not before and _share_a_loop(before, site)
        return memory._replace(has_two_loops=True) if is_second else memory

    def look_for_cycle(self, iterator: Any) -> None:
        if self.may_cycle and any(type(x) is itertools.cycle for x in gc.get_referrers(iterator)):
            self.problem = (
                "itertools.cycle keeps its batches. Write `while True: yield from loader`"
            )
        self.may_cycle = False

    def note_outer(self, now: Any) -> None:
        if now and now.iterator():
            self.outer, self.is_saved_inside = now, False

    def note_return(self, outer: Any, inner: Any) -> None:
        if self.is_saved_inside and outer is self.outer:
            warn(f"this DataLoader was saved at the place of a loop inside another. {_SECOND}")
        self.site, self.outer = outer.site, None
        self.note_outer(inner)

    def note_epoch_read(self, memory: Any) -> None:
        self.counts_epochs |= self.site is None
        if memory.has_two_loops and self.site is None:
            raise Error(_TWO_LOOPS)

    def before_save(self, passes: Any) -> None:
        if iterator := passes.current and passes.current.iterator():
            self.look_for_cycle(iterator)
        if self.problem:
            raise Error(f"this DataLoader cannot be saved, because {self.problem}")
        is_inside = bool(self.outer and self.outer.iterator())
        if is_inside and self.outer.position > 1 and not iterator:
            raise Error(
                "this DataLoader is saved after a loop inside another, and has only one place. "
                f"{_SECOND}, or `del` an iterator that is no longer needed"
            )
        self.is_saved_inside = is_inside
        if self.counts_epochs and passes.memory.has_two_loops:
            raise Error(_TWO_LOOPS)
