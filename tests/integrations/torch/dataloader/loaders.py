"""Samplers and data sets of every kind, and a training script to run them in."""

import os
import pickle
import random
import traceback
import warnings

import numpy as np
import torch
from torch.utils import data

import iterstate as its

from ....support import plain

SIZE = 7


class Rows(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index


class Noisy(Rows):
    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


class CountingRows(Rows):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index + 100 * self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(3).tolist()


class ShuffledInPlace(data.Sampler):
    def __init__(self):
        self.batches = [[0, 1, 2], [3], [4, 5], [6]]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class Stateful:
    """Its state is hidden in a closure, so only its state methods can bring it back."""

    def __init__(self):
        count = 0

        def move(to=None):
            nonlocal count
            count = count if to is None else to
            return count

        self.move = move

    def __iter__(self):
        while True:
            count = self.move(self.move() + 1)
            if count % 6 == 0:
                return
            yield count * 3 % SIZE

    def state_dict(self):
        return {"count": self.move()}

    def load_state_dict(self, state):
        self.move(state["count"])


class StatefulStream(Stateful, data.IterableDataset):
    def __iter__(self):
        return (value + random.random() for value in super().__iter__())


class ByWorker(data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        info = data.get_worker_info()
        rows = range(SIZE) if info is None else [range(5), range(5, 7)][info.id]
        for row in rows:
            yield torch.tensor([row, self.passes, np.random.rand(), torch.rand(())])


class Cursor:
    def __init__(self):
        self.next = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.next += 1
        if self.next > 5:
            raise StopIteration
        return self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class StatefulIterator(data.IterableDataset):
    def __iter__(self):
        return Cursor()


def seed_numpy(worker):
    np.random.seed(data.get_worker_info().seed % 2**32)


def length_grouped():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return {"sampler": LengthGroupedSampler(2, lengths=[3, 1, 1, 1, 2, 2, 1])}


def torchdata_sampler():
    from torchdata.stateful_dataloader.sampler import RandomSampler

    return {"sampler": RandomSampler(Rows())}


def hugging_face(shuffled):
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(SIZE))}).to_iterable_dataset(num_shards=2)
    return {"dataset": rows.shuffle(seed=1, buffer_size=3) if shuffled else rows}


def web_dataset():
    import webdataset

    shards = ["0.tar", "1.tar"]
    for number, name in enumerate(shards):
        with webdataset.TarWriter(name) as tar:
            for row in range(3 + number):
                tar.write({"__key__": f"{number}-{row}", "cls": 10 * number + row})
    rows = webdataset.WebDataset(shards, shardshuffle=2, detshuffle=True, seed=1)
    return {"dataset": rows.compose(webdataset.detshuffle(3, 2)).decode().to_tuple("cls")}


KINDS = {
    "distributed": lambda: {"sampler": data.DistributedSampler(range(SIZE * 2 - 3), 2, 1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, SIZE + 1), 6)},
    "random": lambda: {"sampler": data.RandomSampler(Rows()), "drop_last": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "endless": lambda: {"sampler": Endless()},
    "batch sampler": lambda: {"batch_sampler": ShuffledInPlace(), "batch_size": 1},
    "no batches": lambda: {"sampler": data.SubsetRandomSampler(range(3)), "batch_size": None},
    "keys": lambda: {"dataset": {"a": 1, ("b", 2): 2}, "sampler": ["a", ("b", 2), "a"]},
    "stateful sampler": lambda: {"sampler": Stateful()},
    "stateful rows": lambda: {"dataset": CountingRows(), "sampler": range(5)},
    "stream": lambda: {"dataset": ByWorker(), "worker_init_fn": seed_numpy},
    "stateful stream": lambda: {"dataset": StatefulStream()},
    "stateful iterator": lambda: {"dataset": StatefulIterator(), "drop_last": True},
    "length-grouped": length_grouped,
    "torchdata": torchdata_sampler,
    "Hugging Face": lambda: hugging_face(False),
    "Hugging Face shuffled": lambda: hugging_face(True),
    "WebDataset": web_dataset,
}
LIBRARIES = {
    "length-grouped": "transformers.trainer_pt_utils",
    "torchdata": "torchdata.stateful_dataloader",
    "Hugging Face": "datasets",
    "Hugging Face shuffled": "datasets",
    "WebDataset": "webdataset",
}


def make(cls, kind, **options):
    return cls(**{"dataset": Rows(), "batch_size": 2} | KINDS[kind]() | options)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def train(loader, first=0, done=0, on_step=lambda epoch, done: None, dropout=True):
    """Run the usual script up to epoch 2, with at most 7 batches an epoch. Return what it saw."""
    seen = []
    for epoch in range(first, 2):
        for owner in (loader.sampler, loader.dataset):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        for batch in loader if done < 7 else ():
            seen.append([plain(batch), torch.rand(()).item() if dropout else None])
            on_step(epoch, done := done + 1)
            if done == 7:
                break
        if done < 7:
            on_step(epoch + 1, 0)
        elif hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch + 1)
        done = 0
    return seen


def with_states(loader, **options):
    """Train, and return what it saw and a checkpoint from every position."""
    saved, steps = [], 0

    def save(epoch, done):
        nonlocal steps
        steps += bool(done)
        saved.append((steps, epoch, done, loader.state_dict(), its.GlobalRNG().state_dict()))

    save(0, 0)
    return train(loader, on_step=save, **options), [x for x in saved if x[2] < 7]


def in_new_process(function, *args):
    """Call a function in a fork, so that it can leave nothing behind for the next call."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX, if another test has started it, warns of any fork.
        pid = os.fork()
    if not pid:
        try:
            torch.set_num_threads(1)
            try:
                result = function(*args), None
            except BaseException:
                result = None, traceback.format_exc()
            with open(writing, "wb") as pipe:
                pickle.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result, error = pickle.load(pipe)
    os.waitpid(pid, 0)
    assert error is None, error
    return result
