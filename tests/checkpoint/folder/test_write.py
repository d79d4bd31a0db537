import threading
from unittest import mock

import pytest

import iterstate as its
from iterstate.store.storage import Folder

from ...support import python


def test_a_background_failure_is_raised_once_by_the_next_call(tmp_path):
    data = iter(its.range(9).map(slice).shuffle(buffer=3))
    saver = its.Saver(tmp_path, {"data": data})
    next(data)
    saver.save(1, wait=False)
    with pytest.raises(its.UnstorableError, match='"data", in stage 3, shuffle.*"replay"'):
        saver.save(2)
    saver.close()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_background_save_returns_at_once_and_outlives_the_program(tmp_path, monkeypatch):
    go, put = threading.Event(), Folder.put
    monkeypatch.setattr(Folder, "put", lambda *args: go.wait() and put(*args))
    saver = its.Saver(tmp_path / "a", {})
    saver.save(1, wait=False)
    assert saver.steps() == []
    go.set()
    saver.wait()
    python(
        "its.Saver(sys.argv[1], {'d': {'w': np.ones(10**7)}}).save(1, wait=False)", tmp_path / "b"
    )
    assert saver.steps() == its.Saver(tmp_path / "b", {}).steps() == [1]


def test_a_save_after_an_interrupted_restore_is_refused(tmp_path):
    load = mock.Mock(side_effect=[KeyboardInterrupt, None])
    saver = its.Saver(tmp_path, {"box": {}, "other": its.External(len, load)})
    saver.save(1)
    with pytest.raises(KeyboardInterrupt):
        saver.restore()
    with pytest.raises(its.Error, match=r"restore\(\) again"):
        saver.save(2)
    saver.restore(), saver.save(2)
    assert saver.steps() == [1, 2]
