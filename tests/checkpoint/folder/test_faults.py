"""Every storage operation of a save fails, or is its last, in turn."""

import contextlib
import errno
import itertools
import os
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.folder import manifest
from iterstate.store import remote, storage

from ...support import python

LOCAL = ["fsync", "link", "replace", "unlink", "rmdir", "mkdir", "listdir", "scandir"]


class Crash(BaseException):
    """The process is gone: nothing that it tries from now on takes effect."""


@contextlib.contextmanager
def faulty(on_bucket, number, fault, after):
    """Make operation `number` fail, before or after it has its effect. Yields the calls so far."""
    calls, thread = [], threading.current_thread()

    def wrap(real):
        def call(*args, **kwargs):
            if threading.current_thread() is not thread:
                return real(*args, **kwargs)
            calls.append(real)
            if len(calls) > number + 1 and fault is Crash:
                raise Crash
            if len(calls) != number + 1:
                return real(*args, **kwargs)
            if after:
                with contextlib.suppress(OSError):
                    getattr(real(*args, **kwargs), "close", lambda: None)()
            raise fault(errno.ENOSPC, "No space left on device")

        return call

    with pytest.MonkeyPatch.context() as patch:
        targets = [(os, name) for name in LOCAL] + [
            (storage.Folder, "put"),
            (storage.Folder, "get"),
        ]
        for owner, name in [(storage.Bucket, "_run")] if on_bucket else targets:
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        yield calls


@pytest.mark.soak_except("again-OSError-disk", "next-Crash-disk")
@pytest.mark.slow
@pytest.mark.parametrize(
    "place", ["disk", pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.soak])], indirect=True
)
@pytest.mark.parametrize("fault", [OSError, Crash])
@pytest.mark.parametrize(
    ("start", "step"), [(3, 4), (3, 3), (2, 3)], ids=["next", "again", "branch"]
)
def test_a_restore_gives_the_old_or_the_new_checkpoint(place, fault, start, step, monkeypatch):
    monkeypatch.setattr(manifest, "_FILE_BYTES", 1)
    weights = np.random.default_rng(0).bytes(600_000)

    def open_run(folder):
        items = {"a": {}, "b": {"weights": weights}}
        return its.Saver(folder, items, keep=2, replicated=["b"], storage_options=place[1]), items

    def save(saver, items, step, label):
        items["a"]["label"] = items["b"]["label"] = label
        saver.save(step)

    for number, after in ((n, after) for n in itertools.count() for after in (False, True)):
        folder = f"{place[0]}/{number}-{after}"
        saver, items = open_run(folder)
        save(saver, items, 2, "older"), save(saver, items, 3, "old")
        saver.restore(start)
        failed = True
        with faulty(place[1], number, fault, after) as calls, contextlib.suppress(Crash):
            try:
                save(saver, items, step, "new")
                failed = False
            except its.Error as error:
                assert "No space left" in str(error) or "another job" in str(error)
        if len(calls) <= number:
            assert number > 7
            break
        fresh, found = open_run(folder)
        assert (fresh.restore(), found["a"]["label"]) in [(step, "new"), (3, "old")][: 1 + failed]
        assert found["b"] == {"weights": weights, "label": found["a"]["label"]}
        saver, items = (fresh, found) if fault is Crash else (saver, items)
        save(saver, items, 5, "later"), save(saver, items, 6, "last")
        aside = [name for name in saver._coordinator.store.names() if name.endswith("set-aside")]
        assert len(saver._coordinator.store.names()) == 4 + 2 * len(aside)


def test_a_kill_between_two_items_leaves_the_previous_checkpoint(tmp_path):
    code = """
        a, die = {"step": 1}, []
        b = its.External(lambda folder: die and os.kill(os.getpid(), 9), print)
        saver = its.Saver(sys.argv[1], {"a": a, "b": b})
        saver.save(1)
        a["step"] = 2
        die.append(True)
        saver.save(2)
    """
    python(code, tmp_path, code_is=-9)
    a, folders = {}, []
    saver = its.Saver(tmp_path, {"a": a, "b": its.External(folders.append, folders.append)})
    assert (saver.restore(), a, len(list(tmp_path.iterdir()))) == (1, {"step": 1}, 3)
    saver.save(2)
    assert len(list(tmp_path.iterdir())) == 4


def test_data_is_on_the_disk_before_its_manifest(tmp_path, monkeypatch):
    events, fsync, link = [], os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "link", lambda *paths: events.append("publish") or link(*paths))
    its.Saver(tmp_path / "run", {"a": {}}).save(1)
    at = events.index("publish")
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= set(events[:at])
    assert events[at + 1] == (tmp_path / "run").stat().st_ino


