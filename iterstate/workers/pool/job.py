"""A user's function, with all that is needed to run it on a list of elements, anywhere."""

import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...engine import draws
from ...engine.watch import DrawsError, Watch, seeding
from ...store import generators, trees
from ..transport.worker import Failed


def without_frames(error: Exception) -> Exception:
    """The error with its traceback as text, for one that waits its turn.

    Frames of the caller's thread lead to the iterator, which could then never be freed.
    """
    if error.__traceback__:
        trace = "".join(traceback.format_exception(error)).rstrip()
        error.add_note(f"while reading ahead:\n{trace}")
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


@dataclass(eq=False)
class Job:
    fn: Callable[..., Any]
    takes_rng: bool = False
    seeds_globals: bool = False
    batch_size: int | None = None
    watch: Watch | None = None
    held: dict[str, Any] | None = None  # The function's own generators, once it seeds them.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": None}

    def function(self) -> Callable[..., Any]:
        return self.watch.around(self.fn) if self.watch else self.fn

    def run(self, items: Sequence[Any], indices: Sequence[int], key: Any, stop: bool) -> list[Any]:
        """One result for each item; with `stop`, only up to the first that fails."""
        if self.batch_size:
            size = self.batch_size
            groups = [list(items[i : i + size]) for i in range(0, len(items), size)]
            return [result for group in groups for result in self.run_list(group)]
        if self.seeds_globals:
            return self.run_seeded(items, draws.words(key, indices).tolist(), stop)
        fn, results = self.function(), list[Any]()
        for item, index in zip(items, indices, strict=True):
            try:
                rng = [draws.generator(key, index)] if self.takes_rng else ()
                results.append(fn(item, *rng))
            except Exception as error:
                results.append(Failed(error))
                if stop:
                    break
        return results

    def run_seeded(self, items: Sequence[Any], words: list[int], stop: bool) -> list[Any]:
        """Seed the global generators for each item, and those that the function keeps."""
        held, results = self.held or {}, list[Any]()
        if is_new := self.held is None and bool(items):
            items = list(items)
            held, first = generators.held_by(self.fn), trees.copy(items[0])
        with seeding(held) as seed:
            for item, word in zip(items, words, strict=True):
                try:
                    seed(word)
                    results.append(self.fn(item))
                except Exception as error:
                    results.append(Failed(error))
                    if stop:
                        break
                if is_new:
                    is_new, self.held = False, generators.held_by(self.fn)
                    if self.held.keys() != held.keys():  # The first call has made one.
                        return self.run_seeded([first, *items[1:]], words, stop)
        return results

    def run_list(self, items: list[Any]) -> list[Any]:
        try:
            results = self.function()(trees.copy_each(items))
        except Exception as error:
            if len(items) == 1 or isinstance(error, DrawsError):
                return [Failed(error)] * len(items)
            singly = [result for item in items for result in self.run_list([item])]
            if any(type(result) is Failed for result in singly):
                return singly
            error.add_note(f"fn fails on this list of {len(items)}, but on none of them alone")
            return [Failed(error, fatal=True)] * len(items)
        listed = hasattr(results, "__len__") and not hasattr(results, "keys")
        if listed and len(results) == len(items):
            return list(results)
        found = f"{len(results)} results" if listed else f"a {type(results).__name__}"
        text = f"with batch_size, fn must map a list to a list: it gave {found} for {len(items)}"
        return [Failed(ValueError(text), fatal=True)] * len(items)

    def run_on_executor(self, *task: Any) -> list[Any]:
        """`run`, on an executor that is not ours."""
        if self.seeds_globals and threading.current_thread() is not threading.main_thread():
            text = "global_seed needs an executor that runs each task on a process's main thread"
            return [Failed(ValueError(text), fatal=True)]
        return self.run(*task)

    def close(self) -> None:
        """Do nothing. A worker calls this on any job that it drops."""
