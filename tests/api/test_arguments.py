import pytest

import iterstate as its

from ..stages.helpers import TEN
from ..support import (
    read,
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: its.range(1.5), "stop must be an integer"),
        (lambda: its.range(0, 5, 0), "step"),
        (lambda: its.Pipeline([1]), "starts from a source"),
        (lambda: TEN.map(3), "fn must be a function"),
        (lambda: TEN.map(int, workers=-1), "workers must be at least 0"),
        (lambda: TEN.map(int, executor="gpu"), "executor must be"),
        (lambda: TEN.map(int, on_error="ignore"), "on_error must be"),
        (lambda: TEN.random_map(int, seed=None), "seed must be an integer"),
        (lambda: TEN.take(True), "n must be an integer"),
        (lambda: TEN.batch(0), "size must be at least 1"),
        (lambda: TEN.batch(2, pad=[0]), "pad must be"),
        (lambda: TEN.batch(2, pad=0, collate=list), "one of them"),
        (lambda: TEN.pack(2, pad=None), "pad must be"),
        (lambda: TEN.shard(2, 2), "index must be below count=2"),
        (lambda: TEN.filter(bool).map(int).shuffle(), "stage 2, filter.*Give a buffer"),
        (lambda: TEN.map(int, workers=1).shuffle(), "stage 2, map"),
        (lambda: TEN.repeat().shuffle(), "before the repeat"),
        (lambda: its.range(2**63).shuffle(), "fewer than"),
        (lambda: TEN.shuffle(save="replay"), "needs a buffer"),
        (lambda: TEN.bucket(len, [3, 3], [1, 1, 1]), "must rise"),
        (lambda: TEN.bucket(len, [3], [1]), "2 buckets"),
        (lambda: TEN.cache(key=1), "key must be"),
        (lambda: TEN.apply(int), "subclass of its.Stage"),
        (lambda: TEN.to_device(3), "device must be"),
        (lambda: its.zip(), "at least one"),
        (lambda: its.concat(TEN, [1]), "must be a Pipeline"),
        (lambda: its.mix([TEN]), "dict of pipelines"),
        (lambda: its.mix({}), "at least one"),
        (lambda: its.mix({"a": TEN}, weights=[1]), "dict by the names"),
        (lambda: its.mix({"a": TEN}, weights={"b": 1}), "names"),
        (lambda: its.mix({"a": TEN}, weights={"a": float("nan")}), "0 or more"),
        (lambda: its.mix({"a": TEN}, weights={"a": 0}), "above 0"),
        (lambda: its.lanes(lambda _: TEN, 4, world_size=3), "must divide"),
        (lambda: its.lanes(lambda _: [1], 4), "make_lane returns"),
        (lambda: len(TEN.repeat()), "endless"),
        (lambda: len(TEN.filter(bool)), "unknown length.*Count an epoch"),
        (lambda: TEN.take(0).element_spec(), "empty"),
        (lambda: read(TEN.interleave(range, cycle=1)), "flat_map"),
        (lambda: read(TEN.scan(max, 0)), r"\(carry, output\)"),
        (
            lambda: read(TEN.map(lambda xs: xs[1:], batch_size=4, on_error="skip")),
            "3 results for 4",
        ),
    ],
)
def test_a_bad_argument_raises_an_error_that_names_it(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
