import dataclasses
import random
from argparse import Namespace
from collections import deque
from pathlib import Path

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.folder import manifest

from ...support import plain, take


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
    assert len(saver._coordinator.store.names()) == 4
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


class Tally:
    """An object that has a hash, and whose == gives an array, like a tensor."""

    def __init__(self, count):
        self.count = count

    def __eq__(self, other):
        return np.array([True, True])

    def __hash__(self):
        return 0


def kinds_of_item():
    """For each kind: a function that makes one from a number, and one that reads that back."""
    torch = pytest.importorskip("torch")

    def linear(n):
        model = torch.nn.Linear(2, 2)
        torch.nn.init.constant_(model.weight, n)
        return model

    def external(n):
        box = [n]
        item = its.External(
            lambda path: Path(path, "n").write_text(str(box[-1])),
            lambda path: box.append(int(Path(path, "n").read_text())),
        )
        item.box = box
        return item

    def advanced(item, n):
        take(iter(item), n)
        return item

    return [
        (lambda n: torch.full([3], float(n)), torch.Tensor.tolist),
        (lambda n: torch.nn.Parameter(torch.full([3], float(n))), torch.Tensor.tolist),
        (lambda n: np.full(3, n), np.ndarray.tolist),
        (lambda n: {"n": n}, dict),
        (lambda n: [n], list),
        (lambda n: deque([n], 3), list),
        (lambda n: {n}, set),
        (lambda n: bytearray([n]), bytes),
        (Tally, lambda item: item.count),
        (lambda n: Namespace(n=n), vars),
        (lambda n: dataclasses.make_dataclass("Run", ["n"])(n), vars),
        (random.Random, random.Random.random),
        (np.random.default_rng, lambda item: item.random()),
        (np.random.RandomState, lambda item: item.rand()),
        (np.random.PCG64, lambda item: item.random_raw()),
        (lambda n: torch.Generator().manual_seed(n), lambda item: item.initial_seed()),
        (linear, lambda item: item.weight.tolist()),
        (
            lambda n: torch.optim.SGD(linear(0).parameters(), lr=n),
            lambda o: o.param_groups[0]["lr"],
        ),
        (lambda n: its.Ref((n,)), lambda item: item.value),
        (lambda n: its.Config({"lr": 1}), lambda item: item.value),
        (lambda n: its.GlobalRNG(), type),
        (external, lambda item: item.box[-1]),
        (lambda n: advanced(iter(its.range(9)), n), next),
        (lambda n: advanced(its.Loader(its.range(9)), n), list),
    ]


@pytest.mark.parametrize("wait", [True, False])
def test_every_kind_of_item_can_be_saved_twice_restored_and_saved_again(tmp_path, wait):
    for number, (make, read) in enumerate(kinds_of_item()):
        folder, resumed, last = tmp_path / str(number), make(2), make(3)
        with its.Saver(folder, {"item": make(1)}) as saver:
            saver.save(1, wait=wait)
            saver.save(2, wait=wait)
            assert saver.restore() == 2
            saver.save(3, wait=wait)
        with its.Saver(folder, {"item": resumed}) as saver:
            assert saver.restore() == 3
            saver.save(4, wait=wait)
        assert its.Saver(folder, {"item": last}).restore() == 4
        assert read(resumed) == read(last) == read(make(1)), last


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
