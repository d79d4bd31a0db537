"""torch's DataLoader, with a memory.

`loader` is the public class. `passes` decides what each `iter()` means, and `reading` runs one
pass: an order (`sampled_order` or `seeded_order`) makes tasks, and `readers` turn them into
batches, here or in `workers`. A `cursor` brings a sampler or stream back to a saved place, and
`owned` says what belongs to it. `saved` is the stored form, and `checks` only warns or raises.
"""

from .loader import DataLoader

__all__ = ["DataLoader"]
