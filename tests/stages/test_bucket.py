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
