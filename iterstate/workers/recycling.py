"""Memory for incoming arrays, used again once nothing refers to it.

The allocator gives large blocks back to the kernel, and touching new pages costs several times as
much as the copy that fills them.
"""

import sys
from collections import defaultdict
from typing import Any

import numpy as np

_SIZES = range(1 << 17, 1 << 22)
_MOST_IDLE_BYTES = 128 << 20  # Of blocks of one size. Lanes free theirs all at the same step.
_MOST_WATCHED = 256
_IDLE = next(map(sys.getrefcount, [np.empty(0)]))  # The count for a block that only a list holds.


class Recycler:
    def __init__(self) -> None:
        self.blocks: defaultdict[int, list[Any]] = defaultdict(list)

    def copy(self, data: Any) -> Any:
        """Return a copy of an array of bytes. Every view of it refers to its block."""
        if (size := len(data)) not in _SIZES:
            return data.copy()
        capacity = 1 << (size - 1).bit_length()
        blocks = self.blocks[capacity]
        idle = [i for i, count in enumerate(list(map(sys.getrefcount, blocks))) if count == _IDLE]
        found = [blocks.pop(i) for i in reversed(idle)] or [np.empty(capacity, np.uint8)]
        blocks += found[: _MOST_IDLE_BYTES // capacity]
        del blocks[:-_MOST_WATCHED]
        found[0][:size] = data
        return found[0][:size]
