"""The elements and seconds of `stats()`. Times are checked only where a stage sleeps."""

import json
import threading
import time
from functools import partial

import numpy as np
import pytest

import iterstate as its

from ...executors import KINDS, dask_warns, executor_of
from ...support import restored, state_after, take


def made(reader):
    return [(row["stage"], row["elements"]) for row in reader.stats()]


def after_all(pipeline):
    iterator = iter(pipeline)
    for _ in iterator:
        pass
    return iterator


def nap(x, seconds=0.02):
    time.sleep(seconds)
    return x


def assert_only_map_is_slow(reader, least):
    """Waiting for the map, if it were counted, would give another stage about as much."""
    rows = reader.stats()
    (slow,) = [row["seconds"] for row in rows if row["stage"] == "map"]
    assert slow >= least
    assert all(0 <= row["seconds"] < slow / 3 for row in rows if row["stage"] != "map")


def test_there_is_a_plain_row_for_each_stage_from_the_start():
    pipeline = its.from_arrays(np.arange(10)).shuffle().map(int).filter(lambda x: x % 2).batch(2)
    kinds = ["from_arrays", "shuffle", "map", "filter", "batch"]
    assert iter(pipeline).stats() == [{"stage": k, "elements": 0, "seconds": 0.0} for k in kinds]
    iterator = after_all(pipeline)
    assert made(iterator) == list(zip(kinds, [10, 10, 10, 5, 3], strict=True))
    assert json.loads(json.dumps(iterator.stats())) == iterator.stats()


@pytest.mark.parametrize("count", [1, 2, 5, 3000])
def test_a_block_at_hand_counts_only_as_far_as_it_was_used(count):
    plain, kept = iter(its.range(9000)), iter(its.range(9000).map(abs).filter(lambda x: x % 2))
    take(plain, count), take(kept, count)
    assert made(plain) == [("range", count)]
    assert made(kept) == [("range", 2 * count), ("map", 2 * count), ("filter", count)]


def test_inputs_come_before_their_reader_and_passes_are_summed(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("1\n2\n3\n")
    lines = its.files(tmp_path / "*").interleave(its.read_lines, cycle=2).repeat(2)
    assert made(after_all(its.concat(lines, its.read_lines(tmp_path / "a", indexed=True)))) == [
        *[("files", 4), ("read_lines", 12), ("interleave", 12), ("repeat", 12)],
        *[("read_lines", 3), ("concat", 15)],
    ]


def test_what_is_skipped_or_cached_is_not_made():
    sharded = after_all(its.range(12).map(abs).shard(0, 3).skip(1))
    assert made(sharded) == [("range", 3), ("map", 3), ("shard", 3), ("skip", 3)]
    cached = after_all(its.range(4).map(abs).cache().repeat(3))
    assert made(cached) == [("range", 4), ("map", 4), ("cache", 12), ("repeat", 12)]


def test_a_loader_sums_its_epochs_and_a_switch_names_its_pipelines():
    loader = its.Loader(its.range(4).map(abs, workers=2).prefetch(2))
    assert [len(list(loader)) for _ in range(3)] == [4, 4, 4]
    assert made(loader) == [("range", 12), ("map", 12), ("prefetch", 12)]
    loader.close()
    switch = its.Switch({"a": its.range(3), "b": its.range(3)})
    next(switch)
    assert [(row["pipeline"], row["elements"]) for row in switch.stats()] == [("a", 1), ("b", 0)]


def test_a_restore_starts_from_zero_whatever_it_reads_again():
    pipeline = its.range(99).map(abs).shuffle(buffer=5, save="replay")
    iterator = restored(pipeline, state_after(pipeline, 30))
    assert [(row["elements"], row["seconds"]) for row in iterator.stats()] == [(0, 0)] * 3
    take(iterator, 4)
    assert made(iterator) == [("range", 4), ("map", 4), ("shuffle", 4)]


def test_the_figures_outlast_an_error_and_a_close():
    failures = [3]

    def flaky(x):
        if x in failures:
            raise OSError(failures.pop())
        return nap(x)

    iterator = iter(its.range(6).map(flaky).batch(1))
    take(iterator, 3)
    with pytest.raises(OSError):
        next(iterator)
    next(iterator), iterator.close(), list(iterator)
    assert made(iterator) == [("range", 7), ("map", 6), ("batch", 6)]
    assert iterator.stats()[1]["seconds"] >= 0.12


def lane(_):
    return its.range(10).map(nap)


@pytest.mark.slow_except("map threads")
@pytest.mark.parametrize(
    "make",
    [
        lambda: its.range(20).map(nap).filter(bool),
        lambda: its.range(20).map(nap).shuffle().batch(4),
        lambda: its.range(20).map(nap, workers=2).batch(2).prefetch(2),
        lambda: its.lanes(lane, 2, workers=2).batch(2),
    ],
    ids=["at hand", "by position", "map threads", "lane threads"],
)
def test_time_goes_to_the_stage_that_spent_it(make):
    assert_only_map_is_slow(after_all(make()), 0.4)


@pytest.mark.soak_except("thread", "thread pool", "process")
@pytest.mark.slow_except("thread")
@dask_warns
@pytest.mark.parametrize("kind", KINDS)
def test_workers_report_their_elements_and_time(kind):
    with executor_of(kind) as executor:
        slow = partial(time.sleep, 0.01)
        numbers = its.range(3).map(lambda _: slow())
        lanes = its.lanes(lambda _: numbers, 2, workers=1, executor=executor)
        mapped = its.range(6).map(lambda _: slow(), workers=1, executor=executor)
        ahead = numbers.repeat(2).prefetch(2, executor=executor)
        for pipeline, more in [(lanes, ["lanes"]), (mapped, []), (ahead, ["repeat", "prefetch"])]:
            iterator = after_all(pipeline)
            assert made(iterator) == [(stage, 6) for stage in ["range", "map", *more]]
            assert iterator.stats()[1]["seconds"] >= 0.06


def test_filling_a_buffer_does_not_hide_the_stages_after_it():
    mixed = its.mix({"a": its.range(30_000), "b": its.range(30_000)}).shuffle(buffer=5000)
    assert_only_map_is_slow(after_all(mixed.map(nap).batch(2).take(15)), 0.6)


def test_a_stage_that_turns_slow_in_a_quick_pipeline_is_found():
    turning = its.range(50_030).map(lambda x: nap(x) if x % 2000 == 1999 else x).batch(10)
    assert_only_map_is_slow(after_all(turning), 0.25)


def test_another_thread_sees_counts_that_only_grow():
    iterator = iter(its.range(300).map(abs).repeat(100).prefetch(3))
    reader = threading.Thread(target=list, args=(iterator,))
    reader.start()
    seen = [made(iterator)[1][1]]
    while reader.is_alive():
        seen.append(made(iterator)[1][1])
        time.sleep(0.001)
    assert seen == sorted(seen) and seen[-1] <= 30_000 == made(iterator)[1][1]


@pytest.mark.parametrize("step", [lambda p: p.map(abs), lambda p: p.skip(0), lambda p: p.take(9)])
def test_the_deepest_pipeline_works(step):
    pipeline = its.range(4)
    for _ in range(255):
        pipeline = step(pipeline)
    iterator = restored(pipeline, state_after(pipeline, 1))
    assert list(iterator) == [1, 2, 3]
    assert [row["elements"] for row in iterator.stats()] == [3] * 256
