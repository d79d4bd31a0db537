"""One iterator, over a disk-cached endless pipeline and a plain one.

    python switch_cached.py CACHE_FOLDER

The cached one is restarted again and again after a single batch. There is no lock and nothing to
clean up, so run this twice at once, or kill it, as you like.
"""

import sys
import warnings

import iterstate as its


def costly(x):
    print("computing", x)
    return x * x


with warnings.catch_warnings(action="ignore"):  # The cache of an endless pipeline grows for ever.
    cached = its.range(100).repeat().map(costly).cache(sys.argv[1]).batch(4)

with its.Switch({"cached": cached, "plain": its.range(100).batch(4)}) as batches:
    for _ in range(3):
        batches.restart("cached")
        print("cached", next(batches))
        batches.select("plain")
        print("plain", next(batches))
