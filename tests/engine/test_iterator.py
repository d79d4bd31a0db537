"""Restoring, changes and failures. The numbered cases are faults that other loaders have had."""

import contextlib
import gc
import io
import json
import os
import signal
import threading
import time
import weakref
from itertools import islice

import numpy as np
import pytest

import iterstate as its
from iterstate.sources import iterable

from ..support import (
    assert_exact,
    our_threads,
    plain,
    python,
    read,
    restored,
    state_after,
    take,
    wait_for,
)


def shuffled(n=40):
    return its.range(n).shuffle(buffer=7).map(lambda x: x * 2).prefetch(3)


def counting(calls):
    return lambda x: calls.append(x) or x


def fail_on(bad):
    def fn(x):
        if x == bad:
            raise KeyError(x)
        return x

    return fn


def test_case_1_loading_into_a_running_or_finished_iterator():
    pipeline, state = shuffled(), state_after(shuffled(), 11)
    assert len(pipeline) == 40
    iterator = iter(pipeline)
    take(iterator, 20)
    for _ in range(2):
        iterator.load_state_dict(state)
        assert list(iterator) == read(pipeline)[11:]


def test_case_2_a_restore_of_a_restore():
    iterator = restored(its.range(10), state_after(its.range(10), 3))
    take(iterator, 3)
    state = iterator.state_dict()
    again = restored(its.range(10), state).state_dict()
    assert again == state
    assert next(restored(its.range(10), again)) == 6


@pytest.mark.parametrize("save", ["contents", "replay"])
def test_case_3_a_buffer_larger_than_the_data(save):
    assert assert_exact(lambda: its.range(12).shuffle(buffer=1000, save=save)) == 12


def test_case_4_a_reader_that_works_in_blocks(tmp_path):
    (tmp_path / "a").write_text("".join(f"{i}\n" for i in range(5000)))
    blocks = its.range(5000).batch(1000).unbatch()
    for pipeline in (its.read_lines(tmp_path / "a").map(int), blocks.map(int)):
        assert next(restored(pipeline, state_after(pipeline, 200))) == 200


def test_case_5_work_read_ahead_is_not_counted():
    calls = []
    with iter(its.range(100).map(counting(calls)).prefetch(8)) as iterator:
        take(iterator, 3)
        wait_for(lambda: len(calls) == 11)
        assert iterator.state_dict() == state_after(its.range(100).map(int), 3)
    assert len(calls) == 11


def test_case_8_a_map_that_changes_its_argument():
    rows = [{"n": i, "a": np.full(2, i)} for i in range(30)]

    def change(row):
        row["n"] += 100
        row["a"] *= 2
        return row

    assert (
        assert_exact(lambda: its.from_sequence(rows).shuffle(buffer=5).map(change).prefetch(4))
        == 30
    )
    assert plain(rows) == plain([{"n": i, "a": np.full(2, i)} for i in range(30)])


@pytest.mark.parametrize(
    "rest",
    [
        lambda p: p,
        lambda p: p.shuffle().repeat().shard(1, 3).batch(2),
        lambda p: p.shuffle(buffer=100),
        lambda p: p.shuffle(buffer=100, save="replay"),
    ],
)
def test_case_9_a_restore_costs_the_same_anywhere(rest):
    def cost(position):
        calls = []
        pipeline = rest(its.range(2_000_000).map(counting(calls)))
        with iter(rest(its.range(2_000_000).map(int))) as iterator:
            iterator.skip(position)
            next(restored(pipeline, iterator.state_dict()))
        return len(calls)

    assert cost(1_000_000) == cost(10) <= 100


