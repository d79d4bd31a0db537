"""The random generators that a function or a data set keeps for itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..store import codec, own_generators
from . import draws
from .inspection import find_generators


def held_by(holder: Any, name: str = "dataset") -> dict[str, Any]:
    """Return the generators that `holder` refers to, by their paths."""
    found = find_generators(holder, name)
    return {path: generator for path, generator in found if own_generators.kind_of(generator)}


def marks(held: dict[str, Any]) -> dict[str, Any]:
    """Return, for each generator, a value that changes whenever it is drawn from."""
    states = {path: own_generators.state_of(generator) for path, generator in held.items()}
    return {path: s if type(s) is tuple else codec.fingerprint(s) for path, s in states.items()}


@contextlib.contextmanager
def borrowed(held: dict[str, Any]) -> Iterator[Callable[[int], None]]:
    """Lend a function that seeds the generators, each differently, and put them back afterwards."""
    generators = list(held.values())
    put_back = [own_generators.prepare(g, own_generators.state_of(g)) for g in generators]

    def seed(word: int) -> None:
        for number, generator in enumerate(generators):
            own_generators.seed(generator, draws.make_key(word, number)[0])

    try:
        yield seed
    finally:
        for action in put_back:
            action()
