"""The registry of entries, the clock, and the data that the workloads share."""

import gzip
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SCRATCH = Path(tempfile.gettempdir()) / "iterstate-benchmarks"
WORKLOADS = {}
ON_REQUEST = set()  # The workloads that docs/performance.md leaves out. They run only if named.


def entry(workload, system):
    """Register a function that measures one system, and returns its figures by name."""

    def register(fn):
        WORKLOADS.setdefault(workload, {})[system] = fn
        return fn

    return register


def throughput(make, total, count=len, passes=3):
    """The best of some whole passes, in records a second. A pass must deliver every record."""
    times = []
    while len(times) < passes and sum(times) < 5:
        start = time.perf_counter()
        seen = sum(map(count, make())) if count else sum(1 for _ in make())
        times.append(time.perf_counter() - start)
        assert seen == total, (seen, total)
    return {"per second": total / min(times)}


def timed(action):
    start = time.perf_counter()
    result = action()
    return (time.perf_counter() - start) * 1000, result


def new_process():
    """An executor with one process, which inherits no memory, caches or threads from this one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(fn, *args):
    with new_process() as process:
        return process.submit(fn, *args).result()


def scratch_folder():
    # A peer's threads may still be writing there when its time is up.
    return tempfile.TemporaryDirectory(dir=SCRATCH, ignore_cleanup_errors=True)


def stored(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def made(name, content):
    """The path of a generated file, which is written if it is not there yet."""
    path = SCRATCH / name
    if not path.exists():
        path.with_suffix(".new").write_bytes(content())
        path.with_suffix(".new").rename(path)
    return str(path)


def records(count, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(5000)]
    return (
        {"id": i, "text": " ".join(rng.choices(words, k=rng.randint(10, 80)))} for i in range(count)
    )


def corpus(count=200_000, seed=0, compressed=False):
    def content():
        data = "".join(json.dumps(record) + "\n" for record in records(count, seed)).encode()
        return gzip.compress(data) if compressed else data

    return made(f"corpus-{count}-{seed}.jsonl" + ".gz" * compressed, content)
