"""The pipelines and values behind fixtures/. Cases may be added; no released one may change.

python -m tests.frozen      writes the files of the present format that do not exist yet
"""

import collections
import datetime as dt
import decimal
import gzip
import json
import os
import tempfile
import uuid
import warnings
import zoneinfo
from pathlib import Path, PurePosixPath

import numpy as np
import zstandard

import iterstate as its
from iterstate.store.frames import VERSION

from . import formats, token_files
from .support import ROOT, on_ranks, restored, state_after, take

FIXTURES = ROOT / "fixtures"
DATA = FIXTURES / "data"
INDEXED = {"indexed": True, "index_dir": Path(tempfile.gettempdir(), f"iterstate-{os.getuid()}")}
Pair = its.register_type(collections.namedtuple("FrozenPair", "left right"))


class Running(its.Stage):
    total = 0

    def read(self, n):
        return [self.add(x) for x in self.upstream.read(n)]

    def add(self, x):
        self.total += x
        return self.total

    def save(self):
        return self.total

    def restore(self, state):
        self.total = state

    def settings(self):
        return {"unit": 1}


class Alternate(its.Stage):
    turn = 0

    def read(self, n):
        return [x for _ in range(n) for x in self.next_input().read(1)]

    def next_input(self):
        self.turn += 1
        return self.upstream["ab"[self.turn % 2]]

    def save(self):
        return self.turn

    def restore(self, state):
        self.turn = state


class Noisy(its.Stage):
    def read(self, n):
        numbered = enumerate(self.upstream.read(n), self.node.position)
        return [raw(x, self.rng(position, seed=5)) for position, x in numbered]


class Stateful:
    at = 0

    def __iter__(self):
        while self.at < 1200:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def numbers():
    return its.range(40)


def raw(_, rng):
    return int(rng.bit_generator.random_raw())


def lanes(rank=0, world_size=1):
    def lane(i):
        return numbers().shuffle().shard(i, 4).shuffle(buffer=3)

    return its.lanes(lane, 4, rank=rank, world_size=world_size).random_map(
        lambda x, rng: (x, raw(x, rng))
    )


def shard(rank=1, world_size=3):
    return numbers().shuffle().shard(rank, world_size).random_map(raw)


def python_random(_):
    import random

    return random.random(), np.random.random()


class Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return python_random(index)


