import random
from itertools import accumulate

import numpy as np
import pytest

from iterstate.engine.draws import Permutation, make_key
from iterstate.engine.edges import Blocks


def assert_has_sizes(blocks, sizes):
    edges = [0, *accumulate(sizes)]
    numbers = [number for number, size in enumerate([*sizes, 1]) for _ in range(size)]
    assert (blocks.count, blocks.length) == (len(sizes), edges[-1])
    assert blocks.starts(np.arange(len(edges))).tolist() == edges
    assert blocks.numbers(np.arange(len(numbers))).tolist() == numbers
    assert list(map(blocks.starts, range(len(edges)))) == edges
    assert list(map(blocks.numbers, range(len(numbers)))) == numbers
    for at, number in enumerate(numbers):
        rest = [edges[number + 1] - at, *sizes[number + 1 :]] if at < edges[-1] else []
        assert blocks.sizes_from(at, 3).tolist() == rest[:3]


@pytest.mark.parametrize("seed", range(40))
def test_blocks_agree_with_a_list_of_sizes(seed):
    rng = random.Random(seed)
    length, size = rng.randrange(30), rng.randint(1, 5)
    sizes = [min(size, length - start) for start in range(0, length, size)]
    blocks = Blocks.regular(length, size)
    if seed % 2:
        blocks = Blocks.from_sizes(sizes := [rng.randint(1, 5) for _ in sizes])
    for step in range(4):
        assert_has_sizes(blocks, sizes)
        order, count = Permutation(make_key(seed, step), len(sizes)), rng.randint(1, 3)
        blocks, sizes = rng.choice(
            [
                (blocks.permuted(order), [sizes[i] for i in order[np.arange(len(sizes))]]),
                (blocks.every(count - 1, count), sizes[count - 1 :: count]),
                (Blocks.of_passes(lambda _, one=blocks: one, count - 1), sizes * (count - 1)),
            ]
        )


@pytest.mark.parametrize("length", [7, 4097, 100_003, 10**12 + 1])
def test_a_permutation_finds_a_value(length):
    order = Permutation(make_key(1), length)
    positions = np.linspace(0, length - 1, 200).astype(np.int64)
    assert list(map(order.index, order[positions].tolist())) == positions.tolist()


def test_equal_blocks_share_one_order():
    one, other, third = (Blocks.from_sizes(sizes) for sizes in ([1, 2, 3], [1, 2, 3], [1, 3, 2]))
    order = Permutation(make_key(0), 3)
    assert one.permuted(order) is other.permuted(order) is not third.permuted(order)
