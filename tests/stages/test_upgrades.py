"""Programs that release 2 ran and that are now refused go on from their states once mended.

Each state in the fixture is that of the first form of its program, after `STEPS` elements.
"""

import json

import pytest

import iterstate as its

from ..support import ROOT, read, restored, take

STATES = ROOT / "fixtures" / "format-2" / "upgrades" / "stages" / "states.json"
STEPS = 12


def few(lane):
    return its.range(100, 102).shard(lane, 4).repeat()


def mixed_lanes(make_sources):
    def lane(i):
        sources = make_sources(i) | {"many": its.range(100).shard(i, 4).repeat()}
        return its.mix(sources, weights=dict.fromkeys(sources, 1))

    return its.lanes(lane, 4)


def documents(start):
    return its.range(start, start + 20).map(lambda n: {"ids": [n] * (n % 5 + 1)})


def sized_mix(size):
    return its.mix({"a": documents(0), "b": documents(20)}, size=size)


def buckets(length):
    return documents(0).repeat(4).bucket(length, [3], [4, 2], collate=list)


def skipping(key):
    return its.concat(its.range(STEPS), documents(0).map(lambda x: x[key], on_error="skip"))


REFUSED = {
    "empty source": lambda: mixed_lanes(lambda i: {"few": few(i)}),
    "size": lambda: sized_mix(len),
    "length": lambda: buckets(len),
    "skip": lambda: skipping("id"),
}


def saved(name):
    return json.loads(STATES.read_text())[name]


def count_ids(document):
    return len(document["ids"])


@pytest.mark.parametrize("name", REFUSED)
def test_the_old_program_is_refused(name):
    with pytest.raises((ValueError, KeyError), match=r"is empty|counts the keys|every element"):
        take(restored(REFUSED[name](), saved(name)["state"]), 100)


def test_a_source_that_was_empty_in_some_lanes_starts_anew_under_another_name():
    old = saved("empty source")
    pipeline = mixed_lanes(lambda i: {"rare": its.range(100, 102).repeat().shard(i, 4)})
    with pytest.warns(UserWarning, match="weights"):
        rest = take(restored(pipeline, old["state"], allow={"mix"}), 80)
    for lane in range(4):
        many = [x for x in (old["given"] + rest)[lane::4] if x < 100]
        assert many == list(range(lane, 100, 4))[: len(many)]
        assert max(rest[lane::4]) >= 100


def test_a_mix_that_counted_keys_goes_on_with_the_right_size():
    old = saved("size")
    whole = old["given"] + list(restored(sized_mix(count_ids), old["state"]))
    assert sorted(document["ids"][0] for document in whole) == list(range(40))


def test_a_bucket_that_counted_keys_goes_on_with_the_right_length():
    old = saved("length")
    whole = old["given"] + list(restored(buckets(count_ids), old["state"]))
    assert sorted(x["ids"][0] for batch in whole for x in batch) == sorted([*range(20)] * 4)


def test_a_map_that_skipped_everything_goes_on_with_the_right_function():
    assert list(restored(skipping("ids"), saved("skip")["state"])) == read(skipping("ids"))[STEPS:]