def test_case_10_the_state_survives_json_and_torch():
    torch = pytest.importorskip("torch")
    pipeline = its.range(12).map(lambda x: {"b": b"", "a": np.full(2, x)}).shuffle(buffer=4)
    for position in range(13):
        state, file = state_after(pipeline, position), io.BytesIO()
        assert list(state) == ["iterstate"] and state["iterstate"].isascii()
        torch.save(json.loads(json.dumps(state)), file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert plain(list(restored(pipeline, state))) == plain(read(pipeline)[position:])


def test_case_11_a_function_that_cannot_be_pickled():
    lock = threading.Lock()
    assert assert_exact(lambda: its.range(5).map(lambda x: x + lock.locked())) == 5


BASE = its.range(100).shuffle(buffer=10).map(int)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (its.range(100).shuffle(buffer=10, seed=1).map(int), "stage 2, shuffle, .*seed=0 .*seed=1"),
        (its.range(100).shuffle(buffer=11).map(int), "buffer=10 .*buffer=11. Set buffer=10"),
        (its.range(100).shuffle(buffer=10, reshuffle=False).map(int), "reshuffle=True"),
        (its.range(100).shuffle().map(int), "buffer=10"),
        (BASE.filter(bool), "range > shuffle > map and now are range > shuffle > map > filter"),
        (its.range(100).map(int), "stage 1, range, stands where shuffle was"),
        (its.range(200).shuffle(buffer=10).map(int), 'stop=100 .*stop=200.*allow={"data"}'),
        (its.range(50).shuffle(buffer=10).map(int), "stop=100 .*stop=50"),
        (
            its.range(100).to_device(int).shuffle(buffer=10).map(int),
            "to_device before it was added",
        ),
    ],
)
def test_case_15_a_change_is_refused_and_nothing_changes(pipeline, message):
    iterator = pipeline.iterate()
    head = take(iterator, 2)
    with pytest.raises(its.MismatchError, match=message):
        iterator.load_state_dict(state_after(BASE, 30))
    assert head + list(iterator) == read(pipeline)


def test_case_16_a_new_batch_size():
    def make(size):
        return its.range(100).shuffle().batch(size).map(list).prefetch(2)

    rest = list(restored(make(16), state_after(make(8), 3)))
    assert len(rest[0]) == 16
    assert [x for batch in read(make(8), 3) + rest for x in batch] == read(its.range(100).shuffle())


def test_limits_and_accumulation_may_change_at_the_end_only():
    numbers = its.range(24)
    state = state_after(numbers.batch(2).batch(3), 1)
    assert next(restored(numbers.batch(3).batch(2), state)).tolist() == [[6, 7, 8], [9, 10, 11]]
    assert list(restored(numbers.take(7), state_after(numbers.take(5), 9))) == [5, 6]
    assert list(restored(numbers.take(3), state_after(numbers.take(5), 4))) == []
    assert len(list(restored(numbers.repeat(3), state_after(numbers.repeat(1), 30)))) == 48
    assert list(restored(numbers.repeat(1), state_after(numbers.repeat(3), 30))) == []
    with pytest.raises(its.MismatchError, match="size=2"):
        restored(numbers.batch(3).skip(1), state_after(numbers.batch(2).skip(1), 1))


@pytest.mark.parametrize("speed", [{}, {"workers": 2}])
@pytest.mark.parametrize(
    "rest", [lambda p: p, lambda p: p.prefetch(4), lambda p: p.filter(lambda _: True).prefetch(2)]
)
def test_case_20_an_error_comes_again_until_it_is_skipped(rest, speed):
    def make():
        return rest(its.range(8).map(fail_on(3), **speed))

    iterator = iter(make())
    assert take(iterator, 3) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            next(iterator)
        assert "in stage 2, map, at position 3" in caught.value.__notes__
    assert iterator.skip(1) == 1
    assert list(restored(make(), iterator.state_dict())) == list(iterator) == [4, 5, 6, 7]


@pytest.mark.parametrize("save", ["contents", "replay"])
def test_skip_gets_past_a_failure_before_a_buffer(save):
    pipeline = its.range(30).map(fail_on(12)).shuffle(buffer=5, save=save)
    iterator, seen = iter(pipeline), []
    with pytest.raises(KeyError):
        seen.extend(iterator)
    iterator.skip(1)
    seen += take(iterator, 3)
    assert sorted(seen + list(restored(pipeline, iterator.state_dict()))) == [
        *range(12),
        *range(13, 30),
    ]


@pytest.mark.parametrize(
    "aligned", [lambda p: p.shuffle(), lambda p: p.shard(0, 2), lambda p: its.zip(p, its.range(9))]
)
def test_skip_never_shifts_pairs_or_shards(aligned):
    iterator = iter(aligned(its.range(9).map(fail_on(4))).filter(lambda _: True))
    with pytest.raises(KeyError, match="move the map after those"):
        iterator.skip(9)
    assert iterator.position == 0


