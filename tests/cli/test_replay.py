import importlib
import json
import sys

import pytest

import iterstate as its
from iterstate.cli import main

MODULE = """
import numpy as np
import iterstate as its

def make():
    print("making")
    lines = its.read_lines("lines.txt").shuffle(buffer=4)
    return lines.map(lambda text: {"text": text, "pixels": np.zeros((99, 99))}).batch(2)

def other():
    return its.range(5)

def number():
    return 5
"""


@pytest.fixture
def given(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lines.txt").write_text("".join(f"{n} \x1b[2J\x9b\n" for n in range(9)))
    (tmp_path / "replayed_job.py").write_text(MODULE)
    loader = its.Loader(importlib.import_module("replayed_job").make())
    saver = its.Saver("run", {"model": {}, "train": loader})
    capsys.readouterr()
    yield {step: list(batch["text"]) for step, batch in saver.loop(loader, every_steps=3, epochs=2)}
    del sys.modules["replayed_job"]


def test_an_element_is_printed_briefly_and_with_no_control_codes(cli, given):
    text = cli("replay", "replayed_job:make", "run", "--step", 7)
    assert f'0: "{given[7][0][0]} \\u001b[2J\\x9b"' in text and "\x1b" not in text
    assert "float64 array of shape (2, 99, 99)" in text and len(text.splitlines()) < 40
    data = cli("replay", "replayed_job:make", "run", "--step", 7, "--item", "train", "--json")
    assert data["element"]["text"] == given[7] and len(data["element"]["pixels"][1]) == 99


def test_its_records_are_listed_by_file(cli, given):
    first, second = (int(text[0]) for text in given[8])
    words = "replay", "replayed_job:make", "run", "--step", 8, "--origins", "--rank", 0
    assert f'lines.txt"  records {first}, {second}\n' in cli(*words)
    assert [row["record"] for row in cli(*words, "--json")["origins"]] == [first, second]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("number", ["--step", 1], "must return a Pipeline"),
        ("other", ["--step", 1], "cannot be replayed with this pipeline"),
        ("other", ["--step", 99], "has not come so far"),
        ("other", ["--step", 1, "--item", "absent"], "has no item"),
        ("other", [], "--step"),
    ],
)
def test_bad_usage_is_one_line(cli, given, function, options, message):
    assert message in cli("replay", f"replayed_job:{function}", "run", *options, code=2)


def test_a_damaged_checkpoint_is_passed_over_and_an_unsaved_step_is_marked(cli, given, tmp_path):
    (tmp_path / "run" / "000000000010.manifest").unlink()
    (tmp_path / "run" / "000000000006.manifest").write_bytes(b"damaged")
    words = "replay", "replayed_job:make", "run", "--step"
    data = cli(*words, 5, "--json")
    assert data["element"]["text"] == given[5] and data["saved"]
    assert "may be yet to come" in cli(*words, 10) and not cli(*words, 10, "--json")["saved"]


def test_names_keys_and_errors_cannot_act_on_the_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    codes = "\x1b[2J\x9b\x7f\u202e"
    (tmp_path / f"{codes}.jsonl").write_text(json.dumps({codes: codes}) + "\n")
    (tmp_path / "coded_job.py").write_text(
        "import iterstate as its\n"
        "def make(): return its.read_jsonl('*.jsonl').map(dict)\n"
        "def fail(row): raise ValueError(*row)\n"
        "def failing(): return its.read_jsonl('*.jsonl').map(fail)\n"
    )
    data = iter(its.read_jsonl("*.jsonl").map(dict))
    list(its.Saver("run", {codes: data}).loop(data))
    for function, code in ("make", 0), ("failing", 2):
        for options in [], ["--json"], ["--origins"], ["--origins", "--json"]:
            assert main(["replay", f"coded_job:{function}", "run", "--step=1", *options]) == code
            text = "".join(capsys.readouterr())
            assert "[2J" in text and text.replace("\n", "").isprintable()
    del sys.modules["coded_job"]
