"""The arguments of `Saver.loop`, and their checks."""

import numbers
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self, TypeAlias, TypedDict

from ... import args
from .uneven import MODES

Accumulate: TypeAlias = int | Callable[[int], int]


class LoopOptions(TypedDict, total=False):
    """The arguments of `Saver.loop` on which the type of its result does not depend."""

    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None
    allow: Iterable[str]
    uneven: str


class LoopSettings(NamedTuple):
    """What one loop was asked to do. `name` is that of its source among the items."""

    name: str
    every_steps: int | None
    every_seconds: float | None
    until: int | None
    epochs: int | None
    on_epoch_end: Callable[[int], object] | None
    accumulate: Accumulate | None
    uneven: str

    def checked(self, is_loader: bool) -> Self:
        """Return the settings with their defaults, or raise if one is not valid."""
        accumulate = self.accumulate
        if not is_loader and (self.epochs is not None or self.on_epoch_end is not None):
            raise ValueError("epochs and on_epoch_end need an its.Loader as the source")
        if not isinstance(self.uneven, str) or self.uneven not in MODES:
            raise ValueError(f'uneven must be "raise", "drop" or "pad", not {self.uneven!r}')
        if not callable(accumulate):
            accumulate = args.whole_or_none("accumulate", accumulate, 1)
        has_limit = self.until is not None or self.epochs is not None
        is_one_epoch = is_loader and not has_limit
        return self._replace(
            every_steps=args.whole_or_none("every_steps", self.every_steps, 1),
            every_seconds=seconds("every_seconds", self.every_seconds),
            until=args.whole_or_none("until", self.until),
            epochs=1 if is_one_epoch else args.whole_or_none("epochs", self.epochs),
            on_epoch_end=self.on_epoch_end and args.function("on_epoch_end", self.on_epoch_end),
            accumulate=accumulate,
        )


def seconds(name: str, value: float | None) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return value
