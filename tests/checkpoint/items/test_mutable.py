import argparse
import collections
import dataclasses
import queue
import random
import threading
import types

import numpy as np
import pytest

import iterstate as its

from ...support import on_ranks, plain


@dataclasses.dataclass
class Progress:
    losses: list
    best: float = 9.0


@its.register_type
@dataclasses.dataclass
class KnownProgress(Progress):
    pass


class Plain:
    def __init__(self, losses, best):
        self.losses, self.best = losses, best


class Slotted:
    __slots__ = ("__unset", "best", "losses")
    __init__ = Plain.__init__


def restore(folder, saved, present):
    its.Saver(folder, {"item": saved}).save(1)
    its.Saver(folder, {"item": present}).restore()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [1, [2]], lambda x: x[1].append(3)),
        (lambda: [0] * 2000, lambda x: x.append(3)),
        (lambda: collections.deque([1], 2), lambda x: x.append(len(x))),
        (lambda: {1}, lambda x: x.add(len(x) + 1)),
        (bytearray, lambda x: x.append(1)),
        (lambda: np.zeros((2, 10**4)).T, lambda x: x.__iadd__(1)),
    ],
)
def test_a_container_is_filled_with_what_it_held_when_the_save_began(tmp_path, make, change):
    old, new = make(), make()
    change(old)
    expected = plain(old)
    with its.Saver(tmp_path, {"item": old}) as saver:
        saver.save(1, wait=False)
        change(old)
    its.Saver(tmp_path, {"item": new}).restore()
    assert plain(new) == expected != plain(old)


def test_a_tensor_and_a_parameter_are_filled(tmp_path):
    torch = pytest.importorskip("torch")
    new = {"a": torch.zeros(2), "b": torch.nn.Parameter(torch.zeros(2))}
    its.Saver(tmp_path, {"a": torch.ones(2), "b": torch.nn.Parameter(torch.ones(2))}).save(1)
    its.Saver(tmp_path, new).restore()
    assert [new["a"].tolist(), new["b"].tolist(), new["b"].requires_grad] == [[1, 1], [1, 1], True]


KINDS = [Progress, KnownProgress, Plain, Slotted, argparse.Namespace, types.SimpleNamespace]


@pytest.mark.parametrize("cls", KINDS)
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"a": [(x,)]}, lambda x: Plain(collections.deque([x, x]), 0)]
)
def test_an_object_is_filled_by_its_attributes_at_any_depth(tmp_path, cls, wrap):
    new = cls(losses=(held := []), best=9.0)
    item = wrap(new)
    restore(tmp_path, wrap(cls(losses=[3, 2], best=2.0)), item)
    assert (new.losses is held, held, new.best) == (True, [3, 2], 2.0)
    assert not isinstance(item, dict) or item["a"][0][0] is new


GENERATORS = [
    (random.Random, lambda g: g.gauss()),
    (np.random.default_rng, lambda g: g.normal()),
    (np.random.RandomState, lambda g: g.normal()),
    (lambda seed: np.random.RandomState(np.random.PCG64(seed)), lambda g: g.normal()),
    (np.random.Philox, lambda g: g.random_raw()),
]


@pytest.mark.parametrize(("make", "draw"), GENERATORS)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": x}, lambda x: Progress([x])])
def test_a_generator_goes_on_with_the_same_numbers(tmp_path, make, draw, wrap):
    old, new = make(1), make(2)
    draw(old)
    restore(tmp_path, wrap(old), wrap(new))
    assert [draw(new) for _ in range(3)] == [draw(old) for _ in range(3)]


SHARED = Plain([], 0)


@pytest.mark.parametrize(
    ("saved", "present", "message"),
    [
        (np.ones(2), np.zeros(3), r"float64\[2\] and now has float64\[3\]"),
        (collections.deque([1], 2), collections.deque(), "maxlen=2 and now has maxlen=None"),
        ([1], set(), "kind list and now is set"),
        ({"a": random.Random()}, {}, r"\['a'\] was saved from a Random"),
        ([np.random.PCG64()], [np.random.MT19937()], "PCG64 and now is a MT19937"),
        (argparse.Namespace(losses=[]), Progress([]), r"without the fields \['best'\]"),
        (argparse.Namespace(other=1), Slotted([], 0), r"saved attributes \['other'\]"),
        ([Plain([], 1), Plain([], 2)], [SHARED, SHARED], "shares an object"),
    ],
)
def test_a_refused_restore_changes_nothing(tmp_path, saved, present, message):
    its.Saver(tmp_path, {"first": [1], "item": saved}).save(1)
    first, before = [], repr(present)
    with pytest.raises(its.MismatchError, match=f'"item": .*{message}'):
        its.Saver(tmp_path, {"first": first, "item": present}).restore()
    assert (first, repr(present), SHARED.best) == ([], before, 0)


