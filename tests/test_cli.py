import collections
import json
import shutil
import sys

import numpy as np
import pytest

import iterstate as its
from iterstate.cli import demo, main

from .support import flip, python, take


@pytest.fixture
def cli(capsys):
    def cli(*words, code=0):
        assert main(list(map(str, words))) == code
        out, error = capsys.readouterr()
        assert code != 2 or (error.count("\n") == 1 and not out)
        return json.loads(out) if "--json" in words else out + error

    return cli


@pytest.fixture
def run(tmp_path):
    Row = its.register_type(collections.namedtuple("CliRow", "pixels"))
    (tmp_path / "a.txt").write_text("line\n" * 99)
    sources = {"text": its.read_lines(tmp_path / "a.txt").repeat(), "n": its.range(99).shuffle()}
    train = its.Loader(
        its.mix(sources).map(lambda _: Row(np.zeros(9000))).shuffle(buffer=11).prefetch(1)
    )
    switch = its.Switch({"val": its.lanes(lambda i: its.range(5), 2).bucket(int, [1], [3, 3])})
    take(train, 7), take(switch, 1)
    external = its.External(lambda folder: shutil.copy(tmp_path / "a.txt", folder), len)
    saver = its.Saver(
        tmp_path / "run", {"train": train, "\x1b[2J": {}, "other": switch, "ext": external}
    )
    saver.save(1), saver.save(2), saver.save(3)
    saver.restore(2), saver.save(2)
    return tmp_path / "run"


def test_ls_lists_the_steps_and_what_is_set_aside(cli, run):
    assert [row["step"] for row in cli("ls", run, "--json")["checkpoints"]] == [1, 2]
    text = cli("ls", run)
    assert "train, \\x1b[2J, other" in text and "set aside: 000000000003-" in text


def test_show_needs_none_of_the_user_s_code(cli, run):
    text = python("from iterstate.cli import main; main(['show', sys.argv[1], '--step', '1'])", run)
    for part in (
        '"train": Loader',
        "epoch 0, position 7",
        "shuffle(buffer=11, seed=0",
        "at 7, holds 10, 703.",
        "   ├─ 'n': shuffle(",
        "in 'a.txt'",
        '"\\u001b[2J": dict',
        '"val" (active)',
        '"ext": External, 495 B',
    ):
        assert part in text
    stage = cli("show", run, "--json")["items"][0]["stage"]
    assert (stage["held"], stage["inputs"][0]["position"]) == (10, 17)


@pytest.mark.parametrize("pattern", ["*2.manifest", "*2-*/rank-0.0", "*2-*/ext*/a.txt"])
def test_verify_finds_a_flipped_bit_in_any_file(cli, run, pattern):
    assert cli("verify", run, "--json")["ok"]
    flip(next(run.glob(pattern)))
    assert "step 1: whole" in cli("verify", run, code=1)
    assert [row["ok"] for row in cli("verify", run, "--json", code=1)["checkpoints"]] == [
        True,
        False,
    ]
    if "manifest" in pattern:
        assert "damaged" in cli("ls", run, code=1) and "damaged" in cli("show", run, code=1)


def test_a_url_is_inspected_without_importing_torch(s3):
    torch = pytest.importorskip("torch")
    url, options, _ = s3
    data = iter(its.range(9).map(torch.ones).shuffle(buffer=3))
    next(data)
    its.Saver(f"{url}/run", {"data": data}, storage_options=options).save(4)
    env = {f"FSSPEC_S3_{name.upper()}": value for name, value in options.items()}
    code = """
        from iterstate.cli import main
        assert [main([command, sys.argv[1]]) for command in ("ls", "verify", "show")] == [0, 0, 0]
        assert "torch" not in sys.modules
    """
    assert "holds 2" in python(code, f"{url}/run", env=env)


def test_mistakes_get_one_line(cli, run, tmp_path):
    (tmp_path / "empty").write_text("")
    for words in (
        [],
        ["nonsense"],
        ["ls"],
        ["ls", tmp_path / "none\n"],
        ["ls", "odd://x"],
        ["show", run, "--step", "9"],
        ["show", run, "--step", "x"],
        ["check", "json"],
        ["check", "no_such:f"],
        ["check", "time:time"],
        ["check", "a:b", "--limit", "0"],
        ["demo", tmp_path / "none"],
        ["demo", tmp_path / "empty"],
    ):
        assert cli(*words, code=2).startswith("iterstate: ")
    assert (
        cli("ls", tmp_path)
        == cli("show", tmp_path, code=1)
        == cli("verify", tmp_path, code=1)
        == "no checkpoints\n"
    )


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


def test_the_demo_resumes_exactly(cli):
    text = cli("demo")
    assert (
        "The runs are identical" in text
        and "SIGTERM at step 233, went on from checkpoint 233" in text
    )


@pytest.mark.parametrize("field", ["batch", "weights"])
def test_the_demo_notices_a_difference(field):
    steps = [demo.Step(n, 8, str(n), 1.0, "w") for n in range(1, demo.STEPS + 1)]
    jobs = [steps[i : i + 80] for i in range(0, 400, 80)]
    assert demo._compare(steps, jobs).ok
    jobs[-1][-1] = steps[-1]._replace(**{field: "other"})
    assert not demo._compare(steps, jobs).ok


def test_a_manifest_that_links_to_nothing_is_reported_as_damage(cli, run):
    (run / "000000000009.manifest").symlink_to("nowhere")
    for command in ("ls", "verify", "show"):
        assert "link to nothing" in cli(command, run, code=1)
