"""Telling a script that its random order or transforms do not follow the global generators."""

import functools
import logging
import time
from typing import Any

from ...checkpoint import branching
from ...errors import need

torch = need("torch", "torch")


class _Default(int):
    """Tells the default seed from a 0 that the script chose."""


DEFAULT_SEED: int = _Default(0)
_lengths: set[int] = set()  # Those of the data sets that were read with the default seed.


def note_random_pass(loader: Any, is_first: bool) -> None:
    """Called for a pass whose order or transforms follow from the loader's seed and epoch."""
    if not loader._epochs.is_placed:
        branching.unsaved[loader] = time.monotonic()
    if not (is_first and loader._seeded and loader._has_default_seed):
        return
    if 0 < torch.initial_seed() < 2**32:  # Without manual_seed it is a random 64-bit number.
        _advise(
            "torch.manual_seed does not affect this DataLoader's order or random transforms, which "
            "follow from its seed, 0. Pass seed= to the DataLoader"
        )
    if not loader._epochs.is_placed:
        if len(loader.dataset) in _lengths:
            _advise(
                "this DataLoader repeats the order and random transforms of an earlier one, as "
                "both start at epoch 0 with seed 0. Pass another seed=, or call set_epoch"
            )
        _lengths.add(len(loader.dataset))


@functools.cache
def _advise(text: str) -> None:
    """Log it once. The script may be right as it is, so this must not fail under `-W error`."""
    logging.getLogger("iterstate").warning(text)
