import json

import pytest

from iterstate.cli import main

CODE = """
import iterstate as its

def sound(rank, world_size):
    sources = {"_web $x^$": its.range(90).repeat(), "代码\\x1b[31m": its.range(70).repeat()}
    return its.mix(sources).shard(rank, world_size)

def unsharded(rank, world_size):
    return its.range(10)

pipeline = its.range(10)
loader = lambda *_: its.Loader(pipeline)
rankless = lambda: pipeline
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "audited.py").write_text(CODE)
    return "audited"


def test_the_exit_code_says_whether_there_is_a_problem(module, capsys):
    assert main(["audit", f"{module}:unsharded", "--ranks", "2", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["repeated"] == 10
    assert main(["audit", f"{module}:unsharded"]) == 0
    assert main(["audit", f"{module}:sound"]) == 2
    assert "give --steps" in capsys.readouterr().err


@pytest.mark.slow
def test_names_stay_text(module, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    file = tmp_path / "audit.svg"
    assert main(["audit", f"{module}:sound", "--steps", "300", "--plot", str(file)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert "_web $x^$" in file.read_text() and "\x1b" not in file.read_text()


def test_a_wrong_target_says_what_to_write(module, capsys):
    for name, advice in [
        ("pipeline", "def make_pipeline(rank, world_size)"),
        ("loader", "Return the pipeline itself"),
        ("rankless", "takes no rank"),
    ]:
        assert main(["audit", f"{module}:{name}", "--ranks", "2"]) == 2
        assert advice in capsys.readouterr().err
