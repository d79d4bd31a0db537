import itertools
import os
import signal
import threading
import time

import pytest

import iterstate as its

from ...support import python, read, wait_for
from ..helpers import DATA, job


def test_the_loop_saves_at_its_interval_and_at_the_end(tmp_path):
    saver, log = job(tmp_path, iter(DATA), every_steps=3, until=7)
    assert (log, saver.steps()) == ([[i + 1, x] for i, x in enumerate(read(DATA, 7))], [3, 6, 7])
    stamps = [path.stat().st_mtime_ns for path in tmp_path.iterdir()]
    assert job(tmp_path, iter(DATA), until=7)[1] == log
    assert [path.stat().st_mtime_ns for path in tmp_path.iterdir()] == stamps
    saver, log = job(tmp_path, iter(DATA), every_seconds=0)
    assert ([x for _, x in log], saver.steps()) == (read(DATA), [3, 6, 7, 8, 9, 10])


@pytest.mark.slow_except("9-pipeline0")
@pytest.mark.parametrize("pipeline", [DATA, DATA.filter(lambda _: True)])
@pytest.mark.parametrize("stop_at", [9, 10, 11, 20])
def test_an_epoch_s_end_is_neither_lost_nor_repeated(tmp_path, pipeline, stop_at):
    whole = job(tmp_path / "whole", its.Loader(pipeline), epochs=2)[1]
    assert (len(whole), whole[10], whole[21]) == (22, "end 0", "end 1")
    saver, _ = job(tmp_path / "broken", its.Loader(pipeline), stop_at, epochs=2, every_steps=1)
    assert saver.steps()[-1] == stop_at - 1
    assert job(tmp_path / "broken", its.Loader(pipeline), epochs=2)[1] == whole
    with pytest.raises(its.Preempted):
        job(
            tmp_path / "signal",
            its.Loader(pipeline),
            stop_at,
            lambda: os.kill(os.getpid(), signal.SIGTERM),
            epochs=2,
        )
    assert job(tmp_path / "signal", its.Loader(pipeline), epochs=2)[1] == whole


def test_an_epoch_that_ends_without_a_step_is_saved_too(tmp_path):
    job(tmp_path, its.Loader(its.range(0)), epochs=1)
    assert job(tmp_path, its.Loader(its.range(0)), epochs=2)[1] == ["end 0", "end 1"]
    loader = its.Loader(its.range(0))
    its.Saver(tmp_path, {"data": loader}).restore(only=["data"])
    assert loader.epoch == 2


def test_a_loader_runs_for_one_epoch_or_to_its_limit(tmp_path):
    assert len(job(tmp_path / "a")[1]) == 11
    assert len(job(tmp_path / "b", until=25)[1]) == 27
    assert job(tmp_path / "c", its.Loader(its.range(0)), until=5)[1] == []
    assert job(tmp_path / "d", its.Loader(its.range(0)), epochs=2)[1] == ["end 0", "end 1"]


def test_no_save_on_an_exception_and_the_handlers_go_back(tmp_path):
    with pytest.raises(ZeroDivisionError):
        job(tmp_path, stop_at=5, how=lambda: 1 / 0, every_steps=2)
    assert its.Saver(tmp_path, {}).steps() == [2, 4]


def test_an_unstorable_item_is_found_after_the_first_step(tmp_path):
    source, model = iter(DATA), {}
    with pytest.raises(its.UnstorableError, match=r""""model"\['x'\]"""):
        for step, _ in its.Saver(tmp_path, {"data": source, "model": model}).loop(source):
            model["x"] = slice(step)
    assert model["x"] == slice(1)


def test_a_loop_resumes_any_stateful_source_and_on_any_thread(tmp_path):
    class Foreign:
        at = 0

        def __iter__(self):
            for self.at in range(self.at + 1, 6):  # noqa: B020
                yield self.at

        def state_dict(self):
            return self.at

        def load_state_dict(self, at):
            self.at = at

    thread = threading.Thread(target=job, args=[tmp_path, Foreign()], kwargs={"until": 2})
    thread.start()
    thread.join()
    assert job(tmp_path, Foreign())[1] == [[i, i] for i in range(1, 6)]


def test_bad_loop_arguments_raise_errors_that_name_them(tmp_path):
    source = iter(DATA)
    with pytest.raises(ValueError, match="one of the saver's items"):
        its.Saver(tmp_path, {}).loop(source)
    with pytest.raises(ValueError, match="its.Loader"):
        its.Saver(tmp_path, {"data": source}).loop(source, epochs=2)


def test_a_step_may_save_or_roll_back(tmp_path):
    def run(folder, act):
        loader, model = its.Loader(its.range(4)), {"log": []}
        saver = its.Saver(tmp_path / folder, {"data": loader, "model": model}, keep=None)
        for step, x in saver.loop(
            loader, epochs=2, on_epoch_end=lambda e: model["log"].append(f"end {e}")
        ):
            model["log"].append(x)
            if act(saver, step) == "stop":
                break
        return model["log"]

    whole = [0, 1, 2, 3, "end 0", 0, 1, 2, 3, "end 1"]
    run("a", lambda saver, step: step == 4 and (saver.save(4) or "stop"))
    assert run("a", lambda *_: None) == whole
    actions = {2: lambda saver: saver.save(2), 5: lambda saver: saver.restore()}
    assert run("b", lambda saver, step: actions.pop(step, id)(saver)) == whole


