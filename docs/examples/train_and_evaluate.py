"""A trainer and an evaluator, as two processes over the same files in CIFAR-10's binary format.

python train_and_evaluate.py train 'cifar/*.bin' checkpoints &
python train_and_evaluate.py evaluate 'cifar/*.bin' checkpoints
"""

import sys

import numpy as np

import iterstate as its

STEPS = 200
role, pattern, folder = sys.argv[1:]


def decode(record):
    return {"label": record[0], "image": np.frombuffer(record, np.uint8, offset=1) / 255 - 0.5}


training, held_out = its.read_records(pattern, 3073).split([0.9, 0.1])
model = {"weights": np.zeros((3072, 10))}

if role == "train":
    batches = iter(training.shuffle().repeat().map(decode).batch(128).prefetch(2))
    saver = its.Saver(folder, {"data": batches, "model": model}, keep=1)
    for step, batch in saver.loop(batches, every_steps=5, until=STEPS):
        errors = batch["image"] @ model["weights"] - np.eye(10)[batch["label"]]
        model["weights"] -= 1e-5 * batch["image"].T @ errors
        print("step", step, flush=True)
else:
    test = held_out.map(decode).batch(128)
    for step in its.Saver(folder, {"model": model}).follow(only=["model"], timeout=600):
        right = [(b["image"] @ model["weights"]).argmax(1) == b["label"] for b in test]
        print("step", step, "accuracy", np.concatenate(right).mean(), flush=True)
        if step == STEPS:
            break
