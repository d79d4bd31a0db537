import pytest

import iterstate as its
from iterstate.engine.draws import Permutation

from ..support import (
    read,
    restored,
    state_after,
    take,
)
from .helpers import TEN


def test_a_full_shuffle_of_a_long_repeat_of_a_shuffle():
    base = its.range(7).shuffle().repeat(40)
    assert sorted(read(base.enumerate().shuffle())) == list(enumerate(read(base)))


def test_fetching_far_apart_from_a_long_shuffle():
    base = its.range(50_000).shuffle()
    assert [
        x for _, x in sorted(read(base.enumerate().shuffle().batch(999, collate=list).unbatch()))
    ] == read(base)


def test_a_full_shuffle_of_data_that_grew_gives_each_element_once():
    head, state = read(TEN.shuffle(), 4), state_after(TEN.shuffle(), 4)
    with pytest.warns(UserWarning, match="stop=10 and now has stop=25"):
        iterator = restored(its.range(25).shuffle(), state, allow={"data"})
    head += take(iterator, 9)
    assert sorted(head + list(restored(its.range(25).shuffle(), iterator.state_dict()))) == list(
        range(25)
    )
    with pytest.raises(its.MismatchError, match="order is lost"):
        restored(its.range(9).shuffle(), state, allow={"data"})


def test_growth_that_is_not_at_the_end_of_a_full_shuffle_is_refused():
    with pytest.raises(its.MismatchError, match="order is lost"):
        restored(
            its.range(11).repeat(2).shuffle(),
            state_after(TEN.repeat(2).shuffle(), 3),
            allow={"data"},
        )


def test_a_shuffle_of_a_shuffle_permutes_only_what_it_needs(monkeypatch):
    looked_up, original = [], Permutation.__getitem__
    inner = its.range(10**6).shuffle(reshuffle=False)
    expected = set(read(inner.take(900_000).batch(900_000))[0].tolist())

    def counting(self, positions):
        looked_up.append(len(positions) if self.length == 10**6 else 0)
        return original(self, positions)

    monkeypatch.setattr(Permutation, "__getitem__", counting)
    assert len(set(read(inner.take(900_000).shuffle(), 1000)) & expected) == 1000
    assert sum(looked_up) < 20_000
