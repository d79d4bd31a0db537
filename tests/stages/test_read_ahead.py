import threading

import pytest

import iterstate as its

from ..support import (
    assert_exact,
    read,
)
from .helpers import counting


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


AHEAD = [
    lambda p: p.prefetch(3),
    lambda p: p.map(int, workers=2),
    lambda p: p.map(list, batch_size=4),
    lambda p: p.map(int, workers=1).prefetch(2).enumerate().map(max).prefetch(1),
    lambda p: p.prefetch(4, executor="process"),
]


class Picks(its.Stage):
    """Makes the given requests in turn, and gives what each returned. An int is a plain read."""

    def __init__(self, upstream, requests):
        self.upstream, self.requests = upstream, requests

    def read(self, n):
        asked = self.requests[self.node.position :][:n]
        return [
            self.upstream.read(r) if isinstance(r, int) else self.upstream.read_selected(*r)[0]
            for r in asked
        ]


@pytest.mark.slow
@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize(
    ("second", "expected"), [((5, range(0, 5, 2)), [5, 7, 9]), ((5, [0, 1]), [5, 6]), (2, [5, 6])]
)
def test_a_reader_that_leaves_its_first_pattern_gets_the_elements(ahead, second, expected):
    pipeline = ahead(its.range(20)).apply(Picks, [(5, range(0, 5, 2)), second, 20])
    rest = range(7 if second == 2 else 10, 20)
    assert read(pipeline) == [[0, 2, 4], expected, list(rest)]


def test_a_reader_that_leaves_its_first_pattern_resumes():
    requests = [(5, range(0, 5, 2))] * 3
    assert_exact(lambda: its.range(30).shuffle(buffer=4).prefetch(2).apply(Picks, requests))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "after",
    [
        lambda p: p.batch(2).shard(0, 2),
        lambda p: p.batch(2).batch(3).shard(1, 2),
        lambda p: p.prefetch(2).repeat(3).skip(1).batch(4).shard(2, 3),
        lambda p: its.concat(its.range(3), p).batch(2).shard(1, 4),
    ],
)
def test_a_shard_of_batches_has_its_own_elements_made_in_the_background(after, workers):
    threads = []

    def fn(x):
        threads.append(threading.current_thread())
        return x

    mapped = its.range(100, 161).map(fn, workers=workers)
    found = read(after(mapped if workers else mapped.prefetch(8)), 5)
    assert [b.ravel().tolist() for b in found] == [
        b.ravel().tolist() for b in read(after(its.range(100, 161)), 5)
    ]
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("ahead", AHEAD[:4])
def test_a_shard_of_batches_computes_no_other_elements(ahead):
    calls = []
    batches = read(ahead(its.range(60).map(counting(calls))).batch(4).shard(1, 3))
    assert (
        calls
        == [x for batch in batches for x in batch]
        == [x for x in range(60) if x % 12 // 4 == 1]
    )
