import collections
import dataclasses

import numpy as np
import pytest

import iterstate as its

from ...support import plain


@its.register_type
@dataclasses.dataclass
class Tally:
    seen: list


def restore(folder, saved, present):
    its.Saver(folder, saved).save(1)
    its.Saver(folder, present).restore()


@pytest.mark.parametrize(
    ("saved", "held"),
    [
        ([1, [2]], []),
        (list(range(5000)), [0] * 6000),
        ({"a": 1}, {"stale": 0}),
        ({1, 2}, {3}),
        (bytearray(b"ab"), bytearray()),
        (collections.Counter("aab"), collections.Counter("c")),
        (collections.OrderedDict(b=1, a=2), collections.OrderedDict(a=0, b=0)),
        (collections.defaultdict(list, a=[1]), collections.defaultdict(list)),
        (collections.deque([1, 2], 2), collections.deque(maxlen=2)),
        (np.arange(6.0).reshape(2, 3), np.zeros((3, 2)).T),
        (np.array(3), np.array(0)),
        (Tally([1]), Tally([])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_mutable_value_is_filled_at_any_depth(tmp_path, saved, held):
    item = {"a": [({"b": held},)]}
    restore(tmp_path, {"item": {"a": [({"b": saved},)]}}, {"item": item})
    assert item["a"][0][0]["b"] is held and plain(held) == plain(saved)


@pytest.mark.parametrize(
    "held",
    [[0, 0], np.zeros(3), np.zeros(2, int), np.broadcast_to(0.0, 2), np.frombuffer(bytes(16))],
)
def test_a_value_that_cannot_be_filled_is_replaced(tmp_path, held):
    item, before = {"w": held}, plain(held)
    restore(tmp_path, {"item": {"w": np.ones(2)}}, {"item": item})
    assert (plain(item["w"]), plain(held)) == (plain(np.ones(2)), before)


def test_tensors_are_filled_unless_they_are_expanded_or_part_of_a_graph(tmp_path):
    torch = pytest.importorskip("torch")
    held = [torch.zeros(2), torch.zeros(1).expand(2), torch.zeros(2, requires_grad=True) * 2]
    item = dict(enumerate(held))
    restore(tmp_path, {"item": {i: torch.arange(2.0) for i in range(3)}}, {"item": item})
    assert [item[i] is held[i] for i in range(3)] == [True, False, False]
    assert [tensor.tolist() for tensor in item.values()] == [[0, 1]] * 3


@pytest.mark.parametrize("make", [lambda x: [x], lambda x: np.full(2, x)])
@pytest.mark.parametrize("other", [1, 2], ids=["equal", "different"])
def test_one_object_under_keys_that_were_saved_apart_is_split(tmp_path, make, other):
    held = make(0)
    items = {"x": {"a": held, "b": held}, "y": {"c": held}}
    restore(tmp_path, {"x": {"a": make(1), "b": make(other)}, "y": {"c": make(other)}}, items)
    assert plain(held) == plain(make(1))
    items["x"]["a"][0] = 9
    assert plain([items["x"]["b"], items["y"]["c"]]) == plain([make(other)] * 2)


@pytest.mark.parametrize("make", [lambda x: [[x]], lambda x: np.full(2, x)])
def test_one_object_under_keys_that_were_saved_together_stays_one(tmp_path, make):
    def items(value):
        return {"x": {"a": value, "b": value}, "y": {"c": value}}

    present = items(held := make(0))
    restore(tmp_path, items(make(1)), present)
    assert present["x"]["a"] is present["x"]["b"] is present["y"]["c"] is held
    assert plain(held) == plain(make(1))


def test_views_of_one_buffer_are_filled_only_if_they_were_saved_as_such(tmp_path):
    old, new = np.arange(4), np.zeros(4, int)
    item = {"all": new, "half": new[2:], "copy": new[:2]}
    restore(tmp_path, {"x": {"all": old, "half": old[2:], "copy": np.array([7, 7])}}, {"x": item})
    new += 1
    assert [array.tolist() for array in item.values()] == [[1, 2, 3, 4], [3, 4], [7, 7]]


def test_a_copy_of_the_best_weights_never_overwrites_the_model(tmp_path):
    torch = pytest.importorskip("torch")
    old, new = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    best = {name: tensor + 1 for name, tensor in old.state_dict().items()}
    item = {"best": new.state_dict()}
    saved = {"model": old, "item": {"best": collections.OrderedDict(best)}}
    restore(tmp_path, saved, {"model": new, "item": item})
    assert new.weight.equal(old.weight) and item["best"]["weight"].equal(best["weight"])
