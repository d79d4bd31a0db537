import pytest

import iterstate as its

from ..support import read
from .helpers import TEN


def test_lanes_take_turns_until_each_has_ended():
    def lanes(**share):
        return its.lanes(lambda i: its.range(10 * i, 11 * i), 4, **share)

    assert read(lanes()) == [10, 20, 30, 21, 31, 32]
    assert read(lanes(rank=1, world_size=2)) == [10, 30, 31, 32]


def test_too_many_lanes_are_refused_before_any_is_made():
    with pytest.raises(ValueError, match="1,000,000,000 lanes, and the limit is 65,536"):
        its.lanes(pytest.fail, 10**9)
    with pytest.raises(ValueError, match="workers must be at most 65,536"):
        TEN.map(str, workers=10**9)
    assert read(its.lanes(lambda i: its.range(i, i + 1), 10**9, rank=7, world_size=10**9)) == [7]
