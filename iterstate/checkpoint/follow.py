"""Watching a folder for new checkpoints, as `Saver.follow` does."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import CorruptError, warn
from .folder.read import Restore

if TYPE_CHECKING:
    from .saver import Saver


def follow(saver: "Saver", restore: Restore, timeout: float | None) -> Iterator[int]:
    """Restore each new checkpoint and yield its step, until none has come for `timeout`."""
    # A step may be saved again, so this compares manifests and not step numbers.
    seen, since = None, time.monotonic()
    while True:
        steps = restore.steps()
        newest = (steps[-1], restore.manifest_bytes(steps[-1])) if steps else None
        if newest and newest != seen and newest[1] not in (None, restore.loaded):
            found, seen, previous = None, newest, restore.loaded
            try:
                found = restore.restore_newest()
            except CorruptError as error:
                warn(f"waiting for the next checkpoint, as {error}")
            if found is not None:
                saver.step, restore.context.partly_loaded = found, False
                if restore.loaded != previous:
                    yield found
                    since = time.monotonic()
                    continue
        waited = restore.context.ranks.gather("follow", time.monotonic() - since)[0]
        if timeout is not None and waited >= timeout:
            return
        pause = min(0.02 + waited / 10, 5.0)
        time.sleep(pause if timeout is None else min(pause, timeout - waited))
