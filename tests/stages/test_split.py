import collections
import hashlib
import itertools
import json
import math
import os
import pickle
import random
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import iterstate as its
from iterstate.engine import Plan
from iterstate.stages.split_hash import hasher
from iterstate.testing import check_resume

from .. import formats
from ..support import restored, state_after

EVERYTHING = {"data", "stages", "functions"}


def same(x):
    return x


def noisy(x, rng):
    return x, rng.random()


either = pytest.mark.parametrize("key", [None, same])


@pytest.mark.parametrize("n", [0, 1, 2, 63, 64, 65, 1000, 4099])
@pytest.mark.parametrize("fractions", [[1], [0.9, 0.1], [0, 1], [0.001, 0.6, 0, 0.002, 0.397]])
def test_parts_have_exact_sizes_and_keep_the_order(n, fractions):
    parts = its.range(n).split(fractions, seed=n)
    lists = list(map(list, parts))
    assert sorted(itertools.chain(*lists)) == list(range(n))
    for part, found, fraction in zip(parts, lists, fractions, strict=True):
        assert found == sorted(found) and len(part) == len(found)
        assert abs(len(found) - fraction * n) < 1
        assert list(part.skip(3).shard(1, 2)) == found[3:][1::2]
        assert sorted(part.shuffle()) == sorted(part.shuffle(block=7, window=2)) == found


@pytest.mark.parametrize("n", [3_000_001, 10**12, 2**63 - 1])
def test_long_inputs_need_no_list(n):
    parts = its.range(n).split([0.5, 0.3, 0.2])
    assert sum(map(len, parts)) == n
    heads = [x for part in parts for x in part.take(3000) if x < 5000]
    tails = [x for part in parts for x in part.skip(len(part) - 300) if x >= n - 500]
    assert sorted(heads) == list(range(5000)) and sorted(tails) == list(range(n - 500, n))
    for part in parts:  # Single positions are found in another way than many.
        far_apart = part.shuffle().take(40)
        assert list(far_apart) == next(iter(far_apart.batch(40, collate=list)))


def test_every_position_has_the_same_chance():
    parts = (its.range(70).split([0.7, 0.3], seed=seed)[1] for seed in range(300))
    counts = collections.Counter(itertools.chain.from_iterable(parts))
    assert len(counts) == 70 and 30 < sum((n - 90) ** 2 / 63 for n in counts.values()) < 120


@pytest.mark.parametrize("key", [same, pytest.param(str, marks=pytest.mark.slow)])
def test_a_part_of_one_percent(key):
    assert abs(len(list(its.range(100_000).split([0.99, 0.01], key=key)[1])) - 1000) < 4 * 31.5


@either
def test_parts_are_the_same_in_all_epochs_ranks_and_lanes(key):
    def train(rank):
        source = its.range(200).random_map(lambda x, _: x)
        part = source.split({"val": 0.2, "train": 0.8}, key=key)["train"]
        lane = lambda i: part.shard(i, 4).shuffle(buffer=5).random_map(noisy)  # noqa: E731
        return its.lanes(lane, 4, rank=rank, world_size=2)

    held_out = set(its.range(200).split({"train": 0.8, "val": 0.2}, key=key)["val"])
    assert 20 < len(held_out) < 60
    for epoch in range(2):
        seen = [x for rank in range(2) for x, _ in train(rank).iterate(epoch)]
        assert sorted(seen) == sorted(set(range(200)) - held_out)


def test_a_fixed_shuffle_is_split_alike_in_every_lane():
    train, _ = its.range(50).shuffle(reshuffle=False).split([0.8, 0.2])
    assert set(its.lanes(lambda _: train, 3)) == set(train) == set(train.iterate(2))


@either
def test_disk_caches_of_two_parts_differ(key, tmp_path):
    parts = its.range(50).split([0.5, 0.5], key=key)
    for _ in range(2):
        assert [list(part.cache(tmp_path)) for part in parts] == list(map(list, parts))


@pytest.mark.slow
@either
def test_resumes_and_pickles(key):
    part = its.range(30).split([0.7, 0.3], key=key)[0]
    check_resume(lambda: part.shuffle(buffer=3).map(str, workers=1), limit=8, fresh_process=False)
    assert list(pickle.loads(pickle.dumps(part))) == list(part)


