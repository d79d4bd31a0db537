"""Checks of Keras items. A process has one backend, so test_keras.py runs them for each."""

import sys
import warnings

import keras
import numpy as np
import pytest

import iterstate as its

X, Y = np.linspace(0, 1, 24, dtype="float32").reshape(6, 4), np.ones((6, 2), "float32")


def make(optimizer=None, width=3, metrics=None):
    layers = [keras.layers.Dense(width), keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input([4]), *layers])
    if optimizer:
        model.compile(optimizer, "mse", metrics=metrics, run_eagerly=True)
    return model


def values(*holders):
    return [keras.ops.convert_to_numpy(v).tolist() for part in holders for v in part.variables]


def update(optimizer, variables):
    optimizer.apply([keras.ops.ones(v.shape) for v in variables], variables)


def an_optimizer_of_its_own_is_built_for_the_variables_that_it_trained(folder):
    def items():
        optimizer = keras.optimizers.Adam()
        if keras.backend.backend() != "jax":  # There, this one works only inside a training step.
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        return {"optimizer": optimizer, "model": make(), "mean": keras.metrics.Mean()}

    old, new = ({**items(), "seed": keras.random.SeedGenerator()} for _ in range(2))
    update(old["optimizer"], old["model"].trainable_variables[2:])
    old["mean"].update_state(3.0), old["seed"].next()
    its.Saver(folder, old).save(1)
    with pytest.raises(its.MismatchError, match=r"optimizer.build\(variables\)"):
        its.Saver(folder, {"optimizer": new["optimizer"]}).restore(only=["optimizer"])
    its.Saver(folder, new).restore()
    found = []
    for side in (old, new):
        update(side["optimizer"], side["model"].trainable_variables[2:])
        draw = float(keras.random.normal((), seed=side.pop("seed")))
        found.append([draw, values(*side.values())])
    assert found[0] == found[1]


def an_optimizer_in_an_attribute_is_saved_as_it_was_when_the_save_began(folder):
    old, new = make(), make()
    old.second, new.second = keras.optimizers.Adam(), keras.optimizers.Adam()
    update(old.second, old.trainable_variables)
    expected = values(old, old.second)
    with its.Saver(folder, {"model": old}) as saver:
        saver.save(1, wait=False)
        update(old.second, old.trainable_variables)
    its.Saver(folder, {"model": new}).restore()
    assert values(new, new.second) == expected


def a_rollback_to_before_the_first_batch_resets_the_optimizer(folder):
    model = make("adagrad", metrics=["mae"])
    saver = its.Saver(folder, {"model": model})
    saver.save(0)
    model.train_on_batch(X, Y)
    expected = values(model, model.optimizer)
    saver.restore()
    assert not any(np.any(value) for value in values(*model.metrics))
    model.train_on_batch(X, Y)
    assert values(model, model.optimizer) == expected


def another_model_is_refused_and_left_as_it_is(folder):
    old = make("adam")
    old.train_on_batch(X, Y)
    its.Saver(folder, {"model": old}).save(1)
    unbuilt = keras.Sequential([keras.layers.Dense(3)])
    unbuilt.compile("adam", "mse")
    for model, message in [
        (make("adam", width=5), r'kernel" was saved as float32\[4, 3\]'),
        (make("sgd"), "Adam.*SGD"),
        (make(), "Compile it"),
        (unbuilt, "5 variables and now has 0"),
    ]:
        holders = [model, model.optimizer] if model.compiled else [model]
        before = values(*holders)
        with pytest.raises(its.MismatchError, match=message):
            its.Saver(folder, {"model": model}).restore()
        assert values(*holders) == before


def compiled_metrics_of_a_custom_loop_go_on_from_their_counts(folder):
    def count(model, labels):
        def update():
            return model.compute_metrics(X, keras.ops.convert_to_tensor(labels), model(X))["mae"]

        if keras.backend.backend() == "tensorflow":
            update = sys.modules["tensorflow"].function(update)
        return [float(update()) for _ in range(2)]

    old, idle, new, reset, built = (make("sgd", metrics=["mae"]) for _ in range(5))
    count(old, Y)
    its.Saver(folder, {"model": old}).save(1)
    saver = its.Saver(folder, {"model": idle})
    saver.restore(), saver.save(2)
    built.test_on_batch(X[:2], Y[:2])
    for model in (new, reset, built):
        its.Saver(folder, {"model": model}).restore()
    assert count(new, 9 * Y) == count(built, 9 * Y) == count(old, 9 * Y)
    reset.reset_metrics(), old.reset_metrics()
    assert count(reset, 9 * Y) == count(old, 9 * Y)
    for method in ("test_on_batch", "train_on_batch"):  # These start from zero by themselves.
        its.Saver(folder, {"model": (model := make("sgd", metrics=["mae"]))}).restore()
        its.Saver(folder, {"model": built}).restore()
        assert getattr(model, method)(X, Y) == getattr(built, method)(X, Y)


def the_backend_s_own_items_are_restored(folder):
    if keras.backend.backend() == "tensorflow":
        old, new = map(sys.modules["tensorflow"].random.Generator.from_seed, (1, 2))
        its.Saver(folder, {"rng": old}).save(1)
        its.Saver(folder, {"rng": new}).restore()
        assert float(old.normal(())) == float(new.normal(()))
    elif keras.backend.backend() == "torch":  # Release 1 saved a model through its state_dict.
        new = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])
        new.layers[0].kernel.assign(np.zeros((4, 2)))
        methods = {"state_dict": new.state_dict, "load_state_dict": new.load_state_dict}
        its.Saver(folder, {"model": type("Module", (), methods)()}).save(1)
        expected = values(new)
        new.layers[0].kernel.assign(np.ones((4, 2)))
        its.Saver(folder, {"model": new}).restore()
        assert values(new) == expected


def the_global_seed_generator_goes_on_with_the_same_numbers(folder):
    def draw():
        return keras.ops.convert_to_numpy(keras.random.normal([2])).tolist()

    keras.utils.clear_session()  # Keras makes the generator at the first draw.
    saver, expected = its.Saver(folder, {}), {}
    for step in (1, 2):
        saver.save(step)
        expected[step] = draw()
    for step, is_new_process in [(2, False), (1, False), (2, True), (1, True)]:
        if is_new_process:
            keras.utils.clear_session()
        saver.restore(step)
        assert draw() == expected[step]


def run_checks(folder):
    warnings.filterwarnings("error", category=UserWarning, module=__name__)
    for check in [
        an_optimizer_of_its_own_is_built_for_the_variables_that_it_trained,
        an_optimizer_in_an_attribute_is_saved_as_it_was_when_the_save_began,
        a_rollback_to_before_the_first_batch_resets_the_optimizer,
        another_model_is_refused_and_left_as_it_is,
        compiled_metrics_of_a_custom_loop_go_on_from_their_counts,
        the_backend_s_own_items_are_restored,
        the_global_seed_generator_goes_on_with_the_same_numbers,
    ]:
        check(f"{folder}/{check.__name__}")
