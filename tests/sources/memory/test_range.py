import pytest

import iterstate as its

from ...support import read


@pytest.mark.parametrize("arguments", [(5,), (-2,), (3, 9), (9, -4, -3), (2**70, 2**70 + 3)])
def test_a_range_has_the_elements_and_length_of_the_built_in_one(arguments):
    assert read(its.range(*arguments)) == sorted(
        read(its.range(*arguments).shuffle()), key=range(*arguments).index
    )
    assert (read(its.range(*arguments)), len(its.range(*arguments))) == (
        list(range(*arguments)),
        len(range(*arguments)),
    )
