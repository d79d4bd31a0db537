"""An image classifier with accelerate. It does not use iterstate.

torchrun --nproc-per-node 2 accelerate_images.py FOLDER IMAGES    (IMAGES/{train,val}/CLASS/*.png)
"""

import math
import random
import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

EPOCHS, ACCUMULATE = 3, 2


class ImageFolder(torch.utils.data.Dataset):
    def __init__(self, root, augment):
        self.paths, self.augment = sorted(Path(root).glob("*/*.png")), augment
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((8, 8))
        if self.augment:
            image = image.rotate(random.uniform(-20, 20))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        if self.augment and torch.rand(()) < 0.5:
            pixels = pixels.flip(2)
        return pixels, self.classes.index(self.paths[index].parent.name)


folder, images = sys.argv[1:]
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATE)
set_seed(0)

loader = DataLoader(ImageFolder(f"{images}/train", True), batch_size=4, shuffle=True)
val_loader = DataLoader(ImageFolder(f"{images}/val", False), batch_size=4)
model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(144, 2)
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
model, optimizer, loader, val_loader = accelerator.prepare(model, optimizer, loader, val_loader)

step = max((int(path.name[5:]) for path in Path(folder).glob("step_*")), default=0)
if step:
    accelerator.load_state(f"{folder}/step_{step}")
first_epoch, done = divmod(step, math.ceil(len(loader) / ACCUMULATE))

for epoch in range(first_epoch, EPOCHS):
    model.train()
    skipped = done * ACCUMULATE if epoch == first_epoch else 0
    batches = accelerator.skip_first_batches(loader, skipped) if skipped else loader
    for pixels, labels in batches:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(pixels), labels))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            if step % 2 == 0:
                accelerator.save_state(f"{folder}/step_{step}")

    model.eval()
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in val_loader]
    accelerator.print(f"epoch {epoch}: accuracy {torch.cat(hits).float().mean():.2f}")

accelerator.end_training()
