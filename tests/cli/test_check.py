import sys


def test_check_passes_a_good_pipeline_and_explains_a_bad_one(cli, tmp_path, monkeypatch):
    (tmp_path / "my_pipelines.py").write_text(
        "import random, iterstate as its\nprint('noise')\n"
        "good = lambda: its.range(9).shuffle()\n"
        "bad = lambda: its.range(9).map(lambda _: random.random())\n"
        "broken = lambda: its.range(9).map(lambda x: 1 / x)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert cli("check", "my_pipelines:good", "--json") == {"ok": True}
    assert "global generator" in cli("check", "my_pipelines.py:bad", code=1)
    assert "ZeroDivisionError" in cli("check", "my_pipelines:broken", code=1)
