import pytest

import iterstate as its

from ..support import assert_exact, read, restored, state_after
from .helpers import TEN


def test_repeating_nothing_ends_but_a_pass_may_be_empty_by_chance():
    assert (
        read(TEN.filter(lambda _: False).repeat())
        == read(TEN.shuffle().filter(lambda _: False).repeat())
        == []
    )
    assert read(TEN.shuffle().take(1).filter(lambda x: x == 3).repeat(), 5) == [3] * 5


@pytest.mark.parametrize(
    ("count", "length"), [(2.5, 25), (2.3, 23), (0.59, 5), (1.01, 10), (2.0, 20)]
)
def test_a_fraction_gives_the_start_of_one_more_pass(count, length):
    repeated, expected = TEN.shuffle().repeat(count), read(TEN.shuffle().repeat(3))[:length]
    assert len(repeated) == length and read(repeated) == expected
    assert read(repeated.batch(7, collate=list).unbatch()) == expected
    assert read(repeated.take(99, size=bool)) == expected
    assert sorted(repeated.shuffle()) == sorted(expected)
    for step in (3, 11, 24):
        assert read(repeated.shard(step - 1, step)) == expected[step - 1 :: step]
        assert read(repeated.skip(step)) == expected[step:]
    assert_exact(lambda: repeated, every=4)


def test_a_fraction_needs_a_length_and_a_whole_float_does_not():
    assert repr(TEN.filter(bool).repeat(2.0)) == repr(TEN.filter(bool).repeat(2))
    assert len(its.range(3).repeat(4 / 3)) == 4
    with pytest.raises(ValueError, match="length of a pass, and stage 2, filter"):
        TEN.filter(bool).map(abs).repeat(2.5)
    for count in (-0.5, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="finite and at least 0"):
            TEN.repeat(count)


@pytest.mark.parametrize("count", [1.1, 1.3, 2.5])
def test_the_last_block_is_cut_with_the_pass(count):
    blocks = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]] * int(count)
    blocks += {1.1: [[0]], 1.3: [[0, 1, 2]], 2.5: [[0, 1, 2], [3, 4]]}[count]
    repeated = TEN.repeat(count)
    for rank in range(3):
        mine = [x for block in blocks[rank::3] for x in block]
        assert read(repeated.shard(rank, 3, block=3)) == mine
        assert sorted(repeated.shard(rank, 3, block=3).shuffle(block=3)) == sorted(mine)
    assert sorted(repeated.shuffle(block=3, window=2)) == sorted(repeated)


@pytest.mark.parametrize(("before", "now"), [(2, 2.5), (2.5, 3), (2.5, 2.7), (2.5, 2.2), (3, 1.5)])
def test_a_restore_accepts_another_count(before, now):
    given = min(25, int(10 * before))
    state = state_after(TEN.shuffle().repeat(before), given)
    assert (
        list(restored(TEN.shuffle().repeat(now), state)) == read(TEN.shuffle().repeat(now))[given:]
    )


@pytest.mark.parametrize(("given", "total"), [(1, 4 + 4), (5, 4 + 2)])
def test_the_fraction_is_of_the_files_that_the_last_pass_has(tmp_path, given, total):
    def make():
        return its.files(tmp_path / "*").shuffle().repeat(1.5)

    for name in "wxyz":
        (tmp_path / name).write_text(name)
    state = state_after(make(), given)
    for name in "abcd":
        (tmp_path / name).write_text(name)
    with pytest.warns(UserWarning, match="other data"):
        assert len(list(restored(make(), state, allow={"data"}))) == total - given
