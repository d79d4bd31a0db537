"""Each record says where it is, which the log line of its failure has to match."""

import json
import logging
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import iterstate as its

from ..compositions import block_shuffle, full_shuffle, sampled
from ..support import read, restored, state_after

LINE = re.compile(r'position \d+(?: \(".*/(\d)\.jsonl"(?:, record (\d+))?\))?: (.*)')


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("located")
    for file, count in enumerate([13, 0, 1, 22, 7]):
        lines = (json.dumps([file, i]) + "\n" * (1 + i % 2) for i in range(count))
        (folder / f"{file}.jsonl").write_text("".join(lines))
    return folder


def fussy(record, *_):
    if sum(record) % 3:
        raise KeyError(*record)
    return record


def named(caplog):
    """Return whether each line has a name. None may have a wrong one."""
    found = [LINE.search(line).groups() for line in caplog.messages if "KeyError" in line]
    assert all(error == f"KeyError({file}, {number})" for file, number, error in found if file)
    return [bool(file) for file, _, _ in found]


def stream(folder, **options):
    return its.read_jsonl(folder / "*.jsonl", **options)


def indexed(folder):
    return stream(folder, indexed=True, index_dir=folder / "index")


def odd(record):
    return record[1] % 2


KNOWN = {
    "stream": stream,
    "skipping reader": lambda f: stream(f, on_error="skip"),
    "shard": lambda f: stream(f).skip(2).shard(1, 4).map(list).prefetch(2),
    "repeat": lambda f: stream(f).take(30).repeat(2),
    "filter": lambda f: stream(f).shard(0, 1).filter(odd).take(9, size=odd),
    "filters": lambda f: stream(f).shard(1, 2).filter(lambda x: x[1] % 5).map(list).filter(sum),
    "sized take": lambda f: stream(f).take(2, size=odd).repeat(3),
    "shuffle": lambda f: indexed(f).skip(3).shuffle().repeat(2.5).shard(2, 3),
    "blocks": lambda f: indexed(f).shuffle(block=4, window=1).shard(1, 2, block=4).shuffle(block=4),
    "split": lambda f: indexed(f).split([0.3, 0.7])[1].shard(1, 2),
    "shuffled split": lambda f: indexed(f).split([0.3, 0.7])[1].shuffle(),
    "keyed split": lambda f: stream(f).split([0.3, 0.7], key=tuple)[1],
    "block shard": lambda f: stream(f).shard(1, 2, block=4),
    "sample": lambda f: indexed(f).random_map(lambda x, _: x).sample(50).filter(odd),
    "concat": lambda f: its.concat(indexed(f).take(5), indexed(f).shuffle(), stream(f)),
    "interleave": lambda f: its.files(f / "*.jsonl").interleave(its.read_jsonl, cycle=2, block=3),
    "mix": lambda f: its.mix({"a": stream(f).take(9), "b": indexed(f).shuffle()}),
    "schedule": lambda f: its.mix(
        {"a": stream(f), "b": indexed(f).shuffle()}, schedule=[(9, {"a": 5, "b": 1})], stop="first"
    ),
}
MAPS = [
    lambda p: p.map(fussy, on_error="skip"),
    lambda p: p.map(fussy, on_error="skip").batch(7, collate=list),
    lambda p: p.random_map(fussy, on_error="skip").batch(5, collate=list),
    lambda p: p.map(fussy, on_error="skip", workers=2),
]


@pytest.mark.parametrize("name", KNOWN)
def test_every_failure_is_named(folder, caplog, name):
    pipeline = KNOWN[name](folder)
    failures = sum(bool(sum(record) % 3) for record in pipeline)
    for add_map in MAPS:
        caplog.clear()
        read(add_map(pipeline))
        assert named(caplog) == [True] * failures


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failure_that_skip_passes_is_named(folder, caplog, workers):
    with stream(folder).filter(odd).map(fussy, workers=workers).filter(bool).iterate() as iterator:
        iterator.skip(9)
    assert named(caplog) and all(named(caplog))


def test_a_path_is_named_and_so_is_a_long_sequence(folder, caplog):
    read(
        its.files(folder / "*.jsonl").shuffle().map(lambda p: 1 / ("3.j" not in p), on_error="skip")
    )
    assert f'("{folder}/3.jsonl"): ZeroDivisionError' in caplog.text
    for lookahead in (None, 4):
        caplog.clear()
        sequences = indexed(folder).shuffle().map(lambda record: [1] * record[1])
        read(sequences.pack(20, split=False, too_long="skip", lookahead=lookahead))
        assert '3.jsonl", record 21): a sequence of 21' in caplog.text


def test_a_shuffle_whose_data_has_grown_names_by_its_old_order(tmp_path, caplog):
    def write(file):
        (tmp_path / f"{file}.jsonl").write_text("".join(f"[{file}, {i}]\n" for i in range(20)))
        return MAPS[0](indexed(tmp_path).shuffle())

    state = state_after(write(0), 2)
    with pytest.warns(UserWarning, match="other data"):
        list(restored(write(1), state, allow={"data"}))
    assert named(caplog) == [True] * 27


STAGES = [
    lambda p, n: p.filter(lambda x: sum(x) % (n + 1)),
    lambda p, n: p.take(7 * n),
    lambda p, n: p.take(3 * n, size=odd),
    lambda p, n: p.skip(n),
    lambda p, n: p.repeat(n / 2 if p._recipe.length else n % 3 + 1),
    lambda p, n: p.shard(n // 2, n, drop_remainder=n % 2),
    lambda p, n: p.shard(n - 1, n, fill=[9, 1]),
    lambda p, n: p.shard(0, n),
    lambda p, n: p.prefetch(n),
    lambda p, n: p.map(list, workers=n % 2, on_error=("skip", "raise")[n < 4]),
    lambda p, n: its.concat(p.take(n), its.from_sequence([[8, 0]]), p),
    lambda p, n: its.mix({"a": p, "b": p.skip(n)}, stop=("first", "all")[n % 2]),
    lambda p, n: its.range(2).interleave(lambda i: p.skip(i), cycle=n, block=2),
    lambda p, n: p.batch(n, collate=list).unbatch(),
    lambda p, n: p.shard(1, 2, block=n) if (p._recipe.length or 0) > 40 and n > 3 else p,
    *(full_shuffle, block_shuffle, sampled),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*draws alike on all ranks")
@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([stream, indexed]),
    st.lists(st.tuples(st.sampled_from(STAGES), st.integers(1, 5)), max_size=4),
    st.sampled_from(MAPS),
)
def test_no_name_is_wrong_in_random_pipelines(folder, caplog, source, steps, add_map):
    pipeline = source(folder)
    for stage, n in steps:
        pipeline = stage(pipeline, n)
    records = read(pipeline)
    if any(not sum(record) % 3 for record in records):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            read(add_map(pipeline))
        assert len(named(caplog)) == sum(bool(sum(record) % 3) for record in records)
