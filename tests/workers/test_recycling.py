import pickle

import numpy as np
import pytest

from iterstate.workers.recycling import Recycler

ONES, TWOS = np.full(200_000, 1, np.uint8), np.full(150_000, 2, np.uint8)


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
