"""Mistakes that leave the counts of a run looking sound, each beside its sound twin."""

import random

import numpy as np
import pytest

import iterstate as its
from iterstate.testing import audit

from .test_problems import only_problem, paths  # noqa: F401

# ruff: noqa: F811


def shuffled(seed):
    return its.from_iterable(lambda: random.Random(seed).sample(range(400), 400))


STREAMS = {
    "from_iterable": lambda paths, rank: shuffled(rank),
    "read_jsonl": lambda paths, rank: its.read_jsonl(paths[rank::2]).repeat(),
    "skip": lambda paths, rank: its.range(400).skip(200 * rank).take(200),
    "filter": lambda paths, rank: its.range(400).filter(lambda n: n // 2 % 2 == rank),
    "from_sequence": lambda paths, rank: its.from_sequence(list(shuffled(rank))),
}


@pytest.mark.parametrize("stage", STREAMS)
def test_a_shard_of_a_stream_that_depends_on_the_rank(paths, stage):
    def make(rank, world_size, per_stream=1):
        stream = STREAMS[stage](paths, rank // per_stream)
        return stream.shard(rank % 2, 2)

    report = audit(make, world_size=2, steps=500)
    only_problem(report, "shard, does not get the same stream", f"{stage}, depends on the rank")
    assert report.missed is None
    # Each of two machines may have a stream of its own, which its two ranks divide.
    sound = audit(lambda *job: make(*job, per_stream=2), world_size=4, steps=500)
    assert [text for text in sound.problems if "depends on the rank" in text] == []


def test_an_iterable_before_a_shard_is_taken_on_trust_and_the_report_says_so():
    report = audit(lambda *job: shuffled(0).shard(*job), world_size=2)
    assert (report.problems, report.missed) == ([], 0)
    assert any("taken to give the same stream" in text for text in report.unknown)


def test_data_behind_an_endless_input(paths):
    def endless(path):
        return its.read_jsonl(path).repeat()

    def report(pipeline):
        return audit(lambda *_: pipeline, steps=20)

    only_problem(report(its.files(paths).interleave(endless, cycle=2)), "first 2 inputs")
    assert report(its.files(paths).interleave(endless, cycle=8)).problems == []
    only_problem(report(its.concat(endless(paths[0]), its.range(5))), "concat", "never ends")
    assert report(its.concat(its.range(5), endless(paths[0]))).problems == []


def test_epochs_that_are_cut_from_the_start_of_the_data(paths):
    def report(source):
        return audit(lambda *_: source.repeat().shuffle(buffer=300).take(100), epochs=2)

    only_problem(report(its.read_jsonl(paths)), "only the start", "Stage 4, take,")
    assert report(its.range(4000).shuffle()).problems == []
    files = its.files(paths).shuffle().interleave(its.read_jsonl, cycle=8)
    only_problem(report(files), "only the start")


def test_a_sample_that_all_ranks_draw_and_then_shuffle_in_their_own_ways():
    def make(rank, _):
        return its.range(1000).sample(300).shuffle(seed=rank)

    only_problem(audit(make, world_size=2), "Stage 2, sample, draws alike", ".shard(")
    assert not audit(lambda rank, _: its.range(1000).sample(300, seed=rank), world_size=2).problems


def test_files_that_a_shard_drops_are_left_out(paths):
    def make(rank, world_size):
        own = its.files(paths).shard(rank, world_size, drop_remainder=True)
        return own.interleave(its.read_jsonl, cycle=1)

    report = audit(make, world_size=3)
    assert (report.records, report.missed, [*report.left_out.values()]) == (None, 0, [None])


def test_a_leak_that_a_later_epoch_will_bring(paths):
    def report(train, validation):
        return audit(lambda *_: train, against=validation)

    files = its.files(paths).shuffle().interleave(its.read_jsonl, cycle=1).take(5)
    unopened = next(path for i, path in enumerate(paths) if i != next(iter(files)) // 500)
    only_problem(report(files, its.read_jsonl(unopened)), "will leak later", unopened)
    rows = its.range(10**6)
    only_problem(report(rows.sample(10), rows.take(10)), "will leak later")
    assert report(rows.skip(10).sample(10), rows.take(10)).problems == []


def test_a_short_run_finds_a_validation_file_that_it_has_not_reached(paths):
    def report(train):
        return audit(lambda *_: train.repeat(), steps=20, against=its.read_jsonl(paths[-1]))

    only_problem(report(its.read_jsonl(paths)), "will leak later", "7.jsonl")
    assert report(its.read_jsonl(paths[:-1])).problems == []
    assert report(its.read_jsonl(paths).take(3500)).problems == []


@pytest.mark.parametrize("stride", [4, 16])
def test_a_split_of_windows_that_overlap(tmp_path, stride):
    np.arange(1000, dtype="uint16").tofile(path := tmp_path / "tokens.bin")
    windows = its.read_tokens(path, dtype="uint16", length=16, stride=stride)
    train, validation = windows.split([0.9, 0.1])
    report = audit(lambda *_: train, against=validation)
    leaks = bool({*np.concatenate(list(train))} & {*np.concatenate(list(validation))})
    assert leaks == (stride < 16) == any("Tokens leak" in text for text in report.problems)
    assert report.shared == (None if leaks else 0)


@pytest.mark.parametrize("has_passes", [False, True])
@pytest.mark.parametrize("cut", ["take", "mix"])
def test_an_early_end_that_always_leaves_the_same_rest(paths, cut, has_passes):
    def run(records):
        sources = {"large": records, "small": its.range(20)}
        part = records.take(40) if cut == "take" else its.mix(sources, stop="first")
        if has_passes:
            return audit(lambda *_: part.repeat(), steps=200)
        return audit(lambda *_: part, epochs=2)

    report = run(its.read_jsonl(paths).shuffle(buffer=30))
    only_problem(report, "has only the start of the data", f"{cut}, ends the")
    assert run(its.read_jsonl(paths, indexed=True).shuffle()).problems == []


def test_ranks_that_divide_by_hand_are_not_called_sound():
    def run(key, count):
        def make(rank, world_size):
            return its.range(400).filter(lambda n: key(n) % count == rank)

        return audit(make, world_size=2)

    for report, missed in [(run(int, 2), 0), (run(int, 4), None)]:
        assert (report.problems, report.missed) == ([], missed)
        assert any("filter, divides the data by hand" in text for text in report.unknown)


def test_ranks_that_divide_by_hash():
    def make(rank, world_size):
        return its.range(400).filter(lambda n: hash(str(n)) % world_size == rank).repeat()

    only_problem(audit(make, world_size=2, steps=50), "divides them by hash()")


def test_slices_in_memory_have_no_counts():
    rows = list(range(400))
    report = audit(lambda rank, _: its.from_sequence(rows[rank::2]), world_size=4)
    assert (report.missed, report.repeated) == (None, None)


@pytest.mark.parametrize("cycle", [1, 4])
def test_files_that_come_one_after_another_are_pointed_out(paths, cycle):
    def shuffled_file(path):
        return its.read_jsonl(path, indexed=True).shuffle()

    report = audit(lambda *_: its.files(paths).interleave(shuffled_file, cycle=cycle))
    assert any("one after another" in text for text in report.unknown) == (cycle == 1)


def test_a_partial_run_does_not_rule_out_a_leak(paths):
    records = its.read_jsonl(paths)
    report = audit(lambda *_: records.repeat().skip(10), steps=20, against=records.take(10))
    assert report.shared is None
