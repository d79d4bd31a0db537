import json
import random
from itertools import pairwise

import numpy as np
import pytest

import iterstate as its

from ..support import assert_exact, read, restored, state_after, take


def assert_is_block_order(found, length, block, window):
    """Each element comes once, and each run of `window` blocks is finished before the next."""
    assert sorted(found) == list(range(length))
    begun, given = set(), 0
    for x in found:
        if x // block not in begun and len(begun) == window:
            assert given == sum(min(block, length - number * block) for number in begun)
            begun, given = set(), 0
        begun.add(x // block)
        given += 1


@pytest.mark.parametrize("seed", range(30))
def test_it_gives_each_window_in_turn_and_resumes_anywhere(seed):
    rng = random.Random(seed)
    length, block, window = rng.randrange(40), rng.randint(1, 7), rng.randint(1, 5)
    pipeline = its.range(length).shuffle(block=block, window=window, seed=seed)
    assert_is_block_order(read(pipeline), length, block, window)
    assert assert_exact(lambda: pipeline) == len(pipeline) == length


@pytest.mark.parametrize(
    ("length", "block", "window"),
    [(50_001, 256, 64), (20_000, 4097, 1), (9_000, 2, 2), (70_001, 1, 10**9), (20_481, 2048, 3)],
)
def test_the_order_is_the_same_however_it_is_read(length, block, window):
    pipeline = its.range(length).shuffle(block=block, window=window)
    whole = read(pipeline)
    assert_is_block_order(whole, length, block, window)
    assert read(pipeline.batch(30_000, collate=list))[0] == whole[:30_000]
    assert read(pipeline.shard(3, 997)) == whole[3::997]
    scattered = read(pipeline.enumerate().shuffle().take(300).batch(150, collate=list))
    assert all(whole[at] == x for batch in scattered for at, x in batch)


@pytest.mark.parametrize("block", [16, 1024])
def test_a_window_is_well_mixed(block):
    found = np.array(read(its.range(block * 64).shuffle(block=block, window=8)))
    assert 0.1 < np.mean(found[1:] // block == found[:-1] // block) < 0.15
    assert abs(np.corrcoef(found % block, np.arange(len(found)) % (8 * block))[0, 1]) < 0.1
    first, second = found.reshape(8, -1)[:2] % block
    assert np.mean(first == second) < 0.2


def test_trillions_of_elements_need_no_list():
    pipeline = its.range(10**13 + 5).shuffle(block=256, reshuffle=False).skip(10**13 - 20)
    assert len(set(read(pipeline))) == 25
    assert len(json.dumps(state_after(pipeline, 3))) < 1000


def test_the_order_depends_on_the_seed_and_the_epoch():
    def order(epoch, **options):
        return list(its.range(60).shuffle(block=4, window=2, **options).iterate(epoch))

    assert order(0) == order(0) != order(1) != order(1, seed=1)
    assert order(0, reshuffle=False) == order(1, reshuffle=False)


def test_blocks_begin_anew_in_each_pass_of_a_repeat():
    found = read(its.range(5).repeat(3).enumerate().shuffle(block=3, window=1))
    numbers = [(at // 5, x // 3) for at, x in found]
    assert sum(a != b for a, b in pairwise(numbers)) == 5


def test_a_shard_of_elements_after_it_takes_a_new_world_size():
    def make(rank, world_size):
        return its.range(100).shuffle(block=7, window=3).shard(rank, world_size)

    state = its.merge_states([state_after(make(rank, 2), 9) for rank in range(2)])
    rest = read(make(0, 1))[18:]
    assert [list(restored(make(r, 3), state)) for r in range(3)] == [rest[r::3] for r in range(3)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: p.shuffle(block=2, buffer=2), "block or buffer"),
        (lambda p: p.shuffle(window=64), "needs block"),
        (lambda p: p.shuffle(window=2, buffer=2), "needs block"),
        (lambda p: p.shuffle(block=0), "block"),
        (lambda p: p.shuffle(block=2, window=0), "window"),
        (lambda p: p.shuffle(block="file"), "number of elements"),
        (lambda p: p.shuffle(block="row_group"), "needs read_parquet"),
        (lambda p: p.filter(bool).shuffle(block=2), "stage 2, filter"),
        (lambda p: p.repeat().shuffle(block=2), "endless"),
        (lambda p: p.repeat().shard(0, 2, block=2).shuffle(block=2), "block shuffle"),
        (lambda p: p.shuffle(block=2).skip(2), "would leak"),
        (lambda p: its.zip(p.shuffle(block=2), p.shuffle(block=3)), "different orders"),
        (lambda p: its.zip(p.shuffle(block=2), p.shuffle()), "different orders"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make(its.range(10))


def test_other_data_is_refused_in_the_middle_of_a_pass():
    state = state_after(its.range(20).shuffle(block=3), 5)
    with pytest.raises(its.MismatchError, match="rest of its order would be lost"):
        restored(its.range(25).shuffle(block=3), state, allow={"data"})
    state = state_after(its.range(20).shuffle(block=3), 0)
    with pytest.warns(match="restored although"):
        assert len(list(restored(its.range(25).shuffle(block=3), state, allow={"data"}))) == 25


def test_another_window_starts_the_pass_again_if_that_is_allowed():
    state = state_after(its.range(20).shuffle(block=3, window=2), 5)
    other = its.range(20).shuffle(block=3, window=4)
    with pytest.raises(its.MismatchError, match="window=2"):
        restored(other, state)
    with pytest.warns(match="starts again"):
        assert take(restored(other, state, allow={"stages"}), 30) == read(other)
    with pytest.raises(its.MismatchError):
        restored(its.range(20).shuffle(), state)
