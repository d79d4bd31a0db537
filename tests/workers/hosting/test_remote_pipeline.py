"""Workers that die or stall change neither the stream nor whether a state can be taken."""

import json
import os
import signal
import time

import pytest

import iterstate as its
from iterstate.workers.hosting import remote_pipeline

from ...executors import DASK, IN_OTHER_PROCESSES, dask_warns, executor_of
from ...support import alive, python, read, restored, spawn, take, wait_for

pytestmark = dask_warns


def tagged(fn=int, size=3000, weights=None, **options):
    """Numbers with the id of their process. The buffers are large, so anchors are far apart."""

    def lane(i):
        sources = {"a": its.range(i, 10**6, 4), "b": its.range(-1 - i, -(10**6), -4)}
        numbers = its.mix(sources, weights=weights).map(str).shuffle(buffer=size)
        return numbers.map(lambda x: (fn(x), os.getpid()))

    return its.lanes(lane, 4, **options)


def numbers(elements):
    return [number for number, _ in elements]


def kill_workers(elements):
    pids = {pid for _, pid in elements}
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, pids)))


@pytest.mark.slow
@pytest.mark.soak_except("process")
@pytest.mark.parametrize("kind", ["process", DASK])
def test_the_state_is_taken_and_the_stream_goes_on_when_every_worker_is_gone(kind):
    whole = numbers(read(tagged(), 30_000))
    with executor_of(kind) as executor, iter(tagged(workers=2, executor=executor)) as iterator:
        head = take(iterator, 1001)
        kill_workers(head)
        state = iterator.state_dict()
        assert numbers(head + take(iterator, 28_999)) == whole
    assert numbers(take(restored(tagged(), state), 3000)) == whole[1001:4001]
    halves = [restored(tagged(rank=rank, world_size=2), state) for rank in range(2)]
    assert [next(half)[0] for _ in range(9) for half in halves] == whole[1001:1019]


@pytest.mark.slow
def test_a_state_without_its_workers_takes_a_change_only_after_it_has_been_loaded():
    with iter(tagged(size=30_000, workers=1, executor="process")) as iterator:
        kill_workers(take(iterator, 40))
        state = iterator.state_dict()
    changed = tagged(size=30_000, weights={"a": 1, "b": 3})
    with pytest.raises(its.MismatchError, match="Put it back.*worker was gone at the save"):
        restored(changed, state, allow={"mix"})
    state = restored(tagged(size=30_000), state).state_dict()
    with pytest.warns(UserWarning, match="weights"):
        assert restored(changed, state, allow={"mix"}).position == 40


@pytest.mark.slow
@pytest.mark.soak_except("process")
@pytest.mark.parametrize("kind", ["process", DASK])
def test_an_element_that_kills_three_workers_is_an_error_at_its_position(kind, tmp_path):
    def poison(x):
        if x == 201:
            (tmp_path / str(os.getpid())).touch()
            os._exit(7)
        return x

    with executor_of(kind) as executor:
        options = {"workers": 1, "executor": executor}
        with iter(its.lanes(lambda i: its.range(i, 999, 2).map(poison), 2, **options)) as iterator:
            assert take(iterator, 201) == list(range(201))
            with pytest.raises(
                its.WorkerError, match="position 100 of lane 1 killed its worker 3 times"
            ):
                next(iterator)
            mended = its.lanes(lambda i: its.range(i, 999, 2).map(int), 2)
            with pytest.warns(UserWarning, match="poison"):
                assert next(restored(mended, iterator.state_dict(), allow={"functions"})) == 201
    assert len(list(tmp_path.iterdir())) in (3, 4)  # One more may go to find the position.


