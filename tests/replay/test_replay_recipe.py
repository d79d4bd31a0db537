"""The manual's script that goes back and skips a batch is killed at each point, and run again."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import iterstate as its

from ..support import ROOT
from ..test_docs import blocks

SETUP, FIRST_RUN, _, REPAIR = blocks("guides/loss-spike.md")
CHANGES = {"os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir"}


def train(model, batch):
    sys.audit("train")
    model["texts"] = [*model.get("texts", ()), *map(str, batch["text"])]


def repair(names, dies_at=None):
    """Run the script in a child, and return its exit code. Each step and file change is a point."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    points = itertools.count()

    def kill_if_due(event, _):
        if (event in CHANGES or event == "train") and next(points) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(kill_if_due)
        exec(REPAIR, names)
        os._exit(0)
    finally:
        os._exit(1)


def kill_at_each_point():
    """Print what the model has seen, and what a replay gives, after each kill and rerun."""
    names = {}
    exec(SETUP, names)
    exec(FIRST_RUN.replace("assert", "# assert"), names | {"train": train})
    names["train"] = train
    os.rename("run", "spiked")
    for point in itertools.count():
        shutil.copytree("spiked", "run")
        if not (code := repair(names, point)):
            return
        assert code == -signal.SIGKILL and repair(names) == 0
        saver = its.Saver("run", {"data": iter(names["pipeline"]())})
        replayed = [str(x) for step in range(21, 31) for x in saver.replay(step, "data")["text"]]
        print(json.dumps([its.load("run")["model"]["texts"], replayed]), flush=True)
        shutil.rmtree("run")


@pytest.mark.slow
@pytest.mark.soak
def test_the_skip_is_neither_made_twice_nor_forgotten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # It forks, which is safe only in a process that has no other threads.
    code = f"import {__name__} as test; test.kill_at_each_point()"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    exec(SETUP, names := {})
    batches = [list(batch["text"]) for batch in names["pipeline"]()][:41]
    expected = [text for batch in batches if "#" * 999 not in batch for text in batch]
    assert len(lines) > 40 and len(expected) == 160
    for point, line in enumerate(lines):
        assert json.loads(line) == [expected, expected[80:120]], point
