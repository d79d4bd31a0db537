"""Whole jobs on a GPU, which are killed and must end with the weights of an unbroken run."""

import signal

import pytest

from ..integrations.jobs import EXAMPLES, run, script, steps, weights

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

JOB = """
    import os, time
    import numpy as np, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from iterstate.integrations.torch import Group, Sharded

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    backend, wrapper, folder = sys.argv[1:]
    torch.cuda.set_device(0)
    dist.init_process_group(backend)
    group = Group()

    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 256), torch.nn.Dropout(), torch.nn.Linear(256, 1)
    model = torch.nn.Sequential(*layers).cuda()
    is_sharded = wrapper == "fsdp"
    wrapped = fully_shard(model) if is_sharded else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    scaler = torch.amp.GradScaler(growth_interval=3)

    def draw(number, rng):
        return rng.normal(size=256).astype(np.float32)

    # The workers start after CUDA has.
    rows = its.range(160).shuffle().shard(group.rank, group.world_size).random_map(draw, workers=2)
    train = its.Loader(rows.batch(8 // group.world_size).to_device("cuda").prefetch(2))
    items = {"model": model, "optimizer": optimizer}
    if is_sharded:
        items = {"model": Sharded(model, optimizer)}
    replicated = [] if is_sharded else list(items)
    items |= {"train": train, "scaler": scaler}
    with its.Saver(folder, items, group=group, replicated=replicated) as saver:
        for step, x in saver.loop(train, epochs=2, every_steps=5):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = wrapped(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if group.rank == 0:
                print("step", step)
    final = {k: (v.full_tensor() if is_sharded else v).cpu() for k, v in model.state_dict().items()}
    if group.rank == 0:
        torch.save(final, f"{folder}/final.pt")
    dist.destroy_process_group()
    time.sleep(0.1)
"""


def assert_resumes(folder, program, *args, ranks=0, stop_with=signal.SIGKILL):
    whole, _ = run(program, *args, folder / "whole", ranks=ranks)
    run(program, *args, folder / "broken", ranks=ranks, stop_at=18, signal=stop_with)
    resumed, _ = run(program, *args, folder / "broken", ranks=ranks)
    assert 5 < steps(resumed)[0] <= 20 and steps(resumed)[-1] == steps(whole)[-1]
    assert weights(folder / "broken") == weights(folder / "whole")


@pytest.mark.parametrize(
    ("backend", "wrapper", "ranks", "stop_with"),
    [
        ("nccl", "fsdp", 1, signal.SIGKILL),
        ("nccl", "ddp", 1, signal.SIGTERM),
        ("gloo", "ddp", 2, signal.SIGKILL),  # NCCL does not let two ranks share a GPU.
    ],
)
def test_mixed_precision_training_with_dropout(tmp_path, backend, wrapper, ranks, stop_with):
    program = script(tmp_path, JOB)
    assert_resumes(tmp_path, program, backend, wrapper, ranks=ranks, stop_with=stop_with)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("".join(f"line {i} " * 8 + "\n" for i in range(900)))
    return path


def test_the_jax_example(tmp_path, text, monkeypatch):
    pytest.importorskip("optax")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert_resumes(tmp_path, EXAMPLES / "jax_optax.py", text)


def test_the_lightning_example(tmp_path, text):
    pytest.importorskip("lightning")
    code = (EXAMPLES / "lightning_fit.py").read_text()
    options = "accelerator='cuda', devices=1, deterministic='warn', max_epochs"
    code = code.replace("max_epochs", options).replace("model.state", "model.cpu().state")
    assert_resumes(tmp_path, script(tmp_path, code), text)
