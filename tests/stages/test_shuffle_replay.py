import pytest

import iterstate as its

from ..support import (
    assert_exact,
    read,
    restored,
    state_after,
)
from .helpers import TEN


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [1, 2, 70, 300])
def test_a_replayed_buffer_has_the_same_order_and_a_small_state(buffer):
    def make(save="replay"):
        return its.range(1500).map(lambda x: str(x) * 9).shuffle(buffer=buffer, save=save)

    assert read(make()) == read(make("contents"))
    assert_exact(make, every=37)
    assert len(state_after(make(), 900)["iterstate"]) < 600


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [2, 3])
def test_a_replay_keeps_an_element_that_came_just_before_an_upstream_snapshot(buffer):
    assert_exact(lambda: its.range(400).shuffle(buffer=buffer, save="replay"), window=5)


def test_a_replayed_buffer_takes_elements_that_cannot_be_stored():
    assert_exact(lambda: TEN.map(lambda x: slice(x)).shuffle(buffer=4, save="replay"))


def test_a_replay_reads_no_further_back_than_the_oldest_element():
    def make(calls):
        return (
            its.range(10**5)
            .filter(lambda x: calls.append(x) or True)
            .shuffle(buffer=100, save="replay")
        )

    calls = []
    restored(make(calls), state_after(make([]), 50_000))
    assert 100 < len(calls) < 1500
