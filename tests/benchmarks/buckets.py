"""Reading from a bucket, beside the peers and the limit that the network sets.

Every system runs in one process, with its default settings for reading ahead. The rate counts from
the first element to the end of the epoch, or for 6 seconds. The limit only fetches the bytes,
through s3fs. LitData cannot read these files as they are: it gets a copy in its own format, whose
conversion is not timed, and it downloads that to the local disk. Its rows are left out unless it is
installed.
"""

import importlib
import importlib.util
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import iterstate as its

from .bucket_data import LENGTH, data_set, elements, folder_of, pattern
from .bucket_server import Bucket, storage_options
from .harness import entry, scratch_folder

SECONDS, BATCH, RANGE_BYTES = 6, 32, 8 << 20
TAR, PARQUET, TOKENS = "large.tar", "large.parquet", "large.bin"


def measure(name, reader, libraries):
    """`reader(name, endpoint, scratch)` yields how many elements each of its steps has read."""
    folder = data_set(name)
    if "litdata" in libraries:
        os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
        folder = folder_of(f"{name}-litdata", convert_for_litdata, name)
    for library in libraries:
        importlib.import_module(library)
    with Bucket(folder) as bucket, scratch_folder() as scratch:
        start = time.perf_counter()
        steps = iter(reader(name, bucket.endpoint, scratch))
        next(steps)
        first, total = time.perf_counter(), 0
        for count in steps:
            total += count
            if time.perf_counter() - first > SECONDS:
                break
        seconds, (requests, sent) = time.perf_counter() - first, bucket.counts()
    return {
        "per second": total / seconds,
        "seconds to the first": first - start,
        "requests": requests,
        "MB": sent / 1e6,
    }


def singly(stream):
    return (1 for _ in stream)


def keys(name):
    return sorted(path.name for path in data_set(name).iterdir())


def our_samples(name, endpoint, scratch):
    paths = its.files(pattern(name), storage_options=storage_options(endpoint))
    return singly(paths.shuffle().interleave(its.read_webdataset, cycle=2).shuffle(buffer=200))


def our_rows(name, endpoint, scratch):
    return singly(its.read_parquet(pattern(name), storage_options=storage_options(endpoint)))


def our_shuffled_rows(name, endpoint, scratch):
    where = {"storage_options": storage_options(endpoint), "index_dir": scratch}
    rows = its.read_parquet(pattern(name), indexed=True, **where)
    return singly(rows.shuffle(block="row_group", window=16))


def our_windows(name, endpoint, scratch, **shuffle):
    where = {"storage_options": storage_options(endpoint), "index_dir": scratch}
    windows = its.read_tokens(pattern(name), length=LENGTH, dtype="uint16", **where)
    return map(len, windows.shuffle(**shuffle).batch(BATCH))


def webdataset_samples(name, endpoint, scratch):
    from webdataset import WebDataset

    urls = [f"{endpoint}/data/{key}" for key in keys(name)]
    return singly(WebDataset(urls, shardshuffle=len(urls)).shuffle(200))


def datasets_rows(name, endpoint, scratch):
    from datasets import IterableDataset

    # Unlike `load_dataset`, this reports nothing to the Hub.
    urls = [f"s3://data/{key}" for key in keys(name)]
    where = {"storage_options": storage_options(endpoint), "cache_dir": scratch}
    return singly(IterableDataset.from_parquet(urls, **where))


def pyarrow_rows(name, endpoint, scratch):
    from pyarrow import dataset, fs

    login = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
    files = dataset.dataset("data", filesystem=fs.S3FileSystem(endpoint_override=endpoint, **login))
    return (len(batch.to_pylist()) for batch in files.to_batches())


