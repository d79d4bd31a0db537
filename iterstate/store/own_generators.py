"""Saving and restoring the random generators that a program holds."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..errors import MismatchError
from . import frameworks


def kind_of(value: Any) -> str | None:
    """Return the name under which this kind of generator is stored, or None for other values."""
    for kind in (np.random.Generator, np.random.RandomState, np.random.BitGenerator):
        if isinstance(value, kind):
            return kind.__name__
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "Random"
    if frameworks.is_torch_generator(value):
        return "torch.Generator"
    tf_random = getattr(sys.modules.get("tensorflow"), "random", None)
    return "tf.Generator" if isinstance(value, getattr(tf_random, "Generator", ())) else None


def state_of(generator: Any) -> Any:
    match kind_of(generator):
        case "Random":
            return generator.getstate()
        case "RandomState":
            return generator.get_state(legacy=False)
        case "torch.Generator":
            return {"device": generator.device.type, "state": generator.get_state()}
        case "tf.Generator":
            return {"algorithm": int(generator.algorithm), "state": generator.state.numpy()}
    return getattr(generator, "bit_generator", generator).state


def prepare(generator: Any, state: Any, where: str = "it") -> Callable[[], None]:
    """Check that `state` fits the generator, and return a function that loads it."""
    kind, present = kind_of(generator), state_of(generator)
    if kind == "Random":
        return partial(generator.setstate, state)
    for key, word in [("bit_generator", "as a"), ("device", "on"), ("algorithm", "with algorithm")]:
        if (before := state.get(key)) != (now := present.get(key)):
            problem = f"was saved {word} {before} and now is {word.removeprefix('as ')} {now}"
            raise MismatchError(f"{where} {problem}. Put that back")
    match kind:
        case "RandomState":
            return partial(generator.set_state, state)
        case "torch.Generator":
            return lambda: generator.set_state(state["state"].cpu())
        case "tf.Generator":
            return partial(generator.reset, state["state"])
    return partial(setattr, getattr(generator, "bit_generator", generator), "state", state)


def seed(generator: Any, word: int) -> None:
    """Give a generator of Python, NumPy or torch the state that a 64-bit seed stands for."""
    match kind_of(generator):
        case "Random":
            generator.seed(word)
        case "torch.Generator":
            generator.manual_seed(word)
        case "RandomState":
            generator.set_state(
                type(generator._bit_generator)(word).state | {"has_gauss": 0, "gauss": 0.0}
            )
        case _:
            bits = getattr(generator, "bit_generator", generator)
            bits.state = type(bits)(word).state
