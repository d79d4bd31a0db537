"""Throughput of whole pipelines. A "bare loop" does the same work and cannot be saved."""

import io
import itertools
import random
import time
from functools import partial
from pathlib import Path

import numpy as np

import iterstate as its

from .harness import ON_REQUEST, WORKLOADS, corpus, entry, scratch_folder, throughput
from .peers import (
    grain_interleaved,
    grain_lines,
    grain_packed,
    infinibatch_lines,
    lines_of,
    packed,
    parse,
    tokenized,
    untuned,
)

N = 200_000


def labels(batch):
    return len(batch["y"])


# arrays: 200,000 rows of 784 bytes and a label, fully shuffled, in batches of 256


def table():
    return {"x": np.random.default_rng(0).integers(0, 255, (N, 784), np.uint8), "y": np.arange(N)}


def gather(columns, rows):
    return {key: column.take(rows, 0) for key, column in columns.items()}


def shuffled_rows():
    """The row numbers of each batch. This is quicker than the peers' own shuffles, which go row
    by row, and their count of batches is still all that a resume needs.
    """
    order = np.random.default_rng(0).permutation(N)
    return [order[i : i + 256] for i in range(0, N, 256)]


@entry("arrays", "iterstate")
def _():
    columns = table()
    return throughput(lambda: its.from_arrays(columns).shuffle().batch(256), N, labels)


@entry("arrays", "bare loop")
def _():
    fetch = partial(gather, table())
    return throughput(lambda: map(fetch, shuffled_rows()), N, labels)


@entry("arrays", "torchdata")
def _():
    from torchdata.stateful_dataloader import StatefulDataLoader

    methods = {"__len__": lambda _: N, "__getitems__": staticmethod(partial(gather, table()))}
    rows = type("Rows", (), methods)()
    make = partial(StatefulDataLoader, rows, collate_fn=dict)
    return throughput(lambda: make(batch_sampler=shuffled_rows()), N, labels)


@entry("arrays", "tf.data")
def _():
    import tensorflow as tf

    columns = {key: tf.constant(column) for key, column in table().items()}
    seeds = tf.data.Dataset.from_tensors([0, 0])
    order = seeds.map(lambda seed: tf.random.experimental.stateless_shuffle(tf.range(N), seed))
    blocks = order.rebatch(8192).map(lambda j: {k: tf.gather(c, j) for k, c in columns.items()})
    batches = untuned(blocks.rebatch(256).prefetch(4))
    return throughput(batches.as_numpy_iterator, N, labels)


@entry("arrays", "grain")
def _():
    import grain

    def make(fetch):
        batches = grain.MapDataset.source(shuffled_rows()).map(fetch)
        return batches.to_iter_dataset(grain.ReadOptions(0, 0))

    return throughput(partial(make, partial(gather, table())), N, labels)


# jsonl: 200,000 lines, a buffer of 10,000, a Python function, batches of 64, prefetch 4


def describe(record):
    return {"y": record["id"], "n": len(record["text"])}


def stacked(records):
    rows = list(map(describe, records))
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def columns_of(lines):
    return stacked(map(parse, lines))


def buffered(elements, size):
    elements, draw = iter(elements), random.Random(0).random
    held = list(itertools.islice(elements, size))
    for element in elements:
        slot = int(draw() * size)
        yield held[slot]
        held[slot] = element
    yield from held


def in_lists(elements, size):
    return iter(lambda: list(itertools.islice(elements, size)), [])


for ahead, name in [(4, "iterstate"), (0, "iterstate, no prefetch")]:

    @entry("jsonl", name)
    def _(ahead=ahead):
        rows = its.read_jsonl(corpus()).shuffle(buffer=10_000).map(describe)
        return throughput(rows.batch(64).prefetch(ahead).iterate, N, labels)


@entry("jsonl", "bare loop")
def _():
    def loop(path):
        return map(columns_of, in_lists(buffered(lines_of(path), 10_000), 64))

    return throughput(partial(loop, corpus()), N, labels)


@entry("jsonl", "infinibatch")
def _():
    from infinibatch import iterators as ib

    def make(path):
        lines = ib.BufferedShuffleIterator(infinibatch_lines([path]), 10_000)
        return ib.MapIterator(ib.FixedBatchIterator(lines, 64), columns_of)

    return throughput(partial(make, corpus()), N, labels)


