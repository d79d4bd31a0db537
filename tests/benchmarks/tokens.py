"""Shuffled reads of token files, beside megatron-core and a NumPy loop, in CPU time.

Every system draws its own order in each pass. megatron-core gives read-only views and touches no
token, so it is also measured with a copy of each document, which is what iterstate gives.
"""

import time
from functools import partial

import numpy as np

import iterstate as its

from .. import token_files
from .harness import entry, made

DOCUMENTS, LENGTH, BATCH = 100_000, 2048, 32


def pair():
    """The prefix of a Megatron pair whose documents have about 600 tokens, as web pages do."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6, 0.9, DOCUMENTS).astype(int) + 1
    made("tokens.idx", lambda: token_files.megatron_index(lengths, np.arange(DOCUMENTS + 1)))
    path = made("tokens.bin", lambda: rng.integers(50257, size=lengths.sum(), dtype="u2").tobytes())
    return path.removesuffix(".bin"), int(lengths.sum())


def best_of_passes(make, count, elements, total):
    times = []
    for _ in range(7):
        start = time.process_time()
        seen = sum(map(count, make()))
        times.append(time.process_time() - start)
        assert seen == total, (seen, total)
    return {"per CPU second": elements / min(times)}


def documents(reader):
    prefix, tokens = pair()
    return best_of_passes(reader(prefix), len, DOCUMENTS, tokens)


def our_documents(prefix):
    return its.read_tokens(prefix).shuffle().iterate


def megatron_documents(prefix, copy=False):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset, rng = IndexedDataset(prefix), np.random.default_rng(0)

    def one_pass():
        views = map(dataset.__getitem__, rng.permutation(len(dataset)).tolist())
        return map(np.ndarray.copy, views) if copy else views

    return one_pass


def windows(reader):
    prefix, tokens = pair()
    return best_of_passes(reader(prefix), len, tokens // LENGTH, tokens // LENGTH)


def our_windows(prefix):
    return its.read_tokens(prefix, length=LENGTH).shuffle().batch(BATCH).iterate


def memmap_windows(prefix, gather=False):
    rng = np.random.default_rng(0)

    def one_pass():
        tokens = np.memmap(f"{prefix}.bin", "u2", "r")
        order = rng.permutation(len(tokens) // LENGTH)
        rows = np.asarray(tokens)[: len(order) * LENGTH].reshape(-1, LENGTH)
        for at in range(0, len(order), BATCH):
            if gather:
                yield rows[order[at : at + BATCH]]
            else:
                starts = (order[at : at + BATCH] * LENGTH).tolist()
                yield np.stack([tokens[start : start + LENGTH] for start in starts])

    return one_pass


for workload, measure, system, reader in [
    ("token documents", documents, "iterstate", our_documents),
    ("token documents", documents, "megatron-core", megatron_documents),
    ("token documents", documents, "megatron-core, copied", partial(megatron_documents, copy=True)),
    ("token windows", windows, "iterstate", our_windows),
    ("token windows", windows, "memmap loop", memmap_windows),
    ("token windows", windows, "memmap, one gather", partial(memmap_windows, gather=True)),
]:
    entry(workload, system)(partial(measure, reader))
