import contextlib
import gc
import threading
from itertools import islice

import pytest

import iterstate as its

from ..support import (
    our_threads,
    python,
    wait_for,
)


@pytest.mark.slow
def test_a_dropped_iterator_leaves_no_threads_and_does_not_hold_up_the_exit():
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


@pytest.mark.slow_except("iter-speed0")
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


@pytest.mark.slow
def test_ctrl_c_while_threads_start_leaves_none_after_close():
    python("""
        import random, threading
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer.
        random = random.Random(0)
        for _ in range(300):
            iterator = iter(its.range(10**9).prefetch(1).map(int, workers=6))
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                for _ in zip(range(2000), iterator):
                    pass
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            iterator.close()
            assert len(threading.enumerate()) == 1, threading.enumerate()
    """)
