import collections
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

import iterstate as its
from iterstate.store import classes

from ...support import ROOT, flip, on_ranks, restored, take
from ..helpers import saved


def test_each_kind_of_item_gives_its_plain_value(tmp_path):
    shared, data = [1], iter(its.range(5))
    items = {
        "dict": {"a": shared, "b": shared},
        "object": Namespace(count=2, inner=Namespace(x=1)),
        "ref": its.Ref((1, {"w": 2})),
        "config": its.Config({"lr": 0.1}),
        "data": data,
        "ledger": its.Ledger(iter(its.range(3))),
        "files": its.External(lambda folder: Path(folder, "a").write_text("text"), print),
    }
    take(data, 2), take(items["ledger"], 1)
    its.Saver(tmp_path, items).save(1)
    values = its.load(tmp_path)
    assert list(restored(its.range(5), values.pop("data"))) == [2, 3, 4]
    assert values.pop("ledger") == items["ledger"].state_dict()
    file = Path(values.pop("files"), "a")
    assert file.read_text() == "text"
    assert values == {
        "dict": {"a": [1], "b": [1]},
        "object": {"count": 2, "inner": {"x": 1}},
        "ref": (1, {"w": 2}),
        "config": {"lr": "0.1"},
    }
    flip(file)
    assert list(its.load(tmp_path, only="ref")) == ["ref"]
    with pytest.raises(its.CorruptError, match="fails its checksum"):
        its.load(tmp_path)


def test_torch_state_dicts_and_jax_trees_can_be_used(tmp_path):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    model, fresh = torch.nn.Linear(200, 200), torch.nn.Linear(200, 200)
    its.Saver(tmp_path, {"model": model, "params": its.Ref({"w": [jnp.arange(3)]})}).save(1)
    values = its.load(tmp_path)
    fresh.load_state_dict(values["model"])
    assert torch.equal(fresh.weight, model.weight)
    assert values["params"]["w"][0].at[0].set(5).tolist() == [5, 1, 2]


def test_items_of_many_ranks_come_as_a_list_and_pipelines_merged(tmp_path):
    def job(group):
        data = iter(its.range(6).shard(group.rank, 2))
        items = {"data": data, "own": {"rank": group.rank, "at": next(data)}, "model": {"w": 1}}
        its.Saver(tmp_path, items, group=group, replicated=["model"]).save(1)

    on_ranks(2, job)
    values = its.load(tmp_path)
    assert list(restored(its.range(6).shard(0, 1), values.pop("data"))) == [2, 3, 4, 5]
    assert values == {"own": [{"rank": 0, "at": 0}, {"rank": 1, "at": 1}], "model": {"w": 1}}


def test_format_1_loads(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    shutil.copytree(ROOT / "fixtures/format-1/frameworks", tmp_path / "run")
    arrays = its.load(tmp_path / "run", only=["arrays"])["arrays"]
    assert arrays["torch"].tolist() == arrays["jax"].tolist() == [0, 1, 2]


def test_damage_falls_back_as_in_a_restore_and_nothing_is_written(tmp_path):
    saved(tmp_path, [1, 2])
    flip(next(tmp_path.glob("*2-*/rank-0.0")))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.warns(UserWarning, match="Checkpoint 2 is damaged.*Loading checkpoint 1"):
        assert its.load(tmp_path) == {"box": {"step": 1}}
    with pytest.raises(its.CorruptError, match="Checkpoint 2 is damaged"):
        its.load(tmp_path, 2)
    with pytest.raises(ValueError, match=r"no checkpoint 3, only \[1, 2\]"):
        its.load(tmp_path, 3)
    with pytest.raises(ValueError, match=r"choices are \['box'\]"):
        its.load(tmp_path, only=["model"])
    with pytest.raises(ValueError, match="does not exist, or holds no checkpoint"):
        its.load(tmp_path / "typo")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_an_unknown_class_is_refused_with_the_item_that_holds_it(tmp_path, monkeypatch):
    Row = its.register_type(collections.namedtuple("ExportRow", "x"))
    its.Saver(tmp_path, {"rows": [Row(1)], "w": np.ones(1)}).save(1)
    monkeypatch.delitem(classes._classes, "ExportRow")
    with pytest.raises(its.MismatchError, match='"rows" cannot be loaded.*register_type.*only='):
        its.load(tmp_path)
    assert its.load(tmp_path, only=["w"])["w"] == 1
