"""check_resume: every way of stopping and going on, held against an unbroken run."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from .. import args
from ..api.pipeline import Pipeline
from ..engine.recipe import recipe_of
from ..engine.saved import to_saved
from ..errors import UnstorableError
from ..store import codec, generators
from ..workers import pickling
from .digest import digest
from .tap import END, Output, Tap, is_users

Make: TypeAlias = Callable[[], Pipeline[Any]]
# A trial runs a pipeline in some way, and yields the position and digest of what comes.
Trial: TypeAlias = Callable[[Make], Iterator[tuple[int, str]]]

_WINDOW = 32
_IMPURE = "a function is not deterministic: it keeps a count or a cache, or reads the clock"
_GLOBAL = "a function draws from a global generator. Use random_map, or map's global_seed"
_LEFT_OUT = "its save() leaves something out or is wrong at that point, or its restore() is"
_READ_SIZES = "read(a) then read(b) must equal read(a + b), and be short only at the end"
_HASHED = (
    "the order depends on the process: on PYTHONHASHSEED (a set of strings, or hash()), "
    "or on id(), a process id or the environment"
)


def check_resume(make_pipeline: Make, *, limit: int = 200, fresh_process: bool = True) -> None:
    """Raise AssertionError unless the first `limit` elements resume exactly from every position.

    The error names the first stage and position that differ, and the likely cause.
    """
    args.function("make_pipeline", make_pipeline)
    limit = args.whole("limit", limit, 1)
    pickled = _pickled(make_pipeline) if fresh_process else b""
    before = generators.capture()
    try:
        check = Check(make_pipeline, limit)
        check.in_this_process()
        if fresh_process:
            check.in_fresh_processes(pickled)
    finally:
        generators.put_back(before)


class Check:
    def __init__(self, make: Make, limit: int) -> None:
        self.make, self.limit = make, limit
        self.tap = Tap()
        self.digests: list[str] = []  # Of each element, then END if the end came.
        self.states: list[Any] = []  # Before each of those, and after the last.
        self.unbroken()

    def unbroken(self) -> None:
        """Record the run that all others must equal, and check the rules for states on the way."""
        snapshots = []
        with self.tap.on(self.make)().iterate() as iterator:
            before = generators.capture()
            for position in range(self.limit + 1):
                try:
                    self.states.append(json.loads(json.dumps(iterator.state_dict())))
                except UnstorableError as error:
                    raise AssertionError(f"at position {position}, {error}") from error
                snapshots.append((iterator._snapshot()[2], _prints(iterator._snapshot()[2])))
                if position == self.limit or END in self.digests[-1:]:
                    break
                self.digests += [*map(digest, islice(iterator, 1)), END][:1]
            self.uses_globals = generators.drawn_since(before)
        for position, (snapshot, prints) in enumerate(snapshots):
            for (stage, then), (_, now) in zip(prints, _prints(snapshot), strict=True):
                if then != now:
                    raise AssertionError(
                        f"the state of {stage}, from position {position}, changed afterwards. "
                        "Likely cause: it is aliased. save() must return a copy, or something "
                        "that is never changed"
                    )
        for output in self.tap.aliased[:1]:
            raise AssertionError(
                f"{output.stage}, hands out an element that it also keeps, at position "
                f"{output.position}. That is aliased: later stages may change it. Hand out a copy"
            )

    def in_this_process(self) -> None:
        count = len(self.digests)
        self.run(self.resumed(None, count), "a second run", _IMPURE)
        for position in range(len(self.states)):
            # The first few elements show most faults, and the state after them shows the others.
            stop = count if position % 16 == 0 else position + _WINDOW
            self.run(self.resumed(position, stop), f"a restore at position {position}")
        for stride in (1, 3):
            self.run(self.chained(stride), f"a chain of restores, {stride} apart")
        self.check_read_sizes()
        # What follows a user's stage may only ever ask it for one element, as prefetch does.
        for index, recipe in enumerate(list(self.make()._recipe.walk())[:-1]):
            if is_users(recipe):
                Check(partial(_up_to, self.make, index), self.limit).check_read_sizes()

    def check_read_sizes(self) -> None:
        count = len(self.digests)
        self.run(self.resumed(None, count), "a run in single reads", _READ_SIZES, single_reads=True)
        for size in (2, 7, count):
            self.run(self.in_blocks(size), f"a run in reads of {size}", _READ_SIZES)

    def resumed(self, position: int | None, stop: int) -> Trial:
        def trial(make: Make) -> Iterator[tuple[int, str]]:
            with make().iterate() as iterator:
                start, count = min(position or 0, self.last), len(self.digests)
                if position is not None:
                    iterator.load_state_dict(self.states[position])
                    iterator.load_state_dict(iterator.state_dict())
                yield from _follow(iterator, start, min(stop, count))
                if stop < count and iterator.state_dict() != self.states[stop]:
                    yield from _follow(iterator, stop, count)

        return trial

    @property
    def last(self) -> int:
        return len(self.digests) - (END in self.digests[-1:])

    def chained(self, stride: int) -> Trial:
        def trial(make: Make) -> Iterator[tuple[int, str]]:
            state = self.states[0]
            for start in range(0, len(self.digests), stride):
                with make().iterate() as iterator:
                    iterator.load_state_dict(state)
                    yield from _follow(iterator, start, min(start + stride, len(self.digests)))
                    state = iterator.state_dict()

        return trial

    def in_blocks(self, size: int) -> Trial:
        def trial(make: Make) -> Iterator[tuple[int, str]]:
            pipeline = make().batch(size, collate=lambda block: list(map(digest, block)))
            state = None
            ends = self.last < len(self.digests)
            for start in range(0, self.last + 1 if ends else self.last - size + 1, size):
                with pipeline.iterate() as iterator:
                    if state:
                        iterator.load_state_dict(state)
                    yield from enumerate([*next(iterator, []), END][:size], start)
                    state = iterator.state_dict()

        return trial

    def run(self, trial: Trial, what: str, cause: str = "", single_reads: bool = False) -> None:
        failure = self.first_wrong(
            trial, Tap(single_reads).on(self.make) if single_reads else self.make
        )
        if failure is not None:
            tap = Tap(single_reads)
            self.first_wrong(trial, tap.on(self.make))
            raise self.verdict(what, failure, tap.first_difference(self.tap.outputs), cause)

    def first_wrong(self, trial: Trial, make: Make) -> str | None:
        try:
            with contextlib.closing(trial(make)) as results:  # type: ignore[type-var]
                for position, found in results:
                    if found != self.digests[position]:
                        how = "ends early" if found == END else "differs"
                        return f"{how} at position {position}"
        except Exception as error:
            return f"raises {type(error).__name__}: {error}"
        return None

    def verdict(self, what: str, failure: str, output: Output | None, cause: str) -> AssertionError:
        where = ""
        if output:
            where = f" The first to go wrong is {output.stage}, at its position {output.position}."
        if self.uses_globals and cause != _READ_SIZES:
            cause = _GLOBAL
        # The names of built-in stages are in lower case, and those keep their own state right.
        ours = output and output.stage.split(", ")[1].islower()
        cause = cause or (_IMPURE if ours else _LEFT_OUT)
        return AssertionError(f"{what} {failure}.{where} Likely cause: {cause}")

    def in_fresh_processes(self, pickled: bytes) -> None:
        own = os.environ.get("PYTHONHASHSEED")
        with tempfile.TemporaryDirectory() as folder:
            request, answer = Path(folder, "request"), Path(folder, "answer")
            record = self.digests, self.states, self.tap.outputs, self.uses_globals
            request.write_bytes(pickle.dumps((pickled, record)))
            code = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import child; child()"
            for seed in [seed for seed in ("1", "2", "3") if seed != own][:2]:
                done = subprocess.run(
                    [sys.executable, "-c", code, folder, *map(str, sys.path)],
                    env=os.environ | {"PYTHONHASHSEED": seed},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                )
                if answer.exists():
                    raise AssertionError(answer.read_text())
                if done.returncode:
                    raise AssertionError(
                        f"a fresh process could not run it:\n{done.stderr[-2000:]}"
                    )


def child() -> None:
    folder = Path(sys.argv[1])
    pickled, record = pickle.loads((folder / "request").read_bytes())
    check = Check.__new__(Check)
    check.make, types = pickle.loads(pickled)
    check.tap = Tap()
    check.digests, check.states, check.tap.outputs, check.uses_globals = record
    for cls, name in pickle.loads(types):
        codec.register_type(cls, name=name)
    count = len(check.digests)
    warnings.simplefilter("ignore")  # The parent has shown them.
    try:
        check.run(check.resumed(None, count), "a run in a fresh process", _HASHED)
        for position in sorted({1, count // 2, check.last}):
            what = f"a restore at position {position} in a fresh process"
            check.run(check.resumed(position, count), what, _HASHED)
    except AssertionError as error:
        (folder / "answer").write_text(str(error), errors="backslashreplace")


def _pickled(make: Make) -> bytes:
    """The function as it is before any run has changed its closure."""
    recipe_of(make(), "what make_pipeline returns")
    try:
        return pickling.dumps((make, pickling.dumps(list(codec.registered().items()))))
    except Exception as error:
        raise TypeError(
            f"make_pipeline cannot be sent to a fresh process ({error}). Let it make what it "
            "needs itself, or give fresh_process=False"
        ) from error


def _up_to(make: Make, index: int) -> Pipeline[Any]:
    return Pipeline(list(make()._recipe.walk())[index])


def _follow(iterator: Iterator[Any], start: int, stop: int) -> Iterator[tuple[int, str]]:
    for position in range(start, stop):
        yield position, next(map(digest, iterator), END)


def _prints(snapshot: Any) -> list[tuple[str, str | None]]:
    stages = enumerate(to_saved(snapshot).walk(), 1)
    return [(f"stage {n}, {saved.kind}", codec.fingerprint(saved.state)) for n, saved in stages]
