"""Fine-tuning on packed rows, with masked prompts and a learning rate that ends with the data.

python finetune_packed.py JSONL_FILE FOLDER

Each line of the file has a "question" and an "answer", as in GSM8K. Run it again to resume.
"""

import sys
from pathlib import Path

import torch
import transformers

import iterstate as its
from iterstate.integrations.transformers import Trainer, causal_lm_inputs

LENGTH, BATCH, EPOCHS, END = 512, 2, 2, 256
path, folder = sys.argv[1:]


def tokenize(example):
    """Bytes stand in for a tokenizer's tokens. The model is to learn the answer alone."""
    prompt, answer = [*example["question"].encode(), 10], [*example["answer"].encode(), END]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def packed_batches(rank, world_size):
    examples = its.read_jsonl(path).shuffle(buffer=1000).map(tokenize)
    rows = examples.pack(LENGTH, split=False, lookahead=1000, too_long="truncate").repeat(EPOCHS)
    # Every rank gets as many rows, or one would wait for the others at the end.
    return rows.shard(rank, world_size, drop_remainder=True).batch(BATCH)


def train_pipeline(rank, world_size):
    return packed_batches(rank, world_size).map(causal_lm_inputs)


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, lr_scheduler, **kwargs):
        print("step", state.global_step, "of", state.max_steps, *lr_scheduler.get_last_lr()[:1])


args = transformers.TrainingArguments(
    folder, learning_rate=1e-3, warmup_steps=2, save_steps=5, use_cpu=True, disable_tqdm=True
)
# The number of rows depends on how the examples fall, so count them. Training gets the same ones.
args.max_steps = sum(1 for _ in packed_batches(args.process_index, args.world_size))

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=END + 1,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
)
model = transformers.LlamaForCausalLM(config)
trainer = Trainer(model, args, train_pipeline=train_pipeline, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), f"{folder}/final.pt")
