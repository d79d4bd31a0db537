import pytest

import iterstate as its

from ..support import read

ENDLESS = its.from_sequence([[1, 2, 3]]).repeat()


@pytest.mark.parametrize(
    "endless",
    [ENDLESS.pack(8), ENDLESS.flat_map(list).skip(2), ENDLESS.filter(len).shard(1, 2).batch(2)],
)
def test_a_take_of_an_endless_pipeline_has_a_length(endless):
    assert len(endless.take(100)) == len(read(endless.take(100))) == 100


def test_a_take_of_a_pipeline_that_may_end_has_no_length():
    with pytest.raises(TypeError, match="unknown length"):
        len(ENDLESS.take(5).pack(8).take(100))
