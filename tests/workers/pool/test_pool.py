import concurrent.futures
import multiprocessing
import os
import threading

import numpy as np
import pytest

import iterstate as its

from ...stages.helpers import PROCESSES, noisy
from ...support import (
    alive,
    our_threads,
    read,
    wait_for,
)


@pytest.mark.slow
def test_one_pool_serves_all_epochs_and_lanes_and_ends_with_its_loader():
    loader = its.Loader(
        its.lanes(lambda _: its.range(20).map(lambda _: os.getpid(), **PROCESSES), 3)
    )
    pids = {pid for _ in range(3) for pid in loader}
    assert len(pids) <= 2 and all(map(alive, pids))
    del loader
    wait_for(lambda: not any(map(alive, pids)) and not our_threads())


def test_a_standard_executor_gives_the_same_elements_and_reports_when_it_breaks():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        assert read(noisy(executor=executor)) == read(noisy())
        with pytest.raises(its.WorkerError, match="executor broke"):
            read(its.range(3).map(lambda code: os._exit(code), executor=executor))


@pytest.mark.parametrize("both", [its.zip, lambda a, b: its.mix({"a": a, "b": b})])
def test_maps_side_by_side_each_have_their_own_workers(both):
    names = its.range(50).map(lambda _: threading.get_ident(), workers=1)
    assert len(set(np.ravel(read(both(names, names))))) == 2
