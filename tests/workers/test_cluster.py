"""A real Dask cluster on this machine, whose workers come and go."""

import os
import sys
import threading
import time
import warnings

import pytest

import iterstate as its
from iterstate.workers.cluster import _spread

from ..executors import dask_client, dask_warns
from ..stages.helpers import TEN, noisy
from ..support import read, restored, spawn, take, wait_for

pytestmark = dask_warns
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    with dask_client(2) as found:
        yield found


def lanes(**options):
    seconds = 0.002 if options else 0

    def lane(i):
        numbers = its.range(i, 10**9, 8).shuffle(buffer=99)
        return numbers.map(lambda x: (x, os.getpid(), time.sleep(seconds)))

    return its.lanes(lane, 8, **options)


def jobs_on(client):
    def count():
        visitor = sys.modules.get("iterstate.workers.visitor")
        return len(visitor._visitors) if visitor else 0

    return sum(client.run(count).values())


@slow
@pytest.mark.parametrize("as_executor", [False, True])
def test_a_map_gives_the_same_elements(client, as_executor):
    remote = {"workers": 2, "executor": client.get_executor() if as_executor else client}
    assert os.getpid() not in read(its.range(5).map(lambda _: os.getpid(), **remote))
    with iter(noisy(**remote)) as iterator:
        head = take(iterator, 17)
        assert head + list(restored(noisy(), iterator.state_dict())) == read(noisy())
    with pytest.raises(ValueError, match="global_seed"):
        read(its.range(3).map(int, global_seed=0, **remote))
    with pytest.warns(UserWarning, match="far away"):
        read(TEN.map(lambda _: warnings.warn(f"far away {as_executor}", stacklevel=1), **remote))


@slow
def test_the_cluster_frees_the_lanes_of_a_trainer_that_closes_or_is_killed(client):
    wait_for(lambda: jobs_on(client) == 0)
    with iter(lanes(executor=client)) as iterator:
        take(iterator, 8)
        assert jobs_on(client) == 2
    wait_for(lambda: jobs_on(client) == 0)
    code = """
        import distributed
        client = distributed.Client(sys.argv[1])
        iterator = iter(its.lanes(lambda _: its.range(10**9), 2, executor=client))
        print(next(iterator), next(iterator), flush=True)
        input()
    """
    with spawn(code, client.scheduler.address) as job:
        assert job.stdout.readline() == "0 0\n" and jobs_on(client) == 2
    wait_for(lambda: jobs_on(client) == 0)


@slow
def test_a_worker_that_lacks_a_module_or_a_file_is_named(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import double

    for pipeline in TEN.map(double).prefetch(2, executor=client), TEN.map(double, executor=client):
        with pytest.raises(its.WorkerError, match="tcp://127.0.0.1.*No module named 'only_here'"):
            read(pipeline)
    lines = its.read_lines(tmp_path / "only_here.py").prefetch(2, executor=client)
    (tmp_path / "only_here.py").unlink()
    with pytest.raises(FileNotFoundError, match="only_here.py.*worker.*tcp://127.0.0.1"):
        read(lines)


@slow
def test_a_worker_with_another_version_is_named(client, monkeypatch):
    monkeypatch.setattr(its, "__version__", "99.0")
    with pytest.raises(its.WorkerError, match="tcp://127.0.0.1.*and the trainer has 99.0"):
        read(TEN.prefetch(2, executor=client))


@slow
def test_a_maps_element_that_kills_workers_is_an_error_and_one_death_is_not(client, tmp_path):
    def poison(x):
        if x == 7 or (x == 3 and not (tmp_path / "once").exists()):
            (tmp_path / "once").touch()
            os._exit(1)
        return x

    with iter(TEN.map(poison, workers=1, executor=client)) as iterator:
        assert take(iterator, 7) == list(range(7))
        with pytest.raises(its.WorkerError, match="position 7 killed its worker 3 times"):
            next(iterator)


@slow
def test_workers_join_and_leave_and_the_scheduler_is_lost():
    with dask_client(0) as client, iter(lanes(workers=4, executor=client)) as iterator:
        cluster, joined = client.cluster, threading.Event()

        def add_a_worker(message, *_):
            if "has no workers" in str(message):
                joined.set()
                cluster.scale(1)

        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = add_a_worker
            seen = take(iterator, 50)
            assert joined.is_set()
            cluster.scale(2)
            while len({pid for _, pid, _ in seen[-8:]}) < 2:
                seen += take(iterator, 8)
            assert [pid for _, pid, _ in seen[-8:]].count(seen[0][1]) >= 4
            cluster.scale(1)
            while len({pid for _, pid, _ in seen[-8:]}) > 1:
                seen += take(iterator, 8)
            cluster.sync(cluster.scheduler.close)
            with pytest.raises(its.WorkerError, match="scheduler was lost.*can still be saved"):
                while True:
                    seen.append(next(iterator))
        seen += take(restored(lanes(), iterator.state_dict()), 50)
    assert [x for x, *_ in seen] == [x for x, *_ in read(lanes(), len(seen))]


def test_seats_are_spread_by_threads_and_few_move_when_a_worker_joins():
    workers = {(f"worker {i}", 1 + i % 2) for i in range(6)}
    before = _spread(frozenset(workers), 64, 0)
    assert all(64 * n // 9 <= before.count(name) <= 64 * n // 9 + 1 for name, n in workers)
    after = _spread(frozenset({*workers, ("new", 1)}), 64, 0)
    assert after.count("new") >= 6 and sum(map(str.__ne__, before, after)) < 20


@slow
def test_a_function_that_exits_is_an_error_and_ends_no_worker(client):
    client.wait_for_workers(2)
    before = client.nthreads()
    with iter(TEN.map(lambda x: x < 7 or sys.exit(3)).prefetch(8, executor=client)) as iterator:
        assert take(iterator, 7) == [True] * 7
        with pytest.raises(its.WorkerError, match=r"called sys.exit\(3\)"):
            next(iterator)
    assert client.nthreads() == before
