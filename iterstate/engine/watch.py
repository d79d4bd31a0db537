"""Finding out whether a user's function makes random draws that a restore could not repeat.

A saver stores the global generators as they stand after a step. That is enough for a function that
runs when its result is asked for, but not for one that runs ahead of the steps, or again at a
restore. A function's own generator is stored only if it is in one of the saver's items.

A few calls are watched. That a generator moves during one proves nothing, as the training loop may
be drawing on another thread. So a suspected function is then tried: it is called several times on
copies of one input. It is refused if the generator moves each time, and the results differ.
"""

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ..errors import printable
from ..store import codec, generators
from ..store.codec import digest
from . import draws
from .context import Context
from .resumable import Resumable

_WINDOW = 16  # So many calls in a row are watched, at first and after a generator has moved.
_TRIALS = 8  # A function may give the same result for some inputs whatever it draws.
_FEWEST_REPEATS, _MOST_REPEATS = 4, 16
_GLOBALS = "a global random generator"

FOR_MAPS = (
    "Draw from the generator that random_map passes in, or give the map a global_seed (with "
    'executor="process" on its workers, or on a prefetch after it)'
)
FOR_COLLATE = "Let collate only stack. After it, draw in a random_map or in a map with global_seed"
FOR_SEQUENCES = (
    'Give from_sequence a global_seed (with executor="process" on a prefetch after it), or draw '
    "in a random_map"
)
FOR_FILTERS = "Draw in a random_map, or a map with global_seed, and let the filter test its result"

items_of_savers: weakref.WeakKeyDictionary[Any, Mapping[str, Any]] = weakref.WeakKeyDictionary()


class DrawsError(ValueError):
    """The refusal of such a function. `on_error="skip"` does not cover it."""


