"""Replaying and tracing a job of two real processes that was killed three times."""

import json
import multiprocessing
import os
import signal

import numpy as np
import pytest

import iterstate as its

from ..support import plain

KINDS, LINES = ("web", "code"), 300


def tokens(row):
    """Each token names the record that it is from."""
    return np.full(2 + row["id"] % 5, row["id"])


def pipeline(folder, rank, world_size):
    def lane(i):
        sources = {kind: its.read_jsonl(f"{folder}/{kind}-{i}.jsonl") for kind in KINDS}
        mixed = its.mix(sources, weights={"web": 3, "code": 1}).shuffle(buffer=25)
        return mixed.filter(lambda row: row["id"] % 4).map(tokens).pack(16)

    return its.lanes(lane, 4, rank=rank, world_size=world_size).batch(2).prefetch(2)


class PipeGroup:
    world_size = 2

    def __init__(self, rank, pipe):
        self.rank, self.pipe = rank, pipe

    def all_gather(self, value):
        self.pipe.send(value)
        other = self.pipe.recv()
        return [other, value] if self.rank else [value, other]


def train(folder, rank, pipe, dies_at):
    data, group = iter(pipeline(folder, rank, 2)), PipeGroup(rank, pipe)
    saver = its.Saver(f"{folder}/run", {"data": data}, keep=4, group=group)
    for step, batch in saver.loop(data, every_steps=6):
        np.savez(f"{folder}/{step}-{rank}.npz", **batch)
        if step == dies_at:
            group.all_gather(None)
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.soak
@pytest.mark.slow
def test_every_step_of_a_killed_run_is_replayed_and_traced(tmp_path):
    places = {}
    for name in (f"{kind}-{lane}.jsonl" for kind in KINDS for lane in range(4)):
        ids = range(len(places) + 1, len(places) + 1 + LINES)
        (tmp_path / name).write_text("".join(json.dumps({"id": i}) + "\n" for i in ids))
        places |= {i: {"file": str(tmp_path / name), "record": n} for n, i in enumerate(ids)}
    spawn = multiprocessing.get_context("spawn")
    for dies_at in 13, 25, 34:
        pipes = enumerate(spawn.Pipe())
        ranks = [spawn.Process(target=train, args=(tmp_path, *p, dies_at)) for p in pipes]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        assert [process.exitcode for process in ranks] == [-signal.SIGKILL] * 2
    saver = its.Saver(tmp_path / "run", {"data": iter(pipeline(tmp_path, 0, 1))})
    assert saver.steps()[0] > 1
    for step, rank in [(step, step % 2) for step in range(34)]:
        batch = dict(np.load(tmp_path / f"{step + 1}-{rank}.npz"))
        assert plain(saver.replay(step + 1, "data", rank=rank)) == plain(batch)
        ids = dict.fromkeys(batch["tokens"].ravel().tolist())
        assert saver.origins(step + 1, "data", rank=rank) == [places[i] for i in ids if i]
