import pytest

import iterstate as its

from ..support import (
    assert_exact,
    read,
    restored,
    state_after,
)
from .helpers import fail_on


@pytest.mark.parametrize(("workers", "ahead"), [(0, 0), (2, 0), (0, 3)])
def test_a_failure_in_another_shard_is_not_raised(workers, ahead):
    numbers = its.range(12).map(fail_on(5), workers=workers).prefetch(ahead)
    assert read(numbers.shard(0, 2)) == [0, 2, 4, 6, 8, 10]
    with pytest.raises(KeyError):
        read(numbers.shard(1, 2))


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("length", [0, 1, 5, 6, 7])
def test_a_short_shard_ends_with_the_fill(sized, length):
    numbers = its.range(length) if sized else its.from_iterable(lambda: range(length))
    padded = [*range(length), *[None] * (-length % 3)]
    for index in range(3):
        shard, expected = numbers.shard(index, 3, fill=None), padded[index::3]
        assert read(shard) == expected and assert_exact(lambda shard=shard: shard) == len(expected)
        assert read(shard.batch(2, collate=list)) == list(
            filter(None, [expected[:2], expected[2:]])
        )
        assert [read(shard.skip(n)) for n in range(4)] == [expected[n:] for n in range(4)]
        if sized:
            assert len(shard) == len(expected)
            assert sorted(read(shard.shuffle()), key=str) == expected


def test_each_fill_is_a_fresh_copy_but_a_marker_keeps_its_identity():
    fill, marker = {"seen": []}, object()
    shard = its.range(1).shard(1, 2, fill=fill).map(lambda x: x["seen"].append(1) or x)
    fill["seen"].append("later")
    assert read(shard.repeat(2)) == [{"seen": [1]}] * 2
    assert read(its.range(1).shard(1, 2, fill=marker)) == [marker]


@pytest.mark.parametrize(("taken", "rest"), [(2, [[4, 7], [5, -1], [6, -1]]), (4, [[], [], []])])
def test_filled_shards_stay_equally_long_at_another_world_size(taken, rest):
    def shards(count):
        return [its.range(8).shard(index, count, fill=-1) for index in range(count)]

    state = its.merge_states([state_after(shard, taken) for shard in shards(2)])
    assert [list(restored(shard, state)) for shard in shards(3)] == rest


def test_another_fill_is_refused_and_so_is_one_beside_drop_remainder():
    none, zero, one = (its.range(5).shard(1, 2, **how) for how in ({}, {"fill": 0}, {"fill": 1}))
    for old, new, text in [(none, zero, "no"), (zero, one, "another"), (one, none, "a")]:
        with pytest.raises(its.MismatchError, match=f"saved with {text} fill"):
            restored(new, state_after(old, 1))
    with pytest.raises(ValueError, match="Give one of them"):
        its.range(5).shard(0, 2, drop_remainder=True, fill=0)
