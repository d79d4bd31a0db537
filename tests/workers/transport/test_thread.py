import threading

import iterstate as its

from ...support import (
    read,
)


def test_threads_run_at_once():
    barrier = threading.Barrier(4)
    assert read(its.range(4).map(lambda x: barrier.wait(30) * 0 + x, workers=4)) == [0, 1, 2, 3]
