"""The transformers Trainer, with gradient accumulation, on one rank or under torchrun.

python transformers_trainer.py TEXT_FILE FOLDER
"""

import sys
import time
from pathlib import Path

import torch
import transformers

import iterstate as its
from iterstate.integrations.transformers import Trainer

text, folder = sys.argv[1:]


def train_pipeline(rank, world_size):
    lines = its.read_lines(text).shuffle(buffer=50_000).repeat()
    rows = lines.map(lambda line: list(line.encode())).pack(32).shard(rank, world_size)
    return rows.map(lambda row: {"input_ids": row["tokens"], "labels": row["tokens"]}).batch(4)


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("step", state.global_step)


transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=16, n_layer=1, n_head=2)
model = transformers.GPT2LMHeadModel(config)
args = transformers.TrainingArguments(
    folder,
    max_steps=40,
    save_steps=5,
    gradient_accumulation_steps=2,
    use_cpu=True,
    disable_tqdm=True,
)
trainer = Trainer(model, args, train_pipeline=train_pipeline, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), f"{folder}/final.pt")
time.sleep(0.1)  # torch can abort at exit if Gloo's threads are still freeing their last tensors.
