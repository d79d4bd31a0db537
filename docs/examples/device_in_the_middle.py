"""to_device and prefetch over a generator, in the middle of a pipeline, inside a Switch."""

import numpy as np

import iterstate as its


def generate():
    for i in range(10):
        yield np.full(2, i, np.float32)


def make():
    on_device = its.from_iterable(generate).to_device("cpu").prefetch(1)  # Or "cuda".
    doubled = on_device.map(lambda x: 2 * x).batch(2)
    return its.Switch({"train": doubled, "val": doubled.take(1)})


first = make()
next(first)
first.restart("train")
next(first)

second = make()
second.load_state_dict(first.state_dict())
print(next(first).tolist())
print(next(second).tolist())
