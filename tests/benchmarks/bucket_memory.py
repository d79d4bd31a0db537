"""The peak memory of reading from a bucket, beside its bound. It needs Linux.

The consumer takes 1 GiB, and pauses after every 32 MiB, so that reading ahead fills all the room
that it has. The peak is resident memory above that of the idle process, which has imported the
libraries and made one request. The bound is 256 MiB, plus the payload of the shuffles' windows or
buffers.
"""

import importlib
import itertools
import re
import time
from functools import partial
from pathlib import Path

import iterstate as its

from .bucket_data import GROUP_ROWS, IMAGE_BYTES, LENGTH, TEXT_BYTES, data_set, pattern
from .bucket_server import Bucket, storage_options
from .harness import entry, scratch_folder

MIB = 1 << 20
READ_AHEAD, STRETCH_BYTES, STRETCHES, PAUSE = 256 * MIB, 32 * MIB, 32, 0.25


# Each of these gives the function that makes a lane, and how many elements a lane's shuffle holds.
def tar(paths, lanes, storage_options, index_dir):
    files, buffer = its.files(paths, storage_options=storage_options), 200 if lanes == 1 else 20

    def lane(i):
        mine = files.shuffle().repeat().shard(i, lanes)
        return mine.interleave(its.read_webdataset, cycle=2).shuffle(buffer=buffer)

    return lane, buffer


def in_blocks(source, lanes, block, window):
    return lambda i: (
        source.shard(i, lanes, block=block).shuffle(block=block, window=window).repeat()
    )


def parquet(paths, lanes, **where):
    rows, window = its.read_parquet(paths, indexed=True, **where), 16 if lanes == 1 else 2
    return in_blocks(rows, lanes, "row_group", window), window * GROUP_ROWS


def tokens(paths, lanes, **where):
    windows = its.read_tokens(paths, length=LENGTH, dtype="uint16", **where)
    window = 64 if lanes == 1 else 4
    return in_blocks(windows, lanes, 256, window), window * 256


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak(name, copies, recipe, element_bytes, lanes):
    importlib.import_module("pyarrow.dataset")
    with Bucket(data_set(name, copies)) as bucket, scratch_folder() as index_dir:
        options = storage_options(bucket.endpoint)
        its.files(pattern(name), storage_options=options)
        idle = resident("VmRSS")
        lane, held = recipe(pattern(name), lanes, storage_options=options, index_dir=index_dir)
        stream = iter(its.lanes(lane, lanes))
        for _ in range(STRETCHES):
            for _ in itertools.islice(stream, STRETCH_BYTES // element_bytes):
                pass
            time.sleep(PAUSE)
        return {
            "peak MiB": (resident("VmHWM") - idle) / MIB,
            "bound MiB": (READ_AHEAD + lanes * held * element_bytes) / MIB,
            "fetched MiB": bucket.counts()[1] / MIB,
        }


for label, name, copies, recipe, element_bytes in [
    ("tar", "large.tar", 8, tar, IMAGE_BYTES),
    ("Parquet", "large.parquet", 1, parquet, TEXT_BYTES),
    ("tokens", "large.bin", 1, tokens, 2 * LENGTH),
]:
    for lanes, times in itertools.product((1, 64), (1, 10)):
        system = f"{label}, {'1 lane' if lanes == 1 else f'{lanes} lanes'}, {times}× the data"
        measure = partial(peak, name, copies * times, recipe, element_bytes, lanes)
        entry("bucket memory", system)(measure)
