"""torch's DataLoader, with a memory.

`loader` is the public class. `passes` decides what each `iter()` means, and `reading` runs one
pass: one of the `orders` makes tasks, and `readers` turn them into batches. A `cursor` brings a
sampler or stream back to a saved place, and `owned` says what belongs to it. `saved` is the stored
form, `format_2` opens older ones, and `checks` only warns or raises.
"""

from .loader import DataLoader, replace_torchdata

__all__ = ["DataLoader", "replace_torchdata"]
