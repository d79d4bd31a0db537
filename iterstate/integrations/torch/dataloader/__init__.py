"""torch's DataLoader, with a memory.

`loader` is the public class. `passes` decides what each `iter()` means, and `reading` runs one
pass: an order makes tasks, and `readers` turn them into batches. The order is torch's (`sampled`)
or our own (`seeded`). `owned` says what belongs to a sampler or a data set. `saved` is the stored
form, `format_2` opens older ones, and `checks` only warns or raises.

Both orders have the same methods. `begin` starts a pass, and `resume_later` makes one at a saved
place. Such a pass yields `tasks` ahead of the loop, and `deliver` counts one as delivered.
"""

from .loader import DataLoader, replace_torchdata

__all__ = ["DataLoader", "replace_torchdata"]
