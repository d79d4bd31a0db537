import collections
import dataclasses
import json
import random
import threading

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint import manifest
from iterstate.core import frames
from iterstate.core.storage import Folder

from ..support import flip, plain, python, read, take


def saved(folder, steps, **options):
    """A saver whose one item holds the step at which it was saved."""
    box = {}
    saver = its.Saver(folder, {"box": box}, **options)
    saver.restore()
    for box["step"] in steps:
        saver.save(box["step"])
    return saver, box


def test_a_hundred_pipelines_in_one_checkpoint(tmp_path):
    code = """
        make = lambda i: its.range(100).shuffle(buffer=10, seed=i, reshuffle=False).prefetch(10)
        iterators = {f"p{i}": iter(make(i)) for i in range(100)}
        saver = its.Saver(sys.argv[1], iterators)
        if saver.restore() is None:
            print(json.dumps([[next(it) for _ in range(10)] for it in iterators.values()]))
            saver.save(10)
        else:
            print(json.dumps([list(it) for it in iterators.values()]))
    """
    heads, rests = (json.loads(python(code, tmp_path)) for _ in range(2))
    whole = [read(its.range(100).shuffle(buffer=10, seed=i, reshuffle=False)) for i in range(100)]
    assert [head + rest for head, rest in zip(heads, rests, strict=True)] == whole


@pytest.mark.parametrize("wait", [True, False])
def test_every_kind_of_item(place, wait, monkeypatch):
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


def test_a_torch_model_optimizer_and_generator(tmp_path):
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


def test_keep_and_keep_every(place):
    saver, _ = saved(place[0], range(1, 12), keep=2, keep_every=4, storage_options=place[1])
    assert saver.steps() == [4, 8, 10, 11]
    assert len(saver._setup.store.names()) == 8


def test_the_rules_for_steps(tmp_path):
    saver, box = saved(tmp_path, [1, 2], keep=None)
    with pytest.raises(its.Error, match=r"already holds checkpoints.*restore\(\) first"):
        its.Saver(tmp_path, {}).save(9)
    with pytest.raises(ValueError, match="before step 2"):
        saver.save(1)
    with pytest.raises(its.Error, match=r"no checkpoint 5, only \[1, 2\]"):
        saver.restore(5)
    box["step"] = "again"
    saver.save(2)
    assert (saved(tmp_path, [])[1], len(list(tmp_path.iterdir()))) == ({"step": "again"}, 4)


def test_later_checkpoints_are_set_aside_and_can_be_brought_back(tmp_path):
    saver, box = saved(tmp_path, [1, 2, 3])
    saver.restore(1)
    assert saver.steps() == [1, 2, 3]
    for step in (2, 4, 5, 6):
        saver.save(step)
    assert saver.steps() == [4, 5, 6]
    for path in tmp_path.glob("*.set-aside"):
        path.rename(tmp_path / f"{path.name[:12]}.manifest")
    assert [saver.restore(step) and box["step"] for step in (2, 3)] == [2, 3]


