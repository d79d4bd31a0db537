import numpy as np
import pytest

import iterstate as its

from ..support import (
    read,
    restored,
    state_after,
)


def lists(row):
    return {key: column.tolist() for key, column in row.items()}


def test_pack_splits_and_pads():
    rows = read(its.from_sequence([b"abc", b"", b"defg"]).pack(5, pad=255))
    assert rows[0]["tokens"].dtype == np.uint8
    assert list(map(lists, rows)) == [
        {"tokens": [*b"abcde"], "segment_ids": [1, 1, 1, 2, 2], "positions": [0, 1, 2, 0, 1]},
        {
            "tokens": [*b"fg\xff\xff\xff"],
            "segment_ids": [1, 1, 0, 0, 0],
            "positions": [0, 1, 0, 0, 0],
        },
    ]
    (row,) = read(its.from_sequence([{"x": [1], "y": [0.5]}]).pack(2, pad={"y": -100}))
    assert (row["x"].tolist(), row["y"].tolist()) == ([1, 0], [0.5, -100])


def test_a_sequence_that_waits_for_the_next_row_survives_a_restore():
    pipeline = its.from_sequence([[3] * 3, [4] * 4, [1]]).pack(5, split=False)
    (row,) = restored(pipeline, state_after(pipeline, 1))
    assert row["tokens"].tolist() == [4, 4, 4, 4, 1]


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([[1] * 9], "9 does not fit in a row of 5"),
        (["text"], "one-dimensional"),
        ([{"x": [1], "y": [1, 2]}], "one length"),
        ([{"x": [1]}, {"y": [1]}], "keys"),
        ([{"positions": [1]}], "pack adds"),
    ],
)
def test_what_cannot_be_packed_is_named(elements, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(its.from_sequence(elements).pack(5, split=False))
