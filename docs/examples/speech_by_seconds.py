"""Speech recognition with DDP, on batches of up to 20 seconds of audio.

torchrun --nproc-per-node 2 speech_by_seconds.py MANIFEST FOLDER

Each line of the manifest is like {"path": "a.flac", "seconds": 3.2, "text": "hello"}, and names a
mono 16 kHz file beside it. Run it again to resume, on 1, 2 or 4 ranks.
"""

import logging
import sys
import time
from pathlib import Path

import soundfile
import torch
import torch.distributed as dist

import iterstate as its
from iterstate.integrations.torch import Group

SECONDS, BATCHES_PER_STEP, EPOCHS, HOP = 20.0, 4, 2, 320
manifest, folder = sys.argv[1:]
dist.init_process_group("gloo")
group = Group()


def read(clip):
    try:
        audio, _ = soundfile.read(Path(manifest).parent / clip["path"], dtype="float32")
        return torch.from_numpy(audio), torch.tensor(list(clip["text"].encode()))
    except soundfile.SoundFileError as error:
        # Silence stands in for a bad file, so that this rank keeps its batch.
        logging.warning("Cannot read %s: %s", clip["path"], error)
        return torch.zeros(HOP), torch.zeros(0, dtype=torch.long)


def load(clips):
    audio, texts = zip(*map(read, clips), strict=True)
    return {
        "audio": torch.nn.utils.rnn.pad_sequence(audio, batch_first=True),
        "frames": [len(samples) // HOP for samples in audio],
        "text": torch.cat(texts),
        "letters": [len(text) for text in texts],
    }


# Every rank plans the same batches from the manifest, and loads only its own.
clips = its.read_jsonl(manifest, indexed=True).shuffle()
planned = clips.dynamic_batch(
    lambda clip: clip["seconds"], SECONDS, multiple_of=BATCHES_PER_STEP, collate=list
)
train = its.Loader(planned.shard(group.rank, group.world_size).map(load, workers=4))
# The ranks share the batches of a step, so the count of steps holds for any number of ranks.
steps = sum(1 for epoch in range(EPOCHS) for _ in planned.iterate(epoch)) // BATCHES_PER_STEP
accumulate = BATCHES_PER_STEP // group.world_size

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Conv1d(1, 32, HOP, stride=HOP), torch.nn.GELU(), torch.nn.Conv1d(32, 256, 1)
)
# Looking for unused parameters keeps DDP's sums in one order, so that a resume is bit for bit.
ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)


def loss_of(batch):
    scores = ddp(batch["audio"][:, None]).permute(2, 0, 1).log_softmax(-1)
    return torch.nn.functional.ctc_loss(
        scores, batch["text"], batch["frames"], batch["letters"], zero_infinity=True
    )


items = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
saver = its.Saver(folder, {"train": train, **items}, group=group, replicated=list(items))
for step, batches in saver.loop(train, epochs=EPOCHS, accumulate=accumulate, every_steps=5):
    optimizer.zero_grad()
    for batch in batches:
        loss = loss_of(batch)
        (loss / accumulate).backward()
    optimizer.step()
    scheduler.step()
    if group.rank == 0:
        print("step", step, "loss", loss.item(), "lr", *scheduler.get_last_lr(), flush=True)

if group.rank == 0:
    torch.save(model.state_dict(), f"{folder}/final.pt")
dist.destroy_process_group()
time.sleep(0.1)  # torch can abort at exit if Gloo's threads are still freeing their last tensors.
