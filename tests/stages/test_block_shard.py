import random
from collections import Counter
from itertools import groupby

import pytest

import iterstate as its

from ..support import assert_exact, on_ranks, read, restored, state_after, take
from .helpers import counting


def chunks(xs, n):
    return [xs[at : at + n] for at in range(0, len(xs), n)]


def dealt(blocks, index, count):
    return [x for block in blocks[index::count] for x in block]


def stream(seed):
    """Return a pipeline, its blocks, and their size. A pass has at least six."""
    rng = random.Random(seed)
    size, kind = rng.randint(2, 4), seed % 7
    length = rng.randint(12 * size, 15 * size)
    numbers, blocks = its.range(length), chunks(list(range(length)), size)
    if kind == 0:
        return numbers, blocks, size
    if kind == 1:
        return numbers.filter(bool).repeat(2), chunks([*range(1, length)] * 2, size), size
    if kind == 2:
        return numbers.map(int, workers=2).prefetch(3).repeat(2), blocks * 2, size
    if kind == 3:
        return numbers.repeat(3).map(int).shard(1, 2, block=size), (blocks * 3)[1::2], size
    if kind == 4:
        return numbers.map(list, batch_size=3).prefetch(2), blocks, size
    shuffled = numbers.shuffle(block=size, window=1, seed=seed).repeat(2)
    runs = groupby(enumerate(read(shuffled)), lambda pair: (pair[0] // length, pair[1] // size))
    blocks = [[x for _, x in run] for _, run in runs]
    if kind == 5:
        return shuffled, blocks, size
    return shuffled.shard(0, 2, block=size), blocks[::2], size


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("seed", range(28))
def test_each_shard_has_its_blocks_however_it_is_read(seed):
    pipeline, blocks, size = stream(seed)
    count = 1 + seed // 7
    for index in range(count):
        shard, expected = pipeline.shard(index, count, block=size), dealt(blocks, index, count)
        assert read(shard) == expected
        assert shard._recipe.length in (None, len(expected))
        assert read(shard.batch(5, collate=list)) == chunks(expected, 5)
        assert read(shard.shard(1, 3)) == expected[1::3]
    assert_exact(lambda: shard, window=2 * size)
    for n in range(0, len(expected) + 3, 3):
        with iter(shard) as skipped:
            assert skipped.skip(n) == min(n, len(expected))
            assert list(restored(shard, skipped.state_dict())) == list(skipped) == expected[n:]


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("seed", [s for s in range(70) if s % 7 not in (3, 6)])
def test_nothing_is_lost_or_repeated_at_new_world_sizes(seed):
    (pipeline, blocks, size), rng = stream(seed), random.Random(seed)

    def make(rank, world_size):
        shard = pipeline.shard(rank, world_size, block=size)
        return shard.map(int).batch(1 + seed % 2, collate=list).prefetch(seed % 3)

    given, state, world_size = Counter(), None, 0
    for is_last in [False] * 3 + [True]:
        if not state or rng.random() < 0.8:
            world_size = rng.choice([n for n in range(1, 6) if n != world_size])
        states = []
        for rank in range(world_size):
            with (
                restored(make(rank, world_size), state)
                if state
                else iter(make(rank, world_size)) as it
            ):
                for batch in take(it, 1000 if is_last else rng.randrange(7)):
                    given.update(batch)
                states.append(it.state_dict())
        state = its.merge_states(states)
    assert given == Counter(dealt(blocks, 0, 1))


def test_draws_after_it_are_not_repeated_at_a_new_world_size():
    def make(rank, count):
        return its.range(90).shard(rank, count, block=4).random_map(lambda _, rng: rng.random())

    state = its.merge_states([state_after(make(rank, 2), 7) for rank in range(2)])
    draws = [x for rank in range(2) for x in read(make(rank, 2), 7)]
    draws += [x for rank in range(3) for x in restored(make(rank, 3), state)]
    assert len(draws) == len(set(draws)) == 90


def test_a_ledger_around_it_takes_a_new_world_size():
    def make(rank, count):
        return its.Ledger(iter(its.range(40).shard(rank, count, block=4)))

    old, given = [make(rank, 2) for rank in range(2)], []
    for rank, ledger in enumerate(old):
        for ticket, x in take(ledger, 3 + 4 * rank)[1:]:
            ledger.done(ticket)
            given.append(x)
    state = its.merge_states([ledger.state_dict() for ledger in old])
    for ledger in (make(rank, 3) for rank in range(3)):
        ledger.load_state_dict(state)
        given += [x for _, x in take(ledger, 100)]
    assert sorted(given) == list(range(40))


@pytest.mark.parametrize("speed", [{}, {"workers": 2}, {"batch_size": 3}])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_map_before_it_works_only_on_its_blocks(speed, passes):
    calls = []
    fn = (lambda xs: calls.extend(xs) or xs) if "batch_size" in speed else counting(calls)
    found = read(its.range(50).map(fn, **speed).prefetch(2).repeat(passes).shard(1, 3, block=4))
    assert sorted(calls) == sorted(found)


def test_the_share_of_shuffled_blocks_can_be_shuffled_though_its_length_varies():
    def make(index):
        share = its.range(41).shuffle(block=4, window=1).shard(index, 3, block=4)
        return share.map(int).shuffle(block=4, window=2)

    lengths = set()
    for epoch in range(6):
        shares = [list(make(index).iterate(epoch)) for index in range(3)]
        assert sorted(x for share in shares for x in share) == list(range(41))
        lengths.add(len(shares[0]))
    assert len(lengths) > 1
    assert_exact(lambda: make(0).repeat(3))
    with iter(make(0).repeat(9)) as iterator:
        iterator.skip(100)
        assert list(iterator) == read(make(0).repeat(9))[100:]


def test_it_stays_indexed_and_skips_at_once():
    shard = its.range(23).shard(1, 2, block=4)
    assert sorted(read(shard.shuffle())) == read(shard)
    assert read(its.range(10**15).shard(1, 2, block=4).skip(4 * 10**13), 1) == [8 * 10**13 + 4]


@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_divide_each_pass(workers):
    def lane(index):
        return its.range(50).shuffle(block=4, window=1).repeat(2).shard(index, 4, block=4)

    assert sorted(read(its.lanes(lane, 4, workers=workers))) == sorted([*range(50)] * 2)
    assert_exact(lambda: its.lanes(lane, 4, workers=workers), every=13)


def test_one_element_a_block_is_the_usual_shard():
    assert state_after(its.range(9).shard(1, 2, block=1), 2) == state_after(
        its.range(9).shard(1, 2), 2
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: p.shard(0, 2, block=0), "block"),
        (lambda p: p.shard(0, 2, block=2, drop_remainder=True), r"repeat\(\) before the shard"),
        (lambda p: p.shard(0, 2, block=2, fill=None), "not equally long"),
        (lambda p: p.shard(0, 4, block=4), "fewer blocks of 4 elements in a pass .* 3 for 4"),
        (lambda p: p.shuffle(block=4, window=1).repeat().shard(0, 4, block=4), "3 for 4"),
        (lambda p: p.repeat().prefetch(2).shard(0, 2, block=4), "Move it behind the shard"),
        (lambda p: p.repeat().map(int, workers=1).shard(0, 2, block=4), "reads ahead"),
        (lambda p: its.zip(p.shard(0, 2, block=2), p.shard(0, 2)), "Shard after the zip"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make(its.range(10))


@pytest.mark.parametrize("index", range(4))
def test_a_stream_with_too_few_blocks_raises_at_its_end(index):
    with pytest.raises(ValueError, match="3 for 4"):
        read(its.range(10).filter(bool).shard(index, 4, block=4))


@pytest.mark.parametrize(("before", "now"), [(1, 3), (3, 1), (3, 4)])
@pytest.mark.parametrize("count", [2, 3])
def test_another_block_is_refused(before, now, count):
    states = [state_after(its.range(30).shard(rank, 2, block=before), 4) for rank in range(2)]
    with pytest.raises(its.MismatchError, match="block"):
        restored(its.range(30).shard(0, count, block=now), its.merge_states(states))


def test_changes_before_it_are_refused_once_any_shard_has_begun():
    def states(*positions):
        shards = (its.range(30).shard(rank, 2, block=4) for rank in range(2))
        return its.merge_states(list(map(state_after, shards, positions)))

    grown = its.range(40).shard(0, 2, block=4)
    with pytest.raises(its.MismatchError, match="has begun to deal out"):
        restored(grown, states(0, 3), allow={"data"})
    with pytest.warns(match="restored although"):
        assert list(restored(grown, states(0, 0), allow={"data"})) == read(grown)
    for count in 2, 3:
        filtered = its.range(30).filter(bool).shard(0, count, block=4)
        with pytest.raises(its.MismatchError, match="Put it back"):
            restored(filtered, states(3, 3), allow={"stages"})


def test_a_pass_has_begun_even_if_a_concat_has_not_come_to_the_files(tmp_path):
    def make(rank):
        names = its.files(tmp_path / "*").map(lambda path: path[-1])
        return its.concat(its.from_sequence("abcdef"), names).repeat(2).shard(rank, 2, block=4)

    (tmp_path / "g").touch()
    state = its.merge_states([state_after(make(rank), 1) for rank in range(2)])
    for name in "hij":
        (tmp_path / name).touch()
    with pytest.warns(match="joins in pass 1"):
        rests = ["".join(restored(make(rank), state, allow={"data"})) for rank in range(2)]
    assert rests == ["bcdabcdij", "fgefgh"]


def test_the_loop_refuses_ranks_with_different_blocks(tmp_path):
    def train(group):
        data = iter(its.range(40).shard(group.rank, 2, block=2 + group.rank))
        list(its.Saver(tmp_path, {"data": data}, group=group).loop(data, every_steps=100, until=2))

    for error in on_ranks(2, train, errors=True):
        assert "rank 0 has shard(block=2), and rank 1 has shard(block=3)" in str(error)
