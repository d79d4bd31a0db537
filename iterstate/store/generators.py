"""Reading, setting and seeding random generators: one, several by name, or the global ones.

A generator has two stored forms, and neither may change. A saver's item has that of `state_of`, and
a DataLoader has that of `read`.
"""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import MismatchError, need
from .objects import Walk

# The module that holds Keras 3's global state, and the attribute in it that is the generator.
_KERAS_GLOBALS, _KERAS_KEY = "keras.src.backend.common.global_state", "global_seed_generator"


# One generator


def kind_of(value: Any) -> str | None:
    """Return the name under which this kind of generator is stored, or None for other values."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "Random"
    for kind in _numpy_kinds():
        if isinstance(value, kind):
            return kind.__name__
    if isinstance(value, getattr(sys.modules.get("torch"), "Generator", ())):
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


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state in either form."""
    match kind_of(generator):
        case "Random":
            generator.setstate(state)
        case "RandomState":
            generator.set_state(state)
        case "torch.Generator":
            generator.set_state(_tensor(state) if type(state) is bytes else state["state"].cpu())
        case "tf.Generator":
            generator.reset(state["state"])
        case _:
            getattr(generator, "bit_generator", generator).state = state


def prepare(generator: Any, state: Any, where: str = "it") -> Callable[[], None]:
    """Check that a result of `state_of` fits the generator, and return a function that loads it."""
    words = {"bit_generator": "as a", "device": "on", "algorithm": "with algorithm"}
    if isinstance(present := state_of(generator), dict):
        for key, word in words.items():
            if (before := state.get(key)) != (now := present.get(key)):
                problem = f"was saved {word} {before} and now is {word.removeprefix('as ')} {now}"
                raise MismatchError(f"{where} {problem}. Put that back")
    return functools.partial(set_state, generator, state)


def seed(generator: Any, word: int) -> None:
    """Give a generator of Python, NumPy or torch the state that a 64-bit seed stands for."""
    match kind_of(generator):
        case "Random":
            generator.seed(word)
        case "torch.Generator":
            generator.manual_seed(word)
        case "RandomState":
            state = type(generator._bit_generator)(word).state
            generator.set_state(state | {"has_gauss": 0, "gauss": 0.0})
        case _:
            bits = getattr(generator, "bit_generator", generator)
            bits.state = type(bits)(word).state


def new_for(state: Any) -> Any:
    """Return a generator of the kind that has such a state in a result of `read`."""
    if not isinstance(state, dict):
        return sys.modules["torch"].Generator() if isinstance(state, bytes) else random.Random()
    kind = np.random.RandomState if "has_gauss" in state else np.random.Generator
    return kind(getattr(np.random, state["bit_generator"])())


@functools.cache
def _numpy_kinds() -> tuple[type, ...]:
    """Naming these loads `numpy.random`, which `import iterstate` need not wait for."""
    return np.random.RandomState, np.random.Generator, np.random.BitGenerator


def _tensor(data: bytes) -> Any:
    return sys.modules["torch"].frombuffer(bytearray(data), dtype=sys.modules["torch"].uint8)


# Several generators, by name


def held_by(holder: Any, name: str = "dataset") -> dict[str, Any]:
    """Return the generators that a function or a data set keeps for itself, by their paths."""
    torch_default = getattr(sys.modules.get("torch"), "default_generator", None)
    shared = set(map(id, (*_python_and_numpy().values(), torch_default)))
    held, walk = {}, Walk({name: holder})
    for path, value, _ in walk:
        if kind_of(value) not in (None, "tf.Generator") and id(value) not in shared:
            held[path] = value
        elif not isinstance(value, random.SystemRandom):
            walk.enter(path, value)
    return held


def read(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states of generators of Python, NumPy or torch, as values that `==` compares."""
    states = {}
    for name, generator in generators.items():
        if isinstance(generator, (random.Random, *_numpy_kinds())):
            states[name] = _without_arrays(state_of(generator), np.ndarray.tolist)
        else:
            states[name] = generator.get_state().numpy().tobytes()
    return states


def write(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Set those of the generators that `states` names."""
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextlib.contextmanager
def own_preserved(generators: Mapping[str, Any]) -> Iterator[None]:
    """Put these generators back after the block, whatever it draws."""
    before = {name: state_of(generator) for name, generator in generators.items()}
    try:
        yield
    finally:
        write(generators, before)


def _without_arrays(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(part, convert) for key, part in value.items()}
    return convert(value) if isinstance(value, np.ndarray) else value


# The global generators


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


def global_ones() -> dict[str, Any]:
    """Return the global generator objects of Python, NumPy and, if it is installed, torch's CPU."""
    return _python_and_numpy() | ({"torch": torch} if (torch := torch_generator()) else {})


def _python_and_numpy() -> dict[str, Any]:
    return {"python": vars(random)["_inst"], "numpy": np.random.mtrand._rand}


def capture(cuda: bool = True) -> dict[str, Any]:
    numpy = np.random.get_state(legacy=False)
    return {"python": random.getstate(), "numpy": numpy, "torch": _torch_state(cuda)}


def put_back(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    _set_torch_state(state["torch"])


def comparable(state: dict[str, Any]) -> Any:
    """Return a result of `capture` as a value that `==` compares."""
    return state["python"], state["torch"], _without_arrays(state["numpy"], np.ndarray.tobytes)


def drawn_since(before: dict[str, Any]) -> bool:
    return bool(comparable(capture("cuda" in before["torch"])) != comparable(before))


@contextlib.contextmanager
def preserved(start: dict[str, Any] | None = None) -> Iterator[None]:
    """Put the global generators back after the block. It may start from a result of `capture`."""
    before = capture()
    try:
        if start:
            put_back(start)
        yield
    finally:
        put_back(before)


@contextlib.contextmanager
def borrowed() -> Iterator[Callable[[int], None]]:
    """Lend a function that seeds the global generators, and put them back afterwards."""
    torch = torch_generator()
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


def torch_generator() -> Any:
    """torch's CPU generator, or None where torch is not installed."""
    try:
        return need("torch", "torch").default_generator
    except ImportError:
        return None


def _torch_state(cuda: bool) -> dict[str, Any]:
    """Return the states of the CPU, of the current CUDA device, and of all if there are several.

    A device's generator lives on the host, so reading it makes no context on that device.
    """
    if not (torch := sys.modules.get("torch")):
        return {}
    states = {"cpu": torch.get_rng_state().numpy().tobytes()}
    if cuda and torch.cuda.is_initialized():
        devices = [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()]
        states["cuda"] = devices[torch.cuda.current_device()]
        if len(devices) > 1:
            states["cuda devices"] = devices
    return states


def _set_torch_state(states: dict[str, Any]) -> None:
    if not states or torch_generator() is None:
        return
    torch = sys.modules["torch"]
    torch.set_rng_state(_tensor(states["cpu"]))
    if "cuda" not in states or not torch.cuda.is_available():
        return
    has_chosen_device = torch.cuda.is_initialized()
    torch.cuda.init()  # Until then torch queues these calls, and runs a queued seed after them.
    count, devices = torch.cuda.device_count(), states.get("cuda devices", [])
    for index, data in enumerate(devices[:count]):
        torch.cuda.set_rng_state(_tensor(data), index)
    # A rank may have another device than it had, and its state goes with it.
    if has_chosen_device or len(devices) != count:
        torch.cuda.set_rng_state(_tensor(states["cuda"]), torch.cuda.current_device())


def _keras_state() -> dict[str, Any]:
    """Keras makes its generator at the first draw that has no seed. Until then it is None."""
    if not (keras_globals := sys.modules.get(_KERAS_GLOBALS)):
        return {}
    generator = keras_globals.get_global_attribute(_KERAS_KEY)
    return {"keras": generator and np.asarray(generator.state.numpy()).tolist()}


def _set_keras_state(words: list[int] | None) -> None:
    if not (keras_globals := sys.modules.get(_KERAS_GLOBALS)):
        return
    generator = None
    if words is not None:
        generator = keras_globals.get_global_attribute(_KERAS_KEY)
        generator = generator or sys.modules["keras"].random.SeedGenerator(0)
        generator.state.assign(np.array(words, generator.state.dtype))
    keras_globals.set_global_attribute(_KERAS_KEY, generator)
