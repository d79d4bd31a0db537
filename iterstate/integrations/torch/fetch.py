"""Loading and collating one batch of a map-style data set, with seeded random transforms.

Seeding three global generators for each sample costs more than loading a small sample. So batches
are loaded without seeding until one of them is seen to draw a random number. That batch is loaded
again with seeding, and so is every later one.
"""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from ...engine import draws
from ...errors import need
from ...sources.sample import by_position
from ...store import frameworks, generators

torch = need("torch", "torch")

_PYTHON_GENERATOR: Any = vars(random)["_inst"]
_NUMPY_GENERATOR: Any = np.random.mtrand._rand
_TWISTER_BYTES = 624 * 4  # The size of a Mersenne Twister's state.

# The epoch's random key, the indices, and a number that seeds the samples if their indices do not.
Task = tuple[draws.Key, list[Any], int | None]


class Fetch:
    """The function that turns an epoch's random key and a list of indices into a batch."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, tables: bool
    ) -> None:
        self.dataset, self.collate, self.batched = dataset, collate, batched
        self.is_table = tables and by_position(dataset) is not dataset
        self.has_drawn = False
        # The state of the global generators, and their fingerprint when it was captured.
        self.captured: tuple[dict[str, Any], object] = {}, None
        stacks = batched and collate is torch.utils.data.default_collate
        has_tensors = stacks and type(dataset) is torch.utils.data.TensorDataset
        self.indexes_tensors = has_tensors and all(map(frameworks.is_plain_tensor, dataset.tensors))

    def __call__(self, task: Task) -> Any:
        indices = task[1]
        if self.indexes_tensors and indices and type(indices[0]) is int:
            rows = torch.tensor(indices)
            return [tensor[rows].contiguous() for tensor in self.dataset.tensors]
        # The number of threads changes the last bits of a sum, and torch's workers use one.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return self.seeded(task) if self.has_drawn else self.unseeded(task)
        finally:
            torch.set_num_threads(threads)

    def unseeded(self, task: Task) -> Any:
        """Load a batch without seeding. If that draws, undo the draws and call `seeded`."""
        mark, torch_state = fingerprint(), _torch_state()
        if mark != self.captured[1]:
            self.captured = generators.capture(cuda=False), mark
        batch = self.collated(self.load(task[1]))
        if mark == fingerprint() and torch_state == _torch_state():
            return batch
        before = self.captured[0] | {"torch": {"cpu": torch_state}}
        self.has_drawn = generators.drawn_since(before)
        generators.put_back(before)
        return self.seeded(task) if self.has_drawn else batch

    def seeded(self, task: Task) -> Any:
        """Load a batch, seeding the global generators for each sample and again for collating."""
        key, indices, salt = task
        counters = indices if salt is None else [(salt >> 2) + i for i in range(len(indices))]
        with generators.borrowed() as set_seed:
            seeds, samples = draws.words(key, counters).tolist(), []
            for index, seed in zip(indices, seeds, strict=True):
                set_seed(seed)
                samples.append(self.load([index]))
                if not isinstance(samples[0], list):  # Its __getitems__ gives whole batches.
                    set_seed(seeds[0] ^ 1)
                    return self.collated(self.load(indices))
            set_seed(seeds[0] ^ 1)
            return self.collated([sample for (sample,) in samples])

    def collated(self, samples: Any) -> Any:
        return self.collate(samples if self.batched else samples[0])

    def load(self, indices: list[int]) -> Any:
        rows = by_position(self.dataset) if self.is_table else self.dataset
        get_many = self.batched and getattr(rows, "__getitems__", None)
        return get_many(indices) if get_many else [rows[index] for index in indices]


def _torch_state() -> Any:
    return torch.default_generator.get_state().numpy().tobytes()


def fingerprint() -> object:
    """Return a value that changes whenever Python's or NumPy's global generator changes.

    It is a copy of the generator objects' bytes, which is about a hundred times quicker to take
    than their states. If the state may lie elsewhere, the value is one that equals no other.
    """
    bit_generator = _NUMPY_GENERATOR._bit_generator  # This keeps it alive while it is read.
    views = _memory_views(bit_generator)
    return (_PYTHON_GENERATOR.gauss_next, b"".join(views)) if views else object()


@functools.lru_cache(maxsize=1)
def _memory_views(bit_generator: Any) -> list[Any]:
    """Return live views of the generator objects, or none unless they hold their states inline.

    Each view covers one object's own fields, after the header with its reference count. They are
    only read. NumPy's `RandomState` is among them because it keeps a spare normal variate.
    """
    size = min(type(one).__basicsize__ for one in (_PYTHON_GENERATOR, bit_generator))
    if type(bit_generator) is not np.random.MT19937 or size < _TWISTER_BYTES:
        return []
    header = object.__basicsize__
    return [
        (ctypes.c_char * (type(one).__basicsize__ - header)).from_address(id(one) + header)
        for one in (_PYTHON_GENERATOR, _NUMPY_GENERATOR, bit_generator)
    ]
