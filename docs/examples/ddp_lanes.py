"""DDP on any number of ranks that divides 24. The global batches never depend on that number.

torchrun --nproc-per-node 4 ddp_lanes.py 'text/*.txt' FOLDER

The pattern must match at least 24 files, one for each lane.
"""

import hashlib
import sys
import time

import torch
import torch.distributed as dist

import iterstate as its
from iterstate.integrations.torch import Group

LANES, GLOBAL_BATCH = 24, 24
pattern, folder = sys.argv[1:]
dist.init_process_group("gloo")
group = Group()


def lane(i):
    paths = its.files(pattern).shard(i, LANES).shuffle()
    lines = paths.interleave(its.read_lines, cycle=2).repeat().shuffle(buffer=1000)
    return lines.map(lambda line: list(line.encode())).pack(32).map(lambda row: row["tokens"])


rows = its.lanes(lane, LANES, rank=group.rank, world_size=group.world_size)
batches = iter(rows.batch(GLOBAL_BATCH // group.world_size).to_device("cpu").prefetch(2))

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256))
# DDP regroups its gradients after its first step, which changes the order of their sums, unless it
# looks for unused parameters. With that, a resumed run has the same weights bit for bit.
ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

items = {"data": batches, "model": model, "optimizer": optimizer}
saver = its.Saver(folder, items, group=group, replicated=["model", "optimizer"])
for step, tokens in saver.loop(batches, every_steps=5, until=40):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(ddp(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
    optimizer.step()
    whole = torch.stack(group.all_gather(tokens), 1)  # Only to show it: the ranks' rows, in turn.
    if group.rank == 0:
        print("step", step, hashlib.sha256(whole.numpy()).hexdigest()[:12], flush=True)

if group.rank == 0:
    torch.save(model.state_dict(), f"{folder}/final.pt")
dist.destroy_process_group()
time.sleep(0.1)  # torch can abort at exit if Gloo's threads are still freeing their last tensors.
