"""Fine-tuning a language model on batches of up to 4,096 tokens, with the prompts masked.

python finetune_by_tokens.py JSONL_FILE FOLDER

Each line of the file has a "question" and an "answer", as in GSM8K. Run it again to resume.
"""

import sys

import torch

import iterstate as its

TOKENS, EPOCHS, END = 4096, 2, 256
path, folder = sys.argv[1:]


def tokenize(example):
    """Bytes stand in for a tokenizer's tokens. The model is to learn the answer alone."""
    prompt, answer = [*example["question"].encode(), 10], [*example["answer"].encode(), END]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


examples = its.read_jsonl(path, indexed=True).shuffle().map(tokenize)
# The labels are padded with -100, which the loss ignores.
batches = examples.dynamic_batch(lambda example: len(example["input_ids"]), TOKENS, pad=0)
train = its.Loader(batches.to_device("cpu"))
# Each epoch has its own number of batches, so count them. Training gets the same ones.
steps = sum(1 for epoch in range(EPOCHS) for _ in batches.iterate(epoch))

torch.manual_seed(0)
model = torch.nn.Sequential(  # It stands in for your pretrained model, and sees one token back.
    torch.nn.Embedding(END + 1, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, END + 1)
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)

items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": its.GlobalRNG()}
saver = its.Saver(folder, {"train": train, **items})
for step, batch in saver.loop(train, epochs=EPOCHS, every_steps=5):
    optimizer.zero_grad()
    logits, labels = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    scheduler.step()
    print("step", step, "loss", loss.item(), "lr", *scheduler.get_last_lr())

torch.save(model.state_dict(), f"{folder}/final.pt")
