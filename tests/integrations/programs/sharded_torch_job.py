"""Jobs for torch/test_sharded.py. Ranks are forked, so that torch is imported only once.

python -m tests.integrations.programs.sharded_torch_job SCENARIO FOLDER
"""

import multiprocessing
import os
import signal
import sys
import threading
import uuid
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import iterstate as its
from iterstate.integrations.torch import Group, Sharded

from ...support import wait_for


def launch(job, world_size, *args, exit_code=0, backend="gloo", **options):
    rendezvous = f"file://{ROOT}/{uuid.uuid4().hex}"

    def main(rank):
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=world_size, **options)
        job(*args)
        dist.barrier()

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=[rank], daemon=True) for rank in range(world_size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        assert rank.exitcode == exit_code, (job.__name__, rank.exitcode)


class Run:
    """A model with uneven shards, a shard that is empty, and a parameter that gets no gradient."""

    def __init__(self, seed, layout="fsdp"):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(5, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1)
        self.model = model = torch.nn.Sequential(*layers)
        model.unused = torch.nn.Parameter(torch.randn(7))
        model.register_buffer("scale", torch.randn(2))
        size = dist.get_world_size()
        if layout == "tensor":
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
        elif layout == "hybrid":
            names = "replicate", "shard"
            fully_shard(model, mesh=init_device_mesh("cpu", (2, size // 2), mesh_dim_names=names))
        elif layout == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))
        items = {"model": Sharded(model, self.optimizer)}
        self.saver = its.Saver(ROOT / "run", items, group=Group(), keep=2)

    def train(self):
        self.optimizer.zero_grad()
        self.model(torch.arange(10.0).reshape(2, 5) / 10).square().sum().backward()
        self.optimizer.step()

    def whole(self):
        """The whole state as plain lists, which torch gathers without any checkpoint."""

        def gathered(tensors):
            items = tensors.items()
            return {
                k: (t.full_tensor() if isinstance(t, DTensor) else t).tolist() for k, t in items
            }

        state = self.optimizer.state_dict()
        moments = {index: gathered(values) for index, values in state["state"].items()}
        return [gathered(self.model.state_dict()), moments, state["param_groups"]]

    def remember(self, step):
        torch.save(self.whole(), ROOT / f"{step}-{dist.get_rank()}.pt")

    def assert_at(self, step):
        assert self.whole() == torch.load(ROOT / f"{step}-0.pt")


def around_writing(before=lambda: None, after=lambda: None):
    real = dcp.FileSystemWriter.write_data

    def write_data(*args):
        before()
        result = real(*args)
        after()
        return result

    dcp.FileSystemWriter.write_data = write_data


def save_while_training_and_die():
    run, trained = Run(0), threading.Event()
    around_writing(before=lambda: wait_for(trained.is_set))
    for step in (1, 2):
        run.train()
        run.remember(step)
        run.model(torch.ones(1, 5))  # Validation leaves FSDP's parameters unsharded.
        trained.clear()
        run.saver.save(step, wait=False)
        run.train()
        assert step not in run.saver.steps()
        trained.set()
        run.saver.wait()
        if step == 1:
            run.remember("next")
    written = threading.Event()
    around_writing(after=lambda: (written.set(), threading.Event().wait(60)))
    run.saver.save(3, wait=False)
    wait_for(written.is_set)
    (ROOT / f"written-{dist.get_rank()}").touch()
    wait_for(lambda: len(list(ROOT.glob("written-*"))) == 2)
    os.kill(os.getpid(), signal.SIGKILL)


def resume(step, *layout):
    run = Run(1, *layout)
    assert run.saver.restore() == step
    run.assert_at(step)
    run.train()
    return run


def go_on_exactly():
    run = Run(1)
    run.saver.restore(1)
    run.train()
    run.assert_at("next")


def resume_and_save(step, *layout):
    run = resume(step, *layout)
    run.remember(step + 1)
    run.saver.save(step + 1, wait=False)
    run.saver.wait()


def fall_back_past_each_damaged_file():
    run = Run(1)
    for path in sorted(ROOT.glob("run/000000000003-*/external-0/*")):
        good = path.read_bytes()
        for damage in (path.unlink, lambda: path.write_bytes(bytes(len(good)))):  # noqa: B023
            dist.barrier()
            if dist.get_rank() == 0:
                damage()
            dist.barrier()
            with pytest.warns(UserWarning, match=f"3 is damaged.*{path.name}"):
                assert run.saver.restore() == 2
            run.assert_at(2)
        if dist.get_rank() == 0:
            path.write_bytes(good)
        dist.barrier()


def refuse_and_survive_failures():
    run = resume(3)
    with pytest.raises(its.UnstorableError, match=r"torch\.Sharded\(model"):
        its.Saver(ROOT / "other", {"model": run.model}, group=Group()).save(1)
    with pytest.raises(ValueError, match="spread over 2 ranks.*group="):
        its.Saver(ROOT / "other", {"model": Sharded(run.model)}).save(1)
    stage = torch.nn.ModuleDict({f"layer{dist.get_rank()}": torch.nn.Linear(1, 1)})
    with pytest.raises(its.MismatchError, match="pipeline parallelism"):
        its.Saver(ROOT / "other", {"model": Sharded(stage)}, group=Group()).save(1)

    def fill_the_disk():
        if dist.get_rank() == 1:
            raise OSError(28, "No space left on device")

    around_writing(after=fill_the_disk)
    run.saver.save(4, wait=False)
    with pytest.raises(OSError, match="No space left"):
        run.saver.wait()
    assert run.saver.steps() == [2, 3]


def kill_and_resize():
    launch(save_while_training_and_die, 2, exit_code=-signal.SIGKILL)
    (leftover,) = ROOT.glob("run/000000000003-*")
    assert len(list(leftover.glob("external-0/*.distcp"))) == 2
    launch(go_on_exactly, 2)
    launch(resume_and_save, 3, 2)
    assert not leftover.exists() and len(list(ROOT.glob("run/*/external-0"))) == 2
    launch(resume, 1, 3, "plain")
    assert len(list(ROOT.glob("run/000000000003-*/external-0/*"))) == 4
    launch(fall_back_past_each_damaged_file, 2)
    launch(refuse_and_survive_failures, 2)


def save_and_exit(*layout):
    run = Run(0, *layout)
    run.train()
    run.remember(1)
    run.saver.save(1, wait=False)


def other_layouts():
    launch(save_and_exit, 2, "tensor")
    launch(resume_and_save, 4, 1, "hybrid")
    launch(resume, 3, 2, "tensor")


def unsharded_parts(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    torch.manual_seed(seed + 10 * dist.get_rank())
    model.expert = torch.nn.Parameter(torch.randn(3, dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1 * (seed + 1)))
    model(torch.randn(4, 2))
    model.expert.square().sum().backward()
    optimizer.step()
    return model, optimizer


def own_values_come_back():
    def saver_of(parts):
        return its.Saver(ROOT / "run", {"model": Sharded(*parts)}, group=Group())

    old, new = unsharded_parts(0), unsharded_parts(1)
    if dist.get_world_size() == 2:
        saver_of(old).save(1)
        saver_of(new).restore()
    else:
        with pytest.warns(UserWarning, match="expert.* differed between the ranks"):
            saver_of(new).restore()
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(new[0].state_dict(), old[0].state_dict(), **exact)
    torch.testing.assert_close(new[1].state_dict()["state"], old[1].state_dict()["state"], **exact)


def values_that_differ_by_rank():
    launch(own_values_come_back, 2)
    (index,) = ROOT.glob("run/*/external-0/.metadata")
    stored = dcp.FileSystemReader(index.parent).read_metadata().state_dict_metadata
    assert {name.split(".", 2)[2] for name in stored if name.startswith("ranks.1-of-2.")} == {
        *("model.expert", "model.1.running_mean", "model.1.running_var"),
        *("optimizer.state.expert.exp_avg", "optimizer.state.expert.exp_avg_sq"),
    }
    launch(own_values_come_back, 1)


def gather_with_timeout(timeout):
    group = Group()
    assert group.all_gather(group.rank) == [0, 1]
    assert group._group._get_backend(torch.device("cpu")).options._timeout == timeout


def timeouts():
    """Beside any other backend, as beside NCCL, a Group makes a gloo group of its own."""
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
    for timeout in timedelta(hours=2), timedelta(seconds=90):
        launch(gather_with_timeout, 2, timeout, backend="other", timeout=timeout)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    ROOT = Path(sys.argv[2])
    globals()[sys.argv[1]]()
