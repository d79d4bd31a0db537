"""An image classifier in plain torch, with DDP. It does not use iterstate.

torchrun --nproc-per-node 2 torch_ddp.py FOLDER IMAGES    (IMAGES/{train,val}/CLASS/*.png)
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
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
dist.init_process_group("gloo")
random.seed(dist.get_rank())
torch.manual_seed(dist.get_rank())

train_set, val_set = ImageFolder(f"{images}/train", True), ImageFolder(f"{images}/val", False)
sampler = torch.utils.data.DistributedSampler(train_set)
loader = DataLoader(train_set, batch_size=4, sampler=sampler, num_workers=1)
val_sampler = torch.utils.data.DistributedSampler(val_set, shuffle=False)
val_loader = DataLoader(val_set, batch_size=4, sampler=val_sampler)

model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(144, 2)
)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    model.train()
    for index, (pixels, labels) in enumerate(loader):
        (nn.functional.cross_entropy(model(pixels), labels) / ACCUMULATE).backward()
        if (index + 1) % ACCUMULATE == 0 or index + 1 == len(loader):
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        correct = sum((model(pixels).argmax(1) == labels).sum() for pixels, labels in val_loader)
    dist.all_reduce(correct)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {correct / len(val_set):.2f}")

dist.destroy_process_group()