class Watch:
    """Watches the calls of one function. A worker's copy starts afresh.

    Args:
        name: What to call the function in an error.
        advice: What the error tells the user to do.
        is_ahead: Whether it runs ahead of the steps, or again at a restore.
        seeks_own: Whether to look for generators of its own.
    """

    def __init__(self, name: str, advice: str, is_ahead: bool, seeks_own: bool = True) -> None:
        self.name, self.advice, self.is_ahead, self.seeks_own = name, advice, is_ahead, seeks_own
        self.held: dict[str, Any] = {}
        self.sees_globals, self.is_over = is_ahead, False
        self.calls = self.trials = self.suspected_until = 0
        self.drawn_from: str | None = None  # The generator that it was found to draw from.
        self.is_saved = False  # Whether a saver was found to store that one.

    def __reduce__(self) -> Any:
        return Watch, (self.name, self.advice, self.is_ahead, self.seeks_own)

    def around(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call for the next few elements: `fn` itself, once it is cleared."""
        return fn if self.is_over else partial(self.call, fn)

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self.is_over:
            return fn(*args)
        if self.drawn_from and self.is_ahead:
            raise self.refusal()
        self.calls = count = self.calls + 1
        is_suspected = count <= self.suspected_until
        if count > _WINDOW and count & (count - 1) and not is_suspected:  # Only powers of two.
            return fn(*args)
        if count <= 2 and self.seeks_own:  # The first call may have made one.
            self.held = generators.held_by(fn, "fn")
        spare = None
        if is_suspected:
            with contextlib.suppress(Exception):  # An input that cannot be copied is not tried.
                spare = copy.deepcopy(args)
        before = self.marks()
        result = fn(*args)
        if not (moved := self.moved_since(before)):
            if threading.current_thread() is not threading.main_thread():
                self.sees_globals = False  # From now on, the training loop draws beside it.
        elif spare is None:
            self.suspected_until = count + _WINDOW
        else:
            self.suspected_until, self.trials = 0, self.trials + 1
            self.drawn_from = self.drawn_from or self.trial(fn, spare, moved)
        if self.drawn_from and self.is_ahead:
            raise self.refusal()
        is_clear = count > 1 and not (self.held or self.sees_globals)
        self.is_over = is_clear or bool(self.drawn_from) or self.trials >= _TRIALS
        return result

    def marks(self) -> dict[str, Any]:
        found = generators.read(self.held)
        if self.sees_globals:
            found[_GLOBALS] = generators.comparable(generators.capture(cuda=False))
        return found

    def moved_since(self, before: dict[str, Any]) -> list[str]:
        return [path for path, mark in self.marks().items() if before.get(path, mark) != mark]

    def trial(self, fn: Callable[..., Any], args: tuple[Any, ...], moved: list[str]) -> str | None:
        """Return the generator that decides the results, if one of those that moved does."""
        if not self.is_ahead and all(_is_saved(self.held[path]) for path in moved):
            return moved[0]  # More calls might change an item.
        results, own = set(), {} if self.is_ahead else self.held
        with generators.own_preserved(own), contextlib.suppress(Exception):
            for count in range(1, _MOST_REPEATS + 1):
                before = self.marks()
                result = fn(*copy.deepcopy(args))
                again = self.moved_since(before)
                # If none moves, another thread drew, or the function seeds it for each input.
                if not (moved := [path for path in moved if path in again]):
                    self.trials = _TRIALS
                    return None
                results.add(digest(result))
                if len(results) > 1 and count >= _FEWEST_REPEATS:
                    unsaved = (p for p in moved if p in self.held and not _is_saved(self.held[p]))
                    return next(unsaved, moved[0])
        return None

    def check_save(self, looks_ahead: bool) -> None:
        """Raise if it draws from a generator of its own, which a restore would not put back."""
        if self.drawn_from and not self.is_ahead:
            self.is_saved = self.is_saved or _is_saved(self.held[self.drawn_from])
            if looks_ahead or not self.is_saved:
                raise self.refusal()

    def refusal(self) -> DrawsError:
        cause = f"{printable(self.drawn_from or '')}, a random generator that is not saved with it"
        if self.drawn_from == _GLOBALS:
            cause = (
                f"{_GLOBALS}, and runs ahead of the loop or again at a restore (as with prefetch, "
                "workers, batch_size or cache)"
            )
        return DrawsError(
            f"{self.name} draws from {cause}, so a resumed run would get other draws. {self.advice}"
        )


def watch_for(context: Context, fn: Any, name: str, advice: str, seeks_own: bool = True) -> Watch:
    """Return the watch of a function that a stage calls itself. It lasts through the epochs."""
    is_ahead = context.in_background or context.in_worker_process or context.is_reread
    # An interleave may make a new function for each of very many inputs.
    which = getattr(fn, "__code__", type(fn)) if context.opened_as else id(fn)
    watches: dict[Any, Watch] = context.run.watches
    key = which, name, is_ahead
    return watches.get(key) or watches.setdefault(key, Watch(name, advice, is_ahead, seeks_own))


def read_without_draws(
    held: dict[str, Any], read: Callable[[Any], Any], where: Any, in_background: bool
) -> Any:
    """Return `read(where)`, and raise if it draws from where a generator happens to stand.

    When a generator moves, the read is repeated. One that the data set seeds for each item ends in
    the same place again, and is dropped from `held`.
    """
    before, items = generators.read(held), read(where)
    if (after := generators.read(held)) == before:
        return items
    digest = codec.fingerprint(items) if in_background else None
    again, last = read(where), generators.read(held)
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
def seeding(held: dict[str, Any]) -> Iterator[Callable[[int], None]]:
    """Lend the function behind `global_seed`, and put the generators back afterwards.

    It seeds the global generators, and each of the `held` ones differently.
    """
    own = list(enumerate(held.values()))
    with generators.borrowed() as seed_globals, generators.own_preserved(held):

        def seed(word: int) -> None:
            seed_globals(word)
            for number, generator in own:
                generators.seed(generator, draws.make_key(word, number)[0])

        yield seed


def _is_saved(generator: Any) -> bool:
    items = [item for named in list(items_of_savers.values()) for item in named.values()]
    held = (generators.held_by(item).values() for item in items if not isinstance(item, Resumable))
    return any(found is generator for some in held for found in some)
