"""Random runs of several ranks whose files change, checked against a plain count of the records."""

import random
import warnings
from collections import Counter
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

import iterstate as its

from ... import formats

PASSES = 4


def lines_of(path):
    return Path(path).read_text().split()


def only_line(path):
    return lines_of(path)[0]


def same(element):
    return element


def spell(window):
    return f"{window[0]:03}:{window[1]}"


def read_parquet(paths):
    return its.read_parquet(paths, indexed=True, index_dir=paths.parent.parent / "i")


def open_lines(paths):
    return paths.interleave(its.read_lines, cycle=2)


# How a source is made from a pattern, and how its elements become records such as "007:2".
SOURCES = {
    "interleave": (its.files, open_lines),
    "buffered paths": (its.files, lambda paths: open_lines(paths.shuffle(buffer=3))),
    "flat_map": (its.files, lambda paths: paths.flat_map(lines_of)),
    "map": (its.files, lambda paths: paths.map(only_line)),
    "reader": (its.read_lines, same),
    "indexed": (lambda p: its.read_lines(p, indexed=True, index_dir=p.parent.parent / "i"), same),
    "records": (lambda p: its.read_records(p, 6), lambda x: x.map(lambda b: b.decode().strip())),
    "tokens": (lambda p: its.read_tokens(p, length=2, dtype="uint16"), lambda x: x.map(spell)),
}
ORDERS = [
    "shuffle repeat shard read",
    "shard shuffle repeat read",
    "shard repeat read",
    "shuffle shard read repeat",
    "shard read repeat",
    "repeat shard read",
    "shuffle map repeat prefetch shard read",
    "map shuffle shard shuffle read repeat",
    "repeat shuffle shard read",
    "concat shuffle repeat shard read",
    "shuffle repeat concat shard read",
    "shuffle repeat shard read mix",
]


