import concurrent.futures
import json
import multiprocessing
import os
import random
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iterstate as its

from ..support import alive, our_threads, plain, python, read, restored, spawn, take, wait_for

PROCESSES = {"workers": 2, "executor": "process"}


def noisy(**speed):
    return its.range(40).shuffle().random_map(lambda x, rng: (x, rng.random()), **speed)


def test_case_14_noise_is_the_same_with_any_workers():
    with its.Loader(noisy(**PROCESSES)) as loader:
        first, head = list(loader), take(loader, 15)
        state, rest, third = loader.state_dict(), list(loader), list(loader)
    assert len({noise for epoch in (first, head, rest, third) for _, noise in epoch}) == 120
    for workers in (0, 3):
        with its.Loader(noisy(workers=workers, executor="process")) as loader:
            loader.load_state_dict(state)
            assert [list(loader), list(loader)] == [rest, third]


@settings(max_examples=4)
@given(st.permutations([{}, {"workers": 3}, PROCESSES]), st.integers(1, 12), st.integers(0, 3))
def test_executors_may_change_at_each_restore(speeds, count, prefetch):
    def make(speed):
        return noisy(**speed).prefetch(prefetch).shuffle(buffer=5, save="replay")

    seen, state = [], make({}).iterate().state_dict()
    for speed in speeds:
        with restored(make(speed), state) as iterator:
            seen += take(iterator, count)
            state = iterator.state_dict()
    assert seen == read(make({}), 3 * count)


def test_threads_run_at_once():
    barrier = threading.Barrier(4)
    assert read(its.range(4).map(lambda x: barrier.wait(30) * 0 + x, workers=4)) == [0, 1, 2, 3]


def test_one_pool_serves_all_epochs_and_lanes_and_ends_with_its_loader():
    loader = its.Loader(
        its.lanes(lambda _: its.range(20).map(lambda _: os.getpid(), **PROCESSES), 3)
    )
    pids = {pid for _ in range(3) for pid in loader}
    assert len(pids) <= 2 and all(map(alive, pids))
    del loader
    wait_for(lambda: not any(map(alive, pids)) and not our_threads())


def test_work_in_flight_is_bounded():
    pulled = []
    iterator = iter(its.range(10**6).map(lambda x: pulled.append(x) or x).map(int, workers=2))
    take(iterator, 5000)
    assert len(pulled) < 6000


