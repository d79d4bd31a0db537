"""A real Dask cluster on this machine, whose workers come and go."""

import contextlib
import os
import sys
import threading
import time
import warnings

import pytest

import iterstate as its
from iterstate.workers.transport.cluster import _spread

from ...executors import dask_client, dask_warns
from ...stages.helpers import TEN, noisy
from ...support import read, restored, spawn, take, wait_for

pytestmark = dask_warns
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    with dask_client(2) as found:
        yield found


def lanes(**options):
    trainer = os.getpid()

    def lane(i):
        numbers = its.range(i, 10**9, 8).shuffle(buffer=99)
        return numbers.map(lambda x: (x, os.getpid(), time.sleep(0.002 * (os.getpid() != trainer))))

    return its.lanes(lane, 8, **options)


def jobs_on(client):
    def count():
        remote = sys.modules.get("iterstate.workers.transport.remote_job")
        return len(remote._jobs) if remote else 0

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


@pytest.mark.soak
@slow
def test_workers_join_and_leave_and_the_scheduler_is_lost(request):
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
        # The cluster would try to reach its scheduler for 30 seconds as it closes.
        brief = sys.modules["dask"].config.set({"distributed.comm.timeouts.connect": "1s"})
        request.addfinalizer(lambda: brief.__exit__(None, None, None))
    assert [x for x, *_ in seen] == [x for x, *_ in read(lanes(), len(seen))]


def set_status(client, pid, name):
    """Pause a worker or let it go on, in the way that its memory monitor does."""

    def change(dask_worker):
        if os.getpid() == pid:
            dask_worker.status = type(dask_worker.status)[name]

    client.run(change)


@contextlib.contextmanager
def paused(client, *pids):
    try:
        for pid in pids:
            set_status(client, pid, "paused")
        yield
    finally:
        for pid in pids:
            set_status(client, pid, "running")


def worker_pids(client):
    client.wait_for_workers(2)
    return list(client.run(os.getpid).values())


@pytest.mark.soak
@slow
@pytest.mark.parametrize("kind", ["lanes", "map"])
def test_work_leaves_a_paused_worker_frees_its_memory_and_comes_back(client, kind):
    def pipeline(**options):
        seconds = 0.002 if options else 0
        if kind == "lanes":
            return lanes(**options)
        return its.range(10**9).map(lambda x: (x, os.getpid(), time.sleep(seconds)), **options)

    def read_until(condition):
        wait_for(lambda: seen.extend(take(iterator, 40)) or condition())

    pid, seen = worker_pids(client)[0], []
    wait_for(lambda: jobs_on(client) == 0)
    with iter(pipeline(workers=2, executor=client)) as iterator:
        read_until(lambda: len({element[1] for element in seen}) == 2)
        with paused(client, pid):
            read_until(lambda: jobs_on(client) == 1 and all(x[1] != pid for x in seen[-40:]))
        read_until(lambda: any(element[1] == pid for element in seen[-40:]))
    assert [x for x, *_ in seen] == [x for x, *_ in read(pipeline(), len(seen))]


@slow
def test_a_task_during_which_its_worker_is_paused_is_not_run_again(client, tmp_path):
    def hungry(_):
        worker = sys.modules["distributed"].get_worker()
        (tmp_path / str(os.getpid())).touch()
        worker.loop.add_callback(setattr, worker, "status", type(worker.status).paused)
        time.sleep(1.5)  # The trainer looks at the workers several times meanwhile.
        worker.loop.add_callback(setattr, worker, "status", type(worker.status).running)

    worker_pids(client)
    assert read(its.range(1).map(hungry, workers=1, executor=client)) == [None]
    assert len(list(tmp_path.iterdir())) == 1


@slow
def test_with_all_workers_paused_the_trainer_says_so_and_waits(client, monkeypatch):
    monkeypatch.setattr("iterstate.workers.transport.cluster._QUIET_SECONDS", 0)
    pids, said = worker_pids(client), []

    def go_on(message, *_):
        said.append(str(message))
        set_status(client, pids[0], "running")

    with paused(client, *pids), warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = go_on
        assert read(TEN.prefetch(2, executor=client)) == list(range(10))
    assert any("paused" in text and "memory" in text for text in said)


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
