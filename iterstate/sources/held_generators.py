"""The random generators that a data set keeps for itself, which no state includes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..engine import draws
from ..errors import printable
from ..store import codec, own_generators
from .inspection import find_generators
from .sample import by_position, is_container


def generators_of(seq: Any) -> dict[str, Any]:
    """Return the generators that reading an item may draw from, by their paths."""
    if is_container(seq) or by_position(seq) is not seq:
        return {}
    return {path: found for path, found in find_generators(seq) if own_generators.kind_of(found)}


def _marks(held: dict[str, Any]) -> dict[str, Any]:
    """Return, for each generator, a value that changes whenever it is drawn from."""
    states = {path: own_generators.state_of(generator) for path, generator in held.items()}
    return {path: s if type(s) is tuple else codec.fingerprint(s) for path, s in states.items()}


def read_without_draws(
    held: dict[str, Any], read: Callable[[Any], Any], where: Any, in_background: bool
) -> Any:
    """Return `read(where)`, and raise if it draws from where a generator happens to stand.

    When a generator moves, the read is repeated. One that the data set seeds for each item ends in
    the same place again, and is dropped from `held`.
    """
    before, items = _marks(held), read(where)
    if (after := _marks(held)) == before:
        return items
    digest = codec.fingerprint(items) if in_background else None
    again, last = read(where), _marks(held)
    for path in [path for path in held if before[path] != after[path]]:
        if last[path] == after[path]:
            del held[path]
        # Beside a background thread, it may be the training loop that draws.
        elif digest is None or digest != codec.fingerprint(again):
            raise ValueError(
                f"the data set draws from {printable(path)}, a random generator whose state is not "
                "saved, so a restore would give other items. Give from_sequence a global_seed, "
                "which seeds that generator for each item, or draw in random_map"
            )
    return again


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
