"""Uniformity and independence. The seeds are fixed, so these cannot flake."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

import iterstate as its
from iterstate.engine import draws

from ..support import read, restored, take


def assert_uniform(outcomes, kinds):
    counts, expected = Counter(outcomes), len(outcomes) / kinds
    chi = sum((count - expected) ** 2 / expected for count in counts.values())
    assert len(counts) == kinds
    assert abs(chi - (kinds - 1)) < 4 * math.sqrt(2 * (kinds - 1))


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 3, 5])
@pytest.mark.parametrize("buffer", [None, 5])
def test_every_order_is_as_likely(n, buffer):
    orders = read(its.range(n).shuffle(buffer=buffer).repeat(2400).batch(n, collate=tuple))
    assert_uniform(orders, math.factorial(n))


def test_a_small_buffer_draws_evenly_from_what_it_holds():
    orders = [tuple(read(its.range(6).shuffle(buffer=3, seed=s), 3)) for s in range(1000)]
    assert_uniform(orders, 27)


@pytest.mark.slow_except("4097")
@pytest.mark.parametrize("n", [4097, 5000, 2**13, 2**16 + 1, 100_003])
def test_the_network_permutes_evenly(n):
    order = draws.Permutation((1, 2), n)[np.arange(n)]
    assert sorted(order.tolist()) == list(range(n))
    cells = order * 10 // n
    assert_uniform((cells[:-1:2] * 10 + cells[1::2]).tolist(), 100)
    pairs = [draws.Permutation(draws.make_key(s), n)[np.array([0, 1])] * 5 // n for s in range(500)]
    assert_uniform(list(map(tuple, pairs)), 25)


def test_tables_change_only_the_speed():
    permutation = draws.Permutation((1, 2), 10**6)
    order = permutation[np.arange(1000)]
    permutation.tables = []
    assert permutation[np.arange(1000)].tolist() == order.tolist()


@pytest.mark.parametrize("n", [10**12, 2**63 - 1])
def test_a_huge_shuffle_starts_at_once_and_has_a_small_state(n):
    pipeline = its.range(n).shuffle()
    iterator = iter(pipeline)
    head = take(iterator, 1000)
    assert len(set(head)) == 1000 and min(head) >= 0 and n // 2 < max(head) < n
    iterator.skip(n // 2)
    state = iterator.state_dict()
    assert len(state["iterstate"]) < 2000
    assert take(restored(pipeline, state), 5) == take(iterator, 5)


def noise(p):
    return p.random_map(lambda _, rng: int(rng.integers(2**60)))


def test_draws_are_independent_where_promised():
    base = noise(its.range(20))
    streams = [read(noise(base)), list(base.iterate(1)), read(base)]
    streams += [read(base.repeat(2))[20:], read(its.range(2).interleave(lambda _: base, cycle=2))]
    streams += [read(its.lanes(lambda _: base, 2)), read(noise(its.lanes(lambda _: base, 2)))]
    streams += [read(noise(its.range(40).shard(i, 2).skip(0))) for i in range(2)]
    values = list(itertools.chain(*streams))
    assert len(set(values)) == len(values)


def test_seed_plus_epoch_is_not_the_key():
    assert list(its.range(50).shuffle(seed=1).iterate(0)) != list(
        its.range(50).shuffle().iterate(1)
    )


def test_shards_shuffle_apart_but_divide_one_order():
    for later in (lambda p: p.shuffle(), lambda p: p.shuffle(buffer=9)):
        a, b = (read(later(its.range(60).shard(i, 2).map(lambda x: x // 2))) for i in range(2))
        assert a != b and sorted(a) == sorted(b)
    order = its.range(60).shuffle().shuffle(buffer=5).repeat(2)
    assert read(its.lanes(lambda i: order.shard(i, 4), 4)) == read(order)
    assert read(order.shard(1, 3)) == read(order)[1::3]


def test_zipped_shuffles_with_one_seed_stay_aligned():
    assert all(a == b for a, b in its.zip(its.range(30).shuffle(), its.range(30).shuffle()))


def test_without_reshuffle_every_pass_is_the_same():
    pipeline = its.range(20).shuffle(reshuffle=False).shuffle(buffer=4, reshuffle=False)
    assert list(pipeline.repeat(2).iterate(3)) == read(pipeline) * 2


def test_global_generators_are_left_alone():
    before = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]
    read(its.mix({"a": noise(its.range(9).shuffle()), "b": its.range(9)}).shuffle(buffer=3))
    assert (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
    ) == before
