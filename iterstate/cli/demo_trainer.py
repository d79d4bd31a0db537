"""The demo's training job: a byte-level language model in NumPy.

After each step it prints a line and waits for an answer, so that the demo can kill it at a chosen
step. Apart from that it is an ordinary job, which knows nothing of being killed.
"""

import hashlib
import sys
from typing import Any

import numpy as np

import iterstate as its

STEPS, ROWS, SAVE_EVERY = 400, 8, 20
_LENGTH, _CONTEXT, _WIDTH, _RATE = 64, 3, 48, 1.5


def batches(files: list[str]) -> its.Pipeline[Any]:
    return (
        its.files(files)
        .shuffle()
        .interleave(lambda path: its.read_lines(path, encoding="latin-1"), cycle=8)
        .shuffle(buffer=2000)
        .map(lambda line: line.encode("latin-1", "replace") + b"\n")
        .pack(_LENGTH)
        .batch(ROWS)
        .prefetch(2)
    )


def train_step(model: dict[str, Any], tokens: Any) -> float:
    """Predict each byte from the few before it, and take one step down the gradient."""
    contexts = [tokens[:, k : k - _CONTEXT].ravel() for k in range(_CONTEXT)]
    targets = tokens[:, _CONTEXT:].ravel()
    hidden = np.tanh(sum(model["embed"][k, context] for k, context in enumerate(contexts)))
    logits = hidden @ model["out"]
    probs = np.exp(logits - logits.max(axis=1, keepdims=True))
    probs /= probs.sum(axis=1, keepdims=True)
    correct = np.arange(len(targets)), targets
    loss = -np.log(probs[correct]).mean()
    probs[correct] -= 1
    probs *= _RATE / len(targets)
    hidden_grad = (probs @ model["out"].T) * (1 - hidden**2)
    model["out"] -= hidden.T @ probs
    for k, context in enumerate(contexts):
        model["embed"][k] -= (np.arange(256)[:, None] == context).astype(np.float32) @ hidden_grad
    return float(loss)


def run() -> None:
    folder, *files = sys.argv[1:]
    rng = np.random.default_rng(0)
    shapes = {"embed": (_CONTEXT, 256, _WIDTH), "out": (_WIDTH, 256)}
    model = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    loader = its.Loader(batches(files))
    saver = its.Saver(folder, {"data": loader, "model": model})
    for step, batch in saver.loop(loader, every_steps=SAVE_EVERY, until=STEPS):
        loss = train_step(model, batch["tokens"])
        weights = _digest(*model.values()) if step == STEPS else "-"
        print(step, len(batch["tokens"]), _digest(batch["tokens"]), loss, weights, flush=True)
        if not sys.stdin.readline():
            return


def _digest(*arrays: Any) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
