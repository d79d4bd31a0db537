"""Python's, NumPy's and torch's global generators."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import codec, frameworks


class GlobalRNG:
    """The global generators of Python, NumPy and torch, as an item for a Saver."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": frameworks.torch_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        frameworks.set_torch_rng_state(state["torch"])


@contextlib.contextmanager
def borrowed() -> Iterator[Callable[[int], None]]:
    """Lend a function that seeds the global generators, and put them back afterwards."""
    torch = frameworks.torch_generator()
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    state = torch and torch.get_state()

    def seed(word: int) -> None:
        # Three Mersenne Twisters: with one seed, some of them would give the same numbers.
        random.seed(word)
        np.random.seed(word >> 32)
        if torch:
            torch.manual_seed(word)

    try:
        yield seed
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_state(state)


def signature() -> Any:
    """A value that changes whenever a global generator is drawn from."""
    numpy: Any = np.random.get_state(legacy=False)
    torch = frameworks.torch_generator() if "torch" in sys.modules else None
    return (
        random.getstate(),
        codec.fingerprint(numpy),
        torch and torch.get_state().numpy().tobytes(),
    )
