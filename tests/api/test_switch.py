import numpy as np
import pytest

import iterstate as its

from ..support import read, take

TRAIN, VAL = its.range(20).shuffle().prefetch(2), its.range(100, 105).shuffle()


def make(**more):
    return its.Switch({"train": TRAIN, "val": VAL, **more})


def test_select_goes_on_and_restart_starts_the_next_epoch():
    switch = make()
    head = take(switch, 3)
    switch.select("val")
    assert (list(switch), list(switch)) == (read(VAL), [])
    switch.restart("val")
    val = take(switch, 2)
    with make() as other:
        other.load_state_dict(switch.state_dict())
        assert other.active == "val" and "val" in repr(other)
        assert val + list(other) == list(VAL.iterate(1))
        other.select("train")
        assert head + list(other) == read(TRAIN)


def test_an_added_pipeline_gets_its_state_when_it_is_added_again():
    switch, other, third = make(), make(), make()
    switch.add("test", VAL)
    switch.select("test")
    head = take(switch, 2)
    other.load_state_dict(switch.state_dict())
    with pytest.raises(ValueError, match=r"add\(\) it again"):
        next(other)
    third.load_state_dict(other.state_dict())
    third.add("test", VAL)
    assert head + list(third) == read(VAL)
    third.load_state_dict(make().state_dict())
    third.select("test")
    assert list(third) == read(VAL)


def test_a_lost_or_changed_pipeline_is_refused():
    with pytest.raises(its.MismatchError, match='saved with the pipeline "test"'):
        make().load_state_dict(make(test=VAL).state_dict())
    switch = make(val=VAL.take(1))
    head = take(switch, 2)
    with pytest.raises(its.MismatchError, match='in pipeline "val", stage 3'):
        switch.load_state_dict(make().state_dict())
    assert head + list(switch) == read(TRAIN)


def rows(**columns):
    return its.from_arrays(columns).batch(2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (rows(x=np.zeros(4), y=np.zeros(4, int)), r"element\['x'\] is float64, not float32"),
        (rows(x=np.zeros(4, "f4")), r"element\['y'\] is missing"),
        (its.from_sequence([{"x": [], "y": ("a",)}]), r"element\['y'\]\[0\] is extra"),
    ],
)
def test_another_structure_is_named_also_after_a_restore(other, message):
    first = rows(x=np.zeros(3, "f4"), y=np.arange(3))
    switch, twin = its.Switch({"a": first}), its.Switch({"a": first, "b": other})
    assert len(list(switch)) == 2
    twin.load_state_dict(switch.state_dict())
    twin.select("b")
    for wrong in (twin, twin, its.Switch({"b": other}, spec=first.element_spec())):
        with pytest.raises(its.MismatchError, match=f'element 0 of "b".*{message}'):
            next(wrong)
    with pytest.raises(its.MismatchError, match="another spec"):
        its.Switch({"a": first}, spec=other.element_spec()).load_state_dict(switch.state_dict())


def test_lists_may_be_empty_and_ints_may_be_numpy_s():
    elements = [{"a": [], "n": 1}, {"a": ["x"], "n": np.int64(2)}, {"a": [], "n": 3}]
    assert len(list(its.Switch({"a": its.from_sequence(elements)}))) == 3


def test_bad_arguments():
    for call, error in [
        (lambda: its.Switch([VAL]), TypeError),
        (lambda: its.Switch({}), ValueError),
        (lambda: its.Switch({1: VAL}), TypeError),
        (lambda: its.Switch({"a": [1]}), TypeError),
        (lambda: make().select("other"), ValueError),
        (lambda: make().add("val", VAL), ValueError),
    ]:
        with pytest.raises(error, match="pipeline"):
            call()
