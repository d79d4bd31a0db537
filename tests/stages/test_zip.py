import pytest

import iterstate as its

from ..support import (
    read,
)
from .helpers import TEN


def test_zip_computes_nothing_beyond_a_known_end():
    assert read(its.zip(TEN.map(lambda x: 1 / (3 - x)), TEN.take(2)).batch(5, collate=len)) == [2]


def flip(x, rng):
    return x, rng.random()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TEN.random_map(flip).shuffle(seed=7), TEN.shuffle(seed=7)),
        (TEN.shuffle(seed=7, buffer=5), TEN.shuffle(seed=7)),
        (TEN.shuffle(seed=7, reshuffle=False), TEN.shuffle(seed=7)),
        (TEN.shuffle(seed=7).cache(), TEN.shuffle(seed=7).map(abs)),
        (
            TEN.filter(bool).random_map(flip).shuffle(buffer=5, seed=7),
            TEN.filter(bool).shuffle(buffer=5, seed=7),
        ),
    ],
)
def test_equal_seeds_that_would_give_different_orders_are_refused(first, second):
    with pytest.raises(ValueError, match="seed=7.*different orders.*shuffle after the zip"):
        its.zip(first, second)


def test_equal_orders_and_unrelated_ones_are_accepted():
    pairs = its.zip(TEN.shuffle(seed=7).random_map(flip), TEN.map(abs).shuffle(seed=7))
    assert all(x == y for (x, _), y in pairs)
    assert len(its.zip(TEN.random_map(flip).shuffle(seed=1), TEN.shuffle(seed=2))) == 10
    assert len(its.zip(TEN.random_map(flip).shuffle(), its.range(20).shuffle())) == 10


@pytest.mark.parametrize(
    "views",
    [
        [TEN.random_map(flip), TEN.random_map(flip)],
        [TEN.random_map(flip)] * 2,
        [TEN, *(its.range(10).random_map(lambda x, rng: rng.random()).map(f) for f in (abs, str))],
        [TEN.map(abs, global_seed=0), TEN.map(abs, global_seed=0).map(int)],
    ],
)
def test_views_that_would_be_equal_are_refused(views):
    with pytest.raises(ValueError, match="would be equal. Give each its own seed"):
        its.zip(*views)


def test_draws_may_differ_or_be_shared_on_purpose():
    assert all(a != b for a, b in its.zip(TEN.random_map(flip), TEN.random_map(flip, seed=1)))
    images, masks = TEN.random_map(flip), its.range(10, 20).random_map(flip)
    assert all(a[1] == b[1] for a, b in its.zip(images, masks))
    assert all(a == b[1] for a, b in its.zip(images.map(lambda pair: pair[1]), images))
