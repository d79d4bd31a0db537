"""Noticing scripts that would not resume exactly. These only warn or raise, and change no batch."""

import contextlib
import dis
import gc
import itertools
import os
import sys
import time
import traceback
from typing import Any

from ....checkpoint.items.pipeline import unsaved_loaders
from ....errors import Error, MismatchError, warn
from ....sources.memory.sample import sample_of, samples_differ
from .seeded import Shuffled

_FOLDER = os.path.dirname(__file__)
_SECOND = "Make a second DataLoader for the other loop"
_TWO_LOOPS = (
    "two different loops read this DataLoader, and each pass counts, so loader.epoch is not the "
    f"script's epoch. {_SECOND}, or call loader.set_epoch after it, or count the epochs yourself"
)
_OWN_EPOCHS = "it cuts them from one endless pass. Use a plain one with persistent_workers=True"
UNFINISHED_PASS = (
    "this DataLoader was saved after its loop was left in epoch {}, and goes on with the rest of "
    "that epoch. To end it, call loader.set_epoch(loader.epoch + 1) first"
)
EMPTY_PASS = (
    "the state was saved at the end of a pass, so this one is empty. Peek before you load it, and "
    "after a fixed count of steps, call loader.set_epoch(loader.epoch + 1)"
)


def sample_of_data(passes: Any) -> dict[str, str]:
    with contextlib.suppress(TypeError, NotImplementedError):  # It need not have a length.
        return sample_of(passes.loader.dataset) if passes.reader else {}
    return {}


def site_of_loop() -> list[tuple[Any, int, int]]:
    """Return the script's calls that have led here, from the outermost."""
    frames = traceback.walk_stack(sys._getframe())
    calls = [(f.f_code, line, f.f_lasti) for f, line in frames]
    return [call for call in calls[::-1] if not call[0].co_filename.startswith(_FOLDER)]


def _warn_if_lightning_keeps_one_rank() -> None:
    """Lightning takes and loads the state by itself only if no `Resume` has wrapped the loader."""
    dist = sys.modules["torch"].distributed
    if dist.is_available() and dist.is_initialized():
        files = "".join(code.co_filename for code, *_ in site_of_loop())
        is_direct = (
            "utilities/combined_loader.py" in files and "integrations/lightning/" not in files
        )
        if is_direct and dist.get_world_size() > 1:
            warn(
                "Lightning saves only rank 0's state of this DataLoader, and no random generators, "
                "so a resumed run will not be exact. Add the callback "
                "iterstate.integrations.lightning.Resume()"
            )


def _cuts_own_epochs(loader: Any) -> bool:
    """Say whether a subclass keeps one pass, and takes `len()` batches of it at a time."""
    passes, kind = loader._passes, next(k for k in loader.__class__.__mro__ if "__len__" in vars(k))
    is_kept = any(getattr(x, "__dict__", {}).get("passes") is passes for x in vars(loader).values())
    return is_kept and not kind.__module__.startswith("iterstate.")


def _share_a_loop(first: Any, second: Any, if_equal: bool = False) -> bool:
    """Say whether two different sites lie in the body of one loop, as that of the epochs."""
    for (code, line, a), (other, other_line, b) in zip(first, second, strict=False):
        if line != other_line or code is not other:
            jumps = (x for x in dis.get_instructions(code) if "BACKWARD" in x.opname)
            return code is other and any(
                x.argval <= min(a, b) < max(a, b) < x.offset for x in jumps
            )
    return if_equal