def test_an_upstream_error_comes_at_its_own_position():
    iterator = iter(its.range(50).map(lambda x: 1 // (30 - x)).map(int, workers=2))
    assert len(take(iterator, 30)) == 30
    with pytest.raises(ZeroDivisionError):
        next(iterator)


def test_arrays_travel_whole_in_both_directions():
    def change(row):
        row["big"] += 1
        return row | {"small": row["big"][:2, 0], "turned": row["big"].T}

    source = its.range(20).map(lambda i: {"big": np.arange(90_000.0).reshape(300, 300) * i})
    assert plain(read(source.map(change, **PROCESSES))) == plain(read(source.map(change)))


def test_without_room_in_shared_memory_arrays_take_the_socket(monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    monkeypatch.setattr("os.memfd_create", lambda _: os.open("/dev/full", os.O_RDWR))
    arrays = read(its.range(4).map(lambda i: np.full(10**6, i)).map(np.negative, **PROCESSES))
    assert [array.sum() for array in arrays] == [0, -(10**6), -2 * 10**6, -3 * 10**6]


def test_a_worker_that_dies_is_replaced(tmp_path):
    def fragile(x):
        if x in (3, 500) and not (mark := tmp_path / str(x)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    assert read(its.range(1000).map(fragile, **PROCESSES)) == list(range(1000))
    assert len(list(tmp_path.iterdir())) == 2


def test_an_element_that_kills_three_times():
    iterator = iter(
        its.range(300).map(lambda x: os._exit(7) if x == 200 else x, on_error="skip", **PROCESSES)
    )
    assert take(iterator, 200) == list(range(200))
    with pytest.raises(
        its.WorkerError, match="position 200 killed its worker 3 times.*exit code 7"
    ):
        next(iterator)
    iterator.close()


class OddError(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")
        self.filename = "a.jpg"


def test_errors_in_a_process_keep_their_type_and_say_where():
    def fail(x):
        raise (OddError(1, 2) if x else FileNotFoundError(2, "gone", "a.jpg"))

    for start, kind, message in [(0, FileNotFoundError, "a.jpg"), (1, OddError, "1 and 2")]:
        with pytest.raises(kind, match=message) as caught:
            read(its.range(start, 2).map(fail, workers=1, executor="process"))
        assert caught.value.filename == "a.jpg"
        assert "in fail" in caught.value.__notes__[0]
        assert caught.value.__notes__[1] == "in stage 2, map, at position 0"


def test_what_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match='cannot be sent.*executor="thread"'):
        read(its.range(3).map(lambda x: lock.locked(), workers=1, executor="process"))
    with pytest.raises(TypeError, match="pickle"):
        read(its.range(3).map(lambda x: threading.Lock(), workers=1, executor="process"))


def draw(_):
    import torch

    return random.random(), np.random.random(), torch.rand(()).item()


@pytest.mark.slow
def test_global_seed_in_processes():
    pytest.importorskip("torch")
    inline = read(its.range(30).map(draw, global_seed=1))
    assert read(its.range(30).map(draw, global_seed=1, **PROCESSES).prefetch(2)) == inline


def test_global_seed_seeds_each_element_and_leaves_the_generators():
    pytest.importorskip("torch")
    pipeline, before = its.range(30).map(draw, global_seed=1), plain(its.GlobalRNG().state_dict())
    values = read(pipeline)
    assert plain(its.GlobalRNG().state_dict()) == before
    assert read(pipeline.skip(20)) == values[20:]
    assert len({x for row in values + list(pipeline.iterate(1)) for x in row}) == 180


def test_global_seed_is_refused_on_a_background_thread():
    seeded = its.range(3).map(int, global_seed=0)
    for call in (
        lambda: its.range(3).map(int, global_seed=0, workers=1),
        lambda: its.range(3).map(int, global_seed=0, batch_size=2),
        lambda: seeded.batch(2).prefetch(1),
        lambda: read(its.range(1).interleave(lambda _: seeded, cycle=1).prefetch(1)),
    ):
        with pytest.raises(ValueError, match="global_seed"):
            call()


def test_an_executor_of_the_standard_library():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        assert read(noisy(executor=executor)) == read(noisy())
        with pytest.raises(its.WorkerError, match="executor broke"):
            read(its.range(3).map(lambda code: os._exit(code), executor=executor))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dask_cluster():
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


JOB = """
    def load(x):
        return x, os.getpid(), np.full(100_000, x)

    iterator = iter(its.range(60).shuffle().map(load, workers=2, executor="process").prefetch(2))
    pids = set()
    for step, (x, pid, array) in its.Saver(sys.argv[1], {"data": iterator}).loop(iterator):
        pids.add(pid)
        print(json.dumps([x, sorted(pids)]), flush=True)
        if step == int(sys.argv[2]):
            input()
"""


def test_case_21_sigterm_to_the_whole_group_and_to_each_worker(tmp_path):
    with spawn(JOB, tmp_path, 25) as job:
        rows = [json.loads(job.stdout.readline()) for _ in range(25)]
        os.killpg(job.pid, signal.SIGTERM)
        for pid in rows[-1][1]:
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGINT)
        assert all(map(alive, rows[-1][1]))
        job.communicate("\n")
    assert job.returncode == 143 and not any(map(alive, rows[-1][1]))
    with spawn(JOB, tmp_path, 0) as job:
        rows += map(json.loads, job.stdout)
    assert [x for x, _ in rows] == read(its.range(60).shuffle())


def test_case_23_kill_9_leaves_no_worker_and_no_shared_memory(tmp_path):
    with spawn(JOB, tmp_path, 25) as job:
        pids = [json.loads(job.stdout.readline()) for _ in range(25)][-1][1]
        for pid in pids if os.path.isdir("/proc") else ():
            links = [os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")]
            assert not any(link.startswith("/dev/shm") for link in links)
    wait_for(lambda: not any(map(alive, pids)))
    with spawn(JOB, tmp_path, 0) as job:
        assert len(job.stdout.readlines()) == 60


@pytest.mark.parametrize("executor", ['"process"', "ProcessPoolExecutor(1, get_context('spawn'))"])
def test_a_submodule_that_is_named_only_in_a_comprehension_reaches_the_worker(executor):
    printed = python(f"""
        import xml.sax.saxutils
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        escape = lambda texts: [xml.sax.saxutils.escape(text) for text in texts]
        print(*its.from_sequence(["<>"]).map(escape, workers=1, executor={executor}))
    """)
    assert printed == "['&lt;', '&gt;']\n"


@pytest.mark.parametrize("both", [its.zip, lambda a, b: its.mix({"a": a, "b": b})])
def test_maps_side_by_side_each_have_their_own_workers(both):
    names = its.range(50).map(lambda _: threading.get_ident(), workers=1)
    assert len(set(np.ravel(read(both(names, names))))) == 2


@pytest.mark.parametrize(
    "ahead",
    [
        lambda p, fn: p.map(fn, workers=1),
        lambda p, fn: p.map(fn).prefetch(2),
        lambda p, fn: p.map(fn, workers=1).map(int, workers=2).enumerate().take(500),
        lambda p, fn: p.map(fn, workers=1).repeat(2).skip(3),
    ],
)
def test_reading_ahead_computes_only_the_elements_of_its_shard(ahead):
    calls = []
    shard = read(ahead(its.range(100), lambda x: calls.append(x) or x).shard(1, 8))
    assert len(calls) == len(shard)
