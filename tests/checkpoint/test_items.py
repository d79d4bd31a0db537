import random

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint import manifest

from ..support import plain, take


@pytest.mark.parametrize("wait", [True, False])
def test_every_kind_of_item_is_restored(place, wait, monkeypatch):
    def make():
        data = iter(its.range(99).map(lambda x: np.full(9000, x)).shuffle(buffer=5))
        items = {"data": data, "gen": np.random.default_rng(1), "ref": its.Ref((np.zeros(9000), 0))}
        return items | {"../dict": {"w": np.zeros(10**5)}, "rng": its.GlobalRNG()}

    def use(items):
        items["../dict"]["w"] += next(items["data"])[0] + items["gen"].random() + random.random()
        items["ref"].value[0][:] += np.random.standard_normal()
        return plain([items["../dict"], items["ref"].value])

    monkeypatch.setattr(manifest, "_FILE_BYTES", 1000)
    first, second, (folder, options) = make(), make(), place
    use(first)
    with its.Saver(folder, first, storage_options=options) as saver:
        saver.save(7, wait=wait)
        expected = [use(first) for _ in range(3)]
    second["../dict"]["stale"] = 1
    other = its.Saver(folder, second, storage_options=options)
    assert (other.steps(), other.step, other.restore(), other.step) == ([7], 0, 7, 7)
    assert [use(second) for _ in range(3)] == expected


def test_torch_training_goes_on_exactly(tmp_path):
    torch = pytest.importorskip("torch")

    def make():
        model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": schedule,
            "rng": its.GlobalRNG(),
        }

    def step(items):
        items["model"](torch.rand(4, 200)).pow(3).sum().backward()
        items["optimizer"].step(), items["optimizer"].zero_grad(), items["schedule"].step()
        return plain(items["model"].state_dict())

    first, second = make(), make()
    step(first)
    with its.Saver(tmp_path, first) as saver:
        saver.save(1, wait=False)
        expected = [step(first), step(first)]
    its.Saver(tmp_path, second).restore()
    assert [step(second), step(second)] == expected


def test_an_external_item_is_committed_checked_and_pruned(place):
    import fsspec

    (folder, options), loaded = place, []

    def save(path):
        with fsspec.open(f"{path}/sub/weights", "w", **options or {}) as file:
            file.write(f"step {saver.step + 1}")

    def load(path):
        with fsspec.open(f"{path}/sub/weights", "r", **options or {}) as file:
            loaded.append((file.read(), path))

    saver = its.Saver(folder, {"model": its.External(save, load)}, keep=2, storage_options=options)
    for step in (1, 2, 3):
        saver.save(step)
    saver.restore()
    assert len(saver._context.store.names()) == 4
    save(loaded[0][1])
    with pytest.warns(UserWarning, match="weights.* fails its checksum"):
        saver.restore()
    assert [text for text, _ in loaded] == ["step 3", "step 2"]


def test_gathered_and_switch_resume_as_items(tmp_path):
    def make():
        group = type("One", (), {"rank": 0, "world_size": 1, "all_gather": lambda _, x: [x]})()
        return {"g": its.Gathered(iter(its.range(5)), group), "s": its.Switch({"a": its.range(5)})}

    first, second = make(), make()
    take(first["g"], 2), take(first["s"], 3)
    its.Saver(tmp_path, first).save(1)
    its.Saver(tmp_path, second).restore()
    assert (list(second["g"]), list(second["s"])) == ([2, 3, 4], [3, 4])


def test_a_metric_warns_until_it_is_persistent(tmp_path):
    torch, torchmetrics = pytest.importorskip("torch"), pytest.importorskip("torchmetrics")
    old, new = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    for item in (old, torchmetrics.MetricCollection([old]), torch.nn.Sequential(old)):
        with pytest.warns(UserWarning, match=r'"loss".*persistent\(True\)'):
            its.Saver(tmp_path, {"loss": item})
    old.persistent(True), new.persistent(True), old.update(3.0)
    its.Saver(tmp_path, {"loss": old}).save(1)
    its.Saver(tmp_path, {"loss": new}).restore()
    new.update(4.0)
    assert new.compute() == 7


def test_a_torch_generator_goes_on_with_the_same_numbers(tmp_path):
    torch = pytest.importorskip("torch")
    old, new = torch.Generator().manual_seed(1), torch.Generator()
    torch.rand(3, generator=old)
    its.Saver(tmp_path, {"rng": old}).save(1)
    its.Saver(tmp_path, {"rng": new}).restore()
    assert torch.rand(3, generator=new).equal(torch.rand(3, generator=old))


@pytest.mark.parametrize("wait", [True, False])
def test_tied_weights_are_stored_once(tmp_path, wait):
    torch = pytest.importorskip("torch")

    def make():
        model = torch.nn.Sequential(*(torch.nn.Linear(500, 500, bias=False) for _ in range(2)))
        model[1].weight = model[0].weight
        return {"model": model, "head": model[1]}

    first, second, turned = make(), make(), {}
    array = np.random.default_rng(0).bytes(10**6)
    array = np.frombuffer(array, np.uint8).reshape(1000, 1000)
    with its.Saver(tmp_path, first | {"arrays": {"a": array, "b": array, "t": array.T}}) as saver:
        saver.save(1, wait=wait)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 3.01e6
    its.Saver(tmp_path, {"head": second["head"], "arrays": turned}).restore(only=["head", "arrays"])
    assert second["head"].weight.equal(first["head"].weight)
    assert plain(turned) == plain({"a": array, "b": array, "t": array.T})