@entry("jsonl", "grain")
def _():
    from grain import experimental as gx

    lines = gx.WindowShuffleIterDataset(grain_lines(corpus()), window_size=10_000, seed=0)
    return throughput(lambda: lines.batch(64, batch_fn=columns_of), N, labels)


@entry("jsonl", "tf.data")
def _():
    """The caller parses each batch, which is quicker than a `numpy_function`."""
    import tensorflow as tf

    lines = untuned(tf.data.TextLineDataset(corpus()).shuffle(10_000, 0).batch(64).prefetch(4))
    return throughput(lambda: map(columns_of, lines.as_numpy_iterator()), N, labels)


@entry("jsonl", "zephon")
def _():
    """It has its own reader, and shuffles blocks of record numbers, which needs no buffer.

    It is many times quicker with small files that it fetches whole, so the lines are split up.
    """
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    def make(data):
        work = StaticMixtureWorkSource([data], {"a": 1}, 10_000, shuffle_block_size=10_000)
        records = Pipeline(work).fetch(max_batch=10_000)
        batches = records.batch(64).options(runner="inline", auto_validation="off")
        return (stacked(record.payload for record in batch.records) for batch in batches)

    with scratch_folder() as folder:
        for number, lines in enumerate(in_lists(lines_of(corpus()), 10_000)):
            Path(folder, f"{number:02}.jsonl").write_bytes(b"".join(lines))
        return throughput(partial(make, Dataset.from_path("a", folder)), N, labels)


# single: 200,000 integers, a map and a filter, one element at a time. Slow peers get fewer.


def double(x):
    return 2 * x


def kept(x):
    return x >= 0


@entry("single", "iterstate")
def _():
    return throughput(lambda: its.range(N).map(double).filter(kept), N, None)


@entry("single", "torchdata")
def _():
    from torchdata import nodes

    def make():  # It has no filter, so it does less than the others.
        return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(N)), double))

    return throughput(make, N, None)


