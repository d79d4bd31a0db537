from collections import UserDict, namedtuple

import numpy as np
import pytest

import iterstate as its

from ..support import read

Example = namedtuple("Example", "text label")
USES = [
    lambda rows, fn: its.mix({"a": rows}, size=fn),
    lambda rows, fn: rows.bucket(fn, [3], [1, 1], collate=list),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("fn", [len, lambda x: len(x)])
@pytest.mark.parametrize(
    "record",
    [{"ids": [1, 2, 3]}, UserDict(text="abc"), ([1, 2, 3], 0), (np.ones(3), 0), Example("abc", 0)],
)
def test_a_size_that_counts_the_fields_of_a_record_is_refused(use, fn, record):
    with pytest.raises(ValueError, match=r"counts the (keys|fields) .* len\(x\["):
        read(use(its.from_sequence([record]), fn))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("element", "fn"),
    [
        ({"ids": [1]}, lambda x: len(x["ids"])),
        ({"ids": [1]}, lambda x: 1),
        ({"ids": [1]}, lambda x: len(x.keys())),
        (([1], [2]), lambda x: len(list(x))),
        (Example("ab", 0), lambda x: len(x.text)),
        ((1, 2, 3), len),
        (("two", "words"), len),
    ],
)
def test_a_size_may_equal_the_number_of_fields(use, element, fn):
    assert len(read(use(its.from_sequence([element] * 3), fn))) == 3
