"""What a script sets in its own modules reaches a worker, or stops it."""

import importlib
import sys

import pytest

import iterstate as its
from iterstate.workers.transport import pickling

from ...executors import DASK, dask_warns, executor_of
from ...support import python, read

pytestmark = dask_warns

SOURCE = """
import functools, os, threading

LIMIT = 100
OPTIONS = {"step": 1}
TOKEN = os.environ.get("NO_SUCH_VARIABLE", "")
PID = os.getpid()
memo, is_ready, lock = {}, False, None

class Config:
    scale = 1

    def __init__(self):
        self.shift = 0

config, MISSING = Config(), Config()

@functools.cache
def limit():
    return LIMIT

def clip(x, default=MISSING):
    assert default is MISSING
    return min(x * Config.scale * OPTIONS["step"], limit()) + config.shift

class Clipper:
    def __call__(self, x):
        return min(x, LIMIT)

def lazily(x):
    global is_ready, lock
    if not is_ready:
        is_ready, lock = True, threading.Lock()
    with lock:
        return memo.setdefault(x, x + 0 * PID * len(TOKEN))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("modules")
    (path / "own_settings.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        yield path


@pytest.fixture
def own(folder):
    yield importlib.import_module("own_settings")
    del sys.modules["own_settings"]


def both_ways(fn, executor):
    numbers = its.range(4)
    return numbers.map(fn, workers=1, executor=executor), numbers.map(fn).prefetch(
        2, executor=executor
    )


@pytest.mark.slow
def test_a_process_computes_with_the_values_that_the_script_has_set(own):
    own.LIMIT, own.Config.scale, own.OPTIONS["step"], own.config.shift = 13, 2, 3, 1000
    for pipeline in both_ways(lambda x: own.clip(x), "process"):
        assert read(pipeline) == [1000, 1006, 1012, 1013]


def test_a_value_that_changes_between_epochs_is_sent_again(own):
    with its.Loader(its.range(4).map(own.Clipper(), workers=1, executor="process")) as loader:
        for own.LIMIT in (1, 2):
            assert list(loader) == [min(x, own.LIMIT) for x in range(4)]


def test_what_a_function_sets_up_by_itself_is_left_to_each_process(own):
    own.lazily(0)
    assert read(its.range(4).map(own.lazily, workers=1, executor="process")) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.soak_except("process pool")
@pytest.mark.parametrize("kind", ["process pool", DASK])
def test_another_worker_refuses_a_changed_constant_and_nothing_else(own, kind):
    own.lazily(0)
    with executor_of(kind) as executor:
        own.LIMIT = 2
        for pipeline in both_ways(own.clip, executor):
            with pytest.raises(its.WorkerError, match="own_settings.LIMIT has another value"):
                read(pipeline)
        own.LIMIT = 100
        for pipeline in *both_ways(own.clip, executor), *both_ways(own.lazily, executor):
            assert read(pipeline) == [0, 1, 2, 3]


def test_a_secret_in_a_module_is_not_sent_to_a_cluster(own):
    own.TOKEN = "open sesame"
    assert b"sesame" in pickling.dumps(own.lazily, "send")
    assert b"sesame" not in pickling.dumps(own.lazily, "check")


@pytest.mark.slow
@pytest.mark.soak
def test_a_process_has_the_trainers_default_dtype():
    pytest.importorskip("torch")
    python("""
        import torch
        torch.set_default_dtype(torch.float64)
        options = {"workers": 1, "executor": "process"}
        thirds = its.range(1).map(lambda _: torch.tensor(1 / 3).item(), **options)
        assert list(thirds) == [1 / 3]
    """)
