"""Python's, NumPy's and torch's global generators."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import frameworks


class GlobalRNG:
    """The global generators of Python, NumPy and torch, as an item for a Saver."""

    def state_dict(self) -> dict[str, Any]:
        return capture()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        put_back(state)


def capture(cuda: bool = True) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": frameworks.torch_rng_state(cuda),
    }


def put_back(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    frameworks.set_torch_rng_state(state["torch"])


def drawn_since(before: dict[str, Any]) -> bool:
    def comparable(state: dict[str, Any]) -> Any:
        numpy = state["numpy"]
        words = [v.tobytes() if isinstance(v, np.ndarray) else v for v in numpy["state"].values()]
        return state["python"], state["torch"], words, numpy["has_gauss"]

    return bool(comparable(capture("cuda" in before["torch"])) != comparable(before))


@contextlib.contextmanager
def borrowed() -> Iterator[Callable[[int], None]]:
    """Lend a function that seeds the global generators, and put them back afterwards."""
    torch = frameworks.torch_generator()
    before = capture(cuda=False)

    def seed(word: int) -> None:
        # Three Mersenne Twisters: with one seed, some of them would give the same numbers.
        random.seed(word)
        np.random.seed(word >> 32)
        if torch:
            torch.manual_seed(word)

    try:
        yield seed
    finally:
        put_back(before)
