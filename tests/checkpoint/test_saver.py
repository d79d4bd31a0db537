import gc
import json
import weakref

import pytest

import iterstate as its

from ..support import flip, python, read
from .helpers import saved


@pytest.mark.slow
def test_a_hundred_pipelines_resume_from_one_checkpoint(tmp_path):
    code = """
        make = lambda i: its.range(100).shuffle(buffer=10, seed=i, reshuffle=False).prefetch(10)
        iterators = {f"p{i}": iter(make(i)) for i in range(100)}
        saver = its.Saver(sys.argv[1], iterators)
        if saver.restore() is None:
            print(json.dumps([[next(it) for _ in range(10)] for it in iterators.values()]))
            saver.save(10)
        else:
            print(json.dumps([list(it) for it in iterators.values()]))
    """
    heads, rests = (json.loads(python(code, tmp_path)) for _ in range(2))
    whole = [read(its.range(100).shuffle(buffer=10, seed=i, reshuffle=False)) for i in range(100)]
    assert [head + rest for head, rest in zip(heads, rests, strict=True)] == whole


def test_a_step_may_be_saved_again_but_not_an_earlier_one(tmp_path):
    saver, box = saved(tmp_path, [1, 2], keep=None)
    with pytest.raises(its.Error, match=r"already holds checkpoints.*restore\(\) first"):
        its.Saver(tmp_path, {}).save(9)
    with pytest.raises(ValueError, match="before step 2"):
        saver.save(1)
    with pytest.raises(its.Error, match=r"no checkpoint 5, only \[1, 2\]"):
        saver.restore(5)
    box["step"] = "again"
    saver.save(2)
    assert (saved(tmp_path, [])[1], len(list(tmp_path.iterdir()))) == ({"step": "again"}, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: its.Saver("", {}), "empty"),
        (lambda: its.Saver("d", [{}]), "dict by name"),
        (lambda: its.Saver("d", {1: {}}), "must be a string"),
        (lambda: its.Saver("d", {"p": its.range(1)}), r"iter\(pipeline\)"),
        (lambda: its.Saver("d", {"n": 3}), "its.Ref"),
        (lambda: its.Saver("d", {}, keep=0), "keep"),
        (
            lambda: its.Saver("d", {"a": iter(its.range(4).shard(0, 2))}, replicated="a"),
            "one shard",
        ),
        (lambda: its.Saver("d", {}, group=2), "all_gather"),
        (lambda: its.Saver("d", {}, replicated=["x"]), "replicated"),
        (lambda: its.Saver("d", {}).restore(only=["x"]), "only"),
        (lambda: its.Saver("d", {}).follow(timeout=-1), "timeout"),
        (lambda: its.Saver("d", {}).follow(timeout="1"), "timeout"),
    ],
)
def test_bad_arguments_raise_errors_that_name_them(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_follow_gives_each_new_checkpoint(place):
    saver, box = saved(place[0], [1, 2], keep=1, storage_options=place[1])
    seen, evaluator = [], its.Saver(place[0], {"box": (copy := {})}, storage_options=place[1])
    for step in evaluator.follow(timeout=0.05):
        seen.append((step, copy["step"]))
        if step < 4:
            box["step"] = step + 1
            saver.save(step + 1)
    assert seen == [(2, 2), (3, 3), (4, 4)]


def test_follow_waits_out_a_damaged_checkpoint(tmp_path):
    saved(tmp_path, [1])
    flip(next(tmp_path.glob("*.manifest")))
    with pytest.warns(UserWarning, match="waiting for the next"):
        assert list(its.Saver(tmp_path, {"box": {}}).follow(timeout=0)) == []


def test_follow_gives_a_step_again_when_it_is_saved_again(place):
    saver, box = saved(place[0], [1], storage_options=place[1])
    seen, evaluator = [], its.Saver(place[0], {"box": (copy := {})}, storage_options=place[1])
    for step in evaluator.follow(timeout=0.05):
        seen.append((step, copy["step"]))
        if len(seen) == 1:
            box["step"] = "again"
            saver.save(1)
    assert seen == [(1, 1), (1, "again")]


@pytest.mark.parametrize("how", ["save", "background", "loop"])
def test_a_dropped_saver_frees_its_items_without_the_garbage_collector(tmp_path, how):
    data = iter(its.range(9))
    saver, alive = its.Saver(tmp_path, {"data": data}), weakref.ref(data)
    gc.disable()
    try:
        if how == "loop":
            list(saver.loop(data, every_steps=2))
        else:
            saver.save(1, wait=how == "save"), saver.wait()
        del saver, data
        assert alive() is None
    finally:
        gc.enable()


def test_a_subclass_that_overrides_save_sees_every_save(tmp_path):
    seen = []

    class Watched(its.Saver):
        def save(self, step, *, wait=True, score=None):
            seen.append((step, score))
            super().save(step, wait=wait, score=score)

    data = iter(its.range(9))
    saver = Watched(tmp_path, {"data": data})
    for step, _ in saver.loop(data, every_steps=2):
        if step == 3:
            saver.score(0.5)  # It saves in the middle of the step, and the loop again after it.
        if step == 5:
            saver.stop()
    assert seen == [(2, None), (3, 0.5), (3, None), (4, None), (5, None)]