@pytest.mark.parametrize("pattern", ["*3.manifest", "*3-*/rank-0.0"])
@pytest.mark.parametrize("harm", [flip, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_damage_falls_back_with_a_warning(tmp_path, pattern, harm):
    saver, box = saved(tmp_path, [2, 3])
    harm(next(tmp_path.glob(pattern)))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(its.CorruptError, match="Checkpoint 3 is damaged"):
        saver.restore(3)
    with pytest.warns(UserWarning, match="Checkpoint 3 is damaged.*Restoring checkpoint 2"):
        assert (saver.restore(), box) == (2, {"step": 2})
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    next(tmp_path.glob("*2-*/rank-0.0")).unlink()
    with pytest.raises(its.CorruptError, match="every checkpoint.*is missing"):
        saver.restore()


def test_a_whole_part_of_another_checkpoint_is_found_out(tmp_path):
    saver, _ = saved(tmp_path, [2, 3])
    old, new = sorted(tmp_path.glob("*/rank-0.0"))
    new.write_bytes(old.read_bytes())
    with pytest.raises(its.CorruptError, match="not the one in the manifest"):
        saver.restore(3)


@pytest.mark.parametrize(
    "change",
    [
        {"folder": "../elsewhere"},
        {"step": 2},
        {"parts": {"../../x": [[1], b""]}},
        {"world_size": 10**12},
        {"items": {"box": "external-0/../.."}},
        {"external": {"/etc/passwd": [1, b""]}},
        {"items": 3},
    ],
)
def test_a_manifest_cannot_lead_outside(tmp_path, change):
    saver, _ = saved(tmp_path, [1])
    path = next(tmp_path.glob("*.manifest"))
    path.write_bytes(
        frames.dumps("manifest", manifest.decode(path.read_bytes(), 1)._asdict() | change)
    )
    with pytest.raises(its.CorruptError, match="manifest is bad"):
        saver.restore()


def test_a_refused_restore_changes_nothing_and_names_the_way_out(tmp_path):
    its.Saver(
        tmp_path,
        {"model": {"w": 1}, "a": iter(its.range(9).skip(1)), "train": iter(its.range(9).shuffle())},
    ).save(1200)
    model, a = {"w": 0}, iter(its.range(9).skip(1))
    next(a)
    saver = its.Saver(
        tmp_path, {"model": model, "a": a, "train": iter(its.range(9).shuffle(seed=1))}
    )
    message = (
        'checkpoint 1200 does not fit "train": stage 2, shuffle, was saved with seed=0 and now has '
        r"seed=1. Set seed=0 to resume, or restore\(only=\['model', 'a'\]\)"
    )
    with pytest.raises(its.MismatchError, match=message):
        saver.restore()
    assert (model, next(a), saver.step) == ({"w": 0}, 2, 0)
    assert (saver.restore(only=["model"]), model) == (1200, {"w": 1})


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"a": {}}, r"has the item \['b'\], which this saver lacks.*only=\['a'\]"),
        ({"a": {}, "b": {}, "c": {}}, r"has no item \['c'\]"),
        ({"a": its.Ref(1), "b": {}}, "kind dict and now is Ref"),
        ({"a": its.External(print, print), "b": {}}, "not saved as an External"),
        ({"a": {}, "b": np.random.Generator(np.random.Philox())}, "PCG64 and now is a Philox"),
    ],
)
def test_items_that_do_not_match(tmp_path, items, message):
    its.Saver(tmp_path, {"a": {}, "b": np.random.default_rng()}).save(1)
    with pytest.raises(its.MismatchError, match=message):
        its.Saver(tmp_path, items).restore()


def test_allow_reaches_pipelines_and_a_foreign_failure_is_located(tmp_path):
    class Fussy(dict):
        state_dict = dict.copy

        def load_state_dict(self, state):
            raise KeyError("weight")

    its.Saver(tmp_path, {"data": iter(its.range(5)), "model": Fussy()}).save(1)
    saver = its.Saver(tmp_path, {"data": iter(its.range(6)), "model": Fussy()})
    with pytest.raises(KeyError, match='item "model"'):
        saver.restore(allow={"data"})
    with pytest.warns(UserWarning, match="stop=6"):
        saver.restore(only="data", allow={"data"})


def test_a_background_failure_is_raised_once_by_the_next_call(tmp_path):
    data = iter(its.range(9).map(range).shuffle(buffer=3))
    saver = its.Saver(tmp_path, {"data": data})
    next(data)
    saver.save(1, wait=False)
    with pytest.raises(its.UnstorableError, match='"data", in stage 3, shuffle'):
        saver.save(2)
    saver.close()
    assert list(tmp_path.iterdir()) == []


