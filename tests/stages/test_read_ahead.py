import pytest

import iterstate as its

from ..support import (
    read,
)


@pytest.mark.parametrize(
    "ahead",
    [
        lambda p, fn: p.map(fn, workers=1),
        lambda p, fn: p.map(fn).prefetch(2),
        lambda p, fn: p.map(fn, workers=1).map(int, workers=2).enumerate().take(500),
        lambda p, fn: p.map(fn, workers=1).repeat(2).skip(3),
    ],
)
def test_reading_ahead_computes_only_the_elements_of_its_shard(ahead):
    calls = []
    shard = read(ahead(its.range(100), lambda x: calls.append(x) or x).shard(1, 8))
    assert len(calls) == len(shard)
