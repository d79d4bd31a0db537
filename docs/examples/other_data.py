"""A model that was saved with one data set is restored, and fed another.

python other_data.py FOLDER
"""

import sys

import numpy as np

import iterstate as its


def table(rows, dtype):
    return its.from_arrays({"x": np.ones((rows, 3), dtype), "y": np.arange(rows)}).batch(4)


def job():
    model, batches = {"seen": 0}, its.Switch({"train": table(20, np.float32)})
    return model, batches, its.Saver(sys.argv[1], {"model": model, "data": batches})


model, batches, saver = job()
for _, batch in saver.loop(batches):
    model["seen"] += len(batch["y"])

model, batches, saver = job()
saver.restore()
batches.add("more", table(8, np.float32))
batches.select("more")
print("restored after", model["seen"], "rows, and fed", sum(len(b["y"]) for b in batches), "more")

batches.add("wrong", table(8, np.float64))
batches.select("wrong")
try:
    next(batches)
except its.MismatchError as error:
    print(error)
