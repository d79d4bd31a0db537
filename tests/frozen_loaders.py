"""The loaders behind fixtures/format-*/loaders.json. Cases may be added; none may change.

This file uses only public names, so that any release can run it to write its own fixture:

    python tests/frozen_loaders.py fixtures/format-N/loaders.json
"""

import json
import random
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import iterstate as its


class Noisy:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return np.array([index, random.getrandbits(20), np.random.randint(2**20)])


def data_loader(rank=0, world_size=1, **options):
    from iterstate.integrations.torch import DataLoader

    group = SimpleNamespace(rank=rank, world_size=world_size)
    return DataLoader(Noisy(), group=group, **options)


class Stream:
    def __iter__(self):
        return iter(range(20))


def with_sampler():
    from iterstate.integrations.torch import DataLoader

    return DataLoader(Noisy(), 5, sampler=[*range(24)][::-1] * 2)


def with_stream():
    import torch

    from iterstate.integrations.torch import DataLoader

    return DataLoader(type("Rows", (Stream, torch.utils.data.IterableDataset), {})(), 3)


def at_epoch_1(loader):
    loader.set_epoch(1)
    list(islice(loader, 2))
    return loader.state_dict()


def on_two_ranks(_):
    loaders = [data_loader(rank, 2, batch_size=2, shuffle=True) for rank in range(2)]
    return its.merge_states(list(map(at_epoch_1, loaders)))


def replayed_inverses():
    return its.range(-3, 20).map(lambda x: 600 // x).shuffle(buffer=9, save="replay")


def after_a_failure(iterator):
    iterator.skip(1)
    list(islice(iterator, 2))
    return iterator.state_dict()


# For each case: how to make what loads the state, and how the state came about.
CASES = {
    "DataLoader": (lambda: data_loader(batch_size=5, drop_last=True), at_epoch_1),
    "DataLoader shuffled": (lambda: data_loader(batch_size=5, shuffle=True, seed=3), at_epoch_1),
    "DataLoader without batches": (lambda: data_loader(batch_size=None, shuffle=True), at_epoch_1),
    "DataLoader on rank 1": (lambda: data_loader(1, 2, batch_size=2, shuffle=True), at_epoch_1),
    "DataLoader from two ranks": (lambda: data_loader(batch_size=4, shuffle=True), on_two_ranks),
    "DataLoader with a sampler": (with_sampler, at_epoch_1),
    "DataLoader over a stream": (with_stream, at_epoch_1),
    "Loader of unknown length": (
        lambda: its.Loader(its.range(20).shuffle().filter(lambda x: x % 3)),
        at_epoch_1,
    ),
    "skipped failure": (lambda: iter(replayed_inverses()), after_a_failure),
    "skipped failure in an input": (
        lambda: iter(
            its.mix({"a": replayed_inverses(), "b": its.range(1)}, weights={"a": 99, "b": 1})
        ),
        after_a_failure,
    ),
}


def rest(make, state):
    """What comes after `state`: the rest of its epoch and, from a loader, the next epoch."""
    with make() as loader:
        loader.load_state_dict(state)
        return [[np.asarray(x).tolist() for x in loader] for _ in range(2)]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    known = json.loads(path.read_text()) if path.exists() else {}
    for name, (make, advance) in CASES.items():
        state = advance(make())
        known.setdefault(name, {"state": state, "rest": rest(make, state)})
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in known.items())
    path.write_text("{\n" + rows + "\n}\n")
