"""Pretraining from a mix of token files, on any number of ranks that divides 8.

torchrun --nproc-per-node 2 pretrain_tokens.py WEB_FILES CODE_FILES FOLDER

Each of the two sources is a Megatron prefix, a pattern or a folder. Kill the job at any moment and
start it again, on the same or another number of ranks: it goes on with the same global batches.
"""

import hashlib
import sys
import time
from collections import Counter

import torch
import torch.distributed as dist

import iterstate as its
from iterstate.integrations.torch import Group

LANES, GLOBAL_BATCH, CONTEXT, VOCABULARY = 8, 16, 32, 256
web, code, folder = sys.argv[1:]
dist.init_process_group("gloo")
group = Group()


def source(name, paths, i):
    # A window has one token more than the context, because the targets are the inputs shifted.
    windows = its.read_tokens(paths, length=CONTEXT + 1, stride=CONTEXT)
    ours = windows.shuffle(seed=0).shard(i, LANES).repeat()
    return ours.map(lambda tokens: {"source": name, "tokens": tokens.astype("int64")})


def lane(i):
    # All windows have one length, so these weights are shares of the tokens.
    sources = {"web": source("web", web, i), "code": source("code", code, i)}
    return its.mix(sources, weights={"web": 3, "code": 1})


rows = its.lanes(lane, LANES, rank=group.rank, world_size=group.world_size)
batches = iter(rows.batch(GLOBAL_BATCH // group.world_size).prefetch(2))

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 16), torch.nn.Linear(16, VOCABULARY))
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
trained_on = {"web": 0, "code": 0}  # The tokens of all ranks, by source.

shared = {"model": model, "optimizer": optimizer, "trained_on": trained_on}
saver = its.Saver(folder, {"data": batches, **shared}, group=group, replicated=list(shared))
for step, batch in saver.loop(batches, every_steps=5, until=40):
    tokens = torch.from_numpy(batch["tokens"])
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(ddp(tokens[:, :-1]).mT, tokens[:, 1:])
    loss.backward()
    optimizer.step()
    for counts in group.all_gather(dict(Counter(batch["source"]))):
        for name, windows in counts.items():
            trained_on[name] += windows * CONTEXT
    whole = torch.stack(group.all_gather(tokens), 1)  # Only to show it: the ranks' rows, in turn.
    if group.rank == 0:
        digest = hashlib.sha256(whole.numpy()).hexdigest()[:12]
        print("step", step, digest, *trained_on.values(), f"loss {loss:.3f}", flush=True)

dist.destroy_process_group()
time.sleep(0.1)  # torch can abort at exit if Gloo's threads are still freeing their last tensors.
