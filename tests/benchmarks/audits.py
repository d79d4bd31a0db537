"""An audit of 64 ranks, beside a plain read of the same pipelines with a Loader for each rank.

python -m tests.benchmarks.audits [RECORDS] runs only this, for another number of records.
"""

import json
import sys
import time
import tracemalloc
from collections import deque
from functools import partial

import numpy as np

import iterstate as its
from iterstate.testing import audit

from .harness import SCRATCH, entry, made

RECORDS, RANKS, FILES = 10_000_000, 64, 128


def paths(records):
    """Records this short are quick to read, and so are the hard case for the ratio."""

    def content(count):
        lines = (json.dumps({"id": i, "text": "word " * (i % 9 + 1)}) + "\n" for i in range(count))
        return "".join(lines).encode()

    SCRATCH.mkdir(exist_ok=True)
    count = records // FILES
    return [made(f"audit-{count}-{i}.jsonl", partial(content, count)) for i in range(FILES)]


def arrays(records):
    rows = its.from_arrays(np.arange(records))
    return lambda *share: rows.shuffle().shard(*share).batch(256)


def indexed(records):
    docs = its.read_jsonl(paths(records), indexed=True, index_dir=SCRATCH / "index")
    return lambda *share: docs.shuffle().shard(*share).batch(256)


def stream(files, *share):
    return files.shuffle().shard(*share).interleave(its.read_jsonl, cycle=2).shuffle(buffer=10_000)


def streamed(records):
    files = its.files(paths(records))
    return lambda *share: stream(files, *share).batch(256)


def packed(records):
    files = its.files(paths(records))

    def make(*share):
        docs = stream(files, *share).filter(lambda doc: doc["id"] % 10)
        return docs.map(lambda doc: list(doc["text"].encode())).pack(2048).batch(8)

    return make


PIPELINES = {
    "arrays": arrays,
    "indexed JSONL": indexed,
    "streamed JSONL": streamed,
    "packed": packed,
}


def cpu_seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start


def measure(pipeline, records=RECORDS):
    make = pipeline(records)

    def read():
        for rank in range(RANKS):
            deque(its.Loader(make(rank, RANKS)), maxlen=0)

    def check():
        report = audit(make, world_size=RANKS)
        assert (report.records, report.missed, report.repeated) == (records // FILES * FILES, 0, 0)

    reading, auditing = cpu_seconds(read), cpu_seconds(check)
    return {"read, CPU s": reading, "audit, CPU s": auditing, "ratio": auditing / reading}


def memory(records=RECORDS):
    make = arrays(records)
    tracemalloc.start()
    audit(make, world_size=RANKS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"peak bytes a record": peak / records}


for name, pipeline in PIPELINES.items():
    entry("audit", name)(partial(measure, pipeline))
entry("audit", "arrays, memory")(memory)

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else RECORDS
    for name in sys.argv[2:] or PIPELINES:
        print(name, measure(PIPELINES[name], count // FILES * FILES), flush=True)