class Run:
    sources, orders, file_counts = SOURCES, ORDERS, (8, 22)

    def __init__(self, seed, folder, workers=0):
        self.rng = rng = random.Random(seed)
        self.folder, self.workers = folder / "data", workers
        self.folder.mkdir(parents=True)
        self.kind, self.steps = rng.choice(list(self.sources)), rng.choice(self.orders).split()
        self.has_loader, self.lanes = rng.random() < 0.3, rng.choice([0, 0, 6]) or 6 * bool(workers)
        self.world_size, self.in_step = rng.choice([1, 2, 3]), rng.random() < 0.4
        without = {"shuffle", "block-shuffle", "reorder"} if self.kind == "reader" else set()
        without |= {"repeat"} if self.has_loader else set()
        self.steps = [step for step in self.steps if step not in without]
        self.unused = rng.sample(range(900), 60)
        self.records, self.added, self.removed = {}, {}, set()
        for _ in range(rng.randint(*self.file_counts)):
            self.write(self.unused.pop())
        self.counts, self.refusals = Counter(), []
        self.ranks = self.start()

    def __repr__(self):
        names = "kind", "steps", "has_loader", "lanes", "world_size", "in_step"
        return repr({name: getattr(self, name) for name in names})

    def path(self, number):
        return self.folder / f"{number:03}.bin"

    def write(self, number):
        if number not in self.records:
            size = 1 if self.kind == "map" else self.rng.randint(1, 4)
            self.records[number] = [f"{number:03}:{i}" for i in range(size)]
        records = self.records[number]
        if self.kind == "tokens":
            np.array([(number, i) for i in range(len(records))], "uint16").tofile(self.path(number))
        elif self.kind == "parquet":
            rows = [{"id": record} for record in records]
            self.path(number).write_bytes(formats.parquet(rows, row_group_size=1 + number % 3))
        else:
            self.path(number).write_text("".join(f"{record}\n" for record in records))

    def stream(self, index, count):
        source, read = self.sources[self.kind]
        block = "row_group" if self.kind == "parquet" else 2
        other = self.folder.parent / "other" / "999.bin"
        if not other.exists():
            other.parent.mkdir()
            is_binary = self.kind == "tokens"
            other.write_bytes(np.array([999, 0], "uint16").tobytes() if is_binary else b"999:0\n")
        steps = {
            "shuffle": lambda p: p.shuffle(),
            "repeat": lambda p: p.repeat(PASSES),
            "shard": lambda p: p.shard(index, count),
            "block-shuffle": lambda p: p.shuffle(block=block, window=3),
            "reorder": lambda p: p.shuffle(block=block, window=1),
            "block-shard": lambda p: p.shard(index, count, block=block),
            "map": lambda p: p.map(same),
            "prefetch": lambda p: p.prefetch(2),
            "concat": lambda p: its.concat(p, source(other)),
            "mix": lambda p: its.mix({"a": p, "b": its.from_sequence(["999:0"] * 3)}),
            "read": read,
        }
        pipeline = source(self.folder / "*")
        for step in self.steps:
            pipeline = steps[step](pipeline)
        return pipeline

    def start(self, world_size=None):
        def make(rank, world_size):
            if not self.lanes:
                return self.stream(rank, world_size)
            how = {"workers": self.workers, "executor": "process"} if self.workers else {}
            return its.lanes(
                lambda i: self.stream(i, 6), 6, rank=rank, world_size=world_size, **how
            )

        world_size, wrap = world_size or self.world_size, its.Loader if self.has_loader else iter
        return [wrap(make(rank, world_size)) for rank in range(world_size)]

    def elements(self, rank):
        while self.has_loader and rank.epoch < PASSES:
            yield from rank
        if not self.has_loader:
            yield from iter(lambda: next(rank, None), None)

    def count(self, records):
        for record in records:
            assert int(record[:3]) not in self.removed, f"{record} was removed"
            self.counts[record] += 1

    def advance(self):
        most = self.rng.choice([2, 8, 40]) // self.world_size + 1
        n = self.rng.randint(0, most)
        for rank in self.ranks:
            self.count(
                islice(self.elements(rank), n if self.in_step else self.rng.randint(0, most))
            )

    def restore(self, world_size=None, allow=()):
        state, ranks = its.merge_states(self.states()), self.start(world_size)
        for rank in ranks:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                rank.load_state_dict(state, allow=allow)
            assert sum("restored although" in str(one.message) for one in caught) == bool(allow)
        return ranks

    def states(self):
        return [rank.state_dict() for rank in self.ranks]

    def go_on_with(self, ranks):
        for rank in self.ranks:
            rank.close()
        self.ranks, self.world_size = ranks, len(ranks)

    def change(self):
        rng = self.rng
        present = sorted(set(self.records) - self.removed)
        gone = rng.sample(present, rng.choice([0, 1, 3]) if len(present) > 8 else 0)
        new = [self.unused.pop() for _ in range(rng.choice([0, 1, 3]) if gone else 2)]
        if new and rng.random() < 0.3:
            new = [max(900, *self.records) + 1]
        for rank in self.ranks:
            rank.close()
        for number in gone:
            self.path(number).unlink()
        for number in new:
            self.write(number)
        for world_size in rng.choice([1, 2, 3]), self.world_size:
            try:
                self.go_on_with(self.restore(world_size, {"data"}))
            except its.MismatchError as error:
                refusal = str(error)
            else:
                self.removed |= set(gone)
                self.added |= dict.fromkeys(new, self.passes_begun())
                return
        self.refusals.append(refusal)
        for number in new:
            self.path(number).unlink()
            del self.records[number]
        for number in gone:
            self.write(number)
        self.go_on_with(self.restore())

    def passes_begun(self):
        """The most passes that any rank or lane may have begun. It may have opened the next."""
        is_one_pass = not self.has_loader and self.steps[0] == "repeat"
        is_one_pass &= any("shuffle" in step for step in self.steps)
        return PASSES if is_one_pass else max(self.counts.values(), default=0) + 2

    def check(self):
        for _ in range(self.rng.randint(1, 3)):
            self.advance()
            self.change()
            if self.rng.random() < 0.3:
                self.advance()
                try:
                    self.go_on_with(self.restore(self.rng.choice([1, 2, 3])))
                except its.MismatchError:
                    self.go_on_with(self.restore())
        self.advance()
        for rank, copy in zip(self.ranks, self.restore(), strict=True):
            with rank, copy:
                rest = list(self.elements(rank))
                assert list(self.elements(copy)) == rest
            self.count(rest)
        for number, records in self.records.items():
            counts = {self.counts[record] for record in records}
            if number in self.removed:
                assert max(counts) <= PASSES and max(counts) - min(counts) <= PASSES
            elif number in self.added:
                assert len(counts) == 1 and PASSES - self.added[number] <= min(counts) <= PASSES
            else:
                assert counts == {PASSES}, (number, counts)


class BlockRun(Run):
    """The same with block shuffles and block shards, and enough files to give each lane a block."""

    sources = SOURCES | {"parquet": (read_parquet, lambda rows: rows.map(itemgetter("id")))}
    file_counts = 21, 30
    orders = (
        "block-shuffle repeat shard read",
        "block-shard repeat read",
        "repeat block-shard read",
        "reorder repeat block-shard read",
        "map reorder map repeat map block-shard read",
        "reorder block-shard block-shuffle repeat read",
        "repeat block-shuffle shard read",
        "repeat block-shard block-shuffle read",
        "reorder repeat block-shard read mix",
    )
