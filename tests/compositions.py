"""Random compositions of all stages, as data, with a plain-Python model of each.

Elements are dicts that hold a list, and the maps change them in place.
"""

import copy
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice, zip_longest

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

import iterstate as its

EXECUTOR = ThreadPoolExecutor(2)


def wrap(n):
    return {"v": [int(n)]}


def value(x):
    return x["v"][0]


def bump(x):
    x["v"][0] = (x["v"][0] * 3 + 1) % 1009
    return x


def fussy(x):
    if value(x) % 4 == 1:
        raise ValueError(x)
    return x


def led_by_zero(p):
    """For a map that may not skip everything, and a repeated source that may not be empty."""
    return its.concat(its.range(1).map(wrap), p)


def noisy(x, rng):
    x["v"][0] += int(rng.integers(100))
    return x


def total(xs):
    return wrap(sum((i + 1) * value(x) for i, x in enumerate(xs)))


def running(carry, x):
    carry["v"][0] += value(x)
    return carry, carry


def spread(x):
    return [x] * (value(x) % 3)


class Delay(its.Stage):
    """Gives each element one step late."""

    def __init__(self, upstream, first):
        super().__init__(upstream)
        self.last = wrap(first)

    def read(self, n):
        *block, self.last = [copy.deepcopy(self.last), *self.upstream.read(n)]
        return block

    def save(self):
        return self.last

    def restore(self, state):
        self.last = state


def chunks(xs, n):
    return [xs[i : i + n] for i in range(0, len(xs), n)]


def interleaved(lists, cycle, block):
    waiting, slots, out = [list(xs) for xs in lists], [None] * cycle, []
    while waiting or any(slot is not None for slot in slots):
        for i in range(cycle):
            if slots[i] is None and waiting:
                slots[i] = waiting.pop(0)
            if slots[i] is not None:
                part, slots[i] = slots[i][:block], slots[i][block:]
                out += part
                slots[i] = slots[i] if len(part) == block else None
    return out


def bucketed(xs, n):
    buckets, out = [[], []], []
    for x in xs:
        bucket = buckets[value(x) % 2]
        bucket.append(x)
        if len(bucket) == (n, 2)[value(x) % 2]:
            out.append(total(bucket))
            bucket.clear()
    return out + [total(bucket) for bucket in buckets if bucket]


def tokens(x):
    return [value(x) + 1] * (value(x) % 4)


def packed(xs, n, split):
    if split:
        return chunks([token for x in xs for token in tokens(x)], n)
    rows = []
    for sequence in filter(None, map(tokens, xs)):
        if not rows or len(rows[-1]) + len(sequence) > n:
            rows.append([])
        rows[-1] += sequence
    return rows


def row_total(row):
    return total(map(wrap, row["tokens"]))


def full_shuffle(p, n):
    return p.shuffle(buffer=None if p._recipe.indexed else 1000, seed=n, reshuffle=True)


def block_shuffle(p, n):
    """Permute blocks. If there are enough, deal them out, and shuffle the share again."""
    if not p._recipe.indexed:
        return full_shuffle(p, n)
    if n % 2 and len(p) > n + 1:
        p = p.shuffle(block=n + 1, window=1, reshuffle=True).repeat(2).shard(1, 2, block=n + 1)
    return p.shuffle(block=n + 1, window=n, seed=n, reshuffle=True)


def sampled(p, n):
    if not p._recipe.indexed or not len(p):
        return full_shuffle(p, n)
    is_fixed = not p._recipe.varies_by_epoch
    return p.sample(4 * n, weights=(np.arange(len(p)) + 1) % 3 if is_fixed else None, seed=n)


def split_by_key(p, n, key=value):
    if ".interleave(" in repr(p):  # A split inside it may have the same seed.
        return p
    try:
        return p.split([0.2, 0.8], key=key, seed=n % 2)[1]
    except ValueError as error:  # An earlier stage makes the key vary.
        assert "would overlap" in str(error)
        reject()


def split_by_position(p, n):
    try:
        return p.split({"a": 0.7, "b": 0.1, "c": 0.2}, seed=n)["a"]
    except ValueError as error:
        assert "goes by position" in str(error)
        return p


def repeated_in_part(p, n):
    """The take gives any pipeline a known length."""
    return led_by_zero(p).repeat().take(7).repeat(n / 2)


def up_to_size(xs, n):
    totals = accumulate((value(x) % 3 for x in xs), initial=0)
    return [x for x, before in zip(xs, totals, strict=False) if before < n]


