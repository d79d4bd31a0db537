import pytest

import iterstate as its

from ...stages.helpers import counting
from ...support import (
    read,
    restored,
    state_after,
    take,
)


def test_a_restore_lands_inside_a_block_that_was_read_whole(tmp_path):
    (tmp_path / "a").write_text("".join(f"{i}\n" for i in range(5000)))
    blocks = its.range(5000).batch(1000).unbatch()
    for pipeline in (its.read_lines(tmp_path / "a").map(int), blocks.map(int)):
        assert next(restored(pipeline, state_after(pipeline, 200))) == 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "rest",
    [
        lambda p: p,
        lambda p: p.shuffle().repeat().shard(1, 3).batch(2),
        lambda p: p.shuffle(buffer=100),
        lambda p: p.shuffle(buffer=100, save="replay"),
    ],
)
def test_a_restore_costs_the_same_anywhere(rest):
    def cost(position):
        calls = []
        pipeline = rest(its.range(2_000_000).map(counting(calls)))
        with iter(pipeline) as iterator:
            iterator.skip(position)
            calls.clear()
            next(restored(pipeline, iterator.state_dict()))
        return len(calls)

    assert cost(1_000_000) == cost(10) <= 100


BASE = its.range(100).shuffle(buffer=10).map(int)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (its.range(100).shuffle(buffer=10, seed=1).map(int), "stage 2, shuffle, .*seed=0 .*seed=1"),
        (its.range(100).shuffle(buffer=11).map(int), "buffer=10 .*buffer=11. Set buffer=10"),
        (its.range(100).shuffle(buffer=10, reshuffle=False).map(int), "reshuffle=True"),
        (its.range(100).shuffle().map(int), "buffer=10"),
        (BASE.filter(bool), "filter, was added"),
        (its.range(100).map(int), "stage 1, range, stands where shuffle was"),
        (its.range(200).shuffle(buffer=10).map(int), 'stop=100 .*stop=200.*allow={"data"}'),
        (its.range(50).shuffle(buffer=10).map(int), "stop=100 .*stop=50"),
        (
            its.range(100).to_device(int).shuffle(buffer=10).map(int),
            "to_device before it was added",
        ),
    ],
)
def test_a_change_is_refused_and_nothing_changes(pipeline, message):
    iterator = pipeline.iterate()
    head = take(iterator, 2)
    with pytest.raises(its.MismatchError, match=message):
        iterator.load_state_dict(state_after(BASE, 30))
    assert head + list(iterator) == read(pipeline)


def test_limits_and_accumulation_may_change_at_the_end_only():
    numbers = its.range(24)
    state = state_after(numbers.batch(2).batch(3), 1)
    assert next(restored(numbers.batch(3).batch(2), state)).tolist() == [[6, 7, 8], [9, 10, 11]]
    assert list(restored(numbers.take(7), state_after(numbers.take(5), 9))) == [5, 6]
    assert list(restored(numbers.take(3), state_after(numbers.take(5), 4))) == []
    assert len(list(restored(numbers.repeat(3), state_after(numbers.repeat(1), 30)))) == 48
    assert list(restored(numbers.repeat(1), state_after(numbers.repeat(3), 30))) == []
    with pytest.raises(its.MismatchError, match="size=2"):
        restored(numbers.batch(3).skip(1), state_after(numbers.batch(2).skip(1), 1))
