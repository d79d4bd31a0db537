import pytest

import iterstate as its

from ..support import python


@pytest.mark.slow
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


@pytest.mark.filterwarnings("ignore:restored although")
def test_show_lists_the_history(cli, tmp_path):
    name, source = "\x1b[2J", tmp_path / "a"
    its.Saver(source, {name: iter(its.range(5))}).save(7)
    assert "history" not in cli("show", source)
    saver = its.Saver(tmp_path / "b", {name: iter(its.range(6))})
    saver.restore(source=source, allow="data"), saver.save(8)
    branch, change = cli("show", tmp_path / "b", "--json")["history"]
    assert (branch["source"], change["step"], change["item"]) == (str(source), 7, name)
    assert cli("show", tmp_path / "b").splitlines()[-3:] == [
        "history:",
        f'  after step 7: branched from "{source}"',
        f'  after step 7, "\\u001b[2J": {change["text"]}',
    ]