@pytest.mark.parametrize(("workers", "ahead"), [(0, 0), (2, 0), (0, 3)])
def test_another_shard_s_failure_is_not_ours(workers, ahead):
    numbers = its.range(12).map(fail_on(5), workers=workers).prefetch(ahead)
    assert read(numbers.shard(0, 2)) == [0, 2, 4, 6, 8, 10]
    with pytest.raises(KeyError):
        read(numbers.shard(1, 2))


@pytest.mark.parametrize("speed", [{"workers": 1}, {"batch_size": 9}])
def test_an_error_that_waits_its_turn_does_not_keep_the_iterator_alive(speed):
    failing = its.range(9).map(fail_on(2)) if "workers" in speed else its.range(9)
    fn = int if "workers" in speed else lambda xs: list(map(fail_on(2), xs))
    iterator = iter(failing.map(fn, **speed))
    next(iterator)
    gone = weakref.ref(iterator)
    del iterator
    gc.collect()
    assert gone() is None


def test_a_retry_cannot_expand_an_iterator_again():
    iterator = iter(its.range(1).map(lambda _: iter(range(6))).flat_map(iter).map(fail_on(2)))
    with pytest.raises(KeyError):
        list(iterator)
    with pytest.raises(its.UnstorableError, match="holds an iterator"):
        next(iterator)


def test_a_restart_may_begin_to_skip_errors():
    state = state_after(its.range(6).map(fail_on(3)), 3)
    assert list(restored(its.range(6).map(fail_on(3), on_error="skip"), state)) == [4, 5]


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    "pipeline",
    [
        its.range(3).map(stop),
        its.range(3).map(stop, workers=1),
        its.range(3).random_map(stop),
        its.range(3).filter(stop).prefetch(1),
        its.range(3).flat_map(stop),
        its.range(3).scan(stop, 0),
        its.range(3).batch(2, collate=stop),
        its.range(3).interleave(stop, cycle=1),
        its.from_iterable(stop),
    ],
)
def test_stop_iteration_is_no_end_of_data(pipeline):
    with pytest.raises(RuntimeError, match="StopIteration"):
        read(pipeline)


def test_case_24_leaving_early_leaves_nothing():
    iterator = iter(its.range(10**6).map(int, workers=2).prefetch(2).batch(2).prefetch(2))
    assert not our_threads()
    next(iterator)
    assert len(our_threads()) == 4
    gc.disable()
    try:
        del iterator
        wait_for(lambda: not our_threads())
    finally:
        gc.enable()
    python("""
        import threading
        stuck = lambda x: threading.Event().wait() if x > 2 else x
        for speed in ({}, {"workers": 2}):
            globals()[repr(speed)] = iterator = iter(its.range(99).map(stuck, **speed).prefetch(5))
            next(iterator)
    """)


class Slow:
    """An iterable with state methods, which count their calls."""

    def __init__(self, log, seconds=0.0):
        self.at, self.log, self.seconds = 0, log, seconds

    def __iter__(self):
        while self.at < 1_000_000:
            self.at += 1
            self.log.append("read")
            yield self.at - 1

    def state_dict(self):
        self.log.append("state")
        time.sleep(self.seconds)
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_case_25_a_slow_state_dict_is_seldom_called():
    log = []
    pipeline = its.from_iterable(lambda: Slow(log, 0.2))
    state = state_after(pipeline, 10_000)
    assert log.count("state") == 1
    assert next(restored(pipeline, state)) == 10_000


def test_an_iterable_with_state_is_not_replayed(monkeypatch):
    monkeypatch.setattr(iterable, "_CHEAP_SECONDS", 60)  # However busy the machine is.
    log = []
    pipeline = its.from_iterable(lambda: Slow(log))
    state = state_after(pipeline.batch(1000), 100)
    log.clear()
    assert next(restored(pipeline.batch(1000), state))[0] == 100_000
    assert log.count("read") < 3000


