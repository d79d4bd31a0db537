import argparse
import dataclasses
import enum
import functools
from pathlib import Path

import numpy as np
import pytest

import iterstate as its

from ..support import on_ranks, python

Mode = enum.Enum("Mode", "FAST SLOW")


@dataclasses.dataclass(frozen=True)
class Model:
    widths: tuple
    mode: Mode


def test_each_difference_is_a_warning_and_nothing_is_loaded(tmp_path):
    old = {"lr": 0.1, "out": Path("a"), "model": Model((1, 2), Mode.FAST), "gone": min, "same": 1}
    new = {"lr": 0.2, "out": Path("b\x1b"), "model": Model((1, 3), Mode.SLOW), "same": 1, "x y": 0}
    its.Saver(tmp_path, {"args": its.Config(old)}).save(1)
    args = argparse.Namespace(**new)
    with pytest.warns(UserWarning, match="the setting") as caught:
        assert its.Saver(tmp_path, {"args": its.Config(args)}).restore() == 1
    assert vars(args) == new
    assert [str(warning.message) for warning in caught] == [
        f"the setting {name} was {before} in the checkpoint, and now is {now}"
        for name, before, now in [
            ("lr", 0.1, 0.2),
            ("out", "'a'", r"'b\x1b'"),
            ("model.widths", [1, 2], [1, 3]),
            ("model.mode", "Mode.FAST", "Mode.SLOW"),
            ("gone", "min", "absent"),
            ("['x y']", "absent", 0),
        ]
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.zeros(5000), np.eye(1, 5000, 2500)[0]),
        ("x at 0x1", "x at 0x2"),
        ([{"a": 1}], [{"a": 2}]),
        (functools.partial(max, 1), functools.partial(max, 2)),
        (None, {}),
    ],
)
def test_a_difference_deep_in_a_value_is_found(tmp_path, old, new):
    its.Saver(tmp_path, {"args": its.Config({"x": old})}).save(1)
    with pytest.warns(UserWarning, match="the setting x"):
        its.Saver(tmp_path, {"args": its.Config({"x": new})}).restore()


def test_values_that_cannot_be_stored_are_equal_in_another_process(tmp_path):
    code = """
        import threading, warnings
        warnings.simplefilter("error")
        class Schedule: pass
        args = {"f": lambda: 0, "tags": set("abcdef"), "nan": float("nan"), "log": sys.stderr}
        args |= {"lock": threading.Lock(), "object": Schedule(), "class": Schedule, "self": args}
        saver = its.Saver(sys.argv[1], {"args": its.Config(args)})
        print(saver.restore())
        saver.save(1)
    """
    runs = [python(code, tmp_path, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs == ["None\n", "1\n"]


def test_a_config_is_compared_at_another_world_size(tmp_path):
    on_ranks(2, lambda group: its.Saver(tmp_path, {"n": its.Config(2)}, group=group).save(1))
    with pytest.warns(UserWarning, match="was 2 in the checkpoint, and now is 1"):
        its.Saver(tmp_path, {"n": its.Config(1)}).restore()
