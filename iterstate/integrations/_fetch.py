"""Loading and collating one batch of a map-style data set, with seeded random transforms."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..engine import draws
from ..errors import need
from ..sources.sample import by_position
from ..store import frameworks, generators

torch = need("torch", "torch")


class Fetch:
    """Loads and collates one batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self.collate, self.batched = dataset, collate, batched
        self.draws = False  # Whether the data set has been seen to draw. It only saves time.
        data = torch.utils.data
        self.gathers = (
            type(dataset) is data.TensorDataset
            and collate is data.default_collate
            and batched
            and all(map(frameworks.is_plain_tensor, dataset.tensors))
        )

    def __call__(self, task: tuple[draws.Key, list[int]]) -> Any:
        key, indices = task
        if self.gathers:
            rows = torch.tensor(indices)
            return [tensor[rows].contiguous() for tensor in self.dataset.tensors]
        with _one_thread():
            if not self.draws:  # If nothing is drawn, seeding would change nothing.
                before = generators.capture(cuda=False)
                batch = self.collated(self.load(indices))
                if not generators.drawn_since(before):
                    return batch
                generators.put_back(before)
                self.draws = True
            with generators.borrowed() as seed:
                words, samples = draws.words(key, indices).tolist(), []
                for index, word in zip(indices, words, strict=True):
                    seed(word)
                    samples.append(self.load([index]))
                    if not isinstance(samples[0], list):  # Its __getitems__ gives whole batches.
                        seed(words[0] ^ 1)
                        return self.collated(self.load(indices))
                seed(words[0] ^ 1)
                return self.collated([sample for (sample,) in samples])

    def collated(self, samples: Any) -> Any:
        return self.collate(samples if self.batched else samples[0])

    def load(self, indices: list[int]) -> Any:
        rows = by_position(self.dataset)
        bulk = self.batched and getattr(rows, "__getitems__", None)
        return bulk(indices) if bulk else [rows[index] for index in indices]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """As in torch's workers, and also without any: the thread count changes a sum's last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
