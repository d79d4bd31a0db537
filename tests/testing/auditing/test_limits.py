"""What cannot be followed is reported as unknown, and is neither called sound nor an alarm."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import iterstate as its
from iterstate.testing import audit

from .test_problems import only_problem, paths  # noqa: F401

DATA = list(range(80))


def load(path):
    return Path(path).read_text().split()[:10]


def says(report, text):
    return any(text in sentence for sentence in report.unknown)


def test_numbers_that_each_rank_looks_up_in_its_own_way():
    for make in (
        lambda r, n: its.range(80).shard(r, n).map(list(DATA).__getitem__),
        lambda r, n: its.range(40).map(lambda i: DATA[i * n + r]),
    ):
        report = audit(make, world_size=2)
        assert (report.missed, report.repeated, report.problems) == (None, None, [])
        assert says(report, "followed the numbers")
    same = audit(lambda *_: its.range(80).map(lambda i: DATA[i]), world_size=2)
    only_problem(same, "no shard")


def test_two_ranges_leak_only_through_the_same_function():
    def looked_up(data):
        return its.range(40).map(data.__getitem__)

    report = audit(lambda *_: looked_up(DATA), against=looked_up(DATA[40:]))
    assert (report.shared, report.problems) == (None, [])
    assert audit(lambda *_: looked_up(DATA).map(str), against=looked_up(DATA)).shared == 40


def test_files_that_a_function_reads(paths):  # noqa: F811
    files = its.files(paths)
    train, validation = files.flat_map(load).split([0.5, 0.5], key=str)
    for report in (
        audit(lambda *_: train, against=validation),
        audit(lambda r, n: files.flat_map(lambda path: load(path)[r::n]), world_size=2),
        audit(lambda r, n: files.map(lambda path: load(path)[r::n]), world_size=2),
    ):
        assert (report.files, report.records, report.shared, report.problems) == (8, None, None, [])
        assert says(report, "whole files")
    only_problem(audit(lambda *_: files.map(load), world_size=2), "8 files came more than once")
    only_problem(audit(lambda *_: files.map(load), against=files.take(2).map(load)), "2 files")


def test_unread_shards_are_found_in_any_run(paths):  # noqa: F811
    files = its.files(paths)
    for make in (
        lambda *s: its.range(80).shard(*s).shuffle().repeat().shard(*s),
        lambda *s: its.range(80).repeat().shard(*s).shard(*s),
        lambda *s: files.shard(*s).interleave(its.read_jsonl, cycle=2).repeat().shard(*s),
    ):
        only_problem(audit(make, world_size=4, steps=5), "divided already", "Keep only one")
    report = audit(lambda rank, _: files.flat_map(load).shard(rank, 8), world_size=4)
    only_problem(report, "nobody takes index=4")
    nested = audit(lambda r, _: its.range(80).shard(r // 2, 2).shard(r % 2, 2), world_size=4)
    assert nested.problems == []


def test_a_gap_between_slices_that_do_not_follow_from_the_world_size(paths):  # noqa: F811
    def for_two_ranks(rank, world_size):
        assert world_size == 2
        return its.read_jsonl(paths[rank::2])

    def lanes(rank, world_size):
        return its.lanes(
            lambda i: its.read_jsonl(paths[2 * i]), 4, rank=rank, world_size=world_size
        )

    for make in lambda rank, _: its.read_jsonl(paths[3 * rank]), for_two_ranks, lanes:
        report = audit(make, world_size=2)
        assert report.problems == [] and says(report, "a file that none of them lists")


def test_a_shard_inside_an_interleave(paths):  # noqa: F811
    def make(*share):
        return its.files(paths[:2]).interleave(lambda p: its.read_jsonl(p).shard(*share), cycle=2)

    report = audit(make, world_size=2)
    assert (report.missed, report.repeated, report.problems) == (0, 0, [])


@pytest.mark.parametrize("steps", [None, 20])
def test_records_that_are_divided_after_an_interleave(paths, steps):  # noqa: F811
    def records(seed=0):
        return its.files(paths[:3]).shuffle(seed=seed).interleave(its.read_jsonl, cycle=2)

    for make in (
        lambda r, n: records().shard(r, n),
        lambda r, n: records().filter(lambda x: x % n == r),
    ):
        assert audit(make, world_size=2, steps=steps).problems == []
    only_problem(audit(lambda r, n: records(r).shard(r, n), world_size=2, steps=steps), "same seed")
    only_problem(audit(lambda *_: records().filter(bool), world_size=2, steps=steps), "no shard")


def test_rows_of_batches_that_a_function_has_made():
    rows = its.from_sequence(DATA).batch(20, collate=list).unbatch()
    report = audit(lambda r, n: rows.shuffle(buffer=30, seed=r).shard(r, n), world_size=2)
    assert (report.missed, report.repeated) == (None, None) and says(report, "unbatch")
    only_problem(report, "same seed")
    assert audit(lambda r, n: rows.shard(r, n), world_size=2).problems == []
    whole = audit(lambda *_: rows, world_size=2)
    assert (whole.missed, whole.repeated) == (0, 80)


def test_an_empty_pipeline_and_an_empty_against():
    empty = its.range(9).filter(lambda _: False)
    only_problem(audit(lambda *_: empty), "no step", "stage 2, filter")
    report = audit(lambda *_: its.range(9), against=empty)
    only_problem(report, "`against` gives nothing")
    assert report.shared is None and says(report, "--ranks")


def test_a_hard_link_and_a_copy(paths, tmp_path):  # noqa: F811
    def against(file):
        return audit(lambda *_: its.read_jsonl(paths[6]), against=its.read_jsonl(file))

    os.link(paths[6], tmp_path / "link.jsonl")
    assert against(tmp_path / "link.jsonl").shared == 500
    only_problem(against(shutil.copy(paths[6], tmp_path / "copy.jsonl")), "likely a copy")
    other = against(paths[7])  # It has the same size.
    assert other.problems == [] and "0 (copies of records in other files" in str(other)


@pytest.mark.parametrize("steps", [None, 2])
def test_lanes_without_the_rank(steps):
    lanes = its.lanes(lambda lane: its.range(80).shard(lane, 4), 4)
    only_problem(audit(lambda *_: lanes, world_size=2, steps=steps), "rank=", "world_size=")


def test_a_sample_whose_shards_are_taken_twice():
    report = audit(lambda rank, _: its.range(500).sample(200).shard(rank % 2, 2), world_size=4)
    only_problem(report, "Stage 3, shard,", "its own index")


@pytest.mark.parametrize("wrap", [iter, its.Loader])
def test_what_to_return(wrap):
    with pytest.raises(TypeError, match="Return the pipeline itself"):
        audit(lambda *_: wrap(its.range(9)))


def test_sources_in_memory_are_the_same_if_their_data_is():
    def run(make):
        return audit(lambda rank, _: its.from_arrays(make(rank)), world_size=2)

    assert run(lambda _: np.arange(50)).repeated == 50
    own = run(lambda rank: np.arange(50) + 50 * rank)
    assert own.problems == [] and says(own, "data of its own")
    report = audit(lambda *_: its.from_sequence(DATA), against=its.from_sequence(DATA[:9]))
    assert report.shared is None
    assert audit(lambda *_: its.from_sequence(DATA), against=its.from_sequence(DATA)).shared == 80


class Backwards(its.Stage):
    def read(self, n):
        return self.upstream.read(n)[::-1]


def test_a_stage_without_a_tracer():
    data = its.range(80).apply(Backwards)
    report = audit(lambda *share: data.shard(*share), world_size=2, against=its.range(80))
    assert (report.missed, report.repeated, report.shared, report.problems) == (
        None,
        None,
        None,
        [],
    )
    assert says(report, "has no tracer")
