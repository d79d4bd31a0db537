"""A Keras 3 model with dropout that resumes bit for bit, on any backend.

python keras_loop.py FOLDER
"""

import hashlib
import sys

import keras
import numpy as np

import iterstate as its

x = np.random.default_rng(0).normal(size=(200, 8)).astype("float32")
y = (x.sum(axis=1) > 0).astype("int32")
loader = its.Loader(its.from_arrays((x, y)).shuffle().batch(20))

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input([8]),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(2, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])

saver = its.Saver(sys.argv[1], {"data": loader, "model": model, "rng": its.GlobalRNG()})
for step, (inputs, labels) in saver.loop(loader, every_steps=4, epochs=3):
    loss, accuracy = model.train_on_batch(inputs, labels)
    print(f"step {step} loss {loss} accuracy {accuracy}", flush=True)

print("weights", hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest())
