import numpy as np
import pytest

import iterstate as its

from ..support import (
    assert_exact,
    read,
)


def test_a_bucket_batches_similar_lengths_and_resumes():
    def make():
        return its.from_sequence([[n] * n for n in (1, 3, 2, 5, 4, 1)]).bucket(len, [3], [2, 3])

    expected = [[[1, 0], [2, 2]], [[3, 3, 3, 0, 0], [5] * 5, [4, 4, 4, 4, 0]], [[1]]]
    assert [b.tolist() for b in read(make())] == expected
    assert_exact(make)


def test_boundaries_and_lengths_may_be_floats():
    def make():
        seconds = its.from_sequence([0.2, 1.5, 1.49, 3.0, 2.9])
        return seconds.bucket(np.float32, np.array([1.5, 3.0]), [2, 2, 2], collate=list)

    assert read(make()) == [[0.2, 1.49], [1.5, 2.9], [3.0]]
    assert_exact(make)
    with pytest.raises(ValueError, match="finite"):
        its.range(3).bucket(float, [float("nan")], [1, 1])
    with pytest.raises(ValueError, match="length must return a number"):
        read(its.range(3).bucket(lambda _: float("nan"), [1.5], [1, 1]))
