"""Random generators as items, and undoing what was drawn from the global ones."""

from typing import Any

import numpy as np

from ...errors import quoted, warn
from ...store import generators
from ...store.generators import GlobalRNG
from .handler import Handler, Load, Saved, StateDictHandler

_CHUNK = 1 << 16
_MOST_WORDS = 1 << 25  # How far ahead a stream is searched, which takes about 0.1 s.
_WORDS = 624  # In the state of a Mersenne Twister.


class GeneratorHandler(Handler):
    """A generator of Python, NumPy, torch or TensorFlow."""

    @staticmethod
    def kind_of(value: Any) -> str | None:
        return generators.kind_of(value)

    def state(self) -> Any:
        return generators.state_of(self.value)

    def loader(self, state: Any, saved: Saved) -> Load:
        return generators.prepare(self.value, state)


class GlobalRNGHandler(StateDictHandler):
    load_order = 1

    @staticmethod
    def kind_of(value: Any) -> str | None:
        return "GlobalRNG" if isinstance(value, GlobalRNG) else None

    def prepare_resized(self, saved: Saved) -> Load:
        text = f"{quoted(self.name)} is left as it is: the world size was {len(saved.entries)}"
        return lambda: warn(text)


def undo_draws(earlier: dict[str, Any]) -> None:
    """Put each generator back to its earlier state, unless it has been seeded since.

    Draws and seeds both change the state, but only draws lead to one that lies ahead in the stream.
    """
    state = GlobalRNG().state_dict()
    if _leads_to(_of_python(earlier["python"]), _of_python(state["python"])):
        state["python"] = earlier["python"]
    if _leads_to(earlier["numpy"], state["numpy"]):
        state["numpy"] = earlier["numpy"]
    old, new = earlier["torch"], state["torch"]
    if old and new and _leads_to(_of_torch(old["cpu"]), _of_torch(new["cpu"])):
        new["cpu"] = old["cpu"]
    if "cuda" in old and "cuda" in new:
        new["cuda"] = _of_cuda(old["cuda"], new["cuda"])
    if "cuda devices" in old and "cuda devices" in new:
        new["cuda devices"] = list(map(_of_cuda, old["cuda devices"], new["cuda devices"]))
    old, new = earlier.get("keras"), state.get("keras")  # Each is a seed and a count.
    if old and new and old[0] == new[0] and old[1] <= new[1]:
        state["keras"] = old
    GlobalRNG().load_state_dict(state)


def _twister(words: Any, position: int) -> dict[str, Any]:
    key = np.array(words, np.uint32)
    return {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}


def _of_python(state: Any) -> dict[str, Any]:
    return _twister(state[1][:_WORDS], state[1][_WORDS])


def _of_torch(state: bytes) -> dict[str, Any]:
    """It has a seed, how many words are left, two more numbers, and the words in 64 bits each."""
    left = int(np.frombuffer(state, np.int32, 1, 8)[0])
    return _twister(np.frombuffer(state, np.uint64, _WORDS, 24), _WORDS + 1 - left)


def _of_cuda(old: bytes, new: bytes) -> bytes:
    """Return the state to go on from. Each ends with a seed and an offset."""
    (seed, offset), (new_seed, new_offset) = (np.frombuffer(s[-16:], np.uint64) for s in (old, new))
    return old if seed == new_seed and offset <= new_offset else new


def _leads_to(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Say whether draws alone take a NumPy bit generator from one state to the other."""
    kind = getattr(np.random, earlier["bit_generator"], None)
    if kind is None or earlier["bit_generator"] != later["bit_generator"]:
        return False
    stream, present = kind(0), kind(0)
    stream.state, present.state = earlier, later
    wanted = present.random_raw(4)
    words = wanted[:0]
    for _ in range(_MOST_WORDS // _CHUNK):
        words = np.concatenate([words[-len(wanted) :], stream.random_raw(_CHUNK)])
        for start in np.flatnonzero(words == wanted[0]):
            if np.array_equal(words[start : start + len(wanted)], wanted):
                return True
    return False
