"""Kill a saving job at random moments, and damage checkpoints at random places.

    python -m tests.soak [--kills 1000] [--damages 10000] [--seed 0]

It exits with 1 at the first wrong resume or silent wrong load.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import iterstate as its

from .support import on_ranks


def pipeline(rank=0, world_size=1):
    rows = its.range(500).shuffle().shard(rank, world_size).shuffle(buffer=20)
    return rows.batch(4, collate=sum).prefetch(2)


def fold(digest, batch):
    return (digest * 31 + batch) % (2**61 - 1)


def job(folder):
    loader, model = its.Loader(pipeline()), {"digest": 0, "weights": np.zeros(30_000)}
    items = {"data": loader, "model": model}
    return loader, model, its.Saver(folder, items, keep=2, replicated=["model"])


def train_for_ever(folder):
    loader, model, saver = job(folder)
    for step, batch in saver.loop(loader, every_steps=3, until=10**9):
        model["digest"] = fold(model["digest"], batch)
        model["weights"][:] = step


def kills(folder, count, rng):
    oracle, digests, last, mid_save = its.Loader(pipeline()), [0], 0, 0
    for _ in range(count):
        if not (pid := os.fork()):
            try:
                train_for_ever(folder)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        time.sleep(rng.uniform(0.005, 0.12))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "the job failed by itself"
        _, model, saver = job(folder)
        step = saver.restore() or 0
        while len(digests) <= step:
            for batch in oracle:
                digests.append(fold(digests[-1], batch))
            oracle.close()  # No thread may be running at the next fork.
        assert step >= last and model["digest"] == digests[step] and set(model["weights"]) == {step}
        mid_save += len(os.listdir(folder)) > 2 * len(saver.steps())
        last = step
    print(f"{count} kills, {mid_save} with unfinished saves on disk, {last} steps: no wrong resume")


def damages(folder, count, rng):
    def open_run(group):
        data, model = iter(pipeline(group.rank, 2)), {}
        items = {"data": data, "model": model}
        return data, model, its.Saver(folder, items, group=group, replicated=["model"])

    def save(group):
        data, model, saver = open_run(group)
        states = {}
        for step in (1, 2):
            next(data)
            model["weights"] = random.Random(step).randbytes(100_000)
            saver.save(step)
            states[step] = step, data.state_dict(), dict(model)
        return states

    def load(group):
        data, model, saver = open_run(group)
        return saver.restore(), data.state_dict(), model

    states, hit = on_ranks(2, save), Counter()
    paths = [
        path
        for path in Path(folder).rglob("*")
        if path.is_file() and "0002" in str(path)[len(folder) :][:13]
    ]
    for _ in range(count):
        whole = (path := rng.choice(paths)).read_bytes()
        bad, at = bytearray(whole), rng.randrange(len(whole))
        bad[at] ^= 1 << rng.randrange(8)
        path.write_bytes(rng.choice([bad, whole[:at]]))
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert on_ranks(2, load) == [rank[1] for rank in states], (path, at)
        assert "Checkpoint 2 is damaged" in str(caught[0].message)
        path.write_bytes(whole)
        hit[path.name] += 1
    assert on_ranks(2, load) == [rank[2] for rank in states]
    print(f"{count} flips and cuts {dict(hit)}: both ranks fell back each time, with a warning")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("kills", 1000), ("damages", 10_000), ("seed", 0)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        kills(one, given.kills, random.Random(given.seed))
        damages(other, given.damages, random.Random(given.seed))


if __name__ == "__main__":
    sys.exit(main())
