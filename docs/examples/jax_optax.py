"""JAX and optax. The immutable training state lives in a Ref.

python jax_optax.py TEXT_FILE FOLDER
"""

import sys

import jax
import numpy as np
import optax

import iterstate as its

text, folder = sys.argv[1:]
optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, 60))


def loss_of(params, tokens, key):
    hidden = params["embed"][tokens[:, :-1]]
    logits = (hidden * jax.random.bernoulli(key, 0.9, hidden.shape)) @ params["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def train_step(state, tokens):
    params, moments, key = state
    key, dropout = jax.random.split(key)
    updates, moments = optimizer.update(jax.grad(loss_of)(params, tokens, dropout), moments, params)
    return optax.apply_updates(params, updates), moments, key


key = jax.random.key(0)
params = {"embed": jax.random.normal(key, (256, 32)), "out": jax.numpy.zeros((32, 256))}
state = its.Ref((params, optimizer.init(params), key))
lines = its.read_lines(text).shuffle(buffer=50_000)
rows = lines.map(lambda line: list(line.encode())).pack(64)
batches = iter(rows.batch(8).to_device(jax.devices()[0]).prefetch(2))

saver = its.Saver(folder, {"data": batches, "state": state})
for step, batch in saver.loop(batches, every_steps=5, until=60):
    state.value = train_step(state.value, batch["tokens"])
    print("step", step)

np.savez(f"{folder}/final.npz", **state.value[0])
