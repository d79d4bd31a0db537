"""Each planted mistake is found, with its stage and its mend, and sound pipelines have none."""

import json
from collections import Counter

import numpy as np
import pytest

import iterstate as its
from iterstate.testing import audit

FILES, RECORDS = 8, 500


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    for file in range(FILES):
        lines = (json.dumps(file * RECORDS + i) + "\n" for i in range(RECORDS))
        (folder / f"{file}.jsonl").write_text("".join(lines))
    return sorted(map(str, folder.iterdir()))


def only_problem(report, *parts):
    (problem,) = report.problems
    assert [part for part in parts if part not in problem] == [], problem


def test_no_shard(paths):
    report = audit(lambda *_: its.read_jsonl(paths).batch(10), world_size=2)
    assert (report.records, report.missed, report.repeated) == (4000, 0, 4000)
    only_problem(report, "Stage 1, read_jsonl,", "rank 0 and rank 1", ".shard(rank, world_size)")


def test_no_shard_of_files_under_a_repeat(paths):
    def make(rank, _):
        return its.files(paths).shuffle(seed=rank).interleave(its.read_jsonl, cycle=4).repeat()

    only_problem(audit(make, world_size=3, steps=50), "Stage 1, files,", "no shard")


def test_another_seed_on_each_rank_before_the_shard():
    def make(rank, world_size):
        return its.range(1000).shuffle(seed=rank).shard(rank, world_size)

    report = audit(make, world_size=2)
    both = len(set(make(0, 2)) & set(make(1, 2)))
    assert (report.missed, report.repeated) == (both, both)
    only_problem(report, "Stage 2, shuffle,", "seed=0 on rank 0 and seed=1 on rank 1", "same seed")


def test_overlapping_slices_of_a_list_of_files(paths):
    report = audit(lambda rank, _: its.read_jsonl(paths[3 * rank : 3 * rank + 5]), world_size=2)
    assert (report.records, report.repeated) == (4000, 1000)
    only_problem(report, "Stage 1, read_jsonl,", "3.jsonl", "files(...).shard(rank, world_size)")


def test_overlapping_slices_before_an_interleave(paths):
    def make(rank, _):
        return its.files(paths[3 * rank : 3 * rank + 5]).interleave(its.read_jsonl, cycle=2)

    only_problem(audit(make, world_size=2), "Stage 1, files,", "3.jsonl", "lists of files overlap")


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize(
    "read", [its.read_jsonl, lambda paths: its.files(paths).interleave(its.read_jsonl, cycle=1)]
)
def test_slices_of_a_list_of_files_that_leave_a_gap(paths, read, steps):
    def make(rank, world_size):
        share = 7 // world_size  # The last file is held out on purpose.
        return read(paths[:7][rank * share : (rank + 1) * share])

    report = audit(make, world_size=3, steps=steps)
    only_problem(report, "No rank lists 1 file", "6.jsonl", "Stage 1,", "files(...).shard(")
    assert report.missed is None
    fitting = audit(make, world_size=7, steps=steps)
    assert fitting.problems == [] and "own list" not in str(fitting)