def test_the_state_is_right_from_a_signal_handler_and_from_a_thread():
    states = []

    def ring(x):
        os.kill(os.getpid(), signal.SIGUSR2)
        return x

    def make(fn):
        return its.range(3000).shuffle(buffer=50).map(fn).batch(3, collate=list)

    iterator = iter(make(ring))
    earlier = signal.signal(signal.SIGUSR2, lambda *_: states.append(iterator.state_dict()))
    take(iterator, 5)
    signal.signal(signal.SIGUSR2, earlier)
    iterator = iter(make(int).prefetch(2))
    reader = threading.Thread(target=list, args=[iterator])
    reader.start()
    while reader.is_alive():
        states.append(iterator.state_dict())
    whole = read(make(int))
    for state in states[:200]:
        other = restored(make(int), state)
        assert whole[other.position :][:20] == take(other, 20)


def test_taking_the_state_does_not_wait_for_a_stalled_source():
    entered, release = threading.Event(), threading.Event()

    def stall(x):
        if x == 2:
            entered.set()
            release.wait()
        return x

    iterator = iter(its.range(5).map(stall))
    reader = threading.Thread(target=list, args=[iterator])
    reader.start()
    entered.wait()
    state = iterator.state_dict()
    release.set()
    reader.join()
    assert list(restored(its.range(5).map(int), state)) == [2, 3, 4]


def test_every_damaged_character_is_found():
    text = state_after(BASE, 5)["iterstate"]
    damaged = [text[:i] + ("A" if c != "A" else "B") + text[i + 1 :] for i, c in enumerate(text)]
    for bad in [*damaged, *(text[:i] for i in range(len(text))), text + "AAAA", "é"]:
        with pytest.raises(its.CorruptError, match="the state is damaged"):
            restored(BASE, {"iterstate": bad})


def test_other_things_are_no_state():
    with pytest.raises(its.MismatchError, match="not iterstate's"):
        restored(BASE, {"epoch": 1})
    with pytest.raises(TypeError, match="state_dict"):
        restored(BASE, "text")
    with pytest.raises(its.MismatchError, match="saved from a Loader and is now an Iterator"):
        restored(BASE, its.Loader(BASE).state_dict())
    with pytest.raises(ValueError, match="choices"):
        restored(BASE, state_after(BASE, 1), allow={"seed"})


def test_an_unstorable_element_is_located():
    with pytest.raises(
        its.UnstorableError, match=r"stage 3, shuffle, state\['held'\]\[0\]\['x'\]: a .*object"
    ):
        state_after(its.range(5).map(lambda _: {"x": object()}).shuffle(buffer=3), 1)


def test_a_closed_iterator_keeps_its_place():
    with iter(shuffled()) as iterator:
        head = take(iterator, 5)
    assert "at 5" in repr(iterator)
    assert head + list(iterator) == read(shuffled())


def test_a_second_pass_over_a_reshuffling_pipeline_warns_once():
    pipeline, fixed = its.range(5).shuffle(), its.range(5).shuffle(reshuffle=False)
    first = list(pipeline)
    with pytest.warns(UserWarning, match="Loader") as caught:
        assert list(pipeline) == list(pipeline) == first
    assert [warning.filename for warning in caught] == [__file__]
    assert list(fixed) == list(fixed)


@pytest.mark.parametrize(
    "make",
    [
        "iter(its.range(10**9))",
        "iter(its.range(10**9).map(int).prefetch(2))",
        "iter(its.read_lines(sys.argv[1]).repeat().enumerate().map(lambda pair: pair[0]))",
        "its.Loader(its.range(10**9).filter(lambda _: True))",
        "its.Switch({'a': its.range(10**9)})",
    ],
)
def test_ctrl_c_inside_next_never_counts_an_element_that_was_not_returned(make, tmp_path):
    (tmp_path / "lines").write_text("line\n" * 1000)
    code = f"""
        import random
        numbers, expected, random = {make}, 0, random.Random(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # Python drops an interrupt that lands in a finalizer.
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 1e-3)
        for _ in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -2.3))
                for number in numbers:
                    assert number == expected
                    expected += 1
            except KeyboardInterrupt:
                pass
        print(expected)
    """
    assert int(python(code, tmp_path / "lines")) > 0