def test_a_background_save_returns_at_once_and_outlives_the_program(tmp_path, monkeypatch):
    go, put = threading.Event(), Folder.put
    monkeypatch.setattr(Folder, "put", lambda *args: go.wait() and put(*args))
    saver = its.Saver(tmp_path / "a", {})
    saver.save(1, wait=False)
    assert saver.steps() == []
    go.set()
    saver.wait()
    python(
        "its.Saver(sys.argv[1], {'d': {'w': np.ones(10**7)}}).save(1, wait=False)", tmp_path / "b"
    )
    assert saver.steps() == its.Saver(tmp_path / "b", {}).steps() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: its.Saver("", {}), "empty"),
        (lambda: its.Saver("d", [{}]), "dict by name"),
        (lambda: its.Saver("d", {1: {}}), "must be a string"),
        (lambda: its.Saver("d", {"p": its.range(1)}), r"iter\(pipeline\)"),
        (lambda: its.Saver("d", {"n": 3}), "its.Ref"),
        (lambda: its.Saver("d", {}, keep=0), "keep"),
        (
            lambda: its.Saver("d", {"a": iter(its.range(4).shard(0, 2))}, replicated="a"),
            "one shard",
        ),
        (lambda: its.Saver("d", {}, group=2), "all_gather"),
        (lambda: its.Saver("d", {}, replicated=["x"]), "replicated"),
        (lambda: its.Saver("d", {}).restore(only=["x"]), "only"),
        (lambda: its.Saver("d", {}).follow(timeout=-1), "timeout"),
        (lambda: its.Saver("d", {}).follow(timeout="1"), "timeout"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


State = collections.namedtuple("State", "count parts")
Box = dataclasses.make_dataclass("Box", ["inner"], frozen=True)


def test_a_ref_takes_the_present_containers(tmp_path):
    value = State(3, [Box(np.ones(2)), {"history": [1, 2], "best": (0.5,)}])
    its.Saver(tmp_path, {"ref": its.Ref(value)}).save(1)
    ref = its.Ref(State(0, [Box(np.zeros(2)), {"history": [], "best": None}]))
    its.Saver(tmp_path, {"ref": ref}).restore()
    assert repr(ref.value) == repr(value)
    for other, message in [
        (
            State(0, [Box(np.zeros(3)), {}]),
            r"value\['parts'\]\[0\]\['inner'\] was saved with float64\[2\]",
        ),
        (State(0, [Box(0)]), "the parts"),
        (State((1,), []), "a int and now has a tuple"),
    ]:
        with pytest.raises(its.MismatchError, match=message):
            its.Saver(tmp_path, {"ref": its.Ref(other)}).restore()


def test_a_ref_takes_the_present_sharding_and_static_fields(tmp_path):
    jax = pytest.importorskip("jax")
    Train = dataclasses.make_dataclass("Train", ["weights", "apply"])
    jax.tree_util.register_dataclass(Train, ["weights"], ["apply"])
    Swapped = jax.tree_util.register_dataclass(
        dataclasses.make_dataclass("Swapped", "ab"), [*"ba"], []
    )
    its.Saver(tmp_path / "order", {"ref": its.Ref({"a": 1, "b": 2})}).save(1)
    its.Saver(tmp_path / "order", {"ref": (ref := its.Ref(Swapped(0, 0)))}).restore()
    assert ref.value == Swapped(1, 2)
    split = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    its.Saver(tmp_path, {"ref": its.Ref(Train(jax.numpy.arange(4.0), print))}).save(1)
    ref = its.Ref(Train(jax.device_put(jax.numpy.zeros(4), split), len))
    its.Saver(tmp_path, {"ref": ref}).restore()
    assert (ref.value.weights.tolist(), ref.value.weights.sharding, ref.value.apply) == (
        [0, 1, 2, 3],
        split,
        len,
    )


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
    assert len(saver._setup.store.names()) == 4
    save(loaded[0][1])
    with pytest.warns(UserWarning, match="weights.* fails its checksum"):
        saver.restore()
    assert [text for text, _ in loaded] == ["step 3", "step 2"]


def test_follow_gives_each_new_checkpoint(place):
    saver, box = saved(place[0], [1, 2], keep=1, storage_options=place[1])
    seen, evaluator = [], its.Saver(place[0], {"box": (copy := {})}, storage_options=place[1])
    for step in evaluator.follow(timeout=0.05):
        seen.append((step, copy["step"]))
        if step < 4:
            box["step"] = step + 1
            saver.save(step + 1)
    assert seen == [(2, 2), (3, 3), (4, 4)]


@pytest.mark.parametrize("moment", ["manifest", "rank-0.0"])
def test_a_checkpoint_that_is_pruned_under_a_restore(tmp_path, monkeypatch, moment):
    (saver, box), get = saved(tmp_path, [1], keep=1), Folder.get

    def racing(store, name, *args):
        if name.endswith(moment) and box["step"] == 1:
            box["step"] = 2
            saver.save(2)
        return get(store, name, *args)

    monkeypatch.setattr(Folder, "get", racing)
    assert saved(tmp_path, [])[1] == {"step": 2}


def test_gathered_and_switch_as_items(tmp_path):
    def make():
        group = type("One", (), {"rank": 0, "world_size": 1, "all_gather": lambda _, x: [x]})()
        return {"g": its.Gathered(iter(its.range(5)), group), "s": its.Switch({"a": its.range(5)})}

    first, second = make(), make()
    take(first["g"], 2), take(first["s"], 3)
    its.Saver(tmp_path, first).save(1)
    its.Saver(tmp_path, second).restore()
    assert (list(second["g"]), list(second["s"])) == ([2, 3, 4], [3, 4])


@pytest.mark.parametrize("wrap", [dict, its.Ref])
def test_trained_tensors_stay_those_of_the_optimizer(tmp_path, wrap):
    torch = pytest.importorskip("torch")
    old, new = (torch.nn.Parameter(torch.full((2,), x)) for x in (1.0, 0.0))
    its.Saver(tmp_path, {"model": wrap({"layers": [old]})}).save(1)
    its.Saver(tmp_path, {"model": (item := wrap({"layers": [new]}))}).restore()
    assert getattr(item, "value", item)["layers"][0] is new and new.tolist() == [1, 1]


def test_follow_waits_out_a_damaged_checkpoint(tmp_path):
    saved(tmp_path, [1])
    flip(next(tmp_path.glob("*.manifest")))
    with pytest.warns(UserWarning, match="waiting for the next"):
        assert list(its.Saver(tmp_path, {"box": {}}).follow(timeout=0)) == []
