import itertools
import random
import subprocess
import sys
import threading

import pytest

import iterstate as its
from iterstate.cli import main

from ..support import ROOT, read, take


def ledger_of(pipeline, state=None, **options):
    ledger = its.Ledger(iter(pipeline))
    if state:
        ledger.load_state_dict(state, **options)
    return ledger


def test_open_tickets_come_first_after_any_number_of_restores():
    pipeline = its.range(10, 16).prefetch(2)
    ledger = ledger_of(pipeline)
    take(ledger, 4)
    ledger.done(2), ledger.done(0)
    ledger = ledger_of(pipeline, ledger.state_dict())
    assert (ledger.pending, next(ledger)) == ([1, 3], (1, 11))
    with ledger_of(pipeline, ledger.state_dict()) as ledger:
        ledger.done(3)  # It need not be delivered again first.
        assert list(ledger) == [(1, 11), (4, 14), (5, 15)]


def test_a_retry_gives_the_element_once_more_as_it_first_was():
    ledger = ledger_of(its.range(1).map(lambda x: [x]))
    for _ in range(2):
        ((ticket, element),) = ledger
        assert element == [0]
        element.append("changed")
        ledger.retry(ticket), ledger.retry(ticket)


@pytest.mark.parametrize("method", ["done", "retry"])
@pytest.mark.parametrize("ticket", [0, 2, -1, "1", None])
def test_an_unknown_or_settled_ticket_is_an_error(method, ticket):
    ledger = ledger_of(its.range(5))
    take(ledger, 2), ledger.done(0)
    with pytest.raises(ValueError, match="is not open"):
        getattr(ledger, method)(ticket)
    assert ledger.pending == [1]


def test_only_iterators_are_taken_and_only_the_ledger_is_saved(tmp_path):
    for other in (its.range(3), its.Loader(its.range(3)), iter([1])):
        with pytest.raises(TypeError, match="iter\\(pipeline\\)"):
            its.Ledger(other)
    iterator = iter(its.range(3))
    with pytest.raises(ValueError, match='"raw" is saved by the Ledger'):
        its.Saver(tmp_path, {"raw": iterator, "ledger": its.Ledger(iterator)})


def test_an_error_of_the_source_opens_no_ticket_and_a_skip_is_saved():
    pipeline = its.range(-1, 2).map(lambda x: 6 // x)
    ledger = its.Ledger(iterator := iter(pipeline))
    next(ledger)
    with pytest.raises(ZeroDivisionError):
        next(ledger)
    iterator.skip(1)
    assert list(ledger_of(pipeline, ledger.state_dict())) == [(0, -6), (1, 6)]


def test_a_refused_state_changes_nothing_and_a_change_is_warned_of():
    old = ledger_of(its.range(4))
    take(old, 2)
    new = ledger_of(its.range(4).map(str))
    next(new)
    with pytest.raises(its.MismatchError, match="stages"):
        new.load_state_dict(old.state_dict())
    assert new.pending == [0]
    with pytest.warns(UserWarning, match="was added|2 open tickets") as caught:
        new.load_state_dict(old.state_dict(), allow={"stages"})
    assert (len(caught), list(new)) == (2, [(0, 0), (1, 1), (2, "2"), (3, "3")])


def test_settling_and_saving_do_not_wait_for_the_source():
    entered, released = threading.Event(), threading.Event()

    def stall(x):
        if x == 1:
            entered.set(), released.wait()
        return x

    ledger = ledger_of(its.range(3).map(stall))
    next(ledger)
    (reader := threading.Thread(target=next, args=[ledger])).start()
    entered.wait()
    ledger.retry(0)
    assert next(ledger) == (0, 0)
    ledger.done(0)
    state = ledger.state_dict()
    released.set(), reader.join()
    assert list(ledger_of(its.range(3).map(stall), state)) == [(1, 1), (2, 2)]


def test_a_state_taken_while_threads_read_lacks_no_element():
    pipeline, interval = its.range(3000).map(abs), sys.getswitchinterval()
    ledger, states = ledger_of(pipeline), []
    threads = [threading.Thread(target=list, args=[ledger]) for _ in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads) or not states:
            states.append(ledger.state_dict())
    finally:
        sys.setswitchinterval(interval)
    for state in random.Random(0).choices(states, k=10):
        assert list(ledger_of(pipeline, state)) == list(enumerate(read(pipeline)))


@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 2, 2), (3, 2, 3)])
def test_open_tickets_are_dealt_out_at_a_new_world_size(sizes):
    state, settled, elements = None, [], {}
    for size, steps in zip(sizes, [5, 9, None], strict=True):
        ranks = [ledger_of(its.range(60).shard(rank, size), state) for rank in range(size)]
        for ledger in ranks:
            for ticket, x in take(ledger, steps and len(ledger.pending) + steps):
                assert elements.setdefault(ticket, x) == x
                if x % 3 or steps is None:
                    ledger.done(ticket), settled.append(x)
        state = its.merge_states([ledger.state_dict() for ledger in ranks])
    assert sorted(settled) == list(range(60))