@pytest.mark.parametrize(
    "between",
    [same, lambda p: p.map(int).shuffle(buffer=9), lambda p: its.mix({"a": p, "b": its.range(0)})],
)
def test_a_split_of_a_part_divides_it(between):
    part = its.range(2000).split([0.5, 0.5], key=same)[0]
    first, second = map(set, between(part).split([0.5, 0.5], key=same))
    assert first | second == set(part) and not first & second
    assert abs(len(first) - len(second)) < 130


def test_two_sources_agree_on_a_key():
    speakers = its.range(300).split([0.8, 0.2], key=same)[1]
    clips = its.range(3000).split([0.9, 0.1])[0].shuffle().split([0.9, 0.1], key=str, seed=1)[0]
    held_out = clips.split([0.8, 0.2], key=lambda x: x % 300)[1]
    assert {x % 300 for x in held_out} == set(speakers)


def test_a_split_inside_an_interleave_needs_another_seed():
    inner = its.range(1).interleave(lambda _: its.range(99).split([0.5, 0.5], key=same)[0], cycle=1)
    with pytest.raises(ValueError, match="another seed"):
        list(inner.split([0.5, 0.5], key=same)[1])
    assert list(inner.split([0.5, 0.5], key=same, seed=1)[1])


Pair = collections.namedtuple("Pair", "a b")
# The bytes that docs/reference/format.md gives for a key, its frozen hash, and keys that equal it.
HASHES = [
    (b"s0:", 0xC4BF10883E3D76CD, ["", np.str_("")]),
    (b"s2:\xc3\xa9", 0xB0C872BC9FD08C77, ["é", np.array("é")]),
    (b"s3:\xed\xa0\x80", 0x70AB93DE3D8620BF, ["\ud800"]),
    (b"b1:a", 0x0970C8893E510817, [b"a", bytearray(b"a"), np.bytes_(b"a")]),
    (b"n0/1;", 0x19FF77E909356C7D, [0, -0.0, False, Decimal("-0")]),
    (
        b"n1/1;",
        0x35800237DC724E35,
        [1, 1.0, True, np.True_, np.int64(1), Fraction(1), 1 + 0j, np.array(1), "1", "01.0"],
    ),
    (b"n-ff/1;", 0x50BE8E14F5A992B9, [-255, np.int16(-255), Decimal("-255.00"), "-255"]),
    (b"n1" + b"0" * 5000 + b"/1;", 0x398165E259FB5146, [16**5000]),
    (
        b"n3/4;",
        0x755AF45DE662A8BC,
        [0.75, np.float16(0.75), np.longdouble(0.75), Fraction(3, 4), Decimal(".75")],
    ),
    (b"nccccccccccccd/80000000000000;", 0x8F4B66A6E69DEA07, [0.1, np.float64(0.1)]),
    (b"n-1/0;", 0x2FA3CA60D7D316A3, [-math.inf, Decimal("-inf"), np.float32("-inf")]),
    (b"(s1:a(n1/1;()))", 0x8506D2BF3C793C81, [("a", (1, ())), Pair("a", Pair(True, ()))]),
]


@pytest.mark.parametrize("case", range(len(HASHES)))
def test_the_hash_is_frozen(case):
    encoded, frozen, keys = HASHES[case]
    digest = hashlib.blake2b(b"n7/1;n0/1;" + encoded, digest_size=8).digest()
    assert int.from_bytes(digest, "little") == frozen
    for key in keys:
        assert hasher(7, 0)(key) == frozen
        parts = its.range(1).split([1 / 16] * 16, key=lambda _, key=key: key, seed=7)
        assert list(parts[frozen >> 60]) == [0]


@pytest.mark.slow
def test_a_tensor_hashes_as_its_number():
    torch = pytest.importorskip("torch")
    assert hasher(0, 0)(torch.tensor(3)) == hasher(0, 0)(torch.tensor(3.0)) == hasher(0, 0)(3)


