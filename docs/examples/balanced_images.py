"""An image classifier with a held-out part, balanced classes and mixup. It skips corrupt files.

python balanced_images.py IMAGES FOLDER

IMAGES has a folder of pictures for each class. Run it again to resume.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import iterstate as its

BATCH, EPOCHS = 32, 3
images, folder = sys.argv[1:]
paths = its.files(f"{images}/*/*")
classes = sorted({Path(path).parent.name for path in paths})


def label_of(path):
    return classes.index(Path(path).parent.name)


def load(path):
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB").resize((32, 32)), "float32") / 255
    return pixels.transpose(2, 0, 1), label_of(path)


def mixup(batch, rng):
    pixels, labels = batch
    targets = np.eye(len(classes), dtype="float32")[labels]
    weight, others = rng.beta(0.2, 0.2), rng.permutation(len(labels))
    return tuple(weight * x + (1 - weight) * x[others] for x in (pixels, targets))


def batches(paths):
    return paths.map(load, workers=4, on_error="skip").batch(BATCH)


parts = paths.split([0.9, 0.1], key=lambda path: Path(path).name)  # It holds as files come and go.
training, validation = (its.files(list(part)) for part in parts)
labels = [label_of(path) for path in training]
balanced = training.sample(len(training), weights=1 / np.bincount(labels)[labels])
# With `repeat` and `take`, an epoch has a known length, however many files are skipped.
mixed = batches(balanced.repeat()).random_map(mixup).take(len(training) // BATCH)
train = its.Loader(mixed.to_device("cpu"))

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 4, stride=4),
    torch.nn.ReLU(),
    torch.nn.Flatten(),
    torch.nn.Linear(16 * 8 * 8, len(classes)),
)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=EPOCHS * len(train))


@torch.no_grad()
def validate(epoch):
    model.eval()
    hits = [model(x).argmax(1) == y for x, y in batches(validation).to_device("cpu")]
    print("epoch", epoch, "accuracy", torch.cat(hits).float().mean().item())
    model.train()


items = {"train": train, "model": model, "optimizer": optimizer, "scheduler": scheduler}
saver = its.Saver(folder, items)
for step, (x, y) in saver.loop(train, epochs=EPOCHS, every_steps=5, on_epoch_end=validate):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    scheduler.step()
    print("step", step, "loss", loss.item(), "lr", *scheduler.get_last_lr())

torch.save(model.state_dict(), f"{folder}/final.pt")
