import os
import re
from unittest import mock

import numpy as np
import pytest

import iterstate as its
from iterstate.store.storage import Folder

from ...support import flip, python
from ..helpers import saved


@pytest.mark.parametrize("pattern", ["*3.manifest", "*3-*/rank-0.0"])
@pytest.mark.parametrize("harm", [flip, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_damage_falls_back_with_a_warning(tmp_path, pattern, harm):
    saver, box = saved(tmp_path, [2, 3])
    harm(next(tmp_path.glob(pattern)))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(its.CorruptError, match="Checkpoint 3 is damaged"):
        saver.restore(3)
    with pytest.warns(UserWarning, match="Checkpoint 3 is damaged.*Restoring checkpoint 2"):
        assert (saver.restore(), box) == (2, {"step": 2})
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    next(tmp_path.glob("*2-*/rank-0.0")).unlink()
    with pytest.raises(its.CorruptError, match="every checkpoint.*is missing"):
        saver.restore()


def test_a_refused_restore_changes_nothing_and_says_how_to_proceed(tmp_path):
    its.Saver(
        tmp_path,
        {"model": {"w": 1}, "a": iter(its.range(9).skip(1)), "train": iter(its.range(9).shuffle())},
    ).save(1200)
    model, a = {"w": 0}, iter(its.range(9).skip(1))
    next(a)
    saver = its.Saver(
        tmp_path, {"model": model, "a": a, "train": iter(its.range(9).shuffle(seed=1))}
    )
    message = (
        'checkpoint 1200 does not fit "train": stage 2, shuffle, was saved with seed=0 and now has '
        r"seed=1. Set seed=0 to resume, .*or restore\(only=\['model', 'a'\]\)"
    )
    with pytest.raises(its.MismatchError, match=message):
        saver.restore()
    assert (model, next(a), saver.step) == ({"w": 0}, 2, 0)
    assert (saver.restore(only=["model"]), model) == (1200, {"w": 1})


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"a": {}}, r"has the item \['b'\], which this saver lacks.*only=\['a'\]"),
        ({"a": {}, "b": {}, "c": {}}, r"has no item \['c'\]"),
        ({"a": its.Ref(1), "b": {}}, "kind dict and now is Ref"),
        ({"a": its.External(print, print), "b": {}}, "not saved as an External"),
        ({"a": {}, "b": np.random.Generator(np.random.Philox())}, "PCG64 and now is a Philox"),
    ],
)
def test_items_that_do_not_match_are_refused(tmp_path, items, message):
    its.Saver(tmp_path, {"a": {}, "b": np.random.default_rng()}).save(1)
    with pytest.raises(its.MismatchError, match=message):
        its.Saver(tmp_path, items).restore()


def test_allow_reaches_pipelines_and_an_item_that_fails_to_load_is_named(tmp_path):
    class Fussy(dict):
        state_dict = dict.copy

        def load_state_dict(self, state):
            raise KeyError("weight")

    its.Saver(tmp_path, {"data": iter(its.range(5)), "model": Fussy()}).save(1)
    saver = its.Saver(tmp_path, {"data": iter(its.range(6)), "model": Fussy()})
    with pytest.raises(KeyError, match='item "model"'):
        saver.restore(allow={"data"})
    with pytest.warns(UserWarning, match="stop=6"):
        saver.restore(only="data", allow={"data"})


@pytest.mark.parametrize("moment", ["manifest", "rank-0.0"])
def test_a_restore_starts_again_if_its_checkpoint_is_pruned(tmp_path, monkeypatch, moment):
    (saver, box), get = saved(tmp_path, [1], keep=1), Folder.get

    def racing(store, name, *args):
        if name.endswith(moment) and box["step"] == 1:
            box["step"] = 2
            saver.save(2)
        return get(store, name, *args)

    monkeypatch.setattr(Folder, "get", racing)
    assert saved(tmp_path, [])[1] == {"step": 2}


@pytest.mark.parametrize("error", [OSError(5, "EIO"), ValueError("closed"), MemoryError()])
def test_an_error_of_the_store_is_raised_and_not_called_damage(tmp_path, monkeypatch, error):
    (saver, _), get = saved(tmp_path, [1, 2]), Folder.get

    def failing(store, name, *args):
        if name.startswith("000000000002-"):
            raise error
        return get(store, name, *args)

    monkeypatch.setattr(Folder, "get", failing)
    with pytest.raises(type(error)):
        saver.restore()


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_a_full_device_is_raised_and_not_called_damage(tmp_path, monkeypatch, kind):
    jax = pytest.importorskip("jax")
    saver, box = saved(tmp_path, [1])
    box["w"] = jax.numpy.ones(2)
    saver.save(2)
    monkeypatch.setattr(jax, "device_put", mock.Mock(side_effect=kind("out of memory")))
    with pytest.raises(kind, match="out of memory"):
        saver.restore()


@pytest.mark.parametrize("items", [{"data": iter(its.range(6))}, {"other": {}}])
def test_a_refusal_never_advises_restoring_nothing(tmp_path, items):
    its.Saver(tmp_path, {"data": iter(its.range(5))}).save(1)
    with pytest.raises(its.MismatchError, match="a new folder") as caught:
        its.Saver(tmp_path, items).restore()
    assert "only=" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads Linux's /proc")
def test_a_restore_that_lacks_memory_names_the_item_and_does_not_fall_back(tmp_path):
    code = """
        import resource
        model = {"w": np.zeros(1)}
        saver = its.Saver(sys.argv[1], {"small": {}, "model": model})
        saver.save(1)
        model["w"] = np.zeros(200_000_000, np.uint8)
        saver.save(2)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 100_000_000, resource.RLIM_INFINITY))
        for read in (saver.restore, lambda: its.load(sys.argv[1], only=["model"])):
            try:
                read()
            except MemoryError as error:
                print(isinstance(error, its.Error), error)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        print(saver.restore())
    """
    *errors, step = python(code, tmp_path).splitlines()
    assert step == "2" and len(errors) == 2
    assert all(re.match(r'True .* "model", which takes 200,000,\d+ bytes', e) for e in errors)