@pytest.mark.slow
def test_every_seconds_saves_after_the_steps_at_which_the_interval_has_passed(tmp_path):
    source, times = iter(its.range(9)), {0: time.monotonic()}
    saver = its.Saver(tmp_path, {"data": source}, keep=None)
    for step, _ in saver.loop(source, every_seconds=0.5):
        times[step] = time.monotonic()
        if step in (3, 6):
            wait_for(lambda: time.monotonic() > times[step] + 0.5)  # noqa: B023
    *periodic, last = saver.steps()
    assert {3, 6} <= set(periodic) and last == 9
    # A busy machine may add a save, but never one before the interval is over.
    assert all(times[b + 1] - times[a] >= 0.5 for a, b in itertools.pairwise([0, *periodic]))


def test_a_folder_that_cannot_be_written_fails_after_the_first_step(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        data = iter(its.range(9))
        try:
            for step, _ in its.Saver(sys.argv[1], {"data": data}).loop(data, every_seconds=600):
                pass
        except its.Error as error:
            print(step, error, os.listdir(sys.argv[1]), flush=True)
        os._exit(0)
    """
    expected = f'1 could not save in "{tmp_path}": [Errno 27] File too large []\n'
    assert python(code, tmp_path) == expected


def test_going_on_in_a_new_folder_warns_and_the_advice_works(tmp_path):
    job(tmp_path / "a", iter(DATA), until=4)
    items = {"data": (source := iter(DATA)), "model": {}}
    its.Saver(tmp_path / "a", items).restore(only=["model"])
    its.Saver(tmp_path / "fresh data", items).loop(source)
    its.Saver(tmp_path / "a", items).restore(4)
    branch = its.Saver(tmp_path / "b", items)
    with pytest.warns(UserWarning, match=r"count from 1.* or save\(4\)"):
        branch.loop(source)
    branch.save(4)
    assert list(branch.loop(source)) == list(enumerate(read(DATA), 1))[4:]


@pytest.mark.parametrize("start", [its.Loader, iter])
def test_a_second_loop_without_a_limit_is_refused_if_it_makes_no_step(tmp_path, start):
    saver = its.Saver(tmp_path, {"data": (source := start(DATA))})
    assert [len(list(saver.loop(source, until=n))) for n in (4, 4, None)] == [4, 0, 6]
    with pytest.raises(its.Error, match="made no step.*epochs="):
        list(saver.loop(source))
    rerun = its.Saver(tmp_path, {"data": (source := start(DATA))})
    assert list(rerun.loop(source, until=4)) == list(rerun.loop(source)) == []


def test_a_break_in_the_last_step_warns_and_names_stop(tmp_path):
    with pytest.warns(UserWarning, match=r"left in step 5 .*saver.stop\(\)"):
        saver, _ = job(tmp_path / "until", stop_at=5, until=5, every_steps=2)
    assert saver.steps() == [2, 4]
    saver = its.Saver(tmp_path / "saved", {"data": (source := iter(DATA))})
    for step, _ in saver.loop(source, until=1):
        saver.save(step)
        break


def test_a_break_in_the_last_epoch_s_last_step_is_logged(tmp_path, caplog):
    job(tmp_path, stop_at=20, epochs=2)
    assert "saver.stop()" in caplog.text


def test_a_full_disk_does_not_end_a_job_that_has_no_save_due(tmp_path):
    code = """
        import resource
        data, seen = iter(its.range(12)), []
        saver = its.Saver(sys.argv[1], {"data": data})
        for step, x in saver.loop(data, every_steps=5):
            seen.append(x)
            if step == 6:
                saver.wait()
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))
                data.skip(2)
            if step == 8:
                try:
                    print(its.Saver(sys.argv[1], {"data": iter(its.range(12))}).replay(7, "data"))
                except its.Error:
                    print("refused")
                resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        print(seen, saver.steps(), saver.replay(7, "data"))
    """
    assert python(code, tmp_path) == "refused\n[0, 1, 2, 3, 4, 5, 8, 9, 10, 11] [5, 10] 8\n"


def test_a_saved_skip_or_a_validation_after_the_restore_gives_no_warning(tmp_path):
    switch = its.Switch({"train": DATA, "val": DATA})
    saver = its.Saver(tmp_path, {"data": switch})
    saver.save(0)
    saver.restore()
    switch.restart("val")
    list(switch)
    switch.select("train")
    assert len(list(saver.loop(switch, until=2))) == 2
    saver.restore()
    next(switch)
    saver.save(saver.step)
    assert [x for _, x in saver.loop(switch)] == read(DATA)[3:]
