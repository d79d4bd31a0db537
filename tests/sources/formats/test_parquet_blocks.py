"""Row groups as the blocks of a shuffle and of a shard."""

import warnings
from itertools import groupby
from operator import itemgetter

import pytest

import iterstate as its

from ...support import assert_exact, on_ranks, read, restored, state_after, take
from .test_parquet_indexed import indexed, write
from .test_parquet_remote import serve, stored_bytes

GROUPS = {"block": "row_group"}
NUMBER = itemgetter("n")
FILES = {0: (11, 4), 1: (0, 1), 2: (9, 2), 3: (13, 5), 4: (7, 3)}  # Rows, and those of a group.


def group_of(n):
    return n // 100, n % 100 // FILES[n // 100][1]


def groups_in(numbers):
    return [list(run) for _, run in groupby(numbers, group_of)]


EVERY = [100 * file + row for file, (count, _) in FILES.items() for row in range(count)]


@pytest.fixture
def rows(tmp_path):
    """A function that reads the files as they then are."""
    for file, (count, size) in FILES.items():
        write(tmp_path / f"t/{file}.parquet", range(100 * file, 100 * file + count), size)
    return lambda: indexed(tmp_path / "t/*", index_dir=tmp_path / "index").map(NUMBER)


def test_row_groups_are_dealt_out(rows):
    for index in range(3):
        shard = rows().shard(index, 3, **GROUPS)
        assert groups_in(read(shard)) == groups_in(EVERY)[index::3]
        assert len(shard) == assert_exact(lambda shard=shard: shard)


def test_row_groups_are_permuted_and_dealt_out_anew_in_each_pass(rows):
    passes = rows().shuffle(**GROUPS, window=1).repeat(2)
    whole = read(passes)
    first, second = groups_in(whole[: len(EVERY)]), groups_in(whole[len(EVERY) :])
    assert first != second
    assert sorted(map(sorted, first)) == sorted(map(sorted, second)) == groups_in(EVERY)
    for index in range(3):
        expected = [n for group in (first + second)[index::3] for n in group]
        assert read(passes.shard(index, 3, **GROUPS)) == expected
    assert_exact(lambda: passes.shard(1, 3, **GROUPS))


def mixed(rows, index, count):
    mine = rows.shuffle(**GROUPS, window=1).shard(index, count, **GROUPS)
    return mine.shuffle(**GROUPS, window=2)


def test_each_shard_shuffles_its_own_row_groups(rows):
    for epoch in range(3):
        found = [n for index in range(3) for n in mixed(rows(), index, 3).iterate(epoch)]
        assert sorted(found) == EVERY
    assert_exact(lambda: mixed(rows(), 1, 3).repeat(2).batch(3, collate=list))


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_lanes_in_workers_give_the_same(rows, executor):
    source = rows()

    def make(**speed):
        return its.lanes(lambda index: mixed(source, index, 4).repeat(2), 4, **speed)

    assert read(make(workers=2, executor=executor)) == read(make())
    state = state_after(make(workers=2, executor=executor), 17)
    assert list(restored(make(), state)) == read(make())[17:]


def test_replay_origins_and_stats(rows, tmp_path):
    def make(rank):
        return iter(mixed(rows(), rank, 2).repeat().batch(3, collate=list))

    def train(group):
        saver = its.Saver(tmp_path / "run", {"data": (data := make(group.rank))}, group=group)
        found = dict(saver.loop(data, every_steps=4, until=10))
        assert data.stats()[0]["elements"] == 30
        return found

    batches, reader = on_ranks(2, train), its.Saver(tmp_path / "run", {"data": make(0)})
    for rank, step in (0, 9), (1, 7), (1, 10):
        assert reader.replay(step, "data", rank=rank) == batches[rank][step]
        assert reader.origins(step, "data", rank=rank) == [
            {"file": str(tmp_path / f"t/{n // 100}.parquet"), "record": n % 100}
            for n in batches[rank][step]
        ]


SHARES = [
    lambda rows, *shard: rows.shard(*shard, **GROUPS),
    lambda rows, *shard: rows.shuffle(**GROUPS, window=1).shard(*shard, **GROUPS),
    lambda rows, *shard: rows.shuffle(**GROUPS, window=3).shard(*shard),
    mixed,
]