@pytest.mark.parametrize(
    "bad",
    [
        math.nan,
        Decimal("nan"),
        None,
        [1],
        {},
        object(),
        (1, None),
        1j,
        Path("a"),
        np.ones(1),
        np.timedelta64(1, "ns"),
        "https://127.0.0.1/a?X-Amz-Signature=abc",
    ],
)
def test_a_bad_key_is_refused_with_its_position(bad):
    part = its.range(9).split([0.5, 0.5], key=lambda x: bad if x == 5 else x)[0]
    with pytest.raises((TypeError, ValueError), match="key of a split") as caught:
        list(part)
    assert "split, at position 5" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "bad",
    [[], [0.9], [90, 10], [1.1, -0.1], [math.nan, 1], [math.inf], 0.1, "1", [True], {1: 1}, {1.0}],
)
def test_bad_fractions_are_refused_at_once(bad):
    with pytest.raises((TypeError, ValueError), match="fractions"):
        its.range(9).split(bad)


@pytest.mark.parametrize(
    "before",
    [
        lambda p: p.shuffle().map(str),
        lambda p: p.repeat(2),
        lambda p: p.sample(5),
        lambda p: p.repeat().take(20),
        lambda p: p.shard(0, 1),
        lambda p: p.filter(bool),
        lambda p: its.concat(p, p.map(abs)),
        lambda p: p.random_map(noisy).shuffle(reshuffle=False),
    ],
)
def test_positions_that_could_leak_are_refused(before):
    with pytest.raises(ValueError, match="[Ss]plit before that stage, or give key="):
        before(its.range(9)).split([0.5, 0.5])


@pytest.mark.parametrize(
    "before",
    [
        lambda p: p.filter(bool).shuffle(buffer=4).random_map(noisy).prefetch(2),
        lambda p: its.mix({"a": p.map(lambda x: (x, 0)), "b": p.random_map(noisy).filter(bool)}),
        pytest.param(
            lambda p: p.map(lambda x: (x, random.random()), global_seed=0), marks=pytest.mark.slow
        ),
        lambda p: p.enumerate().map(lambda pair: pair[::-1]),
        lambda p: p.shuffle().enumerate().map(lambda pair: pair[::-1]),
        lambda p: p.repeat(2).enumerate().map(lambda pair: pair[::-1]),
    ],
)
def test_a_key_that_varies_is_refused_and_a_steady_one_is_not(before):
    with pytest.raises(ValueError, match="key of this split depends on stage"):
        before(its.range(40)).split([0.5, 0.5], key=lambda pair: pair[1])
    first, second = before(its.range(40)).split([0.5, 0.5], key=lambda pair: pair[0])
    assert not {x for x, _ in first} & {x for x, _ in second.iterate(1)}


@pytest.mark.parametrize(
    "before",
    [
        lambda p: p.batch(2).map(tuple),
        lambda p: p.map(lambda x: [x]).pack(2),
    ],
)
def test_groups_of_a_reshuffled_stream_are_refused(before):
    stream = its.from_iterable(lambda: range(9))
    before(stream).split([0.5, 0.5], key=str)
    with pytest.raises(ValueError, match="Split before that stage"):
        before(stream.shuffle(buffer=3)).split([0.5, 0.5], key=str)
    stream.shuffle(buffer=3).batch(2).unbatch().split([0.5, 0.5], key=same)


def test_the_numbers_of_a_stream_that_cannot_be_probed_are_refused():
    stream = its.from_iterable(lambda: range(9))
    for before in stream, stream.shuffle(buffer=3):
        with pytest.raises(ValueError, match="may depend on .* Split before that stage"):
            before.enumerate().split([0.5, 0.5], key=str)


def test_a_key_that_is_no_function_of_the_element_is_refused():
    count = itertools.count()
    with pytest.raises(ValueError, match="two results"):
        list(its.range(9).split([0.5, 0.5], key=lambda _: next(count))[0])
    with pytest.raises(ValueError, match="each process"):
        its.range(9).split([0.5, 0.5], key=hash)


