import itertools
import json
import os
import signal

import pytest
from tqdm import tqdm

import iterstate as its

from ..support import python, spawn
from .helpers import DATA, job


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_lets_the_step_finish_saves_and_calls_the_earlier_handler(tmp_path, number):
    events = []

    def handler(got, _):
        events.append((got, its.Saver(tmp_path, {}).steps()))

    earlier = signal.signal(number, handler)
    try:
        with pytest.raises(its.Preempted) as caught:
            job(
                tmp_path,
                stop_at=4,
                how=lambda: os.kill(os.getpid(), number) or events.append("body"),
            )
        assert signal.getsignal(number) is handler
        assert (caught.value.code, events) == (128 + number, ["body", (number, [4])])
        source = iter(DATA)
        for _ in its.Saver(tmp_path / "other", {"data": source}).loop(source):
            os.kill(os.getpid(), number)
            break
        assert len(events) == 3
    finally:
        signal.signal(number, earlier)


@pytest.mark.slow
@pytest.mark.soak_except(".prefetch(2)")
@pytest.mark.parametrize("rest", ["", ".prefetch(2)", ".map(int, workers=1)"])
def test_a_signal_does_not_wait_for_a_stalled_source(tmp_path, rest):
    code = f"""
        import threading
        def source(x):
            if x == 3 and sys.argv[2] == "stall":
                print("stalled", flush=True)
                threading.Event().wait()
            return x
        data, seen = iter(its.range(6).map(source){rest}), {{"all": []}}
        for step, x in its.Saver(sys.argv[1], {{"data": data, "seen": seen}}).loop(data):
            seen["all"].append(x)
        print(json.dumps(seen["all"]))
    """
    with spawn(code, tmp_path, "stall") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
    with spawn(code, tmp_path, "go") as process:
        assert json.load(process.stdout) == list(range(6))


def test_a_child_that_a_step_forks_still_ends_on_sigterm(tmp_path):
    code = """
        data = iter(its.range(1))
        for _ in its.Saver(sys.argv[1], {"data": data}).loop(data):
            if not (pid := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitpid(pid, 0)[1])
    """
    assert python(code, tmp_path) == "15\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "leave",
    [
        "for _ in (kept := tqdm(saver.loop(data), disable=False)): break",
        "for _ in (kept := saver.loop(data)): break",
        "for _ in enumerate(kept := saver.loop(data)): break",
        "with saver: next(kept := saver.loop(data))",
        "for _ in (kept := tqdm(saver.loop(data))): signal.raise_signal(15); break",
    ],
)
def test_sigterm_ends_the_process_after_the_loop_was_left(tmp_path, leave):
    code = f"""
        from tqdm import tqdm
        data = iter(its.range(9))
        saver = its.Saver(sys.argv[1], {{"data": data}})
        {leave}
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    """
    python(code, tmp_path, code_is=-signal.SIGTERM)


@pytest.mark.parametrize("wrap", ["enumerate(steps)", "zip(steps, range(9))"])
def test_a_signal_that_a_forgotten_loop_holds_sets_the_exit_code(tmp_path, wrap):
    code = f"""
        data = iter(its.range(9))
        steps = its.Saver(sys.argv[1], {{"data": data}}).loop(data)
        try:
            for _ in (kept := {wrap}):
                raise KeyError
        except KeyError:
            signal.raise_signal(signal.SIGTERM)
    """
    python(code, tmp_path, code_is=143)


def test_a_loop_that_is_left_and_entered_again_still_saves_on_a_signal(tmp_path):
    source = iter(DATA)
    saver = its.Saver(tmp_path, {"data": source})
    steps = saver.loop(source)
    assert next(steps)[0] == 1
    assert [step for step, _ in itertools.islice(steps, 2)] == [2, 3]
    with pytest.raises(its.Preempted):
        for _ in tqdm(steps, disable=True):
            signal.raise_signal(signal.SIGTERM)
    assert saver.steps() == [4]


@pytest.mark.slow
@pytest.mark.parametrize("signalled", ["all", "the other"])
def test_ranks_save_or_give_up_when_one_source_stalls(tmp_path, signalled):
    code = """
        import multiprocessing, threading
        from iterstate.checkpoint import shutdown
        from tests.checkpoint.helpers import pipe_group
        shutdown._GIVE_UP_SECONDS = 20 if sys.argv[2] == "all" else 1
        context = multiprocessing.get_context("fork")
        Group, stalled = pipe_group(), context.Event()

        def train(rank):
            Group.rank = rank
            def source(x):
                if (x, rank) == (3, 1):
                    stalled.set()
                    threading.Event().wait()
                return rank
            data = iter(its.range(9).map(source))
            for _ in its.Saver(sys.argv[1], {"data": data}, group=Group()).loop(data):
                pass

        ranks = [context.Process(target=train, args=[rank], daemon=True) for rank in range(2)]
        [rank.start() for rank in ranks]
        stalled.wait()
        chosen = ranks if sys.argv[2] == "all" else ranks[:1]
        [rank.terminate() for rank in chosen]
        [rank.join(30) for rank in chosen]
        print({rank.exitcode for rank in chosen}, its.Saver(sys.argv[1], {}).steps())
        [rank.kill() for rank in ranks]
    """
    assert python(code, tmp_path, signalled) == f"{{143}} {[3] if signalled == 'all' else []}\n"


SLOW_STORE = """
        import fsspec, logging, threading, time
        from fsspec.implementations.memory import MemoryFileSystem
        from iterstate.checkpoint import shutdown
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        shutdown._GIVE_UP_SECONDS = 1

        class Slow(MemoryFileSystem):
            def pipe_file(self, path, data, **options):
                delay(path, data)
                super().pipe_file(path, data, **options)

        fsspec.register_implementation("memory", Slow, clobber=True)
        data, model = iter(its.range(9)), {}
        saver = its.Saver("memory://run", {"data": data, "model": model})
"""


@pytest.mark.slow
@pytest.mark.parametrize("then", ["pass", "break"])
def test_a_signalled_job_names_a_stalled_store_and_ends(then):
    pytest.importorskip("fsspec")
    code = f"""{SLOW_STORE}
        def delay(path, data):
            if "rank-0" in path:
                threading.Event().wait()
        for step, _ in saver.loop(data, every_steps=1):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)
                {then}
    """
    assert python(code, code_is=143).splitlines() == [
        'got a signal, and waiting up to 1 s for "memory://run"',
        '"memory://run" did not answer for 1 s. Exiting without waiting',
    ]


@pytest.mark.slow
@pytest.mark.soak
def test_a_slow_save_that_makes_progress_outlasts_the_limit():
    pytest.importorskip("fsspec")
    code = f"""{SLOW_STORE}
        def delay(path, data):
            time.sleep(len(data) / 4e6)
        model["w"] = os.urandom(8 << 20)
        try:
            for _ in saver.loop(data):
                signal.raise_signal(signal.SIGTERM)
        except its.Preempted:
            print(saver.steps())
    """
    assert python(code).endswith("[1]\n")