class Checks:
    """What one loader's checks remember.

    `site` tells of two passes in each epoch. `reader` tells of one pass before the training, which
    `site` cannot: a single loop may well call `iter` once before it starts, and again in its body.
    """

    site: Any = None  # Where the last pass that counts as an epoch began.
    outer: Any = None  # A pass whose iterator the script still had when another began.
    counts_epochs = False  # Whether the script has read `loader.epoch` before any such pass.
    may_cycle = is_saved_inside = False
    undone: Any = None  # The pass that the latest `iter()` has taken for a peek.
    reader: Any = None  # The calls that read the first pass, or the first after a load.
    readers = 0  # How many passes have been read since then.
    is_epoch_late = False  # Whether `loader.epoch` was first read after one pass.
    awaits_first_loop = awaits_data = False  # Whether the saved run did what this has yet to do.
    first_data: dict[str, str]  # Samples of map-style data: at the start, and after the last pass.
    left_data: dict[str, str]
    problem = ""  # Why no state of this loader would be exact.

    def before_pass(self, loader: Any, site: Any) -> None:
        if isinstance(loader.sampler, Shuffled) or loader.generator or loader.persistent_workers:
            unsaved_loaders[loader._passes] = time.monotonic()
        self.may_cycle |= any("cycle" in code.co_names for code, *_ in (site or ())[-3:])
        if any("keras/src/trainers" in code.co_filename for code, *_ in site or ()):
            self.problem = "Keras's fit reads ahead. Use saver.loop and model.train_on_batch"
        if site is None and _cuts_own_epochs(loader):
            raise Error(f"a saver or trainer cannot loop over this DataLoader: {_OWN_EPOCHS}")

    def before_following(self, iterator: Any) -> None:
        if iterator.count and iterator.now is self.undone:
            raise Error(
                "another loop began to read this DataLoader just after the first restored batch, "
                f"and took the restored place. {_SECOND}"
            )

    def note_reader(self, iterator: Any) -> None:
        """Notice a whole pass before the training, as for statistics, where it does harm."""
        passes, before = iterator.passes, self.reader
        if iterator.is_for_loop or iterator.is_extra or self.readers > 1:
            return
        self.reader, self.readers = site_of_loop(), self.readers + 1
        if not before or _share_a_loop(before, self.reader, if_equal=True):
            return
        if self.awaits_first_loop:
            raise Error(
                "a pass before the training has used up this DataLoader's restored place. "
                f"{_SECOND}, or make that pass before the load"
            )
        if passes.epoch == 1:
            passes.memory = passes.memory._replace(began_elsewhere=True)
            if self.is_epoch_late and not self.counts_epochs:
                raise Error(_TWO_LOOPS)

    def note_load(self, memory: Any) -> None:
        _warn_if_lightning_keeps_one_rank()
        self.awaits_first_loop = memory.began_elsewhere and not self.readers
        self.reader, self.readers, self.awaits_data = None, 0, memory.has_changed_data

    def compare_data(self, passes: Any) -> None:
        """Note a change by the script, and raise if a resumed script has not made it again."""
        now, memory = sample_of_data(passes), passes.memory
        is_changed = samples_differ(now, self.first_data)
        if self.awaits_data and not is_changed:
            raise MismatchError(
                "the script had changed the data set when it was saved, and has not done so now. "
                "Give the data set state_dict and load_state_dict, or make the change again "
                'before the loop, or go on with allow={"data"}'
            )
        is_changed &= memory.has_changed_data or samples_differ(now, self.left_data)
        passes.memory, self.awaits_data = memory._replace(has_changed_data=is_changed), False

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
        self.is_epoch_late |= self.readers == 1
        if memory.has_two_loops and self.site is None:
            raise Error(_TWO_LOOPS)

    def before_save(self, passes: Any) -> None:
        _warn_if_lightning_keeps_one_rank()
        if not (passes.current or self.awaits_data):
            self.compare_data(passes)
        if iterator := passes.current and passes.current.iterator():
            self.look_for_cycle(iterator)
            if self.awaits_first_loop and self.readers == iterator.count == 1:
                self.note_reader(iterator)
            if _cuts_own_epochs(passes.loader) and passes.where()[1] % len(passes.loader):
                raise Error(f"this DataLoader can only be saved between epochs: {_OWN_EPOCHS}")
        if self.problem:
            raise Error(f"this DataLoader cannot be saved, because {self.problem}")
        is_inside = bool(self.outer and self.outer.iterator())
        if is_inside and self.outer.position > 1 and not iterator:
            raise Error(
                "this DataLoader is saved after a loop inside another, and has only one place. "
                f"{_SECOND}, or `del` an iterator that is no longer needed"
            )
        self.is_saved_inside, self.awaits_first_loop = is_inside, False
        if self.counts_epochs and passes.memory.has_two_loops:
            raise Error(_TWO_LOOPS)
