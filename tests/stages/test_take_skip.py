import pytest

import iterstate as its

from ..support import assert_exact, read, restored, state_after
from .helpers import TEN, counting

ENDLESS = its.from_sequence([[1, 2, 3]]).repeat()


def test_skipping_an_indexed_pipeline_is_free():
    calls = []
    pipeline = its.concat(TEN, its.range(7).shuffle().map(lambda x: calls.append(x) or x).repeat())
    assert len(read(pipeline.enumerate().skip(10**15), 2)) == len(calls) == 2


@pytest.mark.parametrize("buffer", [None, 30])
def test_a_split_that_would_leak_is_refused(buffer):
    data = its.range(100)
    for shuffled in (data.shuffle(buffer=buffer), its.concat(data.shuffle(buffer=buffer).map(abs))):
        with pytest.raises(ValueError, match="split.*reshuffle=False.*reshuffle=True"):
            shuffled.skip(10)
    for fixed in (
        data.shuffle(buffer=buffer, reshuffle=False),
        data.shuffle(buffer=buffer).cache(),
    ):
        assert not set(fixed.take(10)) & set(fixed.skip(10).iterate(1))
    explicit, default = data.shuffle(buffer=buffer, reshuffle=True), data.shuffle(buffer=buffer)
    assert list(explicit.skip(10).iterate(1)) == list(default.iterate(1))[10:]
    assert len(default.repeat(2).skip(10)) == 190


@pytest.mark.parametrize(
    "endless",
    [ENDLESS.pack(8), ENDLESS.flat_map(list).skip(2), ENDLESS.filter(len).shard(1, 2).batch(2)],
)
def test_a_take_of_an_endless_pipeline_has_a_length(endless):
    assert len(endless.take(100)) == len(read(endless.take(100))) == 100


def test_a_take_of_a_pipeline_that_may_end_has_no_length():
    with pytest.raises(TypeError, match="unknown length"):
        len(ENDLESS.take(5).pack(8).take(100))


@pytest.mark.parametrize(("n", "count"), [(0, 0), (6, 4), (6.5, 5), (7e9, 10)])
def test_a_take_by_size_reads_nothing_after_its_last_element(n, count):
    for batch_size in (1, 3, 99):
        calls = []
        taken = TEN.map(counting(calls)).take(n, size=abs)
        assert read(taken.batch(batch_size).unbatch()) == calls == list(range(count))
    assert_exact(lambda: TEN.take(n, size=abs).repeat(2))


@pytest.mark.parametrize("bad", [-1, float("nan"), None])
def test_a_bad_size_is_an_error_with_its_position(bad):
    with pytest.raises(ValueError, match="size must return a number") as caught:
        read(its.from_sequence([1, 2, bad]).take(9, size=lambda x: x).batch(8))
    assert caught.value.__notes__ == ["in stage 2, take, at position 2"]


def test_a_restore_of_a_take_by_size_accepts_only_another_limit():
    state = state_after(TEN.take(6, size=lambda x: x), 3)
    assert list(restored(TEN.take(10.5, size=lambda x: x), state)) == [3, 4, 5]
    with pytest.raises(its.MismatchError, match="functions"):
        restored(TEN.take(6, size=lambda x: 2 * x), state)
    with pytest.raises(its.MismatchError, match="saved with a size"):
        restored(TEN.take(6), state)
    with pytest.raises(its.MismatchError, match="saved without a size"):
        restored(TEN.take(6, size=abs), state_after(TEN.take(6), 3))
