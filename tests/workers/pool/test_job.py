import random

import numpy as np
import pytest

import iterstate as its

from ...stages.helpers import PROCESSES
from ...support import (
    plain,
    read,
)


def draw(_):
    import torch

    return random.random(), np.random.random(), torch.rand(()).item()


@pytest.mark.slow
def test_global_seed_draws_the_same_in_processes():
    pytest.importorskip("torch")
    inline = read(its.range(30).map(draw, global_seed=1))
    assert read(its.range(30).map(draw, global_seed=1, **PROCESSES).prefetch(2)) == inline


def test_global_seed_seeds_each_element_and_leaves_the_generators():
    pytest.importorskip("torch")
    pipeline, before = its.range(30).map(draw, global_seed=1), plain(its.GlobalRNG().state_dict())
    values = read(pipeline)
    assert plain(its.GlobalRNG().state_dict()) == before
    assert read(pipeline.skip(20)) == values[20:]
    assert len({x for row in values + list(pipeline.iterate(1)) for x in row}) == 180


def test_global_seed_is_refused_on_a_background_thread():
    seeded = its.range(3).map(int, global_seed=0)
    for call in (
        lambda: its.range(3).map(int, global_seed=0, workers=1),
        lambda: its.range(3).map(int, global_seed=0, batch_size=2),
        lambda: seeded.batch(2).prefetch(1),
        lambda: read(its.range(1).interleave(lambda _: seeded, cycle=1).prefetch(1)),
    ):
        with pytest.raises(ValueError, match="global_seed"):
            call()
