"""States that release 2 wrote take changes of data."""

import json
import os
from pathlib import Path

import pytest

import iterstate as its

from ...frozen import FIXTURES
from ...support import restored

pytestmark = pytest.mark.filterwarnings("ignore:restored although")
CASES = json.loads((FIXTURES / "format-2/upgrades/changes/states.json").read_text())


def test_shards_in_mid_epoch_take_more_data_once_their_states_are_merged():
    def make(index):
        return its.range(30).shuffle().shard(index, 2)

    states = [case["state"] for case in CASES["shards"]]
    with pytest.raises(its.MismatchError, match="merge_states"):
        restored(make(0), states[0], allow={"data"})
    seen, merged = [x for case in CASES["shards"] for x in case["seen"]], its.merge_states(states)
    seen += [x for index in range(2) for x in restored(make(index), merged, allow={"data"})]
    assert sorted(seen) == list(range(30))


def test_a_long_list_with_short_checks_loses_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(299):
        Path(f"{number:03}").write_text(f"{number}\n" * (1 + number % 3))
    case = CASES["many files"]
    rest = list(restored(its.files("*").shuffle(), case["state"], allow={"data"}))
    assert sorted(case["seen"] + rest) == sorted(os.listdir())