def convert_for_litdata(folder, name):
    from litdata import TokensLoader
    from litdata.streaming import Cache

    paths = f"{data_set(name)}/*"
    if name == TOKENS:
        cache = Cache(str(folder), chunk_size=LENGTH * 16_384, item_loader=TokensLoader(LENGTH))
        items = its.read_tokens(
            paths, length=LENGTH, dtype="uint16", index_dir=folder.parent / "ix"
        )
    else:
        cache = Cache(str(folder), chunk_bytes="64MB")
        items = (its.read_webdataset if name == TAR else its.read_parquet)(paths)
    for index, item in enumerate(items):
        cache[index] = item
    cache.done()
    cache.merge()


def litdata_elements(name, endpoint, scratch, shuffle=True):
    from litdata import StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    # It downloads through obstore, whose option for an http:// endpoint it has no argument for.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    login = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    dataset = StreamingDataset(
        "s3://data",
        cache_dir=scratch,
        item_loader=TokensLoader(LENGTH) if name == TOKENS else None,
        shuffle=shuffle,
        storage_options={"endpoint_url": endpoint, "region_name": "us-east-1", **login},
    )
    return singly(dataset)


def fetched_sizes(endpoint, ranges, threads):
    from s3fs import S3FileSystem

    s3 = S3FileSystem(config_kwargs={"max_pool_connections": threads}, **storage_options(endpoint))

    def fetch(key, start, stop):
        return len(s3.cat_file(f"data/{key}", start=start, end=stop))

    return ThreadPoolExecutor(threads).map(fetch, *zip(*ranges, strict=True))


def limit(name, endpoint, scratch):
    sizes = {key: (data_set(name) / key).stat().st_size for key in keys(name)}
    ranges = [
        (key, start, start + RANGE_BYTES)
        for key, size in sizes.items()
        for start in range(0, size, RANGE_BYTES)
    ]
    element_bytes = sum(sizes.values()) / elements(name)
    return (size / element_bytes for size in fetched_sizes(endpoint, ranges, threads=16))


def scattered_limit(name, endpoint, scratch):
    names, size = keys(name), 2 * LENGTH
    picks = np.random.default_rng(0).permutation(elements(name))[:20_000].tolist()
    places = (divmod(pick, len(names)) for pick in picks)
    ranges = [(names[file], row * size, (row + 1) * size) for row, file in places]
    return singly(fetched_sizes(endpoint, ranges, threads=64))


LITDATA = "LitData, after a conversion"
for workload, name, system, reader, *libraries in [
    ("tar", TAR, "iterstate", our_samples, "s3fs"),
    ("tar", TAR, "webdataset", webdataset_samples, "webdataset"),
    ("tar", TAR, LITDATA, litdata_elements, "litdata"),
    ("tar", TAR, "limit", limit, "s3fs"),
    ("parquet", PARQUET, "iterstate", our_rows, "s3fs", "pyarrow.dataset"),
    ("parquet", PARQUET, "iterstate, shuffled", our_shuffled_rows, "s3fs", "pyarrow.dataset"),
    ("parquet", PARQUET, "datasets", datasets_rows, "s3fs", "datasets"),
    ("parquet", PARQUET, "pyarrow", pyarrow_rows, "pyarrow.dataset"),
    ("parquet", PARQUET, LITDATA, partial(litdata_elements, shuffle=False), "litdata"),
    ("parquet", PARQUET, f"{LITDATA}, shuffled", litdata_elements, "litdata"),
    ("parquet", PARQUET, "limit", limit, "s3fs"),
    ("token blocks", TOKENS, "iterstate", partial(our_windows, block=256, window=64), "s3fs"),
    ("token blocks", TOKENS, LITDATA, litdata_elements, "litdata"),
    ("token blocks", TOKENS, "limit", limit, "s3fs"),
    ("tokens scattered", TOKENS, "iterstate", our_windows, "s3fs"),
    ("tokens scattered", TOKENS, "limit", scattered_limit, "s3fs"),
]:
    if "litdata" not in libraries or importlib.util.find_spec("litdata"):
        entry(f"bucket {workload}", system)(partial(measure, name, reader, libraries))
