"""Python's, NumPy's and torch's global generators."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import frameworks


class GlobalRNG:
    """An item that saves the global random generators of Python, NumPy and torch.

    Add it to a Saver so that dropout and other random draws repeat after a restore. It covers
    torch's CPU generator if torch is imported, and that of the current CUDA device if CUDA is in
    use.

    Example:
        >>> import iterstate as its
        >>> import random
        >>> saver = its.Saver("checkpoints", {"rng": its.GlobalRNG()})
        >>> saver.save(1)
        >>> draw = random.random()
        >>> saver.restore()
        1
        >>> random.random() == draw
        True
    """

    def state_dict(self) -> dict[str, Any]:
        """Capture the generators, without drawing from them.

        Returns:
            Their states, by library.

        Example:
            >>> import iterstate as its
            >>> list(its.GlobalRNG().state_dict())
            ['python', 'numpy', 'torch']
        """
        return capture()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to an earlier state.

        Args:
            state: A result of `state_dict`.

        Example:
            >>> import iterstate as its
            >>> import random
            >>> rng = its.GlobalRNG()
            >>> state, draw = rng.state_dict(), random.random()
            >>> rng.load_state_dict(state)
            >>> random.random() == draw
            True
        """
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
    keeps_spare_normal = before["numpy"]["bit_generator"] != "MT19937"

    def seed(word: int) -> None:
        # Three Mersenne Twisters: with one seed, some of them would give the same numbers.
        random.seed(word)
        np.random.seed(word >> 32)
        if keeps_spare_normal:  # NumPy makes normal values in pairs. This drops the unused one.
            np.random.set_bit_generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
        if torch:
            torch.manual_seed(word)

    try:
        yield seed
    finally:
        put_back(before)