@entry("single", "grain")
def _():
    import grain

    numbers = grain.MapDataset.range(N // 4).map(double).filter(kept)
    return throughput(lambda: numbers.to_iter_dataset(grain.ReadOptions(0, 0)), N // 4, None)


@entry("single", "tf.data")
def _():
    import tensorflow as tf

    numbers = untuned(tf.data.Dataset.range(N // 40).map(double).filter(kept))
    return throughput(lambda: numbers, N // 40, None)


# pretrain: two sets of gzip shards, mixed, a buffer of 10,000, tokenized, packed to 8 rows of 2,048

STEPS = 1000
TOKENS = STEPS * 8 * 2048


def shards():
    return [[corpus(25_000, seed, True) for seed in seeds] for seeds in ((1, 2, 3, 4), (5, 6))]


def tokenize(record):
    return np.frombuffer(record["text"].encode(), np.uint8).astype(np.int32)


def tokens(batch):
    return batch["tokens"].size


@entry("pretrain", "iterstate")
def _():
    sets = [its.files(p).shuffle().repeat().interleave(its.read_jsonl, cycle=2) for p in shards()]
    mixed = its.mix({"a": sets[0], "b": sets[1]}, weights={"a": 0.7, "b": 0.3})
    rows = mixed.shuffle(buffer=10_000).map(tokenize).pack(2048)
    return throughput(rows.batch(8).take(STEPS).iterate, TOKENS, tokens)


@entry("pretrain", "grain")
def _():
    import grain
    from grain import experimental as gx

    sets = [grain_interleaved(list(map(grain_lines, paths))) for paths in shards()]
    mixed = grain.IterDataset.mix(sets, [0.7, 0.3])
    batches = grain_packed(gx.WindowShuffleIterDataset(mixed, window_size=10_000, seed=0), tokenize)
    return throughput(lambda: itertools.islice(batches, STEPS), TOKENS, tokens)


@entry("pretrain", "tf.data")
def _():
    import tensorflow as tf

    def flatten(lines):
        join = partial(tokenized, tokenize)
        flat = tf.numpy_function(join, [lines], [tf.int32, tf.bool], stateful=False)
        return tuple(tf.ensure_shape(column, [None]) for column in flat)

    data = tf.data.Dataset
    read = partial(tf.data.TextLineDataset, compression_type="GZIP")
    sets = [data.from_tensor_slices(paths).repeat().interleave(read, 2) for paths in shards()]
    lines = data.sample_from_datasets(sets, [0.7, 0.3], 0).shuffle(10_000, 0).batch(512)
    flat = untuned(lines.map(flatten).rebatch(8 * 2048, True).take(STEPS).prefetch(4))
    return throughput(lambda: map(packed, flat.as_numpy_iterator()), TOKENS, tokens)


# decode: 2,048 JPEGs, decoded and resized to 224 x 224 floats by 2 workers, in batches of 32

IMAGES = 2048


class Images:
    def __init__(self):
        from PIL import Image

        rng, self.files = np.random.default_rng(0), []
        for _ in range(64):
            file = io.BytesIO()
            Image.fromarray(rng.integers(0, 255, (40, 40, 3), np.uint8)).resize((320, 320)).save(
                file, "JPEG"
            )
            self.files.append(file.getvalue())
        self.files *= IMAGES // 64

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        return decode(self.files[index])


def decode(data):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(data)).resize((224, 224), Image.BILINEAR), np.float32)


for executor in ("thread", "process"):

    @entry("decode", f"iterstate, {executor}")
    def _(executor=executor):
        images = (
            its.from_sequence(Images().files).shuffle().map(decode, workers=2, executor=executor)
        )
        loader = its.Loader(images.batch(32).prefetch(2))
        return throughput(lambda: loader, IMAGES)


@entry("decode", "bare loop")
def _():
    """Twice what one core does."""
    files = Images().files
    return {"per second": 2 * throughput(lambda: map(decode, files), IMAGES, None)["per second"]}


@entry("decode", "torchdata")
def _():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Images(), 32, True, num_workers=2, persistent_workers=True)
    return throughput(lambda: loader, IMAGES)


@entry("decode", "grain")
def _():
    import grain

    batches = grain.MapDataset.source(Images()).shuffle(0).batch(32)
    return throughput(lambda: batches.to_iter_dataset(grain.ReadOptions(2, 4)), IMAGES)


@entry("decode", "tf.data")
def _():
    import tensorflow as tf

    files = tf.data.Dataset.from_tensor_slices(Images().files).shuffle(IMAGES, 0)
    images = files.map(lambda f: tf.numpy_function(decode, [f], tf.float32, stateful=False), 2)
    return throughput(lambda: images.batch(32).prefetch(2), IMAGES)


# dataloader: the same images with a random flip, and 50,000 rows of tensors, in a warm epoch


class Flipped(Images):
    def __getitem__(self, index):
        import torch

        image = torch.from_numpy(super().__getitem__(index))
        return image.flip(1) if torch.rand(()) < 0.5 else image


class Rows:
    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return len(self.tensor)

    def __getitem__(self, index):
        return self.tensor[index]


def warm(kind, workers, data):
    import torch

    from iterstate.integrations.torch import DataLoader

    holder = {"rows": Rows, "TensorDataset": torch.utils.data.TensorDataset}.get(data)
    rows = holder(torch.rand(50_000, 64)) if holder else Flipped()
    make = DataLoader if kind == "iterstate" else torch.utils.data.DataLoader
    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as make
    loader = make(rows, 32, True, num_workers=workers, persistent_workers=bool(workers))
    sum(1 for _ in loader)
    found = throughput(lambda: loader, len(rows), lambda b: len(b[0] if type(b) is list else b), 2)
    start = time.process_time()
    sum(1 for _ in loader)
    return found | {"trainer's CPU µs a sample": (time.process_time() - start) / len(rows) * 1e6}


for kind in ("iterstate", "torch", "torchdata"):
    for data, workers in itertools.product(["images", "rows", "TensorDataset"], [2, 0]):
        entry(f"DataLoader, {data}, {workers} workers", kind)(partial(warm, kind, workers, data))

ON_REQUEST.update(name for name in WORKLOADS if name.startswith("DataLoader"))
ON_REQUEST.remove("DataLoader, images, 2 workers")
