"""Batches by budget on 8 ranks, beside Lhotse's DynamicBucketingSampler.

Both plan from records in memory, and load nothing. Lhotse has its default buffer of 20,000 cuts,
which is 20 times our lookahead, and its bins are estimated beforehand. The restore is in the middle
of an epoch, and includes the first batch.

The speech durations are drawn in the shape of LibriSpeech's. For real ones, set
ITERSTATE_DURATIONS to a file with one number of seconds on each line.
"""

import json
import os
import re
import time
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import iterstate as its

from ..support import DATA
from .harness import ON_REQUEST, entry

RANKS = 8


def gsm8k():
    """The counts of words and signs, which stand for tokens."""
    with open(DATA / "jsonl" / "gsm8k_train.jsonl", encoding="utf-8") as file:
        return [len(re.findall(r"\w+|\S", " ".join(json.loads(line).values()))) for line in file]


def speech():
    if path := os.environ.get("ITERSTATE_DURATIONS"):
        return list(map(float, Path(path).read_text().split()))
    rng, count = np.random.default_rng(0), 28_000
    long, short = rng.normal(14.5, 1.2, count), rng.uniform(1.5, 13, count)
    return np.where(rng.random(count) < 0.73, long, short).round(2).tolist()


class WithIterstate:
    def __init__(self, sizes, budget):
        clips = its.from_sequence([{"id": n, "size": size} for n, size in enumerate(sizes)])
        self.planned = clips.shuffle().dynamic_batch(
            lambda clip: clip["size"], budget, multiple_of=RANKS, collate=list
        )

    def sampler(self, rank):
        return self.planned.shard(rank, RANKS).iterate()

    def ids(self, batch):
        return [clip["id"] for clip in batch]


class WithLhotse:
    def __init__(self, buckets, sizes, budget):
        from lhotse import CutSet, MonoCut
        from lhotse.dataset import DynamicBucketingSampler

        warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eager")
        order = np.random.default_rng(0).permutation(len(sizes)).tolist()
        cuts = CutSet.from_cuts(MonoCut(str(n), 0, sizes[n], 0) for n in order)
        make = partial(DynamicBucketingSampler, cuts, max_duration=budget, shuffle=True)
        bins = make(num_buckets=buckets).duration_bins
        self.make = partial(make, duration_bins=bins, world_size=RANKS)

    def sampler(self, rank):
        return self.make(rank=rank)

    def ids(self, batch):
        return [int(cut.id.partition("_")[0]) for cut in batch]  # A duplicate has a suffix.


def measure(make_system, make_sizes, budget):
    sizes = make_sizes()
    system, by_rank, times = make_system(sizes, budget), [], []
    for rank in range(RANKS):
        start = time.process_time()
        by_rank.append([system.ids(batch) for batch in system.sampler(rank)])
        times.append(time.process_time() - start)
    steps = list(zip(*by_rank, strict=True))
    given = [n for step in steps for batch in step for n in batch]
    costs = np.array([[len(b) * max(sizes[n] for n in b) for b in step] for step in steps])
    assert len(set(given)) == len(sizes)
    if make_system is WithIterstate:
        assert len(given) == len(sizes) and costs.max() <= budget
    return {
        "padding, %": 100 * (1 - sum(sizes[n] for n in given) / costs.sum()),
        "costliest rank over the mean, %": 100 * ((costs.max(1) / costs.mean(1)).mean() - 1),
        "steps": len(steps),
        "planned per CPU second": len(sizes) / min(times),
        "restore, CPU ms": 1000 * restore_time(system, by_rank[0]),
    }


def restore_time(system, batches):
    middle, sampler, times = len(batches) // 2, system.sampler(0), []
    list(islice(sampler, middle))
    for state in [sampler.state_dict() for _ in range(3)]:
        start, restored = time.process_time(), system.sampler(0)
        restored.load_state_dict(state)
        batch = next(iter(restored))
        times.append(time.process_time() - start)
        assert system.ids(batch) == batches[middle]
    return min(times)


for workload, *case in [
    ("dynamic batches of GSM8K, 4,096 tokens", gsm8k, 4096),
    ("dynamic batches of speech, 200 seconds", speech, 200),
]:
    ON_REQUEST.add(workload)
    entry(workload, "iterstate")(partial(measure, WithIterstate, *case))
    for buckets in 30, 100:
        lhotse = partial(WithLhotse, buckets)
        entry(workload, f"Lhotse, {buckets} buckets")(partial(measure, lhotse, *case))
