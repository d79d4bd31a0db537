import concurrent.futures
import multiprocessing
import os
import threading

import numpy as np
import pytest

import iterstate as its

from ..stages.helpers import PROCESSES, noisy
from ..support import (
    alive,
    our_threads,
    read,
    restored,
    take,
    wait_for,
)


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dask_cluster_gives_the_same_elements():
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        remote = {"workers": 2, "executor": client.get_executor()}
        assert os.getpid() not in read(its.range(5).map(lambda _: os.getpid(), **remote))
        with iter(noisy(**remote)) as iterator:
            head = take(iterator, 17)
            assert head + list(restored(noisy(), iterator.state_dict())) == read(noisy())
        with pytest.raises(ValueError, match="main thread"):
            read(its.range(3).map(int, global_seed=0, **remote))


@pytest.mark.parametrize("both", [its.zip, lambda a, b: its.mix({"a": a, "b": b})])
def test_maps_side_by_side_each_have_their_own_workers(both):
    names = its.range(50).map(lambda _: threading.get_ident(), workers=1)
    assert len(set(np.ravel(read(both(names, names))))) == 2