@pytest.mark.soak_except("thread", "process", "process pool")
@pytest.mark.slow_except("thread")
@pytest.mark.parametrize("kind", ["thread", *IN_OTHER_PROCESSES])
def test_a_background_save_completes_while_a_source_is_stalled(kind, tmp_path, monkeypatch):
    # The elements that are read below must not share a chunk with the one that stalls.
    monkeypatch.setattr("iterstate.workers.transport.cluster.Cluster.chunk_growth", 2)

    def lanes(**options):
        def stream(i):
            for number in range(i, 10**6, 4):
                while number == 4 * 230 + 3 and not (tmp_path / "go").exists():
                    (tmp_path / "stalled").touch()
                    time.sleep(0.01)
                yield number

        def lane(i):
            return its.from_iterable(lambda: stream(i)).shuffle(buffer=200)

        return its.lanes(lane, 4, **options)

    with executor_of(kind) as executor, iter(lanes(workers=2, executor=executor)) as iterator:
        try:
            head = []
            while not (tmp_path / "stalled").exists() and len(head) < 4 * 15:
                head += take(iterator, 4)
            wait_for((tmp_path / "stalled").exists)
            with its.Saver(tmp_path / "run", {"data": iterator}) as saver:
                saver.save(1, wait=False)
                saver.wait()
        finally:
            (tmp_path / "go").touch()
    its.Saver(tmp_path / "run", {"data": (resumed := iter(lanes()))}).restore()
    assert head + take(resumed, 999) == read(lanes(), len(head) + 999)


def test_a_frozen_worker_holds_up_the_state_only_briefly(monkeypatch):
    monkeypatch.setattr(remote_pipeline, "_ANSWER_SECONDS", 0.1)
    with iter(tagged(workers=1, executor="process")) as iterator:
        head = take(iterator, 50)
        os.kill(head[0][1], signal.SIGSTOP)
        rest = take(restored(tagged(), iterator.state_dict()), 50)
    assert numbers(head + rest) == numbers(read(tagged(), 100))


@pytest.mark.slow
def test_a_source_that_gives_less_the_second_time_is_refused():
    def rows(keep, **options):
        kept = its.range(10**5).map(str).shuffle(buffer=30_000).filter(keep)
        return kept.map(lambda x: (x, os.getpid())).prefetch(8, **options)

    with iter(rows(bool, executor="process")) as iterator:
        kill_workers(take(iterator, 20))
        state = iterator.state_dict()
    with pytest.raises(its.MismatchError, match="had given 20 elements, and now ends after"):
        restored(rows(lambda _: False), state)


JOB = """
    def lane(i):
        numbers = its.range(i, 6000, 4).shuffle(buffer=99)
        return numbers.map(lambda x: (x, os.getpid(), np.full(9000, x)))

    iterator, pids = iter(its.lanes(lane, 4, workers=2, executor="process")), set()
    for step, (x, pid, array) in its.Saver(sys.argv[1], {"data": iterator}).loop(iterator):
        pids.add(pid)
        print(json.dumps([x, sorted(pids)]), flush=True)
        if step == int(sys.argv[2]):
            input()
"""


@pytest.mark.slow
def test_sigterm_to_the_process_group_saves_and_kill_9_leaves_nothing(tmp_path):
    with spawn(JOB, tmp_path, 250) as job:
        rows = [json.loads(job.stdout.readline()) for _ in range(250)]
        os.killpg(job.pid, signal.SIGTERM)
        for pid in rows[-1][1]:
            os.kill(pid, signal.SIGTERM)
        job.communicate("\n")
    assert job.returncode == 143 and not any(map(alive, rows[-1][1]))
    with spawn(JOB, tmp_path, 500) as job:
        rows += [json.loads(job.stdout.readline()) for _ in range(250)]
        for pid in rows[-1][1] if os.path.isdir("/proc") else ():
            links = [os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")]
            assert not any(link.startswith("/dev/shm") for link in links)
    wait_for(lambda: not any(map(alive, rows[-1][1])))
    expected = its.lanes(lambda i: its.range(i, 6000, 4).shuffle(buffer=99), 4)
    assert [x for x, _ in rows] == read(expected, 500)


@pytest.mark.slow
def test_a_forked_child_and_its_parent_both_read_on():
    python("""
        def lanes(**options):
            return its.lanes(lambda i: its.range(i, 4000, 2).shuffle(buffer=999), 2, **options)

        iterator = iter(lanes(workers=1, executor="process"))
        head = [next(iterator) for _ in range(99)]
        child = os.fork()
        assert head + list(iterator) == list(lanes())
        sys.exit(child and os.waitpid(child, 0)[1])
    """)
