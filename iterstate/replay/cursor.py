"""A private iterator that makes the moves which a loop's source once made."""

from contextlib import suppress
from itertools import islice
from typing import Any

from ..checkpoint.records.journal import Move
from ..engine.iterator import InlineIterator
from ..engine.recipe import Recipe
from ..engine.saved import CATCH_UP, to_saved
from ..store import codec
from .tracing import TracingIterator

_COMPARED = 3  # How many elements tell whether two states that look unlike give one stream.


class Diverged(Exception):
    """The pipeline does not do what the journal says that it did."""


class Cursor:
    """Stands in for an Iterator or, with `has_epochs`, a Loader.

    A Loader enters the next epoch as it gives the last element. A cursor does so at its next read.
    """

    def __init__(self, recipe: Recipe, has_epochs: bool, traces: bool) -> None:
        self.recipe, self.has_epochs = recipe, has_epochs
        self.iterator: InlineIterator[Any] = (TracingIterator if traces else InlineIterator)(recipe)

    @property
    def place(self) -> tuple[int, int]:
        """The epoch, and the position in it."""
        info, position, _ = self.iterator._snapshot()
        return info.epoch, position

    @property
    def is_altered(self) -> bool:
        """Whether a new pipeline would give another stream from this place."""
        return bool(self.iterator._snapshot()[0].altered)

    def close(self) -> None:
        self.iterator.close()

    def make(self, move: Move) -> None:
        """Make a skip, a seek or some steps."""
        kind, *numbers = move
        if kind == "steps":
            return self.pass_steps(*numbers)
        epoch, position = numbers
        is_on_the_way = not self.is_altered and (epoch, 0) <= self.place <= (epoch, position)
        if kind == "seek" and not is_on_the_way:
            self.close()
            self.iterator = type(self.iterator)(self.recipe, epoch)
        if epoch > self.place[0]:
            self.iterator._begin(epoch)
        missing = position - self.place[1]
        if epoch != self.place[0] or missing < 0 or self.skip(missing) < missing:
            raise Diverged(f"it does not come to position {position} of epoch {epoch}")

    def skip(self, n: int) -> int:
        failures = self.iterator._snapshot()[0].skipped_failures
        passed = int(self.iterator.skip(n)) if n else 0
        if self.iterator._snapshot()[0].skipped_failures != failures:
            raise Diverged("a map fails on an element that it did not fail on in the run")
        return passed

    def pass_steps(self, steps: int, count: int) -> None:
        """Move past steps of `count` elements each. The last step of an epoch may have fewer."""
        while True:
            whole, rest = divmod(self.skip(steps * count), count)
            steps -= whole + bool(rest)
            if not steps:
                return
            self.next_epoch()

    def next_epoch(self) -> None:
        epoch, position = self.place
        if not self.has_epochs or not position:
            raise Diverged("its data ends earlier")
        self.iterator._begin(epoch + 1)

    def take(self, count: int, look: Any = None) -> list[Any]:
        """Return the elements of one step, or `look(iterator, element)` for each."""
        while True:
            elements = islice(self.iterator, count)
            if found := [look(self.iterator, element) if look else element for element in elements]:
                return found
            self.next_epoch()

    def outline(self) -> list[Any]:
        """Return how far each stage has come."""
        tree = to_saved(self.iterator._snapshot()[2])
        return [self.place, *((s.kind, s.position) for s in tree.walk() if s.kind != CATCH_UP)]

    def peek(self) -> list[str | None]:
        """Read the next few elements, and return their digests."""
        found = list[str | None]()
        with suppress(Exception):  # If the data ends or a stage fails, the list is shorter.
            while len(found) < _COMPARED:
                found.append(codec.fingerprint(self.take(1)))
        return found

    def agrees_with(self, other: "Cursor") -> bool:
        """Say whether both would go on alike. It may move them."""
        return self.outline() == other.outline() or self.peek() == other.peek()
