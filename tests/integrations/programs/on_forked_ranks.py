"""Runs scripts on some ranks, watches their steps, and kills them. The scripts know nothing of it.

python on_forked_ranks.py RANKS MODULES RUNS

The comma-separated MODULES are imported once, and the ranks are forked from this process. RUNS is a
JSON list of [report, kill_at, script, *arguments]. Each rank writes the file REPORT-RANK.json.
"""

import contextlib
import hashlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


def rank_main(rank, size, port, report, kill_at, *argv):
    os.setsid()  # The kill then reaches the loader's workers too.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", WORLD_SIZE=size)
    os.environ.update(LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_RUN_ID="test")
    multiprocessing.current_process().name = "MainProcess"
    steps, inputs = [], []

    def before_forward(module, arguments):
        takes_data = isinstance(module, torch.nn.Conv2d | torch.nn.Embedding)
        if takes_data and module.training:
            inputs.append(arguments[0])

    def after_step(optimizer, *_):
        if type(optimizer) is not torch.optim.AdamW:  # It counts steps. Trainers wrap it.
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        number = int(optimizer.state[weights[0]]["step"])
        steps.append({"step": number, "data": digest(inputs), "weights": digest(weights)})
        inputs.clear()
        Path(f"{report}-{rank}.json").write_text(json.dumps(steps))
        if number == kill_at:
            os.killpg(0, signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    register_optimizer_step_post_hook(after_step)
    sys.argv = list(argv)
    runpy.run_path(argv[0], run_name="__main__")


def run(size, report, kill_at, *argv):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    shared = size, port, report, kill_at, *argv
    ranks = [fork.Process(target=rank_main, args=(rank, *shared)) for rank in range(int(size))]
    try:
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            multiprocessing.connection.wait(running, 1)
            codes = [rank.exitcode for rank in ranks]
            assert set(codes) <= {None, -signal.SIGKILL if kill_at else 0}, (report, codes)
    finally:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[3]))  # Scripts may import from the tests.
    for module in sys.argv[2].split(","):
        importlib.import_module(module)
    for arguments in json.loads(sys.argv[3]):
        run(sys.argv[1], *arguments)
