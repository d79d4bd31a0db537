import collections
import pickle

import numpy as np
import pytest

from iterstate.workers.columns import by_column

from ..support import plain

Pair = collections.namedtuple("Pair", "x y")
FORMS = [
    lambda i: np.full(3, i),
    lambda i: np.full(i, i),
    lambda i: np.array(i),
    lambda i: np.full(3, i, np.int8 if i else np.int64),
    lambda i: np.full(3, i, ">i4"),
    lambda i: np.full(3, str(i) * i),
    lambda i: {"x": np.full((2, 2), i), "name": str(i), "inner": {"y": np.ones(1)}},
    lambda i: dict(sorted({"x": np.ones(2), "y": np.zeros(2)}.items(), reverse=i == 2)),
    lambda i: {True if i else 1: np.ones(2)},
    lambda i: (np.ones(2), i),
    lambda i: (np.ones(2), i)[: 1 + i % 2],
    lambda i: Pair(np.ones(2), i),
    lambda i: {},
    lambda i: None if i % 2 else np.ones(2),
]


@pytest.mark.parametrize("form", FORMS)
def test_elements_come_out_as_they_went_in(form):
    elements = [form(i) for i in range(6)]
    assert plain(pickle.loads(pickle.dumps(by_column(elements), 5))) == plain(elements)


def test_like_arrays_travel_as_one_and_can_be_changed_one_by_one():
    buffers = []
    pickle.dumps(by_column([{"x": np.ones(9)}] * 50), 5, buffer_callback=buffers.append)
    rows = pickle.loads(pickle.dumps(by_column([np.ones(2)] * 5), 5))
    rows[0] += 1
    assert len(buffers) == 1 and [row.sum() for row in rows] == [4, 2, 2, 2, 2]
