"""Whole pipelines in workers: what they cost the trainer's process, and how they scale."""

import itertools
import pickle
import random
import statistics
import time
import tracemalloc
from functools import partial

import numpy as np

import iterstate as its

from ..executors import dask_client
from .harness import corpus, entry, scratch_folder, timed
from .peers import grain_packed, grain_shards, joined, lines_of, packed, parse

WORKERS, BUFFER, LENGTH, BATCH = 2, 2000, 2048, 8


def shards():
    return [corpus(20_000, seed, compressed=True) for seed in range(4)]


def tokenize(record):
    return np.array([hash(word) & 0xFFFF for word in record["text"].split()], np.int32)


def feed(batches, warm=40, steps=300):
    """Tokens a second by the clock, and for each second of this process's CPU time."""
    batches = iter(batches)
    for _ in range(warm):
        next(batches)
    wall, cpu = time.perf_counter(), time.process_time()
    tokens = sum(next(batches)["tokens"].size for _ in range(steps))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert tokens == steps * BATCH * LENGTH
    return {"per second": tokens / wall, "per second of the trainer's CPU": tokens / cpu}


def lanes(count, buffer=BUFFER, **options):
    paths = shards()

    def lane(i):
        return (
            its.read_jsonl(paths[i % 4]).repeat().shuffle(buffer=buffer).map(tokenize).pack(LENGTH)
        )

    return its.lanes(lane, count, **options).batch(BATCH)


def hosted(count, buffer=BUFFER):
    return lanes(count, buffer, workers=WORKERS, executor="process")


@entry("feed", "iterstate")
def _():
    return feed(hosted(4))


@entry("feed", "iterstate, only a prefetch thread")
def _():
    return feed(lanes(4).prefetch(2))


class ByHand:
    """The same work in a bare loop, with the state that an exact resume would need."""

    def __init__(self):
        self.buffer, self.pieces, self.read, self.rng = [], [], 0, random.Random(0)

    def state_dict(self):
        return self.buffer[:], self.pieces[:], self.read, self.rng.getstate()

    def load_state_dict(self, state):
        self.buffer, self.pieces, self.read, rng = state
        self.rng.setstate(rng)

    def __iter__(self):
        from torch.utils.data import get_worker_info

        paths = itertools.cycle(shards()[get_worker_info().id :: WORKERS])
        lines = itertools.chain.from_iterable(map(lines_of, paths))
        size = sum(map(len, self.pieces))
        for line in itertools.islice(lines, self.read, None):
            self.read += 1
            self.buffer.append(line)
            if len(self.buffer) > BUFFER:
                slot = int(self.rng.random() * BUFFER)
                self.pieces.append(tokenize(parse(self.buffer[slot])))
                self.buffer[slot], size = self.buffer.pop(), size + len(self.pieces[-1])
            if size >= BATCH * LENGTH:
                yield self.cut()
                size -= BATCH * LENGTH

    def cut(self):
        (tokens, starts), end = joined(self.pieces), BATCH * LENGTH
        self.pieces = [tokens[end:]]
        return packed((tokens[:end], starts[:end]), LENGTH)


def by_hand(loader):
    from torch.utils.data import IterableDataset

    shards()
    dataset = type("Stream", (ByHand, IterableDataset), {})()
    return feed(loader(dataset, batch_size=None, num_workers=WORKERS, collate_fn=dict))


@entry("feed", "torch's DataLoader, which cannot resume")
def _():
    from torch.utils.data import DataLoader

    return by_hand(DataLoader)


@entry("feed", "torchdata")
def _():
    """The workers send their buffers every 100 steps, and a restore replays the steps since."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    return by_hand(partial(StatefulDataLoader, snapshot_every_n_steps=100))


@entry("feed", "grain")
def _():
    import grain
    from absl import flags
    from grain import experimental as gx

    flags.FLAGS.mark_as_parsed()
    lines = gx.WindowShuffleIterDataset(grain_shards(shards()), window_size=BUFFER, seed=0)
    batches = grain_packed(lines, tokenize, BATCH, LENGTH)
    batches = iter(batches.mp_prefetch(grain.MultiprocessingOptions(WORKERS, 2)))
    try:
        return feed(batches)
    finally:
        batches.close()


def by_lanes(count):
    with iter(hosted(count)) as batches, scratch_folder() as folder:
        # Each lane starts with small chunks, and 64 lanes take long to get past those.
        figures = feed(batches, warm=3200, steps=1200)
        with its.Saver(folder, {"data": batches}) as saver:
            held = []
            for step in range(5):
                next(batches)
                held.append(timed(lambda step=step: saver.save(step, wait=False))[0])
                saver.wait()
    return figures | {"held up by a save, ms": statistics.median(held)}


entry("lanes", "iterstate, 4 lanes")(lambda: by_lanes(4))
entry("lanes", "iterstate, 64 lanes")(lambda: by_lanes(64))


@entry("hosted memory", "growth from buffers of 100 to 20,000")
def _():
    def measure(buffer):
        tracemalloc.start()
        with iter(hosted(8, buffer)) as batches:
            feed(batches)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return peak, len(pickle.dumps(batches._saved_form(batches._snapshot())))

    (small_peak, small_state), (peak, state) = measure(100), measure(20_000)
    return {
        "the trainer's peak, MB": (peak - small_peak) / 1e6,
        "encoded buffers, MB": (state - small_state) / 1e6,
    }


def sleeping(workers):
    def lane(i):
        return its.range(i, 10**9, 16).map(lambda _: time.sleep(0.02))

    with (
        dask_client(workers) as client,
        iter(its.lanes(lane, 16, workers=8, executor=client)) as data,
    ):
        data.skip(16 * 30)
        count = 400 * workers
        return {"per second": count / timed(lambda: list(itertools.islice(data, count)))[0] * 1000}


entry("dask", "iterstate, 1 worker")(lambda: sleeping(1))
entry("dask", "iterstate, 8 workers")(lambda: sleeping(8))
