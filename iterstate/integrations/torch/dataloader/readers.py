"""The readers, which turn tasks into batches. One runs in each worker, or one in the trainer."""

import copy
from typing import Any

from ....engine import draws
from ....errors import need
from ....sources.memory.sample import by_position
from ....store import frameworks, generators
from .owned import GLOBALS, Owned, has_state
from .sampled import END, Cursor, Failure, SampledOrder

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")


class MapReader:
    """Loads batches of a map-style data set, with the global generators seeded and then put back.

    A task is what the sampler gave, and a seed. If that is a key, each sample gets its own seed
    from it, by its index or else by the task's third part. The state is that of the data set's
    state methods and of its own generators, if it has any.
    """

    def __init__(self, loader: Any, reads_tables: bool) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.is_batched = loader._auto_collation
        self.rows = by_position(self.dataset) if reads_tables else self.dataset
        stacks = self.is_batched and self.collate is _data.default_collate
        has_tensors = stacks and type(self.dataset) is _data.TensorDataset
        self.is_table = has_tensors and all(map(frameworks.is_plain_tensor, self.dataset.tensors))
        self.has_drawn = self.has_read = False

    def open(self, saved: Any = None, is_new_pass: bool = True) -> None:
        self.owned = Owned(self.dataset, collate_fn=self.collate)
        self.has_drawn |= self.state() is not None  # It must not load a batch twice.
        self.owned.write(saved["draws"] if saved else {})
        if saved and "dataset" in saved:
            with generators.borrowed():
                self.dataset.load_state_dict(copy.deepcopy(saved["dataset"]))

    def state(self) -> dict[str, Any] | None:
        state = {"draws": self.owned.read(self.owned.generators.keys() - GLOBALS)}
        if has_state(self.dataset):
            return state | {"dataset": copy.deepcopy(self.dataset.state_dict())}
        return state if state["draws"] else None

    def read(self, task: Any) -> Any:
        """Return a batch or a Failure."""
        if type(task) is Failure:
            return task
        if self.is_table and type(task[0]) is list and set(map(type, task[0])) == {int}:
            rows = torch.tensor(task[0])
            return [tensor[rows].contiguous() for tensor in self.dataset.tensors]
        threads = torch.get_num_threads()  # It changes the last bits of a sum. Workers use one.
        torch.set_num_threads(1)
        try:
            with generators.borrowed() as seed:
                return self.collate(self.samples(seed, *task))
        except Exception as error:
            return Failure(error)
        finally:
            torch.set_num_threads(threads)
            if not self.has_read:  # A data set may make its generator at its first use.
                self.has_read = True
                self.open()

    def samples(self, seed: Any, indices: Any, key: Any, salt: int | None) -> Any:
        if type(key) is int:
            return seed(key) or self.load(indices)
        listed = indices if self.is_batched else [indices]
        counters = listed if salt is None else [(salt >> 2) + i for i in range(len(listed) or 1)]
        seeds, inner = draws.words(key, counters).tolist(), self.rows
        while type(inner) is _data.Subset:
            inner = inner.dataset
        if not self.is_batched or getattr(inner, "__getitems__", None):
            samples = seed(seeds[0]) or self.load(indices)
        elif self.has_drawn:
            samples = [seed(s) or self.load([i])[0] for i, s in zip(indices, seeds, strict=False)]
        else:  # Seeding costs more than loading a small sample, so it waits until one has drawn.
            before, samples = generators.read(GLOBALS), self.load(indices)
            if before != generators.read(GLOBALS):
                self.has_drawn = True
                return self.samples(seed, indices, key, salt)
        return seed(seeds[0] ^ 1) or samples

    def load(self, indices: Any) -> Any:
        if not self.is_batched:
            return self.rows[indices]
        get_many = getattr(self.rows, "__getitems__", None)
        return get_many(indices) if get_many else [self.rows[index] for index in indices]


class StreamReader:
    """Reads a worker's copy of a stream. To its order, it looks like a loader without workers."""

    num_workers, generator, _index_sampler = 0, None, None

    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.snapshot_every_n_steps = loader.snapshot_every_n_steps

    def open(self, saved: Any, is_new_pass: bool) -> None:
        if not hasattr(self, "order"):  # The stream's parts are found in the process that reads it.
            self.order = SampledOrder(self)
            self.order.owned.used.clear()  # The trainer draws the base seed.
            self.first_epochs = self.order.owned.epochs()
        if saved:
            # An epoch that the script has set since may be in memory that all workers share.
            was_set = is_new_pass and saved.get("first_epochs") != self.first_epochs
            owned = self.order.owned
            owned.keeps_epochs = was_set
            self.cursor = self.order.resume(saved | ({"digest": None} if is_new_pass else {}))
            owned.used, owned.keeps_epochs = owned.used | saved["draws"].keys(), False
            owned.write(saved["draws"])
            owned.set_epochs(self.first_epochs if was_set else [])
        if is_new_pass:
            self.cursor, _ = self.order.begin(self, base_seed=0)

    def read(self, task: Any) -> Any:
        """Return a batch, a Failure or END."""
        if not self.cursor.has_ended:
            self.cursor.draw()
        if self.cursor.pending:
            return self.cursor.deliver()
        if self.cursor.steps:  # No restore need read this pass again.
            self.cursor = Cursor(self.order, self.order.state_between_passes(), 0)
            self.cursor.has_ended = True
        return END

    def state(self) -> Any:
        drawn = self.order.owned.read(self.order.owned.used)
        return self.cursor.state() | {"draws": drawn, "first_epochs": self.first_epochs}
