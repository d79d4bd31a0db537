"""check_resume: stops and resumes a pipeline in many ways, and compares with an unbroken run."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from .. import args
from ..engine.recipe import recipe_of
from ..engine.saved import to_saved
from ..errors import UnstorableError
from ..store import classes, codec, generators
from ..workers.transport import pickling
from .hooks import HookCheck
from .recorder import END, Make, Recorder, Results, digests_of, first_failure

_ELEMENTS_AFTER_RESTORE = 32
_PLACES_PER_STAGE = 8  # In how many lanes, passes or inputs the hooks of one stage are checked.
_IMPURE = "a function is not deterministic: it keeps a count or a cache, or reads the clock"
_GLOBAL = "a function draws from a global generator. Use random_map, or map's global_seed"
_LEFT_OUT = "its save() leaves something out or is wrong at that point, or its restore() is"
_PROCESS = "the order depends on PYTHONHASHSEED (a set, or hash()), id() or the environment"


def check_resume(make_pipeline: Make, *, limit: int = 200, fresh_process: bool = True) -> None:
    """Check that a pipeline resumes exactly from every position, and that your stages are right.

    Each of your own stages is also read in blocks of several sizes and through each optional hook
    that it has. All of those must agree with reading one element at a time.

    Args:
        make_pipeline: A function of no arguments that builds the pipeline. It is called often.
        limit: How many elements to check, from the start. The pipeline may be endless.
        fresh_process: Whether to resume in two new processes too, with other hash seeds.

    Raises:
        AssertionError: If a check fails. It names the stage, and the wrong hook or likely cause.
        TypeError: If `make_pipeline` returns no Pipeline, or cannot be sent to a new process.

    Example:
        >>> import iterstate as its
        >>> from iterstate.testing import check_resume
        >>> check_resume(lambda: its.range(20).shuffle(buffer=4), fresh_process=False)
        >>> class Evens(its.Stage):
        ...     one_to_one = True
        ...     def read(self, n):
        ...         return self.upstream.read(2 * n)[::2]
        >>> check_resume(lambda: its.range(20).apply(Evens), fresh_process=False)
        Traceback (most recent call last):
        AssertionError: stage 2, Evens, has a wrong one_to_one: the stage gives 10 elements for 20
    """
    recipe_of(args.function("make_pipeline", make_pipeline)(), "what make_pipeline returns")
    limit = args.whole("limit", limit, 1)
    pickled = _pickled(make_pipeline) if fresh_process else b""  # Runs may change its closure.
    recorder = Recorder(make_pipeline)
    with generators.preserved():
        reference = Reference(recorder, limit)
        for name, places in recorder.users_stages.items():
            for recipe, context in places[:_PLACES_PER_STAGE]:
                HookCheck(name, recipe, context, limit).run()
        reference.check_restores(make_pipeline)
        if fresh_process:
            _check_in_fresh_processes(pickle.dumps((pickled, reference)))


class Reference:
    """The unbroken run that all others must equal. Making it checks the rules for states."""

    def __init__(self, recorder: Recorder, limit: int) -> None:
        self.outputs, snapshots = recorder.outputs, []
        self.digests: list[str] = []  # Of each element, then END if the end came.
        self.states: list[Any] = []  # Before each of those, and after the last.
        with recorder.make().iterate() as iterator:
            before = generators.capture()
            for position in range(limit + 1):
                try:
                    self.states.append(json.loads(json.dumps(iterator.state_dict())))
                except UnstorableError as error:
                    raise AssertionError(f"at position {position}, {error}") from error
                snapshots.append((snapshot := iterator._snapshot()[2], _fingerprints(snapshot)))
                if position == limit or END in self.digests[-1:]:
                    break
                self.digests += digests_of(islice(iterator, 1), 1)
            self.uses_globals = generators.drawn_since(before)
        self.count = len(self.digests) - (END in self.digests)
        for position, (snapshot, fingerprints) in enumerate(snapshots):
            for stage, _ in sorted(fingerprints - _fingerprints(snapshot)):
                fault = f"the state of {stage}, from position {position}, changed afterwards"
                raise AssertionError(f"{fault}. save() must return a copy, or an immutable value")
        for stage, position, _ in recorder.aliased:
            fault = f"{stage}, hands out an element that it also keeps, at position {position}"
            raise AssertionError(f"{fault}. Later stages may change it, so hand out a copy")

    def check_restores(self, make: Make) -> None:
        self.compare(make, partial(self.resumed, None), "a second run", _IMPURE)
        for position in range(len(self.states)):
            self.compare(make, partial(self.resumed, position), f"a restore at position {position}")
        for stride in (1, 3):
            self.compare(make, partial(self.chained, stride), f"a chain of restores {stride} apart")

    def resumed(self, position: int | None, make: Make) -> Results:
        start, end = min(position or 0, self.count), len(self.digests)
        # The first few elements show most faults, and the state after them shows the others.
        stop = min(start + _ELEMENTS_AFTER_RESTORE, end) if start % 16 else end
        with make().iterate() as iterator:
            if position is not None:
                iterator.load_state_dict(self.states[position])
                iterator.load_state_dict(iterator.state_dict())
            yield from _read(iterator, start, stop)
            if stop < end and iterator.state_dict() != self.states[stop]:
                yield from _read(iterator, stop, end)

    def chained(self, stride: int, make: Make) -> Results:
        state = self.states[0]
        for start in range(0, len(self.digests), stride):
            with make().iterate() as iterator:
                iterator.load_state_dict(state)
                yield from _read(iterator, start, min(start + stride, len(self.digests)))
                state = iterator.state_dict()

    def compare(self, make: Make, run: Callable[..., Results], what: str, cause: str = "") -> None:
        """If `run(make)` goes wrong, run it again with a recorder to find the stage, and raise."""
        if failure := first_failure(run(make), self.digests):
            recorder = Recorder(make)
            first_failure(run(recorder.make), self.digests)
            wrong = (x for key, x in [*recorder.outputs.items()] if self.outputs.get(key, x) != x)
            if first := next(wrong, recorder.failed):
                failure += ". The first to go wrong is {}, at its position {}".format(*first)
            # The names of built-in stages are in lower case, and those save their own state right.
            cause = cause or (_IMPURE if first and first[0].islower() else _LEFT_OUT)
            cause = _GLOBAL if self.uses_globals else cause
            raise AssertionError(f"{what} {failure}. Likely cause: {cause}")


def _check_in_fresh_processes(request: bytes) -> None:
    code = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m._run_child()"
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")  # The child writes here if a check fails.
        command = [sys.executable, "-Wignore", "-c", code, str(answer), *map(str, sys.path)]
        for seed in [seed for seed in "123" if seed != os.environ.get("PYTHONHASHSEED")][:2]:
            env = os.environ | {"PYTHONHASHSEED": seed}
            done = subprocess.run(command, env=env, input=request, capture_output=True)
            if answer.exists():
                raise AssertionError(answer.read_text())
            if done.returncode:
                errors = done.stderr[-2000:].decode(errors="replace")
                raise AssertionError(f"a fresh process could not run it:\n{errors}")


def _run_child() -> None:
    pickled, reference = pickle.load(sys.stdin.buffer)
    make, types = pickle.loads(pickled)
    for cls, name in pickle.loads(types):
        classes.register_type(cls, name=name)
    try:
        for position in [None, *sorted({1, reference.count // 2, reference.count})]:
            what = "a run" if position is None else f"a restore at position {position}"
            run = partial(reference.resumed, position)
            reference.compare(make, run, f"{what} in a fresh process", _PROCESS)
    except AssertionError as error:
        Path(sys.argv[1]).write_text(str(error), errors="backslashreplace")


def _pickled(make: Make) -> bytes:
    try:
        return pickling.dumps((make, pickling.dumps(list(classes.names.items()))))
    except Exception as error:
        advice = "Let it make what it needs itself, or give fresh_process=False"
        raise TypeError(f"make_pipeline cannot be pickled ({error}). {advice}") from error


def _read(iterator: Iterator[Any], start: int, stop: int) -> Results:
    return ((i, digests_of(islice(iterator, 1), 1)[0]) for i in range(start, stop))


def _fingerprints(snapshot: Any) -> set[tuple[str, str | None]]:
    stages = enumerate(to_saved(snapshot).walk(), 1)
    return {(f"stage {n}, {saved.kind}", codec.fingerprint(saved.state)) for n, saved in stages}