@pytest.mark.parametrize("speed", [{}, {"workers": 2}])
@pytest.mark.parametrize("wrap", [iter, its.Loader, lambda p: iter(p.prefetch(2))])
def test_closing_from_another_thread_during_a_read_repeats_nothing(tmp_path, wrap, speed):
    (tmp_path / "lines").write_text("".join(f"{i}\n" for i in range(40_000)))
    entered, release, seen = threading.Event(), threading.Event(), []

    def pause(line):
        if line == "5":
            entered.set()
            release.wait()
        return int(line)

    def read_until_closed():
        with contextlib.suppress(RuntimeError):
            seen.extend(islice(items, 2))

    batches = its.read_lines(tmp_path / "lines").map(pause, **speed).filter(lambda x: x != 5)
    items = wrap(batches.batch(4, collate=list))
    reader = threading.Thread(target=read_until_closed)
    reader.start()
    entered.wait()
    items.close()
    release.set()
    reader.join()
    items.load_state_dict(items.state_dict())
    assert [x for batch in [*seen, *items] for x in batch] == [x for x in range(40_000) if x != 5]
    items.close()
    wait_for(lambda: not our_threads())


def test_closing_while_work_is_submitted_ends_cleanly():
    iterator, seen, errors = iter(its.range(3000).map(int, workers=2)), [], set()

    def read_all():
        while len(seen) < 3000:
            try:
                seen.append(next(iterator))
            except Exception as error:
                errors.add(repr(error))

    reader = threading.Thread(target=read_all)
    reader.start()
    while reader.is_alive():
        iterator.close()
        reader.join(0.001)
    iterator.close()
    assert seen == list(range(3000))
    assert errors <= {"RuntimeError('the iterator was closed while it was being read')"}
    wait_for(lambda: not our_threads())


def test_ctrl_c_while_threads_start_leaves_none_after_close():
    python("""
        import random, threading
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # Python drops an interrupt that lands in a finalizer.
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 1e-3)
        random = random.Random(0)
        for _ in range(300):
            iterator = iter(its.range(10**9).prefetch(1).map(int, workers=6))
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                for _ in iterator:
                    pass
            except KeyboardInterrupt:
                iterator.close()
            assert len(threading.enumerate()) == 1, threading.enumerate()
    """)


@pytest.mark.parametrize("ahead", [".prefetch(2)", ".map(int, workers=1, executor='process')"])
def test_a_forked_child_and_its_parent_both_read_on(ahead):
    python(f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        iterator = iter(its.range(500){ahead})
        next(iterator)
        if not (child := os.fork()):
            sys.exit(list(iterator) != list(range(1, 500)))
        assert os.waitpid(child, 0)[1] == 0
        assert list(iterator) == list(range(1, 500))
    """)


@pytest.mark.parametrize(
    "both",
    [
        lambda p: its.mix({"a": p, "b": p}),
        lambda p: its.concat(p, p),
        lambda p: its.lanes(lambda _: p.shard(0, 1), 2),
        lambda p: its.range(2).interleave(lambda _: p, cycle=2),
    ],
)
def test_skip_passes_only_the_element_that_failed(both):
    pipeline = both(its.from_sequence([1, 0, 2]).map(lambda x: 4 // x))
    iterator, seen, failures = iter(pipeline), [], 0
    while len(seen) < 4:
        try:
            seen.append(next(iterator))
        except ZeroDivisionError:
            failures += iterator.skip(1)
            iterator = restored(pipeline, iterator.state_dict())
    assert (sorted(seen), failures) == ([2, 2, 4, 4], 2)


def test_a_mismatch_lists_the_stages_as_they_were_written():
    opened = its.range(9).interleave(lambda n: its.range(n + 5), cycle=3)
    lanes = its.lanes(lambda _: its.range(9), 3)
    for pipeline, stages in [(opened, "range > interleave"), (lanes, "range > lanes")]:
        with pytest.raises(its.MismatchError, match=f"were {stages} and now are {stages} > map"):
            restored(pipeline.map(int), state_after(pipeline, 4))


@pytest.mark.parametrize(("depth", "grow"), [(250, lambda p: p.map(int)), (166, its.concat)])
def test_a_deep_pipeline_works_up_to_a_stated_limit(depth, grow):
    pipeline = its.range(3)
    for _ in range(depth):
        pipeline = grow(pipeline)
    assert assert_exact(lambda: pipeline) == 3
    with pytest.raises(ValueError, match="at most 256 stages deep"):
        for _ in range(256):
            pipeline = grow(pipeline)
