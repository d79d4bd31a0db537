"""Every kind of executor, for real: pools of threads and processes, and Dask on 127.0.0.1."""

import contextlib
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

DASK = pytest.param("dask", marks=pytest.mark.slow)
IN_OTHER_PROCESSES = ["process", "process pool", DASK]
KINDS = ["thread", "thread pool", *IN_OTHER_PROCESSES]
# Dask leaves sockets to the garbage collector, and is without workers while it replaces them.
dask_warns = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*has no workers")


@contextlib.contextmanager
def dask_client(workers):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            memory_limit=0,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@contextlib.contextmanager
def executor_of(kind):
    if kind in ("thread", "process"):
        yield kind
    elif kind == "dask":
        with dask_client(2) as client:
            yield client
    elif kind == "thread pool":
        with ThreadPoolExecutor(2) as pool:
            yield pool
    else:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool
