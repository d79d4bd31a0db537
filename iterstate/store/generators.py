"""The global generators of Python, NumPy, torch and Keras."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import frameworks

_KERAS_KEY = "global_seed_generator"  # Where Keras keeps it, among its global attributes.


class GlobalRNG:
    """An item that saves the global random generators of Python, NumPy, torch and Keras.

    A Saver stores these without being asked, and loads them when it resumes its own run. Make them
    an item to load them with `only=` or `source=` too, or to save them without a Saver. It covers
    torch and Keras if they are imported, and every CUDA device if CUDA is in use.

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
            >>> list(its.GlobalRNG().state_dict())[:3]
            ['python', 'numpy', 'torch']
        """
        return capture() | _keras_state()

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
        if "keras" in state:
            _set_keras_state(state["keras"])
        if (kind := state["numpy"]["bit_generator"]) != np.random.get_state(False)["bit_generator"]:
            np.random.set_bit_generator(getattr(np.random, kind)())  # type: ignore[attr-defined]
        put_back(state)


def _keras_globals() -> Any:
    """Return the module that holds Keras 3's global state, or None if that is not imported."""
    return sys.modules.get("keras.src.backend.common.global_state")


def _keras_state() -> dict[str, Any]:
    """Keras makes its generator at the first draw that has no seed. Until then it is None."""
    if not (keras_globals := _keras_globals()):
        return {}
    generator = keras_globals.get_global_attribute(_KERAS_KEY)
    return {"keras": generator and np.asarray(generator.state.numpy()).tolist()}


def _set_keras_state(words: list[int] | None) -> None:
    if not (keras_globals := _keras_globals()):
        return
    generator = None
    if words is not None:
        generator = keras_globals.get_global_attribute(_KERAS_KEY)
        generator = generator or sys.modules["keras"].random.SeedGenerator(0)
        generator.state.assign(np.array(words, generator.state.dtype))
    keras_globals.set_global_attribute(_KERAS_KEY, generator)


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


def global_ones() -> dict[str, Any]:
    """Return the global generator objects of Python, NumPy and, if it is imported, torch's CPU."""
    found = {"python": vars(random)["_inst"], "numpy": np.random.mtrand._rand}
    return found | ({"torch": torch} if (torch := frameworks.torch_generator()) else {})


def read(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states of generators of Python, NumPy or torch, as values that `==` compares."""
    return {name: _state(generator) for name, generator in generators.items()}


def write(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Set those of the generators that a result of `read` names."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            torch = sys.modules["torch"]
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def new_for(state: Any) -> Any:
    """Return a generator of the kind that has such a state."""
    if not isinstance(state, dict):
        return sys.modules["torch"].Generator() if isinstance(state, bytes) else random.Random()
    kind = np.random.RandomState if "has_gauss" in state else np.random.Generator
    return kind(getattr(np.random, state["bit_generator"])())


def _state(value: Any) -> Any:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return _with_lists(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return _with_lists(value.bit_generator.state)
    return value.get_state().numpy().tobytes()


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(part) for key, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def drawn_since(before: dict[str, Any]) -> bool:
    def comparable(state: dict[str, Any]) -> Any:
        numpy = state["numpy"]
        words = [v.tobytes() if isinstance(v, np.ndarray) else v for v in numpy["state"].values()]
        return state["python"], state["torch"], words, numpy["has_gauss"]

    return bool(comparable(capture("cuda" in before["torch"])) != comparable(before))


@contextlib.contextmanager
def set_to(state: dict[str, Any] | None = None) -> Iterator[None]:
    """Give the generators a captured state, if any, and put them back afterwards."""
    before = capture()
    try:
        if state:
            put_back(state)
        yield
    finally:
        put_back(before)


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
