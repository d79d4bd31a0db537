import collections
import cProfile
import dataclasses
import json
import os
import random
import signal
import threading
from unittest import mock

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint import manifest
from iterstate.store import frames
from iterstate.store.storage import Folder

from ..support import flip, plain, python, read, take


def saved(folder, steps, **options):
    """A saver whose one item holds the step at which it was saved."""
    box = {}
    saver = its.Saver(folder, {"box": box}, **options)
    saver.restore()
    for box["step"] in steps:
        saver.save(box["step"])
    return saver, box


def test_a_hundred_pipelines_resume_from_one_checkpoint(tmp_path):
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


def test_pruning_spares_the_newest_and_the_multiples_of_keep_every(place):
    saver, _ = saved(place[0], range(1, 12), keep=2, keep_every=4, storage_options=place[1])
    assert saver.steps() == [4, 8, 10, 11]
    assert len(saver._setup.store.names()) == 8


def test_a_step_may_be_saved_again_but_not_an_earlier_one(tmp_path):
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
def test_items_that_do_not_match_are_refused(tmp_path, items, message):
    its.Saver(tmp_path, {"a": {}, "b": np.random.default_rng()}).save(1)
    with pytest.raises(its.MismatchError, match=message):
        its.Saver(tmp_path, items).restore()


def test_allow_reaches_pipelines_and_an_item_that_fails_to_load_is_named(tmp_path):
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
    data = iter(its.range(9).map(slice).shuffle(buffer=3))
    saver = its.Saver(tmp_path, {"data": data})
    next(data)
    saver.save(1, wait=False)
    with pytest.raises(its.UnstorableError, match='"data", in stage 3, shuffle.*"replay"'):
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
def test_a_restore_starts_again_if_its_checkpoint_is_pruned(tmp_path, monkeypatch, moment):
    (saver, box), get = saved(tmp_path, [1], keep=1), Folder.get

    def racing(store, name, *args):
        if name.endswith(moment) and box["step"] == 1:
            box["step"] = 2
            saver.save(2)
        return get(store, name, *args)

    monkeypatch.setattr(Folder, "get", racing)
    assert saved(tmp_path, [])[1] == {"step": 2}


def test_gathered_and_switch_resume_as_items(tmp_path):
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


def test_follow_gives_a_step_again_when_it_is_saved_again(place):
    saver, box = saved(place[0], [1], storage_options=place[1])
    seen, evaluator = [], its.Saver(place[0], {"box": (copy := {})}, storage_options=place[1])
    for step in evaluator.follow(timeout=0.05):
        seen.append((step, copy["step"]))
        if len(seen) == 1:
            box["step"] = "again"
            saver.save(1)
    assert seen == [(1, 1), (1, "again")]


@pytest.mark.timeout(20)
def test_a_manifest_that_links_to_nothing_is_damage(tmp_path):
    saver, box = saved(tmp_path, [1])
    (tmp_path / "000000000002.manifest").symlink_to("nowhere")
    (tmp_path / "0000000000003.manifest").touch()  # No save gives a step that name.
    with pytest.raises(its.CorruptError, match="link to nothing"):
        saver.restore(2)
    with pytest.warns(UserWarning, match="Checkpoint 2 is damaged"):
        assert list(its.Saver(tmp_path, {"box": {}}).follow(timeout=0)) == [1]
    with pytest.warns(UserWarning, match="Checkpoint 2 is damaged"):
        assert saver.restore() == 1
    saver.save(2)
    assert (saver.restore(), box) == (2, {"step": 1})


@pytest.mark.parametrize("error", [OSError(5, "EIO"), ValueError("closed"), MemoryError()])
def test_an_error_of_the_store_is_raised_and_not_called_damage(tmp_path, monkeypatch, error):
    (saver, _), get = saved(tmp_path, [1, 2]), Folder.get

    def failing(store, name, *args):
        if name.startswith("000000000002-"):
            raise error
        return get(store, name, *args)

    monkeypatch.setattr(Folder, "get", failing)
    with pytest.raises(type(error)):
        saver.restore()


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_a_full_device_is_raised_and_not_called_damage(tmp_path, monkeypatch, kind):
    jax = pytest.importorskip("jax")
    saver, box = saved(tmp_path, [1])
    box["w"] = jax.numpy.ones(2)
    saver.save(2)
    monkeypatch.setattr(jax, "device_put", mock.Mock(side_effect=kind("out of memory")))
    with pytest.raises(kind, match="out of memory"):
        saver.restore()


@pytest.mark.parametrize("items", [{"data": iter(its.range(6))}, {"other": {}}])
def test_a_refusal_never_advises_restoring_nothing(tmp_path, items):
    its.Saver(tmp_path, {"data": iter(its.range(5))}).save(1)
    with pytest.raises(its.MismatchError, match="a new folder") as caught:
        its.Saver(tmp_path, items).restore()
    assert "only=" not in str(caught.value)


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


def test_the_work_of_a_save_hardly_grows_with_the_checkpoints_kept(tmp_path):
    def calls(count):
        folder = tmp_path / str(count)
        saver, _ = saved(folder, [count], keep=None)
        for step in range(count):
            (folder / f"{step:012}.manifest").touch()
            (folder / f"{step:012}-{0:012}").mkdir()
        saver.save(count + 1)
        with cProfile.Profile() as profile:
            saver.save(count + 2)
        return sum(row.callcount for row in profile.getstats() if "len" not in str(row.code))

    assert calls(1000) < 1.2 * calls(100)


def test_a_save_after_an_interrupted_restore_is_refused(tmp_path):
    load = mock.Mock(side_effect=[KeyboardInterrupt, None])
    saver = its.Saver(tmp_path, {"box": {}, "other": its.External(len, load)})
    saver.save(1)
    with pytest.raises(KeyboardInterrupt):
        saver.restore()
    with pytest.raises(its.Error, match=r"restore\(\) again"):
        saver.save(2)
    saver.restore(), saver.save(2)
    assert saver.steps() == [1, 2]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_wait_does_not_let_a_second_save_begin(tmp_path, monkeypatch, kind):
    (saver, box), go, put, writers = saved(tmp_path, [1], keep=1), threading.Event(), Folder.put, []

    def slow_put(*args):
        go.wait()
        writers.append(threading.current_thread().name)
        put(*args)

    def interrupt(*_):
        raise kind

    monkeypatch.setattr(Folder, "put", slow_put)
    box["step"] = 2
    saver.save(2, wait=False)
    earlier = signal.signal(signal.SIGUSR2, interrupt)
    timers = [threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR2])]
    timers += [threading.Timer(0.05, go.set)]
    try:
        with pytest.raises(kind):
            timers[0].start()
            saver.wait()
    finally:
        signal.signal(signal.SIGUSR2, earlier)
        timers[1].start()
    saver.save(2)
    assert writers == ["iterstate-save"] * 2 + ["MainThread"] * 2
    assert (saved(tmp_path, [])[1], saver.steps()) == ({"step": 2}, [2])
