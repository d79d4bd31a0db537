"""A plain torch loop, with dropout, a scheduler, and validation after each epoch.

python torch_loop.py TEXT_FILE FOLDER
"""

import sys

import torch
from tqdm import tqdm

import iterstate as its

text, folder = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Embedding(256, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 256)
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)


def batches(lines):
    return lines.map(lambda line: list(line.encode())).pack(64).batch(8).to_device("cpu")


def loss_of(batch):
    tokens = batch["tokens"]
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


def validate(epoch):
    model.eval()
    with torch.no_grad():
        scheduler.step(sum(loss_of(batch) for batch in batches(its.read_lines(text).take(50))))
    model.train()


train = its.Loader(batches(its.read_lines(text).skip(50).take(400).shuffle(buffer=100)).prefetch(2))
items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": its.GlobalRNG()}
saver = its.Saver(folder, {"train": train, **items})
steps = saver.loop(train, epochs=3, every_steps=5, on_epoch_end=validate)
for step, batch in tqdm(steps, initial=saver.step, disable=None):
    optimizer.zero_grad()
    loss_of(batch).backward()
    optimizer.step()
    print("step", step)

torch.save(model.state_dict(), f"{folder}/final.pt")