@pytest.mark.parametrize("share", [*SHARES[:2], mixed])
def test_a_pass_keeps_its_order_as_files_come_and_go(rows, tmp_path, share):
    def resumed(states):
        with warnings.catch_warnings(action="ignore"):
            state = its.merge_states(states)
            return [restored(share(rows(), r, 2).repeat(2), state, allow={"data"}) for r in (0, 1)]

    rests = [read(share(rows(), rank, 2))[3:] for rank in range(2)]
    states = [state_after(share(rows(), rank, 2).repeat(2), 3) for rank in range(2)]
    for gone in 3, 0:
        (tmp_path / f"t/{gone}.parquet").unlink()
        write(tmp_path / f"t/{9 - gone}.parquet", range(900 - 100 * gone, 905 - 100 * gone), 2)
        ranks, rests = resumed(states), [[n for n in one if n // 100 != gone] for one in rests]
        assert [take(rank, 1) for rank in ranks] == [[one.pop(0)] for one in rests]
        states = [rank.state_dict() for rank in ranks]
    ranks = resumed(states)
    assert [take(rank, len(one)) for rank, one in zip(ranks, rests, strict=True)] == rests
    assert sorted(n for rank in ranks for n in rank) == sorted(read(rows()))


@pytest.mark.parametrize("share", SHARES)
def test_other_row_groups_in_a_file_are_refused_in_the_middle_of_a_pass(rows, tmp_path, share):
    states = [state_after(share(rows(), rank, 2), 3) for rank in range(2)]
    write(tmp_path / "t/4.parquet", range(400, 407), 2)
    for state in states[0], its.merge_states(states):
        with pytest.raises(its.MismatchError, match="Put (it|the data) back"):
            restored(share(rows(), 0, 2), state, allow={"data"})


def test_a_split_refuses_other_row_groups(rows, tmp_path):
    def make():
        return rows().shuffle(**GROUPS, reshuffle=False).skip(5)

    state = state_after(make(), 0)
    write(tmp_path / "t/4.parquet", range(400, 407), 2)
    with pytest.raises(its.MismatchError, match="their blocks have changed"):
        restored(make(), state, allow={"data"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: p.filter(bool).shard(0, 2, **GROUPS), "cannot follow stage 3, filter"),
        (lambda p: p.skip(1).repeat(2).shuffle(**GROUPS), "cannot follow stage 3, skip"),
        (lambda p: p.shuffle(**GROUPS).shard(0, 2, **GROUPS), "cannot follow stage 3, shuffle"),
        (lambda p: p.prefetch(1).shard(0, 2, **GROUPS), "stage 3, prefetch, reads ahead"),
        (lambda p: p.repeat().shard(0, 15, **GROUPS), "fewer row groups .* 14 for 15"),
    ],
)
def test_refusals(rows, make, message):
    with pytest.raises(ValueError, match=message):
        make(rows())


@pytest.mark.parametrize("share", SHARES[::2])
def test_a_zip_refuses_inputs_with_other_row_groups(rows, tmp_path, share):
    write(tmp_path / "other.parquet", EVERY, 5)
    assert all(a == b for a, b in its.zip(share(rows(), 0, 2), share(rows(), 0, 2)))
    with pytest.raises(ValueError, match="after the zip"):
        its.zip(share(rows(), 0, 2), share(indexed(tmp_path / "other.parquet"), 0, 2))


@pytest.mark.parametrize(
    "share",
    [
        *SHARES[:2],
        mixed,
        lambda rows, *shard: rows.shard(*shard, block=100),
        lambda rows, *shard: rows.shuffle(block=100, window=1).repeat(1).shard(*shard, block=100),
        lambda rows, index, _: rows.shard(index // 2, 2, **GROUPS).shard(index % 2, 2, **GROUPS),
    ],
)
def test_a_shard_fetches_only_its_own_row_groups(web, share):
    _, url = serve(web, 2, 1200, 100)
    source = indexed(url)
    web.forget()
    assert len(read(share(source, 1, 4))) == 600
    assert web.bytes_sent <= 0.3 * stored_bytes(web)


def test_a_pass_without_a_removed_file_still_fetches_each_byte_once(web):
    _, url = serve(web, 3, 1200, 100)
    state = state_after(indexed(url).shuffle(**GROUPS, window=4).batch(10), 1)
    del web.files["2.parquet"]
    pipeline = indexed(url.replace("0..2", "0..1")).shuffle(**GROUPS, window=4).batch(10)
    web.forget()
    with pytest.warns(match="is gone"):
        assert 239 <= len(list(restored(pipeline, state, allow={"data"}))) <= 240
    assert web.bytes_sent <= 1.1 * stored_bytes(web)
