"""An image classifier in Lightning, with its own DataModule. It does not use iterstate.

python lightning_images.py FOLDER IMAGES    (IMAGES/{train,val}/CLASS/*.png)
"""

import random
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader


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


class Images(lightning.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def setup(self, stage):
        self.train_set = ImageFolder(f"{self.root}/train", True)
        self.val_set = ImageFolder(f"{self.root}/val", False)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=4)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(144, 2)
        )

    def training_step(self, batch):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels), labels)

    def validation_step(self, batch):
        pixels, labels = batch
        self.log("accuracy", (self.net(pixels).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


folder, images = sys.argv[1:]
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    accumulate_grad_batches=2,
    default_root_dir=folder,
    callbacks=[ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)],
)
trainer.fit(Classifier(), Images(images), ckpt_path="last")
