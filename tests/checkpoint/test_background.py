"""A background save whose wait is interrupted, or whose program ends."""

import json
import os
import signal
import threading

import pytest

import iterstate as its
from iterstate.store.storage import Folder

from ..support import python
from .helpers import saved


@pytest.mark.slow
def test_a_background_save_completes_when_the_program_exits(place):
    code = """
        model = {"w": np.random.default_rng(0).random(2_000_000)}
        saver = its.Saver(sys.argv[1], {"model": model}, storage_options=json.loads(sys.argv[2]))
        saver.save(1, wait=False)
    """
    options = place[1] and place[1] | {
        # Each request then looks up the name, which asyncio does through concurrent.futures.
        "endpoint_url": place[1]["endpoint_url"].replace("127.0.0.1", "localhost"),
        "config_kwargs": {
            "connector_args": {
                "force_close": True,
                "keepalive_timeout": None,
                "use_dns_cache": False,
            }
        },
    }
    python(code, place[0], json.dumps(options))
    assert its.Saver(place[0], {"model": {}}, storage_options=place[1]).restore() == 1


FULL_DISK = """
        import atexit, logging, multiprocessing, resource
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        def train():
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
            saver = its.Saver(sys.argv[1], {"model": {"w": os.urandom(100_000)}})
            saver.save(1, wait=False)
            return saver
"""


def test_a_lost_save_fails_the_process_after_its_other_exit_work(tmp_path):
    code = f"""{FULL_DISK}
        atexit.register(print, "before")
        notes = open(sys.argv[2], "w")
        notes.write("unflushed")
        train()
        atexit.register(print, "after")
    """
    lines = python(code, tmp_path / "run", tmp_path / "notes", code_is=1).splitlines()
    assert lines[1].startswith("step 1 was not saved") and lines[1].endswith("File too large")
    assert (lines[2:], (tmp_path / "notes").read_text()) == (["after", "before"], "unflushed")


def test_a_lost_save_fails_a_process_of_multiprocessing(tmp_path):
    code = f"""{FULL_DISK}
        (child := multiprocessing.get_context("fork").Process(target=train)).start()
        child.join()
        sys.exit(40 + child.exitcode)
    """
    python(code, tmp_path, code_is=41)


def test_a_failure_that_the_program_has_handled_leaves_the_exit_code_alone(tmp_path):
    code = f"""{FULL_DISK}
        try:
            train().wait()
        except its.Error:
            print("handled")
    """
    assert python(code, tmp_path).endswith("handled\n")


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "result"), [("ends", "0 [1]"), ("dies", "1 []")])
def test_ranks_commit_without_their_group_or_else_fail(tmp_path, fate, result):
    code = """
        import multiprocessing, time
        from iterstate.checkpoint.folder import write
        from tests.checkpoint.helpers import pipe_group
        write._EXIT_SECONDS = 30 if sys.argv[2] == "ends" else 0.2
        context = multiprocessing.get_context("fork")
        Group = pipe_group()

        def train(rank):
            Group.rank = rank
            its.Saver(sys.argv[1], {"own": {"rank": rank}}, group=Group()).save(1, wait=False)
            del Group.all_gather
            if rank and sys.argv[2] == "dies":
                os._exit(9)

        ranks = [context.Process(target=train, args=[rank]) for rank in range(2)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
        print(ranks[0].exitcode, its.Saver(sys.argv[1], {}).steps())
    """
    assert python(code, tmp_path, fate) == result + "\n"


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_wait_does_not_let_a_second_save_begin(tmp_path, monkeypatch, kind):
    (saver, box), go, put, writers = saved(tmp_path, [1], keep=1), threading.Event(), Folder.put, []

    def slow_put(*args):
        go.wait()
        writers.append(threading.current_thread().name)
        put(*args)

    def interrupt(*_):
        raise kind

    monkeypatch.setattr(Folder, "put", slow_put)
    box["step"] = 2
    saver.save(2, wait=False)
    earlier = signal.signal(signal.SIGUSR2, interrupt)
    timers = [threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR2])]
    timers += [threading.Timer(0.05, go.set)]
    try:
        with pytest.raises(kind):
            timers[0].start()
            saver.wait()
    finally:
        signal.signal(signal.SIGUSR2, earlier)
        timers[1].start()
    saver.save(2)
    files = len(writers) // 2
    assert files and writers == ["iterstate-save"] * files + ["MainThread"] * files
    assert (saved(tmp_path, [])[1], saver.steps()) == ({"step": 2}, [2])
