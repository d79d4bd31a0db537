import pytest

import iterstate as its

from ..support import (
    read,
    restored,
    state_after,
)
from .helpers import TEN


@pytest.mark.slow
def test_an_endless_supply_of_empty_inputs_is_an_error():
    with pytest.raises(its.DataError, match="in a row empty"):
        read(TEN.repeat().interleave(lambda _: TEN.take(0), cycle=2))


def test_a_shard_inside_an_interleave_warns_that_later_draws_are_alike():
    def opened(shard):
        return its.range(2).interleave(lambda _: TEN.shard(*shard), cycle=1)

    with pytest.warns(UserWarning, match="random_map, draws alike on all ranks.*Shard before"):
        read(opened((0, 2)).random_map(lambda x, rng: rng.random()))
    assert read(opened((0, 2))) == [0, 2, 4, 6, 8] * 2
    assert len(read(opened((0, 1)).shuffle(buffer=3))) == 20


def test_a_file_that_would_be_open_twice_is_warned_of(tmp_path):
    for name in "abcd":
        (tmp_path / name).write_text(f"{name}1\n{name}2\n")
    files = its.files(tmp_path / "*").shuffle()

    def lanes(count):
        lane = lambda i: files.repeat().shard(i, count).interleave(its.read_lines, cycle=2)  # noqa: E731
        return its.lanes(lane, count)

    for doubled in (files.repeat().interleave(its.read_lines, cycle=5), lanes(3)):
        with pytest.warns(UserWarning, match="open twice.*Repeat after the interleave"):
            read(doubled, 8)
    for right in (files.interleave(its.read_lines, cycle=5).repeat(), lanes(2)):
        assert len(set(read(right, 8))) == 8


@pytest.mark.parametrize(("cycle", "block"), [(1, 3), (2, 1), (7, 3)])
def test_the_cycle_and_block_may_change(cycle, block):
    def make(cycle, block):
        files = its.range(9)
        return files.interleave(lambda i: its.range(10 * i, 10 * i + 10), cycle=cycle, block=block)

    for position in range(0, 90, 7):
        with pytest.warns(UserWarning, match="now has cycle=|now has block="):
            iterator = restored(
                make(cycle, block), state_after(make(4, 3), position), allow={"stages"}
            )
        found = [*list(make(4, 3))[:position], next(iterator)]
        found += restored(make(cycle, block), iterator.state_dict())
        assert sorted(found) == list(range(90))
