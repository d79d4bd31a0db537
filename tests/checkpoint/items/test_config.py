import argparse
import dataclasses
import enum
import functools
import re
from pathlib import Path

import numpy as np
import pytest

import iterstate as its

from ...support import ROOT, on_ranks, python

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


@pytest.mark.slow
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


def tokenizer(merges):
    tokenizers = pytest.importorskip("tokenizers")
    letters = "abcdefghijklmnopqrstuvwxyz"
    pairs = [(a, b) for a in letters for b in letters]
    vocabulary = {word: n for n, word in enumerate([*letters, *map("".join, pairs)])}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs[:merges]))


def column(middle):
    return [*range(2000), middle, *range(2000)]


class Wrapper:
    """Like SentencePiece's processor, it has a handle to C code, and pickles as bytes."""

    def __init__(self, model):
        self.handle = lambda: model

    def __getstate__(self):
        return bytes(self.handle())


ABRIDGED = {
    "tokenizer": tokenizer,
    "tokenizers": lambda n: [tokenizer(n)],
    "frame": lambda n: pytest.importorskip("pandas").DataFrame({"a": column(n), "b": "text"}),
    "table": lambda n: pytest.importorskip("pyarrow").table({"a": column(n)}),
    "objects": lambda n: np.array(column(n), object),
    "partial": lambda n: functools.partial(max, np.array(column(n))),
    "pattern": lambda n: re.compile("a" * n),
    "wrapper": Wrapper,
}


@pytest.mark.parametrize("make", ABRIDGED.values(), ids=ABRIDGED)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
def test_a_difference_that_a_repr_leaves_out_is_found(tmp_path, make, wrap):
    its.Saver(tmp_path, {"args": its.Config(wrap(make(600)))}).save(1)
    its.Saver(tmp_path, {"args": its.Config(wrap(make(600)))}).restore()
    with pytest.warns(UserWarning, match=r"was .*\(contents .* now is .*\(contents"):
        its.Saver(tmp_path, {"args": its.Config(wrap(make(300)))}).restore()


def test_using_a_tokenizer_or_a_generator_is_no_change(tmp_path):
    transformers = pytest.importorskip("transformers")

    def settings(merges):
        fast = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer(merges), pad_token="a", model_max_length=2
        )
        return {"tokenizer": fast, "rng": np.random.default_rng(), "data": its.range(3)}

    used = settings(600)
    used["tokenizer"]("abcdefgh"), used["tokenizer"](["abc"], truncation=True, padding=True)
    its.Saver(tmp_path, {"args": its.Config(used)}).save(1)
    its.Saver(tmp_path, {"args": its.Config(settings(600))}).restore()
    with pytest.warns(UserWarning, match="the setting tokenizer"):
        its.Saver(tmp_path, {"args": its.Config(settings(300))}).restore()


def test_many_differences_are_summed_up(tmp_path):
    its.Saver(tmp_path, {"args": its.Config(dict.fromkeys(range(500), 0))}).save(1)
    with pytest.warns(UserWarning, match="setting") as caught:
        its.Saver(tmp_path, {"args": its.Config(dict.fromkeys(range(500), 1))}).restore()
    assert len(caught) == 21 and "480 more settings differ" in str(caught[-1].message)


def with_secrets(secret):
    return {
        "hf_token": secret,
        "wandb": argparse.Namespace(apiKey=secret),
        "storage_options": {"key": secret, "secret": secret.encode()},
        "credentials": {"user": [secret]},
        "env": {"AWS_ACCESS_KEY_ID": secret, "PGPASSWORD": secret},
        "argv": ["train.py", "--hub-token", secret, f"--password={secret}"],
        "login": functools.partial(print, token=secret),
        "azure": f"AccountName=me;AccountKey={secret};Protocol=https",
        "header": f"Bearer {secret}",
        "hub": f"hf_{secret * 5}",
        "urls": {f"https://me:{secret}@host/a": f"https://host/a?X-Amz-Signature={secret}"},
        "tokenizer": "gpt2",
        "max_tokens": 5,
    }


def test_secrets_are_compared_but_neither_stored_nor_printed(tmp_path):
    its.Saver(tmp_path, {"args": its.Config(with_secrets("hunter2"))}).save(1)
    stored = its.load(tmp_path)["args"]
    assert "hunter" not in repr(stored)
    assert (stored["tokenizer"], stored["max_tokens"]) == ("'gpt2'", "5")
    its.Saver(tmp_path, {"args": its.Config(with_secrets("hunter2"))}).restore()
    with pytest.warns(UserWarning, match="<hidden") as caught:
        its.Saver(tmp_path, {"args": its.Config(with_secrets("hunter3"))}).restore()
    assert len(caught) == 12
    assert not any("hunter" in str(warning.message) for warning in caught)


def old_settings():
    """What the checkpoint in fixtures/format-2/upgrades/config was written with."""
    return {name: ABRIDGED[name](600) for name in ("pattern", "wrapper")} | with_secrets("hunter2")


def test_settings_from_format_2_raise_no_false_alarm():
    folder = ROOT / "fixtures/format-2/upgrades/config"
    settings = old_settings()
    assert its.Saver(folder, {"args": its.Config(settings)}).restore() == 1
    with pytest.warns(UserWarning, match="hf_token was <hidden"):
        its.Saver(folder, {"args": its.Config(settings | {"hf_token": "other"})}).restore()
