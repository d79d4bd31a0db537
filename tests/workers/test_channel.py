import os

import numpy as np
import pytest

import iterstate as its

from ..stages.helpers import PROCESSES
from ..support import (
    plain,
    read,
)


def test_arrays_travel_whole_in_both_directions():
    def change(row):
        row["big"] += 1
        return row | {"small": row["big"][:2, 0], "turned": row["big"].T}

    source = its.range(20).map(lambda i: {"big": np.arange(90_000.0).reshape(300, 300) * i})
    assert plain(read(source.map(change, **PROCESSES))) == plain(read(source.map(change)))


def test_without_room_in_shared_memory_arrays_take_the_socket(monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    # Some builds of Python have no memfd_create.
    monkeypatch.setattr("os.memfd_create", lambda _: os.open("/dev/full", os.O_RDWR), raising=False)
    arrays = read(its.range(4).map(lambda i: np.full(10**6, i)).map(np.negative, **PROCESSES))
    assert [array.sum() for array in arrays] == [0, -(10**6), -2 * 10**6, -3 * 10**6]
