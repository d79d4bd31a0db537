"""Lightning, with a DataModule that resumes from a checkpoint at any step.

python lightning_fit.py TEXT_FILE FOLDER
"""

import sys
from pathlib import Path

import lightning
import torch

import iterstate as its
from iterstate.integrations.lightning import DataModule

text, folder = sys.argv[1:]


def rows(lines):
    return lines.map(lambda line: list(line.encode())).pack(64).map(lambda row: row["tokens"])


def train(rank, world_size):
    lines = its.read_lines(text).skip(50).take(400).shuffle(buffer=100)
    return rows(lines).shard(rank, world_size, drop_remainder=True).batch(8)


def val(rank, world_size):
    return rows(its.read_lines(text).take(50)).shard(rank, world_size, drop_remainder=True).batch(8)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Embedding(256, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 256)
        )

    def loss(self, tokens):
        return torch.nn.functional.cross_entropy(self.net(tokens[:, :-1]).mT, tokens[:, 1:])

    def training_step(self, tokens):
        print("step", self.global_step + 1)
        return self.loss(tokens)

    def validation_step(self, tokens):
        self.log("val", self.loss(tokens), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


lightning.seed_everything(0)
model = Model()
every_5 = lightning.pytorch.callbacks.ModelCheckpoint(
    folder, "last", every_n_train_steps=5, enable_version_counter=False
)
trainer = lightning.Trainer(
    max_epochs=3, callbacks=[every_5], logger=False, enable_progress_bar=False
)
last = Path(folder, "last.ckpt")
trainer.fit(model, DataModule(train, val), ckpt_path=last if last.exists() else None)
torch.save(model.state_dict(), f"{folder}/final.pt")
