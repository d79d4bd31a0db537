import pytest

import iterstate as its
from iterstate.engine import LazyBlock

from ..support import assert_exact, read


def squares(items, made):
    return LazyBlock(items, lambda part: [made.append(x) or x * x for x in part])


def test_a_lazy_block_makes_only_the_elements_that_are_asked_for():
    made = []
    block = squares(range(10), made)
    part = block[2:8][::2]
    assert (len(block), len(part), bool(block[:0]), made) == (10, 3, False, [])
    assert (block[3], block[-1], list(part)) == (9, 81, [4, 16, 36])
    assert made == [3, 9, 2, 4, 6]


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_beyond_a_lazy_block_is_an_error(index):
    with pytest.raises(IndexError):
        squares(range(3), [])[index]


class Squares(its.Stage):
    def __init__(self, upstream, made, stack=None):
        self.upstream, self.made, self.stack = upstream, made, stack

    def read(self, n):
        return LazyBlock(self.upstream.read(n), squares([], self.made).make, self.stack)


@pytest.mark.parametrize(("takes", "expected"), [(False, list), (True, LazyBlock)])
def test_a_stage_gets_a_lazy_block_only_if_it_says_that_it_takes_them(takes, expected):
    class Types(its.Stage):
        takes_lazy_blocks = takes

        def read(self, n):
            return [type(block := self.upstream.read(n))] * len(block)

    assert read(its.range(2).apply(Squares, []).apply(Types)) == [expected] * 2


def test_batch_stacks_a_lazy_block_without_making_its_elements():
    made = []
    assert read(its.range(5).apply(Squares, made, tuple).batch(2)) == [(0, 1), (2, 3), (4,)]
    assert made == []


@pytest.mark.parametrize(
    "follow",
    [
        lambda p: p,
        lambda p: p.shard(1, 3),
        lambda p: p.repeat(2).batch(4),
        lambda p: p.skip(2).take(9).shuffle(buffer=3).prefetch(2),
    ],
)
def test_lazy_blocks_give_the_same_stream_as_lists(follow):
    lazy, eager = (
        follow(its.range(14).apply(Squares, [])),
        follow(its.range(14).map(lambda x: x * x)),
    )
    assert str(read(lazy)) == str(read(eager))
    assert_exact(lambda: lazy)