@pytest.mark.parametrize("sizes", [(2, 4, 1), (4, 2, 4)])
@pytest.mark.parametrize("in_lanes", [False, True])
def test_ranks_that_stood_apart_take_a_new_world_size(sizes, in_lanes):
    def prompts(rank, size):
        if not in_lanes:
            return its.range(200).shuffle().shard(rank, size).map(int).prefetch(2)
        lane = lambda i: its.range(i, 200, 4).shuffle(buffer=5)  # noqa: E731
        return its.lanes(lane, 4, rank=rank, world_size=size)

    state, settled, elements = None, [], {}
    for size, steps in zip(sizes, [5, 3, None], strict=True):
        ranks = [ledger_of(prompts(rank, size), state) for rank in range(size)]
        for rank, ledger in enumerate(ranks):
            for ticket, x in take(ledger, steps and len(ledger.pending) + steps + rank % 2 * 7):
                assert elements.setdefault(ticket, x) == x
                if x % 3 or steps is None:
                    ledger.done(ticket), settled.append(x)
        state = its.merge_states([ledger.state_dict() for ledger in ranks])
    assert sorted(settled) == list(range(200))


def test_a_loop_puts_back_what_it_could_not_deliver(tmp_path, capsys):
    failures = itertools.chain([False, False, False, True], itertools.repeat(False))
    ledger = ledger_of(its.range(6).map(lambda x: 1 // 0 if next(failures) else x))
    saver, seen = its.Saver(tmp_path, {"prompts": ledger}), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(pairs for _, pairs in saver.loop(ledger, accumulate=2))
    seen.extend(pairs for _, pairs in saver.loop(ledger, accumulate=2))
    assert seen == [[(i, i), (i + 1, i + 1)] for i in (0, 2, 4)]
    main(["show", str(tmp_path)])
    assert "6 open tickets" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "kills", [3, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.soak])]
)
@pytest.mark.usefixtures("no_alarms")
def test_eight_threads_settle_each_element_once_through_kills(tmp_path, kills):
    command = [sys.executable, ROOT / "docs/examples/async_rollouts.py", tmp_path, str(kills)]
    output = subprocess.check_output(command, text=True)
    assert output.startswith(f"After {kills} kills, each of {250 * kills} prompts was settled once")
    assert kills == 3 or int(output.split()[-5]) > kills  # Tickets were open at the restores.


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("gone", range(4))
@pytest.mark.parametrize("steps", [(60, 60), (55, 62)])
def test_a_new_world_size_is_taken_passes_after_a_file_was_removed(tmp_path, shuffled, gone, steps):
    paths = [tmp_path / str(n) for n in range(5)]
    for path in paths:
        path.write_text("".join(f"{path.name}:{i}\n" for i in range(5)))

    def ranks(size, state, **options):
        lines = its.read_lines(paths, indexed=True)
        lines = (lines.shuffle() if shuffled else lines).repeat(9)
        return [ledger_of(lines.shard(rank, size), state, **options) for rank in range(size)]

    def settle(ledgers, counts):
        for ledger, n in zip(ledgers, counts, strict=True):
            for ticket, line in take(ledger, n):
                ledger.done(ticket), settled.append(line)
        return its.merge_states([ledger.state_dict() for ledger in ledgers])

    settled = []
    state = settle(ranks(2, None), (1, 4))
    del paths[gone]
    state = settle(ranks(2, state, allow={"data"}), steps)
    settle(ranks(3, state), [None] * 3)
    kept = [line for path in paths for line in path.read_text().split()]
    assert [settled.count(line) for line in kept] == [9] * 20
