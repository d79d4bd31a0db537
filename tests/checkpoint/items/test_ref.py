import collections
import dataclasses

import numpy as np
import pytest

import iterstate as its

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


@pytest.mark.parametrize("wrap", [dict, its.Ref])
def test_trained_tensors_stay_those_of_the_optimizer(tmp_path, wrap):
    torch = pytest.importorskip("torch")
    old, new = (torch.nn.Parameter(torch.full((2,), x)) for x in (1.0, 0.0))
    its.Saver(tmp_path, {"model": wrap({"layers": [old]})}).save(1)
    its.Saver(tmp_path, {"model": (item := wrap({"layers": [new]}))}).restore()
    assert getattr(item, "value", item)["layers"][0] is new and new.tolist() == [1, 1]


def train(folder, item, record, until):
    data = iter(its.range(20))
    for _, x in its.Saver(folder, {"data": data, "item": item}).loop(data, until=until):
        record(x)


def test_a_list_in_a_dict_keeps_its_history(tmp_path):
    for until in (10, 20):
        history = []
        train(tmp_path, {"history": history}, history.append, until)
    assert history == list(range(20))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"w": np.ones(2), "log": (x,)}])
@pytest.mark.parametrize("make", [lambda: [0], lambda: np.zeros(1)])
def test_changing_what_a_restore_cut_off_from_its_ref_is_an_error(tmp_path, wrap, make):
    def run(until):
        total = make()
        train(tmp_path, its.Ref(wrap(total)), lambda x: total.__setitem__(0, total[0] + x), until)

    run(10)
    with pytest.raises(its.Error, match='replaced a .* in the Ref "item"'):
        run(20)
    assert its.Saver(tmp_path, {}).steps() == [10]


@pytest.mark.parametrize("make", [lambda: [0], lambda: np.zeros(1)])
def test_a_ref_may_start_as_a_value_that_another_item_holds(tmp_path, make):
    for _ in range(3):
        saver = its.Saver(tmp_path, {"best": (best := its.Ref(now := make())), "now": now})
        step = saver.restore() or 0
        best.value = now.copy()
        now[0] += 1
        saver.save(step + 1)
    assert (best.value[0], now[0]) == (2, 3)


def test_a_list_that_is_reached_through_its_ref_needs_no_warning(tmp_path):
    ref = its.Ref([])
    train(tmp_path, ref, lambda x: ref.value.append(x), 10)
    ref = its.Ref([])
    train(tmp_path, ref, lambda x: ref.value.append(x), 20)
    assert ref.value == list(range(20))
