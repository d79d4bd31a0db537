"""Runs whose workers change or die give the stream of a run with no workers."""

import contextlib
import gzip
import os
import random
import signal
import warnings

import pytest

import iterstate as its

from .executors import dask_client, dask_warns, executor_of
from .support import spawn, take

pytestmark = dask_warns
LANES = 4


def add_file(folder, number):
    lines = "".join(f'{{"id": {1000 * number + i}}}\n' for i in range(60))
    (folder / f"{number:02}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def pipeline(folder, weight, size, **options):
    def lane(i):
        records = its.read_jsonl(folder / str(i) / "*.jsonl.gz").shuffle(buffer=25).repeat()
        sources = {"files": records.map(lambda x: x["id"]), "numbers": its.range(-i, -(10**6), -4)}
        mixed = its.mix(sources, weights={"files": weight, "numbers": 1})
        return mixed.random_map(lambda x, rng: (x, rng.random()))

    return its.lanes(lane, LANES, **options).batch(size, collate=list)


def change_everything(folder, seed, executors, hops):
    """Two runs make the same changes at each restore. One also changes its workers."""
    rng, states = random.Random(seed), {}
    for i in range(LANES):
        (folder / str(i)).mkdir()
        add_file(folder / str(i), 0)
    for hop in range(hops):
        world_size, weight, size = rng.choice([1, 2, 4]), rng.choice([1, 3]), rng.choice([1, 5])
        speed = {"workers": rng.choice([1, 2, 3]), "executor": rng.choice(executors)}
        steps, seen = rng.randrange(40), {}
        if rng.random() < 0.3:
            add_file(folder / str(rng.randrange(LANES)), hop + 1)
        for run, options in {"plain": {}, "hosted": speed}.items():
            saved, seen[run] = [], []
            for rank in range(world_size):
                made = pipeline(folder, weight, size, rank=rank, world_size=world_size, **options)
                with iter(made) as iterator, warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "restored although")
                    if hop:
                        iterator.load_state_dict(states[run], allow={"mix", "data"})
                    seen[run].append(take(iterator, steps))
                    saved.append(iterator.state_dict())
            states[run] = its.merge_states(saved)
        assert seen["hosted"] == seen["plain"], (hop, speed)
        assert states["hosted"] == states["plain"], (hop, speed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_threads_change_with_the_world_size_the_mix_and_the_data(tmp_path, seed):
    with executor_of("thread pool") as pool:
        change_everything(tmp_path, seed, ["thread", pool], 12)


@pytest.mark.slow
@pytest.mark.soak
def test_all_executors_change_with_the_world_size_the_mix_and_the_data(tmp_path):
    with dask_client(2) as client, executor_of("process pool") as pool:
        change_everything(tmp_path, 3, ["thread", "process", pool, client], 12)


def endless(**options):
    def lane(i):
        numbers = its.range(i, 10**5, 8).shuffle().repeat().map(str).shuffle(buffer=2000)
        return numbers.random_map(lambda x, rng: f"{x} {rng.integers(10**9)}")

    return its.lanes(lane, 8, world_size=2, **options)


RANK = """
    import distributed
    from tests.test_scaling_out import endless

    rank, client = int(sys.argv[1]), distributed.Client(sys.argv[2])
    hosted = iter(endless(rank=rank, workers=3, executor=client).batch(8, collate=list))
    plain = iter(endless(rank=rank).batch(8, collate=list))
    for line in sys.stdin:
        for _ in range(int(line)):
            assert next(hosted) == next(plain)
        if hosted.position % 3 == 0:  # The state is right, wherever the workers are.
            plain.load_state_dict(hosted.state_dict())
        print(hosted.position, flush=True)
"""

# Each worker is forked from one process that has done the imports, so that it starts at once.
WORKER_FACTORY = """
    import asyncio, logging, distributed
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    async def work():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
        async with distributed.Worker(sys.argv[1], nthreads=1, **options) as worker:
            print(os.getpid(), worker.address, flush=True)
            await worker.finished()

    for _ in sys.stdin:
        if not os.fork():
            try:
                asyncio.run(work())
            finally:
                os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(900)
def test_two_ranks_on_one_cluster_outlast_200_kills_departures_and_arrivals():
    rng, workers, events = random.Random(0), [], []
    with dask_client(0) as client, contextlib.ExitStack() as stack:
        address = client.scheduler.address
        factory = stack.enter_context(spawn(WORKER_FACTORY, address))
        stack.callback(os.killpg, factory.pid, signal.SIGKILL)
        ranks = [stack.enter_context(spawn(RANK, rank, address)) for rank in range(2)]

        def arrive():
            print(file=factory.stdin, flush=True)
            workers.append(factory.stdout.readline().split())

        def kill():
            os.kill(int(workers.pop(rng.randrange(len(workers)))[0]), signal.SIGKILL)

        def leave():
            client.retire_workers([workers.pop(rng.randrange(len(workers)))[1]])

        arrive()
        while len(events) < 200:
            for rank in ranks:
                print(rng.randrange(1, 400), file=rank.stdin, flush=True)
            events.append(rng.choices([arrive, kill, leave], [5 - len(workers), 2, 1])[0])
            events[-1]()
            if not workers:
                arrive()
            positions = [int(rank.stdout.readline()) for rank in ranks]
    assert min(positions) > 30_000 and min(map(events.count, (arrive, kill, leave))) > 20
