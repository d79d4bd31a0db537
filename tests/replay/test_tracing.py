"""Elements carry the ids of their own records, which the origins have to match."""

import json
import threading
from itertools import islice

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.engine import Tracer
from iterstate.replay.tracing import TracingIterator

from .. import formats, token_files
from ..compositions import (
    block_shuffle,
    full_shuffle,
    sampled,
    split_by_key,
    split_by_position,
    zipped,
)
from ..support import state_after, unseen

# An element is a list of ids. An id is 100 times the number of its file, plus its record.
FILES = {1: "1.jsonl", 2: "2.jsonl", 3: "3.csv", 4: "4.bin", 5: "5.npy", 6: "6.parquet", 7: "7.csv"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import pyarrow.parquet

    folder = tmp_path_factory.mktemp("records")
    (folder / "1.jsonl").write_text("".join(f"[{100 + i}]\n" + "\n" * (i % 3) for i in range(11)))
    lines = ["oops" if i in (0, 4, 5) else f"[{200 + i}]" for i in range(14)]
    (folder / "2.jsonl").write_text("\n \n".join(lines))
    (folder / "3.csv").write_text("id,text\n" + "".join(f'{300 + i},"a\nb"\n' for i in range(17)))
    (folder / "7.csv").write_text("id,text\n" + "".join(f"{700 + i},a\n" for i in range(17)))
    np.arange(400, 419, dtype="<u2").tofile(folder / "4.bin")
    np.save(folder / "5.npy", np.arange(500, 520, dtype="<u2").repeat(2))
    table = pyarrow.table({"id": range(600, 640)})
    pyarrow.parquet.write_table(table, folder / "6.parquet", row_group_size=18)
    return folder


def one(number):
    return [int(number)]


def joined(elements):
    return [number for element in elements for number in element]


def fussy(ids):
    if sum(ids) % 4 == 1:
        raise ValueError(ids)
    return ids


def packed(p, length, **options):
    """Each sequence is its element's place in a table, a varying number of times."""
    table = []

    def tokens(ids):
        if ids not in table:
            table.append(ids)
        return [table.index(ids)] * (sum(ids) % 7)

    def ids_in(row):
        starts = (row["positions"] == 0) & (row["segment_ids"] > 0)
        return joined(table[token] for token in row["tokens"][starts])

    return p.map(tokens).pack(length, **options).map(ids_in)


def unbatched(p, n):
    return p.map(json.dumps).batch(n).take(99).unbatch().map(json.loads)


def jsonl(folder, **options):
    return its.read_jsonl(folder / "*.jsonl", on_error="skip", **options)


SOURCES = {
    "range": lambda _: its.range(23).map(one),
    "arrays": lambda _: its.from_arrays(np.arange(20)).map(one),
    "sequence": lambda _: its.from_sequence([[i] for i in range(9)]),
    "iterable": lambda _: its.from_iterable(lambda: map(one, range(15))),
    "jsonl": jsonl,
    "indexed": lambda folder: jsonl(folder, indexed=True, index_dir=folder / "index"),
    "csv": lambda folder: its.read_csv(folder / "3.csv").map(lambda row: one(row["id"])),
    "typed csv": lambda folder: its.read_csv(folder / "7.csv", dtypes={"id": int}).map(
        lambda row: one(row["id"])
    ),
    "records": lambda folder: its.read_records(folder / "4.bin", record_bytes=2).map(
        lambda data: one(int.from_bytes(data, "little"))
    ),
    "windows": lambda folder: its.read_tokens(folder / "5.npy", length=2).map(lambda x: one(x[0])),
    "parquet": lambda folder: its.read_parquet(folder / "6.parquet").map(lambda x: one(x["id"])),
    "indexed parquet": lambda folder: its.read_parquet(folder / "6.parquet", indexed=True).map(
        lambda x: one(x["id"])
    ),
    "files": lambda folder: its.files(folder / "[1-4].*").map(
        lambda path: one(100 * int(path.rpartition("/")[2][0]))
    ),
    "own format": lambda folder: its.read_files(
        folder / "1.jsonl", lambda file: map(json.loads, file.read().split())
    ),
    "interleave": lambda folder: its.files(folder / "*.jsonl").interleave(
        lambda path: its.read_jsonl(path, on_error="skip").shuffle(buffer=3), cycle=2, block=2
    ),
}


def block_shard(p, n):
    try:
        return p.shard(0, 1 + (n % 2 and (p._recipe.length or 0) > 3), block=3)
    except ValueError as error:  # It refuses workers between itself and a repeat.
        assume("reads ahead" not in str(error))
        raise


STAGES = {
    "map": lambda p, n: p.map(list, workers=n % 3),
    "map lists": lambda p, n: p.map(lambda xs: [*map(fussy, xs)], batch_size=n, on_error="skip"),
    "map skipping": lambda p, n: p.map(fussy, on_error="skip", workers=n % 2),
    "random_map": lambda p, n: p.random_map(lambda x, rng: x, seed=n),
    "filter": lambda p, n: p.filter(lambda x: sum(x) % (n + 1)),
    "flat_map": lambda p, n: p.flat_map(lambda x: [x] * (sum(x) % 3)),
    "batch": lambda p, n: p.batch(n, collate=joined, drop_remainder=n % 2),
    "unbatch": unbatched,
    "bucket": lambda p, n: p.bucket(lambda x: sum(x) % 2, [1], [n, 2], collate=joined),
    "dynamic_batch": lambda p, n: p.dynamic_batch(  # The filter lets any shard follow.
        lambda x: sum(x) % 4,
        5,
        lookahead=n,
        multiple_of=n % 2 + 1,
        drop_remainder=True,
        collate=joined,
    ).filter(lambda _: True),
    "split pack": lambda p, n: packed(p, n + 1, split=True),
    "pack": lambda p, n: packed(p, n + 2, split=False, too_long=("skip", "truncate")[n % 2]),
    "best fit": lambda p, n: packed(
        p, n + 3, split=False, lookahead=n, too_long=("skip", "truncate")[n % 2]
    ),
    "scan": lambda p, n: p.scan(lambda count, x: (count + 1, x), 0),
    "enumerate": lambda p, n: p.enumerate().map(lambda pair: pair[1]),
    "take": lambda p, n: p.take(5 * n),
    "sized take": lambda p, n: p.take(4 * n, size=lambda x: sum(x) % 3),
    "partial repeat": lambda p, n: p.repeat(n / 2 if p._recipe.length else n),
    "sample": sampled,
    "split by key": lambda p, n: split_by_key(p, n, tuple),
    "split by position": split_by_position,
    "skip": lambda p, n: p.skip(n),
    "repeat": lambda p, n: p.repeat(n % 3 + 1),
    "shard": lambda p, n: p.shard(n // 2, n, drop_remainder=n % 2),
    "filled shard": lambda p, n: p.shard(n - 1, n, fill=[]),
    "block shard": block_shard,
    "block shuffle": block_shuffle,
    "cache": lambda p, n: p.cache(),
    "prefetch": lambda p, n: p.prefetch(n),
    "to_device": lambda p, n: p.to_device(list),
    "shuffle": lambda p, n: full_shuffle(p, n),
    "buffer": lambda p, n: p.shuffle(buffer=n, reshuffle=True),
    "replayed buffer": lambda p, n: p.shuffle(buffer=2 * n, reshuffle=True, save="replay"),
}
JOINS = {
    "zip": lambda a, b, n: zipped(a, b).map(joined),
    "concat": lambda a, b, n: its.concat(a, b),
    "mix": lambda a, b, n: its.mix({"a": a, "b": b}, stop="first" if n == 1 else "all"),
    "sized mix": lambda a, b, n: its.mix({"a": a, "b": b}, size=lambda x: sum(x) % 3),
    "lanes": lambda a, b, n: its.lanes(lambda i: (a, b)[i % 2].shard(i, n), n, workers=n % 3),
}

numbers = st.integers(1, 5)
steps = st.lists(st.tuples(st.sampled_from(list(STAGES)), numbers), max_size=4)
recipes = st.recursive(
    st.tuples(st.sampled_from(list(SOURCES)), numbers, st.just(()), steps),
    lambda parts: st.tuples(st.sampled_from(list(JOINS)), numbers, st.tuples(parts, parts), steps),
    max_leaves=3,
)


def build(recipe, folder):
    kind, n, parts, chain = recipe
    p = JOINS[kind](*[build(part, folder) for part in parts], n) if parts else SOURCES[kind](folder)
    for name, n in chain:
        p = STAGES[name](p, n)
    return p


def record(number, folder):
    name = FILES.get(number // 100)
    return {"file": name and str(folder / name), "record": number % 100}


def tracing(pipeline):
    return TracingIterator(pipeline._recipe)


def check_composition(folder, recipe, stop, skipped):
    # A file that is taken apart has no record numbers, as another test shows.
    assume("'files'" not in repr(recipe) or "'flat_map'" not in repr(recipe))
    pipeline = build(recipe, folder)
    with iter(pipeline) as plain:
        try:
            expected = list(islice(plain, stop))
            state, stop = plain.state_dict(), len(expected)
            expected += plain
        except ValueError as error:  # A map that fails on all its elements raises after all.
            assume("failed on every element" not in str(getattr(error, "__notes__", "")))
            raise
    records = [[record(number, folder) for number in ids] for ids in expected]

    traced = tracing(pipeline)
    assert traced.skip(skipped) == min(skipped, len(expected))
    found = [(ids, traced.origins, traced.needs_earlier_start) for ids in traced]
    assert found == [(*pair, False) for pair in zip(expected, records, strict=True)][skipped:]

    traced = tracing(pipeline)
    traced.load_state_dict(state)
    for ids, right in zip(expected[stop:], records[stop:], strict=True):
        assert next(traced) == ids
        known = [origin for origin in traced.origins if "unknown" not in origin]
        assert traced.needs_earlier_start == (known != traced.origins)
        remaining = iter(right)
        assert all(origin in remaining for origin in known)
        assert traced.needs_earlier_start or known == right

    traced = tracing(pipeline)
    traced.skip(stop)
    with iter(pipeline) as plain:
        plain.load_state_dict(traced.state_dict())
        assert list(plain) == expected[stop:]


@pytest.mark.slow
@given(recipe=recipes, stop=st.integers(0, 12), skipped=st.integers(0, 6))
def test_origins_are_the_records_of_any_composition(folder, recipe, stop, skipped):
    check_composition(folder, recipe, stop, skipped)


@pytest.mark.slow
@pytest.mark.soak
@settings(max_examples=2000)
@given(recipe=recipes, stop=st.integers(0, 12), skipped=st.integers(0, 6))
def test_origins_are_the_records_of_many_compositions(folder, recipe, stop, skipped):
    check_composition(folder, recipe, stop, skipped)


def test_tracing_starts_no_workers():
    def lane(_):
        return its.range(4).map(lambda _: threading.get_ident(), workers=2, executor="process")

    pipeline = its.lanes(lane, 2, workers=2, executor="process").prefetch(2, executor="process")
    assert set(tracing(pipeline.prefetch(2))) == {threading.get_ident()}


def traced(pipeline, state=None, **options):
    """Return each element with its origins."""
    with tracing(pipeline) as iterator:
        if state:
            iterator.load_state_dict(state, **options)
        return [(element, iterator.origins) for element in iterator]


def numbers_of(origins):
    return [origin["record"] for origin in origins]


def test_a_row_has_exactly_the_documents_with_tokens_in_it(tmp_path):
    sizes = [3, 0, 9, 1, 0, 0, 2, 5]
    for name, first in ("a", 0), ("b", 8):
        token_files.megatron(tmp_path / name, [[first + i] * n for i, n in enumerate(sizes)])
    for row, origins in traced(its.read_tokens(tmp_path / "*.idx").shuffle().pack(4)):
        assert origins == [
            {"file": str(tmp_path / f"{'ab'[token // 8]}.bin"), "record": token % 8}
            for token in dict.fromkeys(row["tokens"].tolist())
        ]


@pytest.mark.parametrize("indexed", [False, True])
def test_lines_samples_and_bad_records_keep_their_numbers(tmp_path, indexed):
    options = {"indexed": indexed, "on_error": "skip"}
    (tmp_path / "a").write_bytes(b"0\n\n\xff\n" + b"x" * 99 + b"\n4\n")
    lines = traced(its.read_lines(tmp_path / "a", max_record_bytes=50, **options))
    assert [(line, *numbers_of(found)) for line, found in lines] == [("0", 0), ("", 1), ("4", 4)]

    (tmp_path / "b").write_bytes(formats.tfrecord([b"0", b"bad", b"2"]).replace(b"bad", b"BAD"))
    records = traced(its.read_tfrecord(tmp_path / "b", **options))
    assert [(data, *numbers_of(found)) for data, found in records] == [(b"0", 0), (b"2", 2)]

    members = [(f"{i}.{kind}", b"x") for i in range(3) for kind in ("a", "b")]
    (tmp_path / "c").write_bytes(formats.tar(members))
    samples = traced(its.read_webdataset(tmp_path / "c", **options))
    assert [numbers_of(found) for _, found in samples] == [[0], [1], [2]]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_numbers_go_on_over_the_pages_of_a_file_and_a_restore(tmp_path, suffix):
    path, padding = tmp_path / f"a.{suffix}", "x" * 900
    if suffix == "csv":
        path.write_text("i,x\n" + "".join(f"{i},{padding}\n\n" for i in range(600)))
    else:
        path.write_text("".join(f'{{"i": {i}, "x": "{padding}"}}\n\n' for i in range(600)))
    pipeline = (its.read_csv if suffix == "csv" else its.read_jsonl)(path).shuffle(buffer=1)
    found = traced(pipeline, state_after(pipeline, 333))
    assert [numbers_of(origins) for _, origins in found] == [[i] for i in range(333, 600)]


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize(
    "make",
    [
        lambda paths: its.read_lines(paths),
        lambda paths: its.read_lines(paths, indexed=True).shuffle(),
        lambda paths: its.read_lines(paths, indexed=True).map(str).shuffle().shard(0, 1),
        lambda paths: its.files(paths).shuffle().interleave(its.read_lines, cycle=2),
    ],
)
def test_a_pass_in_an_older_order_names_the_right_files(tmp_path, make):
    def add(name):
        (tmp_path / name).write_text("".join(f"{name}{i}\n" for i in range(4)))

    for name in "bcdefg":
        add(name)
    state = state_after(make(tmp_path / "*").repeat(2), 5)
    (tmp_path / "e").unlink(), add("a")
    pipeline = make(tmp_path / "*").repeat(2)
    found, plain = traced(pipeline, state, allow={"data"}), iter(pipeline)
    plain.load_state_dict(state, allow={"data"})
    assert found == [(x, [{"file": str(tmp_path / x[0]), "record": int(x[1])}]) for x in plain]


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("size", [3, 20])
def test_a_buffer_of_another_size_is_followed_and_says_what_was_restored(size):
    iterator = tracing(its.range(60).shuffle(buffer=size))
    iterator.load_state_dict(state_after(its.range(60).shuffle(buffer=10), 5), allow={"stages"})
    for x in iterator:
        assert iterator.needs_earlier_start == (x < 14)
        assert numbers_of(iterator.origins) == [None if x < 14 else x]


def test_a_skipped_failure_loses_no_origins_of_a_buffer():
    iterator = tracing(its.range(30).shuffle(buffer=8).map(lambda x: x + 0 // (x - 20), workers=1))
    with pytest.raises(ZeroDivisionError):
        while True:
            next(iterator)
    iterator.skip(1)
    rest = [(x, numbers_of(iterator.origins)) for x in iterator]
    assert rest and all(numbers == [x] for x, numbers in rest)


def test_unbatch_gives_all_the_records_of_a_batch_that_a_function_may_have_reordered():
    batches = its.range(4).batch(2)
    for pipeline, expected in [
        (batches, [[0], [1], [2], [3]]),
        (its.zip(batches, batches), [[0, 0], [1, 1], [2, 2], [3, 3]]),
        (batches.map(np.flip), [[0, 1], [0, 1], [2, 3], [2, 3]]),
    ]:
        assert [numbers_of(origins) for _, origins in traced(pipeline.unbatch())] == expected


def test_a_file_that_a_function_takes_apart_has_no_record_numbers(tmp_path):
    (path := tmp_path / "a").write_text("0\n1\n")
    paths, whole = its.files(path), {"file": str(path), "record": 0}
    assert traced(paths.map(len).batch(2).unbatch())[0][1] == [whole]
    for pipeline in paths.flat_map(its.read_lines), paths.map(np.loadtxt).unbatch():
        found = [origin for _, origins in traced(pipeline) for origin in origins]
        assert [(x["file"], x["record"], "unknown" in x) for x in found] == [
            (str(path), None, True)
        ] * 2


class Swap(its.Stage):
    one_to_one, tracer = True, "a user's own value"

    def read(self, n):
        return self.upstream.read(n)


def test_a_users_stage_is_unknown_unless_it_has_a_tracer():
    class Followed(Swap):
        tracer = Tracer

    unknown = {"file": None, "record": None, "unknown": "stage 2, Swap, has no tracer"}
    iterator = tracing(its.zip(its.range(3).apply(Swap), its.range(3).apply(Followed)))
    next(iterator)
    assert iterator.origins == [unknown, {"file": None, "record": 0}]
    assert not iterator.needs_earlier_start


def test_a_disk_cache_is_not_written_and_its_stale_elements_are_unknown(tmp_path):
    def make(fn):
        return its.range(200).map(unseen(fn)).prefetch(2).cache(tmp_path)

    assert numbers_of(traced(make(abs))[150][1]) == [150]
    assert not list(tmp_path.rglob("*.piece"))
    list(make(abs))
    for fn, known in [(lambda x: min(x, 99), 100), (lambda x: x + 0 // (x - 70), 70)]:
        found = [(x, *numbers_of(origins)) for x, origins in traced(make(fn))]
        assert found == [(x, x if x < known else None) for x in range(200)]


def test_skipping_computes_nothing_where_nothing_is_held():
    iterator = tracing(its.range(10**15).shuffle().map(abs, workers=2).batch(2).prefetch(2))
    iterator.skip(10**14)
    assert next(iterator).tolist() == numbers_of(iterator.origins)
