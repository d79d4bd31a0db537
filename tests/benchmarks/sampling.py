"""Weighted draws with replacement, over few weights and over many."""

import time
from functools import partial

import numpy as np

import iterstate as its

from .harness import entry, throughput

DRAWS = 500_000


def ours(weights):
    return its.range(len(weights)).sample(DRAWS, weights=weights)


def torchs(weights):
    from torch.utils.data import WeightedRandomSampler

    return WeightedRandomSampler(weights, DRAWS)


def measure(make, size):
    """The time from the weights to the first element, and the rate of whole epochs."""
    weights = np.random.default_rng(0).lognormal(size=size)
    next(iter(make(weights[:10])))  # So that imports are not timed.
    start = time.perf_counter()
    next(iter(drawn := make(weights)))
    ready = (time.perf_counter() - start) * 1000
    return throughput(lambda: drawn.iterate() if make is ours else drawn, DRAWS, count=None) | {
        "first element, ms": ready
    }


for size in (1000, 10_000_000):
    for name, make in [("iterstate", ours), ("WeightedRandomSampler", torchs)]:
        entry("weighted sample", f"{name}, {size:,} weights")(partial(measure, make, size))