def test_a_pruned_manifest_is_off_the_disk_before_its_data(tmp_path, monkeypatch):
    saver, seen, fsync = its.Saver(tmp_path, {"a": {}}, keep=1), [], os.fsync
    saver.save(1)
    old = sorted(tmp_path.iterdir(), key=os.path.isdir)

    def watch(fd):
        if os.fstat(fd).st_ino == tmp_path.stat().st_ino:
            seen.append([path.exists() for path in old])
        fsync(fd)

    monkeypatch.setattr(os, "fsync", watch)
    saver.save(2)
    assert seen[-1] == [False, True]
    assert not any(path.exists() for path in old)


def test_a_save_above_the_file_size_limit_fails_and_leaves_nothing(tmp_path):
    code = """
        import resource
        model = {"w": b""}
        saver = its.Saver(sys.argv[1], {"model": model})
        saver.save(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        model["w"] = os.urandom(100_000)
        try:
            saver.save(2)
        except its.Error as error:
            print(error, saver.restore(), len(os.listdir(sys.argv[1])))
    """
    assert (
        python(code, tmp_path)
        == f'could not save step 2 in "{tmp_path}": [Errno 27] File too large 1 2\n'
    )


def test_transient_faults_are_retried_and_lasting_ones_are_named(s3, monkeypatch):
    url, options, _ = s3
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    saver, lost = its.Saver(url, {"a": {}}, storage_options=options), []
    fs = saver._coordinator.store.fs
    pipe_file = fs.pipe_file

    def lose_reply(path, *args, **kwargs):
        pipe_file(path, *args, **kwargs)
        if path not in lost or "00002" in path:
            lost.append(path)
            raise ConnectionResetError

    monkeypatch.setattr(fs, "pipe_file", lose_reply)
    saver.save(1)
    assert lost[-1].endswith("1.manifest")
    with pytest.raises(its.Error, match="could not save step 2"):
        saver.save(2)
    assert saver.restore() == 1
    with pytest.raises(its.Error, match="could not list.*bucket"):
        its.Saver("s3://no-such-bucket/run", {}, storage_options=options).restore()


def test_the_memory_store_saves_prunes_and_restores():
    saver = its.Saver("memory://run", {"a": {"x": 1}}, keep=1)
    saver.save(1), saver.save(2)
    assert (saver.restore(), len(saver._coordinator.store.names())) == (2, 2)


def test_a_writer_that_another_has_overtaken_gets_an_error(place):
    old, new = (
        its.Saver(place[0], {"a": {"by": by}}, storage_options=place[1]) for by in ("old", "new")
    )
    old.save(1)
    new.restore()
    new.save(2)
    for step in (2, 3):
        with pytest.raises(its.Error, match="another job"):
            old.save(step)
    assert new.steps() == [1, 2]


@pytest.mark.slow
def test_two_racing_writers_never_make_a_mixed_checkpoint(place):
    def open_run():
        items = {"a": {}, "b": {}}
        return its.Saver(place[0], items, keep=1, replicated=["b"], storage_options=place[1]), items

    def write(name):
        for attempt in range(25 if place[1] else 150):
            saver, items = open_run()
            step = saver.restore() + 1
            found.append(items["a"] == items["b"])
            items["a"]["by"] = items["b"]["by"] = name, attempt
            try:
                saver.save(step)
            except its.Error as error:
                found.append("another job" in str(error) or "could not save" in str(error))
        found.append(name)

    found = []
    open_run()[0].save(0)
    threads = [threading.Thread(target=write, args=[name]) for name in "xy"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(found) == {True, "x", "y"}


@pytest.mark.slow
@pytest.mark.parametrize(("wait", "copies"), [(True, 0), (False, 1)])
def test_a_save_makes_at_most_one_copy(tmp_path, wait, copies):
    weights = np.ones(200 << 20, np.uint8)
    tracemalloc.start()
    with its.Saver(tmp_path, {"model": {"w": weights}}) as saver:
        saver.save(1, wait=wait)
    assert tracemalloc.get_traced_memory()[1] < (copies + 0.1) * weights.nbytes
    tracemalloc.stop()


@pytest.mark.slow
def test_random_kills_and_damage_never_give_a_wrong_resume():
    report = python("from tests import soak; soak.main(['--kills=12', '--damages=60'])")
    assert "no wrong resume" in report and "fell back each time" in report


def test_a_job_whose_checkpoint_was_set_aside_gets_an_error(tmp_path):
    old, new = (its.Saver(tmp_path, {}) for _ in range(2))
    old.save(10), new.restore(), old.save(20), new.save(15)
    with pytest.raises(its.Error, match="has set aside checkpoint 20"):
        old.save(30)
    new.save(16)


def test_ctrl_c_while_pruning_does_not_block_the_next_save(tmp_path):
    saver = its.Saver(tmp_path, {}, keep=1)
    saver.save(1)
    with (
        mock.patch.object(storage.Folder, "remove", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        saver.save(2)
    saver.save(3)
    assert saver.steps() == [3]
