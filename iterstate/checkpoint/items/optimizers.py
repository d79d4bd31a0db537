"""Watching the optimizers among a saver's items, to know when they step and hold gradients."""

import math
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from ...engine.resumable import Resumable
from .keras import is_keras, optimizers_of

_MOST_DEPTH = 3  # How deep inside an item an optimizer is looked for,
_MOST_PARTS = 64  # and among how many parts of each container or object.


class _StepHook:
    """Records the steps of torch's optimizers. It refers to no item, and so keeps none alive."""

    def __init__(self) -> None:
        self.has_run, self.last_run = False, -math.inf

    def __call__(self, *_: object) -> None:
        self.has_run = True
        # A compiled step cannot read the clock, so it counts as later than everything.
        is_compiled = sys.modules["torch"].compiler.is_compiling()
        self.last_run = math.inf if is_compiled else time.monotonic()


class Optimizers:
    """The torch and Keras optimizers that are items, or that an item holds."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self.items, self.hook = items, _StepHook()
        self.of_torch: dict[int, Any] = {}
        self.keras_steps: list[int] = []
        # Digests of the weights after this step and the one before, if they were looked at then.
        self.weights: list[float] = []
        self.earlier_weights: list[float] = []
        self.look()
        # Loading a state brings no gradients, so the two together show earlier training.
        if any(one.state and list(_trained(one)) for one in self.of_torch.values()):
            self.hook.last_run = time.monotonic()

    def look(self) -> None:
        """Watch any new optimizers. The steps so far come before any bookmark that follows."""
        for optimizer in _find(self.items.values(), _MOST_DEPTH):
            if id(optimizer) not in self.of_torch:
                self.of_torch[id(optimizer)] = optimizer
                weakref.finalize(self, optimizer.register_step_post_hook(self.hook).remove)
        self.hook.last_run = min(self.hook.last_run, time.monotonic())
        self.keras_steps = self.count_keras_steps()

    def count_keras_steps(self) -> list[int]:
        models = filter(is_keras, self.items.values())
        counts = (int(one.iterations.numpy()) for x in models for one in optimizers_of(x))
        return [count for count in counts if count]

    def have_stepped_since(self, moment: float) -> bool:
        return self.hook.last_run > moment or self.keras_steps != self.count_keras_steps()

    def have_stepped_after(self, moment: float) -> bool | None:
        """Answer for torch's optimizers alone, or return None if there are none."""
        return self.hook.last_run > moment if self.of_torch else None

    @property
    def is_step_owed(self) -> bool:
        """Whether there are torch optimizers, and none has stepped in this step of the loop."""
        return bool(self.of_torch) and not self.hook.has_run

    def begin_step(self) -> None:
        self.hook.has_run, self.earlier_weights, self.weights = False, self.weights, []

    def are_accumulating(self) -> bool:
        """Say whether one holds gradients, and none has stepped in this step of the loop.

        Keras is left out, because it accumulates in variables, which are saved.
        """
        if self.hook.has_run:
            return False
        trained = [found for one in self.of_torch.values() if (found := list(_trained(one)))]
        if not any(_local(weight.grad).any() for weights in trained for weight in weights):
            return False
        # A step in a CUDA graph runs no hook, and shows only in the weights.
        self.weights = [float(_local(weights[-1]).abs().float().sum()) for weights in trained]
        pairs = zip(self.earlier_weights, self.weights, strict=False)
        is_comparable = len(self.earlier_weights) == len(self.weights)
        return not (is_comparable and any(abs(before - now) > 0 for before, now in pairs))


def _find(values: Iterable[Any], depth: int) -> Iterator[Any]:
    """Yield the torch optimizers among the values, and inside them."""
    if (optim := sys.modules.get("torch.optim")) is None:
        return
    for value in values:
        attributes = getattr(value, "__dict__", {})
        # A wrapper, such as accelerate's, may be an Optimizer that has no hooks of its own.
        if isinstance(value, optim.Optimizer) and "_optimizer_step_post_hooks" in attributes:
            yield value
        elif depth and not isinstance(value, Resumable | type | type(sys)):
            parts = value.values() if isinstance(value, dict) else attributes.values()
            parts = value if isinstance(value, list | tuple) else parts
            yield from _find(list(islice(parts, _MOST_PARTS)), depth - 1)


def _trained(optimizer: Any) -> Iterator[Any]:
    """Yield the optimizer's parameters that have a gradient."""
    for group in optimizer.param_groups:
        yield from (weight for weight in group["params"] if weight.grad is not None)


def _local(tensor: Any) -> Any:
    """Return the values that this rank has of a tensor, which may be sharded or sparse."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor
