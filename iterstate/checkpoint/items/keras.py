"""Keras 3 models, layers, optimizers, metrics, seed generators and variables as items.

Variables are matched by their order, because Keras numbers the names of layers within a process.
"""

import contextlib
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...errors import MismatchError, quoted, warn
from .. import old_formats
from .handler import Handler, Load, Saved, StateDictHandler

_COMPILED_METRICS = "compiled metrics"


def is_keras(value: object) -> bool:
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "ops"):  # Keras 2 has no `ops`.
        return False
    kinds = keras.Layer, keras.Optimizer, keras.Metric, keras.random.SeedGenerator, keras.Variable
    return isinstance(value, kinds)


class KerasHandler(Handler):
    """Saves one Keras object. `peers` are all of the saver's, among which optimizers may work."""

    def __init__(self, name: str, items: Mapping[str, Any], is_replicated: bool) -> None:
        super().__init__(name, items, is_replicated)
        self.peers = {name: item for name, item in items.items() if is_keras(item)}

    @staticmethod
    def kind_of(value: Any) -> str | None:
        return "Keras" if is_keras(value) else None

    def metrics_holder(self) -> Any:
        return SimpleNamespace(peers=self.peers)  # Stored paths of metrics start with this name.

    def prepare(self, saved: Saved) -> Load:
        if old_formats.is_keras_module(saved.entries[0]) and not saved.is_resized:
            return StateDictHandler(self.name, self.peers, self.is_replicated).prepare(saved)
        return super().prepare(saved)

    def state(self) -> dict[str, Any]:
        places = {
            id(variable): [name, index]
            for name in [*self.peers, self.name]  # A model's own variables take precedence.
            for index, variable in enumerate(_groups(self.peers[name]).get("variables", ()))
        }
        optimizers = [
            {
                "class": type(optimizer).__name__,
                "built": optimizer.built,
                "trains": [places.get(id(v)) for v in optimizer._trainable_variables],
                "values": _values(optimizer.variables),
            }
            for optimizer in optimizers_of(self.value)
        ]
        groups = {group: _values(variables) for group, variables in _groups(self.value).items()}
        # Keras's own training methods reset the compiled metrics, and a custom loop may not.
        custom_loop = getattr(self.value, "train_function", None) is None
        if waiting := _Waiting.of(self.value):
            groups[_COMPILED_METRICS] = waiting.values + groups[_COMPILED_METRICS]
        losses = len(getattr(getattr(self.value, "_compile_loss", None), "variables", ()))
        # The variables that track each output's loss are the last of the compiled metrics'.
        loop = {"custom_loop": custom_loop, "loss_variables": losses}
        return {"groups": groups, "optimizers": optimizers, **loop}

    def loader(self, state: dict[str, Any], saved: Saved) -> Load:
        """Check that `state` fits, and return a function that loads it.

        An optimizer that is not built is built here, as only that shows which variables it has.
        """
        groups, optimizers = _groups(self.value), optimizers_of(self.value)
        before = [*state["groups"], *(stored["class"] for stored in state["optimizers"])]
        now = [*groups, *(type(optimizer).__name__ for optimizer in optimizers)]
        if before != now:
            raise MismatchError(
                f"it was saved with {before} and now has {now}. Compile it as it was"
            )
        pairs, later = [], []
        for group, variables in groups.items():
            values = state["groups"][group]
            if group == _COMPILED_METRICS and not values:
                values = list(map(np.zeros_like, _values(variables)))
            elif group == _COMPILED_METRICS and not variables:
                if state["custom_loop"]:
                    later = values[: len(values) - old_formats.keras_loss_variables(state)]
                    if len(later) < len(values):
                        _warn_of_zeros(f"the losses of the outputs of {quoted(self.name)}")
                continue
            pairs += _match(group, variables, values)
        for optimizer, stored in zip(optimizers, state["optimizers"], strict=True):
            values = stored["values"]
            if stored["built"] and not optimizer.built:
                optimizer.build([self.trained_variable(place) for place in stored["trains"]])
            elif optimizer.built and not stored["built"]:
                values = _as_if_just_built(optimizer, values)
            pairs += _match("optimizer variables", optimizer.variables, values)

        def load() -> None:
            for variable, value in pairs:
                variable.assign(value)
            if waiting := _Waiting.of(self.value):
                waiting.leave()
            if later and (metrics := getattr(self.value, "_compile_metrics", None)) is not None:
                _Waiting(self.name, metrics, later)

        return load

    def trained_variable(self, place: list[Any] | None) -> Any:
        name, index = place or (None, 0)
        variables = _groups(self.peers[name]).get("variables", ()) if name in self.peers else ()
        if index >= len(variables) or not variables[index].trainable:
            raise MismatchError(
                "its optimizer is not built, and trained variables that are now frozen or in no "
                "item. Call optimizer.build(variables) first"
            )
        return variables[index]


class _Waiting:
    """Restored counts that wait for Keras to build the metrics from `compile`, at the next batch.

    Until then, this stands in for two of those metrics' methods.
    """

    def __init__(self, name: str, metrics: Any, values: list[Any]) -> None:
        self.name, self.metrics, self.values = name, metrics, values
        vars(metrics).update(build=self.build, reset_state=self.leave)

    @staticmethod
    def of(model: Any) -> "_Waiting | None":
        build = getattr(getattr(model, "_compile_metrics", None), "build", None)
        return owner if isinstance(owner := getattr(build, "__self__", None), _Waiting) else None

    def leave(self) -> None:
        for method in ("build", "reset_state"):
            vars(self.metrics).pop(method, None)

    def build(self, *arguments: Any, **keywords: Any) -> None:
        self.leave()
        self.metrics.build(*arguments, **keywords)
        try:
            pairs = _match(_COMPILED_METRICS, self.metrics.variables, self.values)
        except MismatchError:  # Some metrics get their variables only as they count.
            _warn_of_zeros(f"the compiled metrics of {quoted(self.name)}")
            return
        on_tensorflow = sys.modules["keras"].backend.backend() == "tensorflow"
        # Inside tf.function, the assignment would otherwise be repeated at every step.
        with sys.modules["tensorflow"].init_scope() if on_tensorflow else contextlib.nullcontext():
            for variable, value in pairs:
                variable.assign(value)


def _warn_of_zeros(what: str) -> None:
    warn(
        f"{what} start from zero, as Keras had not built them at the restore. Call test_on_batch "
        "once before it"
    )


def _groups(value: Any) -> dict[str, list[Any]]:
    """Return all variables but those of optimizers. A layer's include its seed generators'."""
    keras = sys.modules["keras"]
    if isinstance(value, keras.Optimizer):
        return {}
    if isinstance(value, keras.random.SeedGenerator | keras.Variable):
        return {"variables": [getattr(value, "state", value)]}
    if isinstance(value, keras.Metric):
        return {"metrics": value.variables}
    # What `compile` was given gets its variables only with the first batch.
    lazy = [getattr(value, name, None) for name in ("_compile_metrics", "_compile_loss")]
    compiled = [variable for part in lazy if part is not None for variable in part.variables]
    known = set(map(id, compiled))
    metrics = [variable for variable in value.metrics_variables if id(variable) not in known]
    return {"variables": value.variables, "metrics": metrics, _COMPILED_METRICS: compiled}


def optimizers_of(value: Any) -> list[Any]:
    """Return the optimizer from `compile`, and any that a model keeps in other attributes."""
    keras = sys.modules["keras"]
    held = [value]
    if isinstance(value, keras.Layer):
        held = [part for layer in value._flatten_layers() for part in vars(layer).values()]
        held += [x for part in held if isinstance(part, list | tuple) for x in part]
        held += [x for part in held if isinstance(part, dict) for x in part.values()]
    return list({id(part): part for part in held if isinstance(part, keras.Optimizer)}.values())


def _values(variables: list[Any]) -> list[Any]:
    return [np.asarray(sys.modules["keras"].ops.convert_to_numpy(v)) for v in variables]


def _as_if_just_built(optimizer: Any, values: list[Any]) -> list[Any]:
    """Extend the values of an optimizer that was saved before it was built with initial ones."""
    fresh = type(optimizer).from_config(optimizer.get_config())
    for variable, value in _match("optimizer variables", fresh.variables, values):
        variable.assign(value)
    fresh.build(optimizer._trainable_variables)
    return _values(fresh.variables)


def _match(group: str, variables: list[Any], values: list[Any]) -> list[tuple[Any, Any]]:
    if len(variables) != len(values):
        raise MismatchError(
            f"it was saved with {len(values)} {group} and now has {len(variables)}. Build it as it "
            "was, for example by calling the model on one batch"
        )
    for variable, value in zip(variables, values, strict=True):
        before, now = (f"{array.dtype}{list(array.shape)}" for array in (value, variable))
        if before != now:
            raise MismatchError(
                f"{quoted(variable.path)} was saved as {before} and now is {now}. Put that back"
            )
    return list(zip(variables, values, strict=True))
