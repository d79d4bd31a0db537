import os
import pickle

import numpy as np
import pytest

import iterstate as its
from iterstate.workers.transport.channel import Recycler

from ...stages.helpers import PROCESSES
from ...support import plain, read

ONES, TWOS = np.full(200_000, 1, np.uint8), np.full(150_000, 2, np.uint8)


def test_arrays_travel_whole_in_both_directions():
    def change(row):
        row["big"] += 1
        return row | {"small": row["big"][:2, 0], "turned": row["big"].T}

    source = its.range(20).map(lambda i: {"big": np.arange(90_000.0).reshape(300, 300) * i})
    assert plain(read(source.map(change, **PROCESSES))) == plain(read(source.map(change)))


@pytest.mark.slow
def test_without_room_in_shared_memory_arrays_take_the_socket(monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    # Some builds of Python have no memfd_create.
    monkeypatch.setattr("os.memfd_create", lambda _: os.open("/dev/full", os.O_RDWR), raising=False)
    arrays = read(its.range(4).map(lambda i: np.full(10**6, i)).map(np.negative, **PROCESSES))
    assert [array.sum() for array in arrays] == [0, -(10**6), -2 * 10**6, -3 * 10**6]


def unpickled(array):
    return pickle.loads(pickle.dumps(ONES, 5, buffer_callback=lambda _: None), buffers=[array])


@pytest.mark.parametrize("hold", [np.asarray, memoryview, lambda x: x[5:9][1:], unpickled])
def test_memory_is_used_again_only_when_nothing_refers_to_it(hold):
    recycler = Recycler()
    held = hold(first := recycler.copy(ONES))
    address = first.ctypes.data
    del first
    others = [recycler.copy(TWOS) for _ in range(3)]
    assert set(held) == {1} and address not in [other.ctypes.data for other in others]
    del held
    assert recycler.copy(TWOS).ctypes.data == address
