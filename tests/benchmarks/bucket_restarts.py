"""Restarts over 1,000 remote files, 5% and 90% of the way through an epoch.

Each start has a new process. It is timed from building the pipeline to the first batch, with the
libraries already imported, and the requests include those for reading ahead. The first start finds
`index_dir` empty, and the restarts find what it left there.
"""

import importlib
import itertools
import time
from functools import partial

import iterstate as its

from .bucket_data import LENGTH, data_set, elements, pattern
from .bucket_server import Bucket, storage_options
from .harness import entry, new_process, scratch_folder

COPIES, LANES, BATCH = 100, 8, 32
STOPS = {"early": 0.05, "late": 0.9}


def streamed_jsonl(paths, storage_options, index_dir):
    files = its.files(paths, storage_options=storage_options).shuffle()

    def lane(i):
        return files.shard(i, LANES).interleave(its.read_jsonl, cycle=2).batch(BATCH)

    return its.lanes(lane, LANES)


def indexed_parquet(paths, **where):
    rows = its.read_parquet(paths, indexed=True, **where)
    return rows.shuffle(block="row_group", window=16).batch(BATCH)


def indexed_jsonl(paths, **where):
    return its.read_jsonl(paths, indexed=True, **where).shuffle(block=100, window=16).batch(BATCH)


def tokens(paths, **where):
    windows = its.read_tokens(paths, length=LENGTH, dtype="uint16", **where)
    return windows.shuffle(block=64, window=16).batch(BATCH)


running = {}  # The iterator of a started process, between the calls that it gets.


def start(make, state):
    for library in ("s3fs", "pyarrow.dataset"):
        importlib.import_module(library)
    began = time.perf_counter()
    running["batches"] = batches = iter(make())
    if state:
        batches.load_state_dict(state)
    batch = next(batches)
    return time.perf_counter() - began, batch


def advance(count):
    """The state after `count` more batches, and the batch that follows it."""
    batches = running["batches"]
    for _ in itertools.islice(batches, count):
        pass
    return batches.state_dict(), next(batches)


def restarts(name, pipeline):
    from ..support import plain

    figures, saved = {}, {}

    def timed_start(process, label, state=None):
        before, _ = bucket.counts()
        figures[f"{label}: seconds"], batch = process.submit(start, make, state).result()
        figures[f"{label}: requests"] = bucket.counts()[0] - before
        return batch

    with Bucket(data_set(name, COPIES)) as bucket, scratch_folder() as index_dir:
        options = storage_options(bucket.endpoint)
        make = partial(pipeline, pattern(name), storage_options=options, index_dir=index_dir)
        with new_process() as process:
            timed_start(process, "first start")
            done = 1
            for label, fraction in STOPS.items():
                stop = int(fraction * COPIES * elements(name) / BATCH)
                saved[label] = process.submit(advance, stop - done).result()
                done = stop + 1
        for label, (state, expected) in saved.items():
            with new_process() as process:
                assert plain(timed_start(process, label, state)) == plain(expected)
    return figures


for system, name, pipeline in [
    ("JSON Lines, interleaved in 8 lanes", "small.jsonl", streamed_jsonl),
    ("indexed Parquet", "small.parquet", indexed_parquet),
    ("indexed JSON Lines", "small.jsonl", indexed_jsonl),
    ("tokens", "small.bin", tokens),
]:
    entry("bucket restart", system)(partial(restarts, name, pipeline))
