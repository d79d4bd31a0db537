import collections
import json
import shutil

import numpy as np
import pytest

import iterstate as its
from iterstate.cli import main

from ..support import take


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
