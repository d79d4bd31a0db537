import os
import signal
import threading

import pytest

from iterstate.store.storage import Folder

from .helpers import saved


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
