"""The rule for how much the other ranks may leave unread when one runs out of data."""

import math
from collections.abc import Sequence

from ...errors import Error, quoted

MODES = ("raise", "drop", "pad")
_PERCENT = 5


class UnevenError(Error):
    """A rank has run out of data, or will, and the others have too much left to drop it."""


def may_drop(left: Sequence[float], position: float, per_step: int) -> bool:
    """Say whether a remainder is small, if every rank has given `position` elements before it."""
    epoch = position * len(left) + sum(left)
    return max(left) <= per_step or (epoch < math.inf and 100 * sum(left) <= _PERCENT * epoch)


def check_lengths(
    name: str, places: Sequence[tuple[int, float | None]], per_step: int, steps: float
) -> None:
    """Raise if each rank's position and length show that too much is left within `steps` steps."""
    ahead = [length - position for position, length in places if length is not None]
    if len(ahead) < len(places) or (least := min(ahead)) > (steps - 1) * per_step:
        return
    left = [count - least for count in ahead] if least < math.inf else [0]
    if not may_drop(left, max(position for position, _ in places) + least, per_step):
        short, long = ahead.index(least), ahead.index(max(ahead))
        raise error(
            name, f"rank {short} has {least} elements to come, and rank {long} has {max(ahead)}"
        )


def error(name: str, finding: str) -> UnevenError:
    return UnevenError(
        f"{finding}, so over {_PERCENT}% of the epoch of {quoted(name)} would never be read. Give "
        'loop() uneven="pad" to go on until all ranks have ended, with None as the element of '
        'those that have, or uneven="drop" to leave the rest out. Or make the ranks equally long: '
        "shard the records and not the files, or repeat() the data and give until="
    )