@pytest.mark.parametrize("bad", [print, threading.Lock(), queue.Queue(), iter(its.range(1))])
def test_an_attribute_that_cannot_be_stored_is_named(tmp_path, bad):
    with pytest.raises(its.UnstorableError, match=r""""item"\['losses'\]\[0\]\['best'\]: a"""):
        its.Saver(tmp_path, {"item": Progress([Plain([], bad)])}).save(1)


def test_an_object_that_a_rerun_would_lack_is_refused_at_the_save(tmp_path):
    saver = its.Saver(tmp_path, {"history": (history := [])})
    history.append(Progress([]))
    with pytest.raises(its.UnstorableError, match=r"\[0\]: .*register_type\(Progress\)"):
        saver.save(1)


def test_an_object_that_holds_itself_is_refused(tmp_path):
    item = Plain([], None)
    item.best = Plain([], item)
    with pytest.raises(its.UnstorableError, match=r"\['best'\]\['best'\]"):
        its.Saver(tmp_path, {"item": item}).save(1)


def test_an_unsaved_attribute_takes_its_default_or_else_is_kept_with_a_warning(tmp_path):
    class Guarded:
        best = None

        def __setattr__(self, name, value):
            raise AssertionError("a restore calls no method")

    old, new = Guarded(), Guarded()
    vars(old).update(saved=1), vars(new).update(best=2, added=3)
    with pytest.warns(UserWarning, match=r"without the attributes \['added'\]"):
        restore(tmp_path, old, new)
    assert vars(new) == {"saved": 1, "added": 3}


@pytest.mark.parametrize(
    "item",
    [
        object(),
        random.SystemRandom(),
        np.broadcast_to(0, 2),
        (x for x in ()),
        type("Stack", (list,), {})(),
        type("Half", (), {"state_dict": dict})(),
        dataclasses.make_dataclass("Frozen", [], frozen=True)(),
    ],
)
def test_an_item_whose_state_is_hidden_or_fixed_is_refused(tmp_path, item):
    with pytest.raises(TypeError, match="cannot be restored in place"):
        its.Saver(tmp_path, {"item": item})


def test_a_list_is_no_source_for_the_loop(tmp_path):
    with pytest.raises(ValueError, match="list does not keep its place"):
        its.Saver(tmp_path, {"data": (data := [1])}).loop(data)


def test_a_replicated_object_is_restored_at_another_world_size(tmp_path):
    def load(group):
        item = Progress([Plain(np.zeros(2), 0)])
        its.Saver(tmp_path, {"item": item}, group=group, replicated="item").restore()
        return item.losses[0].losses.tolist()

    its.Saver(tmp_path, {"item": Progress([Plain(np.ones(2), 0)])}, replicated="item").save(1)
    assert on_ranks(2, load) == [[1, 1]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "wrap"),
    [
        (1025, list),
        (1025, lambda all_: {"envs": tuple(Plain([one], 0) for one in all_)}),
        (1025, lambda all_: collections.deque({"rng": one} for one in all_)),
        (5000, lambda all_: dict(enumerate(all_))),
    ],
)
def test_any_number_of_generators_go_on_with_the_same_numbers(tmp_path, count, wrap):
    old, new = ([np.random.PCG64(first + n) for n in range(count)] for first in (0, count))
    restore(tmp_path, wrap(old), wrap(new))
    assert [one.random_raw() for one in new] == [one.random_raw() for one in old]


def test_the_records_of_a_long_list_are_filled_unless_they_are_shared(tmp_path):
    records = [{"old": 0} for _ in range(1100)]
    item = {"best": records[5], "records": records[:], "same": [{}] * 1100}
    rows = [{"n": n} for n in range(1100)]
    saved = {"best": {"n": -1}, "records": [*rows[:-1], None], "same": rows[::-1]}
    restore(tmp_path, saved, item)
    assert item == saved
    assert [n for n in range(1100) if item["records"][n] is not records[n]] == [5, 1099]


def test_the_elements_of_a_long_list_are_filled_unless_they_are_one_object(tmp_path):
    arrays, lists = [np.zeros(1) for _ in range(1100)], [[] for _ in range(1100)]
    item = {"arrays": arrays[:], "lists": lists[:], "same": [[]] * 1100}
    numbers = [[n] for n in range(1100)]
    saved = {"arrays": list(np.array(numbers, float)), "lists": numbers, "same": numbers[::-1]}
    restore(tmp_path, saved, item)
    assert [array.tolist() for array in arrays] == lists == item["same"][::-1] == numbers
