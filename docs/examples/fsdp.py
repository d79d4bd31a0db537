"""FSDP2 on any number of ranks that divides 12. Stop it, and go on with another number.

torchrun --nproc-per-node 2 fsdp.py FOLDER
"""

import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import iterstate as its
from iterstate.integrations.torch import Group, Sharded

GLOBAL_BATCH, IGNORED = 12, -100
dist.init_process_group("gloo")
group = Group()
rank, world_size = group.rank, group.world_size

x = np.random.default_rng(0).normal(size=(277, 8)).astype(np.float32)
rows = list(zip(x, x[:, :3].argmax(1), strict=True))
train = its.from_sequence(rows[:240]).shuffle().shard(rank, world_size)
loader = its.Loader(train.batch(GLOBAL_BATCH // world_size).to_device("cpu"))

# Every forward pass of FSDP is a collective, so all ranks need equally many validation batches.
# The 37 rows do not divide evenly, and so a short shard ends with a row that is not counted.
blank = np.zeros(8, np.float32), np.int64(IGNORED)
validation = its.from_sequence(rows[240:]).shard(rank, world_size, fill=blank)
validation = validation.batch(6).to_device("cpu")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
mesh = dist.init_device_mesh("cpu", (world_size,))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)


@torch.no_grad()
def validate(epoch):
    totals = torch.zeros(2)
    for inputs, labels in validation:
        totals[0] += torch.nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
        totals[1] += (labels != IGNORED).sum()
    dist.all_reduce(totals)
    if rank == 0:
        print(f"epoch {epoch}: {totals[1]:.0f} rows, loss {totals[0] / totals[1]:.6f}", flush=True)


saver = its.Saver(sys.argv[1], {"data": loader, "model": Sharded(model, optimizer)}, group=group)
for step, (inputs, labels) in saver.loop(loader, every_steps=5, epochs=2, on_epoch_end=validate):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    if rank == 0:
        print("step", step, flush=True)

dist.destroy_process_group()
time.sleep(0.1)  # torch can abort at exit if Gloo's threads are still freeing their last tensors.