def test_a_gap_is_put_down_to_the_source_that_has_it(paths, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("0\n" * 9)

    def make(rank, world_size):
        code = its.read_jsonl(paths[rank::world_size]).repeat()
        web = its.read_jsonl(sorted(tmp_path.iterdir())[rank * (n := 3 // world_size) :][:n])
        return its.mix({"code": code, "web": web.repeat()})

    only_problem(audit(make, world_size=2, steps=9), "No rank lists", 'source "web"')


def test_a_second_shard_after_a_repeat_draws_records_by_chance():
    def make(*share):
        return its.range(400).shard(*share).shuffle().repeat().shard(*share)

    # Each record does come in the end, but an epoch's worth of steps misses about a third.
    assert len({x for rank in range(4) for x in make(rank, 4).take(2000)}) == 400
    counts = Counter(x for rank in range(4) for x in make(rank, 4).take(100))
    report = audit(make, world_size=4, steps=100)
    assert len(counts) < 300 and report.repeated == sum(n > 1 for n in counts.values()) > 80
    only_problem(report, "stage 5, shard,", "only by chance", "Keep only one")


def test_a_repeat_that_opens_a_file_twice(paths):
    def make(rank, world_size):
        files = its.files(paths).shard(rank, world_size).repeat()
        return files.interleave(its.read_jsonl, cycle=4)

    only_problem(audit(make, world_size=4, steps=50), "Stage 4, interleave,", "Repeat after the")
    assert audit(make, world_size=2, steps=50).problems == []


def test_a_source_that_runs_dry(paths):
    sources = {"web": its.read_jsonl(paths[1:]), "code": its.read_jsonl(paths[0])}
    report = audit(lambda *_: its.mix(sources, weights={"web": 1, "code": 1}))
    assert report.shares == {"code": (0.125, 0.5), "web": (0.875, 0.5)}
    only_problem(report, '"code" is starved', "Stage 2, mix,", "repeat() on the sources")


def test_a_source_that_a_later_filter_starves():
    mixed = its.mix({"a": its.range(100).repeat(), "b": its.range(100, 200).repeat()})
    report = audit(lambda *_: mixed.filter(lambda x: x < 110).batch(10), steps=100)
    only_problem(report, '"b" is starved', "Stage 4, filter,", "before the mix")


def test_ranks_with_unequal_steps(paths):
    def make(rank, world_size):
        return (
            its.files(paths).shard(rank, world_size).interleave(its.read_jsonl, cycle=1).batch(50)
        )

    report = audit(make, world_size=3)
    assert report.steps == [30, 30, 20]
    only_problem(report, "20 on rank 2 to 30 on rank 0", "Stage 2, shard,", "Shard the records")


def test_a_filter_after_the_shard_makes_steps_unequal():
    def make(rank, world_size):
        return its.range(600).shard(rank, world_size).filter(lambda x: x % 4)

    only_problem(audit(make, world_size=2), "Stage 3, filter,", "Shard after that stage")


def test_validation_that_shares_a_file(paths):
    report = audit(lambda *_: its.read_jsonl(paths), against=lambda *_: its.read_jsonl(paths[7]))
    assert report.shared == 500
    only_problem(report, "Stage 1, read_jsonl,", "7.jsonl", "Take that file out")


def test_validation_that_leaks_from_the_second_epoch():
    def data():
        return its.from_arrays(np.arange(1000)).shuffle(reshuffle=True)

    options = {"against": lambda *_: data().take(100)}
    first = audit(lambda *_: data().skip(100), **options)
    assert first.shared == 0 and "epochs=2" in first.unknown[0]
    only_problem(first, "will leak later")
    report = audit(lambda *_: data().skip(100), epochs=2, **options)
    held_out, trained = (
        {int(x) for epoch in (0, 1) for x in part.iterate(epoch)}
        for part in (data().take(100), data().skip(100))
    )
    assert report.shared == len(held_out & trained)
    only_problem(report, "from epoch 1 on", "Stage 2, shuffle,", "split(")


def test_the_same_order_in_every_epoch():
    fixed = its.range(100).shuffle(reshuffle=False)
    only_problem(audit(lambda *_: fixed, epochs=2), "Stage 2, shuffle,", "Remove that argument")
    only_problem(audit(lambda *_: fixed.repeat(), steps=300), "Every pass", "Stage 2, shuffle,")
    cached = its.range(100).shuffle().cache()
    only_problem(audit(lambda *_: cached, epochs=2), "Stage 3, cache,", "Shuffle after the cache")


def test_a_buffer_that_is_far_too_small(paths):
    report = audit(lambda *_: its.read_jsonl(paths).shuffle(buffer=10).batch(8))
    assert report.order_correlation > 0.99
    only_problem(report, "Stage 2, shuffle,", "buffer=10", "500 records", "indexed=True")


def test_a_file_under_two_paths(paths, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(paths[0])
    report = audit(lambda *_: its.read_jsonl([paths[0], tmp_path / "link.jsonl"]))
    assert (report.records, report.repeated) == (500, 500)
    only_problem(report, "twice", "List each file once")
    twice = its.concat(its.read_jsonl(paths[:2]), its.read_lines(tmp_path / "link.jsonl"))
    only_problem(audit(lambda *_: twice), "Stage 2, concat,", "0.jsonl")


def test_shards_that_do_not_fit_the_ranks(paths):
    report = audit(lambda rank, _: its.range(100).shard(rank, 4), world_size=2)
    assert report.missed == 50
    only_problem(report, "Stage 2, shard,", "nobody takes index=2")
    only_problem(audit(lambda _, n: its.range(100).shard(0, n), world_size=2), "its own index")
    twice = audit(lambda *share: its.range(100).shard(*share).shard(*share), world_size=2)
    only_problem(twice, "Stage 3, shard,", "Keep only one")
    files = its.files(paths).shard(0, 2).interleave(its.read_jsonl, cycle=1)
    report = audit(lambda *_: files)
    assert (report.records, report.missed) == (None, None)
    only_problem(report, "4 files never came")


def test_ranks_that_draw_the_same_sample():
    only_problem(audit(lambda *_: its.range(500).sample(99), world_size=2), "Stage 2, sample,")


def test_a_short_run_on_a_vast_corpus_finds_what_the_pipelines_show():
    def run(make):
        return audit(lambda *share: make(its.range(10**15), *share).batch(8), world_size=4, steps=9)

    sound = run(lambda data, *share: data.shuffle().shard(*share))
    assert (sound.records, sound.missed, sound.repeated, sound.problems) == (10**15, None, 0, [])
    assert "cannot show records that are missed" in sound.unknown[0]
    only_problem(run(lambda data, r, n: data.shuffle(seed=r).shard(r, n)), "same seed")
    only_problem(run(lambda data, r, _: data.shuffle(seed=r)), "no shard")


def tokens(number):
    return [1] * (number % 13 + 1)


SOUND = {
    "validation": lambda data, share: data.shard(*share).batch(7),
    "shuffled": lambda data, share: data.shuffle().shard(*share, drop_remainder=True).batch(8),
    "repeat": lambda data, share: data.shuffle().shard(*share).repeat(2.5),
    "repeat first": lambda data, share: data.repeat(2).shuffle().shard(*share),
    "endless": lambda data, share: data.shuffle().repeat().shard(*share).take(500),
    "sample": lambda data, share: data.sample(900).shard(*share),
    "own samples": lambda data, share: data.sample(900, seed=share[0]),
    "split": lambda data, share: data.split([0.8, 0.2])[0].shuffle().shard(*share),
    "windows": lambda data, share: its.zip(data, data.skip(1), data.skip(2)).shard(*share),
    "pack, then shard": lambda data, share: data.shuffle().map(tokens).pack(5).shard(*share),
    "flat_map, then shard": lambda data, share: data.flat_map(tokens).shard(*share),
    "lanes": lambda data, share: its.lanes(
        lambda lane: data.shuffle().shard(lane, 6), 6, rank=share[0], world_size=share[1]
    ),
    "mix": lambda data, share: (
        its.mix({"a": data.repeat(), "b": its.range(7).repeat()}, weights={"a": 1, "b": 3})
        .shard(*share)
        .take(300)
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_pipeline_has_no_problem(name):
    report = audit(lambda *share: SOUND[name](its.range(301), share), world_size=3, epochs=2)
    assert (report.problems, report.missed) == ([], 0)
    assert len(report.unknown) == ("then shard" in name)  # Their functions may look numbers up.
    assert bool(report.repeated) == any(x in name for x in ("repeat", "endless", "sample", "mix"))