# For each stage: how to add it, and its model on a list. A random one has no model.
# `fast` holds speed settings for a map.
STAGES = {
    "map": (lambda p, n, fast: p.map(bump, **fast), lambda xs, n: list(map(bump, xs))),
    "map lists": (
        lambda p, n, fast: p.map(lambda xs: list(map(bump, xs)), batch_size=n + len(fast), **fast),
        lambda xs, n: list(map(bump, xs)),
    ),
    "map skipping": (
        lambda p, n, fast: led_by_zero(p).map(fussy, on_error="skip", **fast),
        lambda xs, n: [x for x in [wrap(0), *xs] if value(x) % 4 != 1],
    ),
    "random_map": (lambda p, n, fast: p.random_map(noisy, seed=n, **fast), None),
    "filter": (
        lambda p, n, _: p.filter(lambda x: value(x) % (n + 1)),
        lambda xs, n: [x for x in xs if value(x) % (n + 1)],
    ),
    "flat_map": (
        lambda p, n, _: p.flat_map(spread),
        lambda xs, n: [y for x in xs for y in spread(x)],
    ),
    "take": (lambda p, n, _: p.take(3 * n), lambda xs, n: xs[: 3 * n]),
    "sized take": (
        lambda p, n, _: p.take(2.5 * n, size=lambda x: value(x) % 3),
        lambda xs, n: up_to_size(xs, 2.5 * n),
    ),
    "partial repeat": (
        lambda p, n, _: repeated_in_part(p, n),
        lambda xs, n: (([wrap(0), *xs] * 7)[:7] * 3)[: 7 * n // 2],
    ),
    "sample for a shuffle": (lambda p, n, _: sampled(p, n), None),
    "split by key": (lambda p, n, _: split_by_key(p, n), None),
    "split for a shuffle": (lambda p, n, _: split_by_position(p, n), None),
    "skip": (lambda p, n, _: p.skip(n), lambda xs, n: xs[n:]),
    "repeat": (lambda p, n, _: p.repeat(n % 4), lambda xs, n: xs * (n % 4)),
    "endless": (  # A take of it has the length n, which presumes that a pass is not empty.
        lambda p, n, _: led_by_zero(p).repeat().skip(7 * n).take(5 * n),
        lambda xs, n: ([wrap(0), *xs] * 12 * n)[7 * n : 12 * n],
    ),
    "enumerate": (
        lambda p, n, fast: p.enumerate().map(lambda pair: wrap(pair[0] + value(pair[1])), **fast),
        lambda xs, n: [wrap(i + value(x)) for i, x in enumerate(xs)],
    ),
    "shard": (lambda p, n, _: p.shard(n // 2, n), lambda xs, n: xs[n // 2 :: n]),
    "equal shard": (
        lambda p, n, _: p.shard(0, n, drop_remainder=True),
        lambda xs, n: xs[::n][: len(xs) // n],
    ),
    "filled shard": (
        lambda p, n, _: p.shard(n - 1, n, fill=wrap(7)),
        lambda xs, n: [c[-1] if len(c) == n else wrap(7) for c in chunks(xs, n)],
    ),
    "block shard": (  # After the concat, blocks count from the start, and there are enough.
        lambda p, n, _: its.concat(its.range(2 * n).map(wrap), p).shard(n // 2, n, block=2),
        lambda xs, n: [
            x for c in chunks([*map(wrap, range(2 * n)), *xs], 2)[n // 2 :: n] for x in c
        ],
    ),
    "batch": (
        lambda p, n, _: p.batch(n, collate=total, drop_remainder=n % 2),
        lambda xs, n: [total(c) for c in chunks(xs, n) if len(c) == n or not n % 2],
    ),
    "unbatch": (
        lambda p, n, _: p.batch(n).unbatch().map(lambda x: wrap(x["v"][0])),
        lambda xs, n: xs,
    ),
    "bucket": (
        lambda p, n, _: p.bucket(lambda x: value(x) % 2, [1], [n, 2], collate=total),
        bucketed,
    ),
    "dynamic_batch": (  # The filter lets any shard follow.
        lambda p, n, _: p.dynamic_batch(
            lambda x: value(x) % 4,
            5,
            lookahead=n,
            multiple_of=n % 3 + 1,
            drop_remainder=True,
            collate=total,
        ).filter(bool),
        None,
    ),
    "pack": (
        lambda p, n, _: p.map(tokens).pack(n + 2, split=n % 2).map(row_total),
        lambda xs, n: [total(map(wrap, row)) for row in packed(xs, n + 2, n % 2)],
    ),
    "best fit": (
        lambda p, n, _: (
            p.map(tokens).pack(n + 1, split=False, lookahead=n, too_long="truncate").map(row_total)
        ),
        None,
    ),
    "scan": (
        lambda p, n, _: p.scan(running, wrap(n)),
        lambda xs, n: list(map(wrap, accumulate(map(value, xs), initial=n)))[1:],
    ),
    "apply": (lambda p, n, _: p.apply(Delay, n), lambda xs, n: [wrap(n), *xs][:-1]),
    "cache": (lambda p, n, _: p.cache(), lambda xs, n: xs),
    "shuffle": (lambda p, n, _: full_shuffle(p, n), None),
    "block shuffle": (lambda p, n, _: block_shuffle(p, n), None),
    "buffer": (lambda p, n, _: p.shuffle(buffer=n, reshuffle=n % 2), None),
    "replay": (lambda p, n, _: p.shuffle(buffer=2 * n, reshuffle=True, save="replay"), None),
}
SOURCES = ["range", "arrays", "sequence", "iterable", "jsonl", "jsonl.gz", "csv"]
JOINS = ["zip", "concat", "mix", "scheduled mix", "interleave", "lanes"]

numbers = st.integers(1, 5)
steps = st.lists(st.tuples(st.sampled_from(list(STAGES)), numbers), max_size=4)
recipes = st.recursive(
    st.tuples(st.sampled_from(SOURCES), st.integers(0, 24), st.just(()), steps),
    lambda parts: st.tuples(st.sampled_from(JOINS), numbers, st.tuples(parts, parts), steps),
    max_leaves=3,
)


def source(kind, n, folder):
    items = list(map(wrap, range(n)))
    if kind == "range":
        return its.range(n).map(wrap)
    if kind == "arrays":
        return its.from_arrays(np.arange(n)).map(wrap)
    if kind in ("sequence", "iterable"):
        return its.from_sequence(items) if kind == "sequence" else its.from_iterable(lambda: items)
    path = folder / f"{n}.{kind}"
    if not path.exists():
        lines = ["v", *map(str, range(n))] if kind == "csv" else map(json.dumps, items)
        text = "".join(f"{line}\n" for line in lines).encode()
        path.write_bytes(gzip.compress(text) if kind.endswith("gz") else text)
    return (
        its.read_csv(path).map(lambda row: wrap(row["v"]))
        if kind == "csv"
        else its.read_jsonl(path)
    )


def zipped(a, b):
    try:
        return its.zip(a, b)
    except ValueError as error:  # The two happen to have drawn the same seed.
        assert "seed" in str(error)
        reject()


def build(recipe, folder, speed=0, top=True):
    """`speed` picks workers, executors and prefetch, none of which may change anything."""
    kind, n, parts, chain = recipe
    # A full or a block shuffle needs what comes before it to stay indexed.
    last = max((i for i, (name, _) in enumerate(chain) if "shuffle" in name), default=-1)
    a, b = [build(part, folder, speed * (last < 0), False) for part in parts] or (None, None)
    if "mix" in kind:
        a, b = (led_by_zero(p) if "repeat(count=None)" in repr(p) else p for p in (a, b))
    if kind == "zip":
        p = zipped(a, b).map(total)
    elif kind == "concat":
        p = its.concat(a, b)
    elif kind == "mix":
        p = its.mix({"a": a, "b": b}, weights={"a": n, "b": 2}, stop="first" if n == 1 else "all")
    elif kind == "scheduled mix":
        size = (lambda x: value(x) % 3) if n % 2 else None
        schedule = [(n, {"a": 0, "b": 1}), (3 * n, {"a": n, "b": 2})]
        b = its.concat(b, its.range(3 * n).map(wrap))  # A mix warns if it ends before an entry.
        p = its.mix({"a": a, "b": b}, size=size, schedule=schedule)
    elif kind == "interleave":
        p = a.take(4).interleave(lambda x: b.take(value(bump(x)) % 7), cycle=n, block=n % 3 + 1)
    elif kind == "lanes":
        p = its.lanes(lambda lane: (a, b)[lane % 2].shard(lane, n), n)
    else:
        p = source(kind, n, folder)
    for i, (name, n) in enumerate(chain):
        choice = (speed + i) % 5 if speed and i > last else 0
        fast = {1: {"workers": 2}, 2: {"workers": 1, "executor": EXECUTOR}}.get(choice, {})
        p = STAGES[name][0](p.prefetch(n) if choice == 3 else p, n, fast)
    return (p.to_device(lambda x: x) if speed and top else p).prefetch(speed % 3)


def model(recipe):
    """The elements that a recipe must give, or None if it draws."""
    kind, n, parts, chain = recipe
    inputs = list(map(model, parts))
    if None in inputs or "mix" in kind or not all(STAGES[name][1] for name, _ in chain):
        return None
    a, b = inputs or (None, None)
    if kind == "zip":
        xs = list(map(total, zip(a, b, strict=False)))
    elif kind == "concat":
        xs = a + b
    elif kind == "interleave":
        xs = interleaved([b[: value(bump(x)) % 7] for x in islice(a, 4)], n, n % 3 + 1)
    elif kind == "lanes":
        rounds = zip_longest(*((a, b)[lane % 2][lane::n] for lane in range(n)))
        xs = [x for row in rounds for x in row if x]
    else:
        xs = list(map(wrap, range(n)))
    for name, n in chain:
        xs = STAGES[name][1]([wrap(value(x)) for x in xs], n)
    return [wrap(value(x)) for x in xs]
