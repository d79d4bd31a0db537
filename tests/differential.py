"""Random compositions of the deterministic stages, in iterstate and in tf.data.

python -m tests.differential [COUNT]
"""

import os
import random
import sys

os.environ |= {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}

import numpy as np
import tensorflow as tf

import iterstate as its

tf.get_logger().setLevel("ERROR")  # AutoGraph warns of every lambda.

Dataset = tf.data.Dataset


def leaves(element):
    return [np.asarray(leaf).tolist() for leaf in tf.nest.flatten(element)]


# For each stage, the same step on a pipeline and on a data set. All keep the elements integers.
STEPS = {
    "map": lambda p, d, n, m: (p.map(lambda x: x * n + m), d.map(lambda x: x * n + m)),
    "filter": lambda p, d, n, m: (p.filter(lambda x: x % 5 != n), d.filter(lambda x: x % 5 != n)),
    "flat_map": lambda p, d, n, m: (
        p.flat_map(lambda x: range(x, x + x % n)),
        d.flat_map(lambda x: Dataset.range(x, x + x % n)),
    ),
    "interleave": lambda p, d, n, m: (
        p.interleave(lambda x: its.range(x, x + x % 5), cycle=n, block=m),
        d.interleave(lambda x: Dataset.range(x, x + x % 5), n, m),
    ),
    "batch": lambda p, d, n, m: (
        p.batch(n, drop_remainder=m % 2).map(lambda b: int(b.sum() + b[0])),
        d.batch(n, bool(m % 2)).map(lambda b: tf.reduce_sum(b) + b[0]),
    ),
    "unbatch": lambda p, d, n, m: (
        p.batch(n, drop_remainder=m % 2).unbatch(),
        d.batch(n, bool(m % 2)).unbatch(),
    ),
    "take": lambda p, d, n, m: (p.take(n * m * 2), d.take(n * m * 2)),
    "skip": lambda p, d, n, m: (p.skip(n), d.skip(n)),
    "repeat": lambda p, d, n, m: (p.repeat(n - 1), d.repeat(n - 1)),
    "endless": lambda p, d, n, m: (p.repeat().take(9 * n), d.repeat().take(9 * n)),
    "shard": lambda p, d, n, m: (p.shard(m % n, n), d.shard(n, m % n)),
    "enumerate": lambda p, d, n, m: (p.enumerate().map(sum), d.enumerate().map(lambda i, x: i + x)),
    "scan": lambda p, d, n, m: (
        p.scan(lambda carry, x: ((carry + x) % 97, carry * m + x), n),
        d.scan(np.int64(n), lambda carry, x: ((carry + x) % 97, carry * m + x)),
    ),
}


def draw(rng, depth):
    kind = rng.choice(["range", "range", "zip", "concat"]) if depth else "range"
    if kind == "range":
        bounds = rng.randrange(5), rng.randrange(30), rng.randint(1, 2)
        p, d = its.range(*bounds), Dataset.range(*bounds)
    else:
        (p, d), (q, e) = draw(rng, depth - 1), draw(rng, depth - 1)
        if kind == "concat":
            p, d = its.concat(p, q), d.concatenate(e)
        else:
            p, d = (
                its.zip(p, q).map(lambda x: x[0] + 2 * x[1]),
                Dataset.zip(d, e).map(lambda a, b: a + 2 * b),
            )
    for name in rng.choices(list(STEPS), k=rng.randint(0, 4)):
        p, d = STEPS[name](p, d, rng.randint(1, 4), rng.randint(1, 4))
    return p, d


if __name__ == "__main__":
    count, elements = int(sys.argv[1]) if sys.argv[1:] else 1000, 0
    for seed in range(count):
        p, d = draw(random.Random(seed), 2)
        p, d = (p.enumerate().batch(3), d.enumerate().batch(3)) if seed % 2 else (p, d)
        ours, theirs = list(map(leaves, p)), list(map(leaves, d))
        assert ours == theirs, f"seed {seed}: {p!r}\n{ours}\n{theirs}"
        elements += len(ours)
    print(f"{count} compositions, {elements} elements: iterstate and tf.data agree")
