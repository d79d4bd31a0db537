import os
import signal

import pytest

import iterstate as its

from ..stages.helpers import PROCESSES
from ..support import (
    read,
    take,
)


def test_a_worker_that_dies_is_replaced(tmp_path):
    def fragile(x):
        if x in (3, 500) and not (mark := tmp_path / str(x)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    assert read(its.range(1000).map(fragile, **PROCESSES)) == list(range(1000))
    assert len(list(tmp_path.iterdir())) == 2


def test_an_element_that_kills_three_workers_is_an_error():
    iterator = iter(
        its.range(300).map(lambda x: os._exit(7) if x == 200 else x, on_error="skip", **PROCESSES)
    )
    assert take(iterator, 200) == list(range(200))
    with pytest.raises(
        its.WorkerError, match="position 200 killed its worker 3 times.*exit code 7"
    ):
        next(iterator)
    iterator.close()
