import json
import os
import signal

import pytest

import iterstate as its

from ...stages.helpers import PROCESSES
from ...support import alive, read, spawn, take, wait_for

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


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced(tmp_path):
    def fragile(x):
        if x in (3, 500) and not (mark := tmp_path / str(x)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    assert read(its.range(1000).map(fragile, **PROCESSES)) == list(range(1000))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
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


@pytest.mark.slow
def test_workers_outlive_a_sigterm_until_the_job_has_saved(tmp_path):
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


@pytest.mark.slow
def test_kill_9_leaves_no_worker_and_no_shared_memory(tmp_path):
    with spawn(JOB, tmp_path, 25) as job:
        pids = [json.loads(job.stdout.readline()) for _ in range(25)][-1][1]
        for pid in pids if os.path.isdir("/proc") else ():
            links = [os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")]
            assert not any(link.startswith("/dev/shm") for link in links)
    wait_for(lambda: not any(map(alive, pids)))
    with spawn(JOB, tmp_path, 0) as job:
        assert len(job.stdout.readlines()) == 60