PIPELINES = {
    "range": lambda: its.range(5, 90, 4),
    "from_arrays": lambda: its.from_arrays({"x": np.arange(40, dtype="<i4").reshape(20, 2)}),
    "from_sequence": lambda: its.from_sequence("abcdefghijklmnop"),
    "from_sequence global_seed": lambda: its.from_sequence(Augmented(), global_seed=3),
    "from_iterable": lambda: its.from_iterable(lambda: range(20)),
    "from_iterable with state": lambda: its.from_iterable(Stateful).batch(100, collate=sum),
    "files": lambda: its.files(DATA / "many/*").map(lambda path: Path(path).name),
    "read_lines": lambda: its.read_lines([DATA / "many/00.txt", DATA / "utf-16.txt"]),
    "read_jsonl": lambda: its.read_jsonl(DATA / "rows.jsonl.*"),
    "read_csv": lambda: its.read_csv(DATA / "rows.csv", on_error="skip"),
    "read_csv dtypes": lambda: its.read_csv(
        DATA / "rows.csv", dtypes={"n": "int16"}, fill_null=-1
    ).map(lambda row: row | {"n": row["n"].item()}),
    "read_parquet": lambda: its.read_parquet(DATA / "rows.parquet", columns=["n"]),
    "read_tfrecord": lambda: its.read_tfrecord(DATA / "rows.tfrecord"),
    "read_webdataset": lambda: its.read_webdataset(DATA / "rows.tgz"),
    "read_records": lambda: its.read_records(DATA / "rows.csv", 5, header_bytes=3, on_error="skip"),
    "read_tokens": lambda: its.read_tokens(DATA / "tokens").map(np.ndarray.tolist),
    "read_tokens windows": lambda: (
        its.read_tokens(DATA / "tokens", length=5, stride=4).shuffle().map(np.ndarray.tolist)
    ),
    "block shuffle": lambda: numbers().shuffle(block=3, window=4),
    "block shard": lambda: numbers().shard(1, 2, block=3),
    "shuffled block shard": lambda: (
        numbers().shuffle(block=3, window=1).repeat(2).shard(1, 3, block=3)
    ),
    "read_jsonl buffer": lambda: its.read_jsonl(DATA / "rows.jsonl.*").shuffle(buffer=5),
    "read_records gzip": lambda: its.read_records(DATA / "rows.jsonl.gz", 1).take(20),
    "read_lines indexed": lambda: its.read_lines(DATA / "utf-16.txt", **INDEXED),
    "read_jsonl indexed": lambda: its.read_jsonl(DATA / "many/*", **INDEXED).shuffle(),
    "read_parquet indexed": lambda: its.read_parquet(DATA / "rows.parquet", **INDEXED).shuffle(),
    "read_parquet numpy": lambda: (
        its.read_parquet(DATA / "rows.parquet", columns=["n"], format="numpy", fill_null={"n": -1})
        .repeat(12)
        .batch(16)
        .map(lambda batch: batch["n"].tolist())
    ),
    "read_tfrecord indexed": lambda: its.read_tfrecord(
        DATA / "rows.tfrecord", on_error="skip", **INDEXED
    ),
    "zip": lambda: its.zip(numbers().shuffle(), numbers().skip(9)),
    "concat": lambda: its.concat(its.range(3), numbers().take(12)),
    "mix": lambda: its.mix({"a": its.range(2), "b": numbers()}, weights={"a": 3, "b": 1}, seed=4),
    "mix schedule": lambda: its.mix(
        {"a": numbers(), "b": its.range(-20, 0)},
        schedule=[(2, {"a": 0, "b": 1}), (9, {"a": 3, "b": 1})],
    ),
    "mix size": lambda: its.mix(
        {"a": numbers(), "b": its.range(-20, 0)}, size=abs, schedule=[(90, {"a": 3, "b": 1})]
    ),
    "lanes": lanes,
    "map": lambda: numbers().map(lambda x: 60 // (x % 4), on_error="skip"),
    "map global_seed": lambda: its.range(12).map(python_random, global_seed=3),
    "random_map": lambda: its.range(12).random_map(raw, seed=2),
    "filter": lambda: numbers().filter(lambda x: x % 3),
    "flat_map": lambda: its.range(7).flat_map(range),
    "unbatch": lambda: numbers().batch(4).unbatch(),
    "interleave": lambda: its.range(3, 8).interleave(
        lambda n: its.range(n).shuffle(), cycle=2, block=2
    ),
    "scan": lambda: numbers().scan(lambda carry, x: (carry + x, carry), 0),
    "shuffle": lambda: numbers().shuffle(seed=1),
    "shuffle contents": lambda: numbers().shuffle(buffer=9, seed=1),
    "shuffle replay": lambda: (
        its.range(400).shuffle(buffer=9, save="replay").batch(30, collate=sum)
    ),
    "repeat": lambda: its.range(4).shuffle().repeat(4),
    "repeat in part": lambda: its.range(5).shuffle().repeat(1.9),
    "take size": lambda: numbers().take(50.5, size=abs),
    "sample": lambda: numbers().sample(20, weights=[n % 3 / 7 for n in range(40)], seed=2),
    "split": lambda: numbers().split({"train": 0.7, "test": 0.1, "val": 0.2}, seed=3)["train"],
    "split by key": lambda: numbers().split([0.2, 0.8], key=str)[1].split([0.7, 0.3], key=str)[0],
    "enumerate": lambda: numbers().enumerate(),
    "shard": shard,
    "shard fill": lambda: numbers().shuffle().shard(2, 3, fill=-1),
    "batch": lambda: numbers().batch(3, drop_remainder=True),
    "bucket": lambda: numbers().bucket(lambda x: x % 3, [1], [2, 3]),
    "dynamic_batch": lambda: its.range(90).dynamic_batch(
        lambda n: n * n % 23 / 10, 6.5, lookahead=8, multiple_of=3, max_count=7, collate=list
    ),
    "pack": lambda: its.range(12).map(lambda n: [n] * n).pack(5),
    "pack whole": lambda: numbers().map(lambda n: [n] * (n % 4)).pack(5, split=False),
    "pack lookahead": lambda: (
        numbers()
        .map(lambda n: [n] * (n * n % 13))
        .pack(11, split=False, lookahead=6, too_long="truncate")
    ),
    "cache": lambda: numbers().shuffle().cache(),
    "prefetch and to_device": lambda: numbers().to_device(int).shuffle(buffer=3).prefetch(2),
    "apply": lambda: numbers().apply(Running),
    "combine": lambda: its.combine(Alternate, {"a": numbers(), "b": numbers().shuffle()}),
    "rng": lambda: its.range(12).apply(Noisy).apply(Noisy),
    "read_files": lambda: its.read_files(DATA / "rows.jsonl.*", lambda file: map(len, file)),
}
ORDERS = {
    f"{name}, seed {seed}, epoch {epoch}": (
        lambda make=make, seed=seed, epoch=epoch: make(seed).iterate(epoch)
    )
    for name, make in {
        "shuffle of 10": lambda seed: its.range(10).shuffle(seed=seed),
        "dynamic_batch": lambda seed: its.range(3000).dynamic_batch(
            lambda n: n * n % 1009 / 100, 50, multiple_of=4, collate=sum, seed=seed
        ),
        "end of a dynamic_batch": lambda seed: its.range(45).dynamic_batch(
            lambda n: n * n % 1009 / 100, 50, multiple_of=6, collate=sum, seed=seed
        ),
        "shuffle of 4096": lambda seed: its.range(4096).shuffle(seed=seed),
        "shuffle of 4097": lambda seed: its.range(4097).shuffle(seed=seed),
        "shuffle of 10**12": lambda seed: its.range(10**12).shuffle(seed=seed),
        "blocks in small windows": lambda seed: its.range(99).shuffle(block=2, window=2, seed=seed),
        "blocks in windows of 4096": lambda seed: its.range(8192).shuffle(block=64, seed=seed),
        "blocks of 10**12": lambda seed: its.range(10**12 + 1).shuffle(block=256, seed=seed),
        "sample of 10**12": lambda seed: its.range(10**12).sample(12, seed=seed),
        "weighted sample": lambda seed: its.range(70_000).sample(
            500, weights=1 / np.arange(1, 70_001), seed=seed
        ),
        "split of 1000": lambda seed: its.range(1000).split([0.9, 0.07, 0.03], seed=seed)[2],
        "split of 10**12": lambda seed: its.range(10**12).split([0.999, 0.001], seed=seed)[1],
        "buffer": lambda seed: its.range(12).shuffle(buffer=5, seed=seed),
        "random_map": lambda seed: its.range(2).random_map(raw, seed=seed),
    }.items()
    for seed in (0, 1, -(2**70))
    for epoch in (0, 3)
}
VALUES = {
    "scalars": [
        None,
        True,
        -(2**100),
        0.1,
        1j,
        "é\ud800",
        b"\0",
        bytearray(1),
        decimal.Decimal("1.50"),
    ],
    (1, "key"): (
        {1},
        frozenset({2}),
        collections.OrderedDict(a=1),
        collections.Counter("a"),
        Pair(1, 2),
    ),
    "times": [dt.date(2020, 2, 29), dt.time(1, tzinfo=dt.UTC), dt.timedelta(1, 2, 3)],
    "zoned": dt.datetime(2020, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    "names": [Path("a/b"), PurePosixPath("c"), uuid.UUID(int=7)],
    "arrays": [
        np.arange(3, dtype=">u2"),
        np.float32(2),
        np.str_("a"),
        np.zeros(1, [("f", "<i2", 2)]),
        np.ones(20_000),
    ],
}
POSITION = 7


def text(elements):
    """Elements as JSON holds them."""
    return json.loads(
        json.dumps(elements, default=lambda x: x.tolist() if hasattr(x, "tolist") else x.hex())
    )


def items(group, loaded):
    external = its.External(
        lambda folder: Path(folder, f"{group.rank}.txt").write_text("external"),
        lambda folder: loaded.append(Path(folder, "1.txt").read_text()),
    )
    ranks = group.rank, group.world_size
    data = {"loader": its.Loader(lanes(*ranks)), "switch": its.Switch({"a": shard(*ranks)})}
    return data | {
        "values": {},
        "ref": its.Ref(Pair(0, [0])),
        "generator": np.random.default_rng(5),
        "external": external,
    }


def saver(folder, group, found):
    return its.Saver(folder, found, group=group, replicated=["values", "ref", "generator"])


def write_data():
    rows = [{"n": n, "text": "é" * n} for n in range(12)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    files = {f"many/{i:02}.txt": b"%d\n" % i for i in range(20)} | {
        "utf-16.txt": "\r\n".join("abcdefghijkl").encode("utf-16"),
        "rows.jsonl.gz": gzip.compress(lines),
        "rows.jsonl.zst": zstandard.compress(lines),
        "rows.csv": ("n;text\n" + "".join(f'{n};"a\nb"\n' for n in range(12))).encode(),
        "rows.parquet": formats.parquet(rows, row_group_size=5),
        "rows.tfrecord": formats.tfrecord(bytes(n) for n in range(12)),
        "rows.tgz": gzip.compress(
            formats.webdataset({"__key__": f"{n}", "a": b"x"} for n in range(12))
        ),
    }
    for name, content in files.items():
        if not (path := DATA / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    if not (DATA / "tokens").exists():
        (DATA / "tokens").mkdir()
        token_files.megatron(DATA / "tokens/a", token_files.documents(12), sequence=3)
        token_files.datatrove(DATA / "tokens/b.ds", token_files.documents(6, 12))


def extend(path, cases):
    known = json.loads(path.read_text()) if path.exists() else {}
    known |= {name: make() for name, make in cases.items() if name not in known}
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in known.items())
    path.write_text("{\n" + rows + "\n}\n")


def state_case(make):
    with make().iterate(1) as iterator:
        head, state = take(iterator, POSITION), iterator.state_dict()
        return {"head": text(head), "state": state, "rest": text(list(iterator))}


def changed_lanes(numbers):
    """Lanes over some of the small files, for a state that has a history."""
    paths = [DATA / f"many/{number:02}.txt" for number in numbers]

    def lane(index):
        lines = its.read_lines(paths, **INDEXED).shard(index, 2).shuffle().repeat(2)
        names = its.files(paths).shuffle().repeat(2).shard(index, 2).map(os.path.basename)
        return its.mix({"lines": lines, "names": names})

    return its.lanes(lane, 2)


CHANGED_FILES = [0, 1, *range(3, 9), *range(10, 20)]


def changed_case():
    state = state_after(changed_lanes(range(1, 18)), 7)
    with warnings.catch_warnings(action="ignore"):
        iterator = restored(changed_lanes(CHANGED_FILES), state, allow={"data"})
    take(iterator, 9)
    return {"state": iterator.state_dict(), "rest": list(iterator)}


def write_checkpoint(folder):
    def save(group):
        found = items(group, [])
        take(found["loader"], 3), take(found["switch"], 3), found["generator"].random()
        found["values"] |= VALUES
        found["ref"].value = Pair(1, [2.5])
        saver(folder, group, found).save(3)

    on_ranks(2, save)


def write_frameworks(folder):
    import jax
    import torch

    tensors = {
        "torch": torch.arange(3, dtype=torch.bfloat16),
        "jax": jax.numpy.arange(3, dtype="bfloat16"),
    }
    its.Saver(folder, {"arrays": tensors, "rng": its.GlobalRNG()}).save(1)


def long_run_items():
    mixed = its.mix({"a": numbers().shuffle().repeat(), "b": its.range(-3, 0).repeat()})
    data = iter(mixed.take(5).repeat().shuffle(buffer=4).batch(2, collate=list))
    ledger = its.Ledger(iter(numbers()))
    return {"data": data, "ledger": ledger, "model": {"w": np.zeros(20_000)}, "given": []}


def write_long_run(folder):
    """A run with scores, a skip in its journal, open tickets, and counts of a mix's sources."""
    found = long_run_items()
    saver = its.Saver(folder, found, keep=2, keep_best=1, best_is="highest")
    for step, batch in saver.loop(found["data"], every_steps=3, until=12):
        found["given"].append(batch)
        found["model"]["w"] = np.random.default_rng(step).integers(4, size=20_000, dtype="u4")
        ticket, _ = next(found["ledger"])
        if step % 4:
            found["ledger"].done(ticket)
        if step % 3 == 0:
            saver.score(-abs(step - 3))
        if step == 7:
            found["data"].skip(2)


if __name__ == "__main__":
    os.chdir(ROOT)
    DATA = DATA.relative_to(ROOT)  # A state remembers its folder, so run this in a neutral one.
    write_data()
    home = FIXTURES / f"format-{VERSION}"
    home.mkdir(exist_ok=True)
    extend(
        FIXTURES / "orders.json",
        {name: lambda make=make: take(make(), 12) for name, make in ORDERS.items()},
    )
    extend(
        home / "states.json",
        {name: lambda make=make: state_case(make) for name, make in PIPELINES.items()},
    )
    extend(home / "changes.json", {"added and removed files": changed_case})
    writers = {"checkpoint": write_checkpoint, "frameworks": write_frameworks}
    for name, write in (writers | {"long-run": write_long_run}).items():
        if not (home / name).exists():
            write(home / name)