def write(folder, number, start=None):
    ids = range(start or 20 * number, (start or 20 * number) + 20)
    (folder / f"{number}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in ids))


def test_a_part_announces_what_it_will_read():
    announced = []

    class Remote(its.Stage):
        one_to_one = True

        @classmethod
        def plan(cls, upstream):
            return Plan(element_bytes=1000)

        def expect(self, positions):
            announced.extend(positions.tolist())

        def read_at(self, positions):
            assert set(positions.tolist()) <= set(announced)
            return self.upstream.read_at(positions)

    part = its.range(100).apply(Remote).split([0.7, 0.3])[0]
    for pipeline in part, part.shuffle(), part.shuffle(block=5, window=2).shard(1, 2):
        announced.clear()
        assert list(pipeline) == announced


def test_a_full_path_is_no_key(tmp_path):
    write(tmp_path, 1), write(tmp_path, 2)
    with pytest.raises(ValueError, match="basename"):
        list(its.files(tmp_path / "*").split([0.5, 0.5], key=same)[0])
    parts = its.files(tmp_path / "*").split([0.5, 0.5], key=os.path.basename)
    assert len([path for part in parts for path in part]) == 2


@pytest.mark.parametrize("indexed", [False, True])
def test_files_come_and_go_under_a_key(tmp_path, indexed):
    def train():
        records = its.read_jsonl(tmp_path / "*.jsonl", indexed=indexed)
        return (records.shuffle() if indexed else records).split([0.7, 0.3], key=same)[0].repeat(2)

    write(tmp_path, 1), write(tmp_path, 2)
    state = state_after(train(), 5)
    write(tmp_path, 0), write(tmp_path, 3), (tmp_path / "2.jsonl").unlink()
    with pytest.warns(match="other data"):
        seen = set(restored(train(), state, allow={"data"}))
    assert seen == set(its.range(80).split([0.7, 0.3], key=same)[0]) - set(range(40, 60))


@pytest.mark.parametrize("allow", [set(), EVERYTHING])
@pytest.mark.parametrize("seed", [0, 1])  # Another seed starts the pass again.
@pytest.mark.parametrize("change", ["added", "renamed", "rewritten"])
def test_without_a_key_no_change_to_the_data_is_accepted(tmp_path, change, seed, allow):
    def train(seed):
        records = its.read_jsonl(tmp_path / "*.jsonl", indexed=True)
        return records.split([0.7, 0.3])[0].shuffle(seed=seed)

    write(tmp_path, 1), write(tmp_path, 2)
    state = state_after(train(0), 5)
    if change == "renamed":
        (tmp_path / "1.jsonl").rename(tmp_path / "3.jsonl")
    else:
        write(tmp_path, 3 if change == "added" else 2, 700)
    with pytest.raises(its.MismatchError, match="key=") as caught:
        restored(train(seed), state, allow=allow)
    assert "allow=" not in str(caught.value)


@either
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("change", [{"fractions": [0.6, 0.4]}, {"seed": 1}, {"part": 1}, "key"])
def test_no_allow_accepts_other_parts(key, change, order):
    def make(order=0, fractions=(0.5, 0.5), seed=0, part=0, key=key):
        return (
            its.range(50).split(fractions, key=key, seed=seed)[part].shuffle(buffer=3, seed=order)
        )

    state = state_after(make(), 5)
    change = {"key": None if key else same} if change == "key" else change
    with pytest.raises(its.MismatchError, match="move records"):
        restored(make(order, **change), state, allow=EVERYTHING)
    with pytest.warns(match="starts again"):
        assert list(restored(make(1), state, allow={"stages"})) == list(make(1))


@pytest.mark.parametrize("order", [0, 1])
def test_another_key_function_is_refused(order):
    def make(size, order):
        part = its.range(50).split([0.5, 0.5], key=lambda x: x // size)[0]
        return part.shuffle(buffer=3, seed=order)

    with pytest.raises(its.MismatchError, match='"functions"'):
        restored(make(3, order), state_after(make(2, 0), 5), allow={"stages"})


def test_the_order_before_a_split_cannot_be_corrected():
    def make(seed):
        return its.range(50).shuffle(seed=seed, reshuffle=False).split([0.5, 0.5])[0]

    with pytest.raises(its.MismatchError, match="Set seed=0"):
        restored(make(1), state_after(make(0), 5), allow=EVERYTHING)


@pytest.mark.parametrize("fraction", [0.9, 0.05])
def test_a_part_keeps_its_row_groups(tmp_path, fraction):
    pytest.importorskip("pyarrow")
    path = tmp_path / "rows.parquet"
    path.write_bytes(formats.parquet([{"n": n} for n in range(200)], row_group_size=10))
    rows = its.read_parquet(path, indexed=True).map(lambda row: row["n"])
    part = rows.split([fraction, 1 - fraction])[0]
    for order in part, part.shuffle(block="row_group", window=1):
        shards = [list(order.shard(i, 3, block="row_group")) for i in range(3)]
        assert sorted(itertools.chain(*shards)) == list(part)
        assert sum(len({n // 10 for n in one}) for one in shards) == len({n // 10 for n in part})
