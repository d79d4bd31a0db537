"""The random generators that a data set keeps for itself, which no state includes."""

from collections.abc import Callable
from typing import Any

from ...engine.held_generators import held_by, marks
from ...errors import printable
from ...store import codec
from .sample import by_position, is_container


def generators_of(seq: Any) -> dict[str, Any]:
    """Return the generators that reading an item may draw from, by their paths."""
    if is_container(seq) or by_position(seq) is not seq:
        return {}
    return held_by(seq)


def read_without_draws(
    held: dict[str, Any], read: Callable[[Any], Any], where: Any, in_background: bool
) -> Any:
    """Return `read(where)`, and raise if it draws from where a generator happens to stand.

    When a generator moves, the read is repeated. One that the data set seeds for each item ends in
    the same place again, and is dropped from `held`.
    """
    before, items = marks(held), read(where)
    if (after := marks(held)) == before:
        return items
    digest = codec.fingerprint(items) if in_background else None
    again, last = read(where), marks(held)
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
