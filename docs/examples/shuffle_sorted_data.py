"""How well each shuffle mixes data that is sorted by label, judged by the model that it trains.

python shuffle_sorted_data.py t10k-images-idx3-ubyte.gz t10k-labels-idx1-ubyte.gz

The files are MNIST's. A fifth of the digits is held out, and the others are sorted by label.
"""

import sys

import numpy as np

import iterstate as its

BATCH, EPOCHS, RATE = 32, 2, 0.2


def load(images_path, labels_path):
    """Return the sorted digits and the held-out ones, each as images and labels."""
    pixels = b"".join(its.read_records(images_path, 784, header_bytes=16))
    images = np.frombuffer(pixels, np.uint8).reshape(-1, 784) / np.float32(255)
    labels = np.frombuffer(b"".join(its.read_records(labels_path, 1, header_bytes=8)), np.uint8)
    by_label = np.argsort(labels, kind="stable")
    train = by_label[by_label % 5 != 0]
    return (images[train], labels[train]), (images[::5], labels[::5])


def accuracy(train, test, decay=True, **shuffle):
    """Train softmax regression by SGD, and return the percentage of `test` that it gets right."""
    images, labels = train
    batches = its.range(len(labels)).shuffle(**shuffle).repeat(EPOCHS).batch(BATCH)
    steps = EPOCHS * len(labels) / BATCH
    weights = np.zeros((784, 10), np.float32)
    for step, batch in enumerate(batches):
        scores = images[batch] @ weights
        errors = np.exp(scores - scores.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(batch)), labels[batch]] -= 1
        rate = RATE * (1 - step / steps) if decay else RATE
        weights -= rate / len(batch) * (images[batch].T @ errors)
    return 100 * np.mean((test[0] @ weights).argmax(1) == test[1])


if __name__ == "__main__":
    train, test = load(*sys.argv[1:])
    # The first may reach for any digit at any time. The other two hold 512 digits each.
    for shuffle in [{}, {"block": 8, "window": 64}, {"buffer": 512}]:
        mean = np.mean([accuracy(train, test, seed=seed, **shuffle) for seed in range(5)])
        print(f"{mean:.1f}% with shuffle({', '.join(f'{k}={v}' for k, v in shuffle.items())})")
