import numpy as np

import iterstate as its

from ..support import (
    assert_exact,
    read,
)
from .helpers import TEN


def test_a_generator_can_be_the_carry():
    pipeline = TEN.scan(lambda rng, _: (rng, rng.random()), np.random.default_rng(0))
    assert read(pipeline) == read(pipeline) == np.random.default_rng(0).random(10).tolist()


def test_scan_copies_its_carry_only_after_a_snapshot():
    carries = []

    def grow(carry, x):
        carries.append(carry)
        carry.append(x)
        return carry, x

    pipeline = its.range(100).scan(grow, []).filter(lambda x: x % 25 == 24)
    assert read(pipeline) == [24, 49, 74, 99]
    assert len(set(map(id, carries))) == 4
    assert_exact(lambda: pipeline)
