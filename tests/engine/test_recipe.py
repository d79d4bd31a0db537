import ast
import io
import pickle
from pathlib import Path
from types import FunctionType

import cloudpickle
import numpy as np
import pytest

import iterstate as its

from .. import frozen
from ..stages.helpers import TEN
from ..support import (
    assert_exact,
    python,
    read,
    restored,
    state_after,
)


def test_repr_shows_the_stages_and_len_follows_from_them():
    pipeline = its.zip(TEN, TEN.take(0)).map(sum, workers=2).batch(4)
    assert repr(pipeline).startswith("zip(range(start=0, stop=10, step=1), range(")
    assert ".map(on_error='raise', fn=sum, workers=2, executor='thread').batch(size=4" in repr(
        pipeline
    )
    assert pipeline and len(pipeline) == 0
    assert len(TEN.repeat().take(25).batch(4)) == 7


def test_element_spec_gives_the_dtype_and_shape_of_each_leaf():
    element = {"x": np.zeros((2, 3), "f4"), "y": (1, "a"), "z": [1.0, 2.0]}
    spec = its.from_sequence([element]).element_spec()
    assert (spec["x"].dtype, spec["x"].shape) == (np.float32, (2, 3))
    assert repr(spec) == "{'x': float32[2, 3], 'y': (int64, str), 'z': list of float64[2]}"


def test_a_second_pass_over_a_reshuffling_pipeline_warns_once():
    pipeline, fixed = its.range(5).shuffle(), its.range(5).shuffle(reshuffle=False)
    first = list(pipeline)
    with pytest.warns(UserWarning, match="Loader") as caught:
        assert list(pipeline) == list(pipeline) == first
    assert [warning.filename for warning in caught] == [__file__]
    assert list(fixed) == list(fixed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "grow"),
    [(250, lambda p: p.map(int)), (250, its.concat), (250, lambda p: its.mix({"a": p}))],
)
def test_a_deep_pipeline_works_up_to_a_stated_limit(depth, grow):
    pipeline = its.range(3)
    for _ in range(depth):
        pipeline = grow(pipeline)
    assert assert_exact(lambda: pipeline) == 3
    with pytest.raises(ValueError, match="at most 256 stages deep"):
        for _ in range(256):
            pipeline = grow(pipeline)


@pytest.mark.parametrize("name", frozen.PIPELINES)
def test_a_pipeline_survives_pickling_before_and_after_it_has_run(name):
    pipeline = frozen.PIPELINES[name]()
    before = cloudpickle.dumps(pipeline)
    expected, state = frozen.text(read(pipeline)), state_after(pipeline, 3)
    for pickled in (before, cloudpickle.dumps(pipeline)):
        assert frozen.text(read(pickle.loads(pickled))) == expected
        assert frozen.text(list(restored(pickle.loads(pickled), state))) == expected[3:]


@pytest.mark.parametrize("name", frozen.PIPELINES)
def test_plain_pickle_fails_on_nothing_but_the_users_own_functions(name):
    functions = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, FunctionType) and value.__module__ == frozen.__name__:
                functions.append(value)
                return len(functions) - 1
            return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index):
            return functions[index]

    pipeline, file = frozen.PIPELINES[name](), io.BytesIO()
    expected = frozen.text(read(pipeline))
    Pickler(file).dump(pipeline)
    assert frozen.text(read(Unpickler(io.BytesIO(file.getvalue())).load())) == expected


@pytest.mark.parametrize("module", [pickle, cloudpickle])
@pytest.mark.parametrize("grow", [lambda p: p.map(abs), lambda p: its.concat(p, its.range(0))])
def test_the_deepest_pipeline_can_be_pickled(module, grow):
    pipeline = its.range(3)
    for _ in range(255):
        pipeline = grow(pipeline)
    assert read(pickle.loads(module.dumps(pipeline))) == [0, 1, 2]


def test_a_recipe_and_its_plan_cannot_be_changed():
    recipe = TEN.shuffle()._recipe
    for value in (recipe, recipe.plan):
        for name in value._fields:
            with pytest.raises(AttributeError):
                setattr(value, name, None)


def test_the_engine_names_no_kind_of_stage():
    kinds = {r.kind for make in frozen.PIPELINES.values() for r in make()._recipe.walk()}
    found = {
        (path.name, node.value)
        for path in Path(its.engine.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in kinds
    }
    assert found == {("resumable.py", "mix"), ("table.py", "skip")}  # Of `allow` and `on_error`.


@pytest.mark.slow
@pytest.mark.soak_except("its.concat(p)")
@pytest.mark.parametrize(
    "stage",
    [
        "p.shuffle(buffer=2)",
        "its.mix({'a': p})",
        "its.concat(p)",
        "p.interleave(lambda x: its.from_sequence([x]), cycle=1)",
    ],
)
def test_the_greatest_depth_holds_for_any_stage(stage):
    code = f"""
        import pickle, cloudpickle
        p = its.range(9)
        for _ in range(253):
            p = {stage}
        first, second = iter(p), iter(pickle.loads(cloudpickle.dumps(p)).map(int))
        next(first), repr(p), first.stats()
        second.load_state_dict(first.state_dict(), allow={{"stages"}})
        assert list(first) == list(second)
        assert list(p) == list(p.prefetch(2, executor="process"))
    """
    assert python(code) == ""
