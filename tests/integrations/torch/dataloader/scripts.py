"""Random training scripts, which run on torch's DataLoader and on ours."""

import contextlib
import dataclasses
import itertools
import random

import numpy as np
import torch
from torch.utils import data

from . import loaders

EPOCHS = 4


class Samples(loaders.Rows):
    """Each sample is its index and some noise. Index 4 may be unreadable."""

    def __init__(self, is_noisy, fails):
        self.is_noisy, self.fails = is_noisy, fails

    def __getitem__(self, index):
        if self.fails and index == 4:
            raise OSError("unreadable")
        noise = random.random() + np.random.rand() + torch.rand(()).item() if self.is_noisy else 0.0
        return {"index": index, "noise": noise}


class OwnNoise(loaders.Rows):
    def __init__(self):
        self.rng = np.random.RandomState(5)

    def __getitem__(self, index):
        return index + self.rng.rand()


class Rewinding(data.IterableDataset):
    """It is its own iterator, and reads on after a record that fails."""

    def __init__(self, fails):
        self.fails, self.at, self.passes = fails, 0, 0

    def __iter__(self):
        self.at, self.passes = 0, self.passes + 1
        return self

    def __next__(self):
        self.at += 1
        if self.at > 7:
            raise StopIteration
        if self.fails and self.at == 4:
            raise OSError("unreadable")
        return self.at + 10 * self.passes


class Keeping(data.Sampler):
    """Each pass takes the next indices of one endless generator."""

    def __init__(self):
        rng = random.Random(1)
        self.order = (rng.randrange(7) for _ in itertools.count())

    def __iter__(self):
        return itertools.islice(self.order, 7)


def counting_sampler():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return {"sampler": StatefulDistributedSampler(range(7), 1, 0)}


KINDS = {name: loaders.KINDS[name] for name in loaders.KINDS if name not in loaders.LIBRARIES}
KINDS = {name: make for name, make in KINDS.items() if name not in ("endless", "distributed")} | {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "shuffled again": lambda: {"shuffle": True},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(7), 1, 0)},
    "own noise": lambda: {"dataset": OwnNoise(), "shuffle": True},
    "keeping": lambda: {"sampler": Keeping()},
    "counting": counting_sampler,
    "seeded": lambda: {"shuffle": True, "seed": 3},
    "rewinding": None,
}
LOOPS = "whole", "whole", "break", "islice", "kept", "zip", "zip second", "caught", "anew"


@dataclasses.dataclass
class Script:
    kind: str
    other: str  # The kind of the second loader, which is zipped or used for validation.
    loop: str
    workers: dict
    steps: int  # In an epoch, if the loop counts them.
    peek: str | None
    dropout: bool
    validates: bool
    wraps: bool
    sets_epoch: bool
    asks_loader: bool  # Whether a resumed run takes its epoch from the loader.
    saves_always: bool
    saves_generators: bool

    @classmethod
    def at_random(cls, seed, with_workers):
        rng = random.Random(seed)
        kind, other = rng.choice(list(KINDS)), rng.choice(["shuffled", "generator", "weighted"])
        workers = {"num_workers": 2, "persistent_workers": rng.random() < 0.5}
        script = cls(
            *(kind, other, rng.choice(LOOPS), workers if with_workers else {}, rng.choice([1, 2])),
            rng.choice([None, None, "before the load", "after the load"]),
            *(rng.random() < 0.5 for _ in range(7)),
        )
        if script.loop == "anew":
            script.peek, script.asks_loader = None, False
        # Passes of one batch count as epochs only if they are saved.
        script.saves_always |= script.steps == 1
        script.wraps &= script.loop != "caught"  # An error would end the wrapper.
        script.saves_generators |= script.dropout
        script.asks_loader &= script.loop != "zip second"
        return script

    @property
    def leaves_passes(self):
        return self.loop not in ("whole", "caught", "anew")

    def make(self, cls, kind, workers):
        is_ours, fails = cls is not data.DataLoader, self.loop == "caught" and kind == self.kind
        options = KINDS[kind]() if KINDS[kind] else {"dataset": Rewinding(fails)}
        return cls(**{"dataset": Samples(is_ours, fails), "batch_size": 2} | options | workers)

    def run(self, cls, checkpoint=None, save_at=None):
        """Return the steps, and the checkpoints: all of them, or the one of that number."""
        loaders.seed_all(2 if checkpoint else 1)
        main, other = self.make(cls, self.kind, self.workers), self.make(cls, self.other, {})
        seen, saved, count = [], [], itertools.count()
        first, done = checkpoint["at"] if checkpoint else (0, 0)

        def save(epoch, done):
            number = next(count)
            if cls is not data.DataLoader and (self.saves_always or number == save_at):
                states = [main.state_dict(), other.state_dict()]
                rng = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
                saved.append({"at": (epoch, done), "seen": len(seen), "states": states, "rng": rng})

        def load():
            main.load_state_dict(checkpoint["states"][0])
            other.load_state_dict(checkpoint["states"][1])
            if self.saves_generators:
                random.setstate(checkpoint["rng"][0]), np.random.set_state(checkpoint["rng"][1])
                torch.set_rng_state(torch.from_numpy(checkpoint["rng"][2]))

        self.look(main, "before the load")
        if checkpoint:
            load()
        self.look(main, "after the load")
        if self.asks_loader and cls is not data.DataLoader:
            done, first = done * (main.epoch == first), main.epoch
        for epoch in range(first, EPOCHS):
            if self.loop == "anew" and not done:
                main = self.make(cls, self.kind, self.workers)
            if self.sets_epoch and hasattr(main.sampler, "set_epoch"):
                main.sampler.set_epoch(epoch)
            for batch in self.batches(main, other, done):
                seen.append([epoch, listed(batch), torch.rand(()).item() if self.dropout else None])
                save(epoch, done := done + 1)
            if self.validates and not self.loop.startswith("zip"):
                seen.append([epoch, listed(list(other)), None])
            save(epoch + 1, done := 0)
        return seen, saved, next(count)

    def look(self, loader, moment):
        if self.peek == moment:
            with contextlib.suppress(OSError):
                next(iter(loader))

    def batches(self, main, other, done):
        main = (batch for batch in [main] for batch in batch) if self.wraps else main
        if self.loop in ("whole", "anew"):
            yield from main
        elif self.loop == "caught":
            yield from catching(iter(main))
        elif self.loop == "break" and done < self.steps:
            for number, batch in enumerate(main, done + 1):
                yield batch
                if number == self.steps:
                    break
        elif self.loop == "islice":
            yield from itertools.islice(main, self.steps - done)
        elif self.loop == "kept":
            self.kept = iter(main)
            yield from itertools.islice(self.kept, self.steps - done)
        elif self.loop.startswith("zip"):
            self.kept = zip(*[main, other][:: 1 if self.loop == "zip" else -1], strict=False)
            yield from self.kept
            self.kept = self.kept if self.validates else None


def listed(value):
    if isinstance(value, dict):
        return {key: listed(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(listed, value))
    return value.tolist() if hasattr(value, "tolist") else value


def catching(batches):
    while True:
        try:
            yield next(batches)
        except OSError:
            continue
        except StopIteration:
            return
