"""Everything that iterstate raises.

Error
├── MismatchError       a state does not fit the thing that it is loaded into
├── CorruptError        a state or checkpoint is damaged
├── DataError           an input file is bad or has changed
├── UnstorableError     a value has no stored form
└── WorkerError         a worker process keeps dying
Preempted               a SystemExit: Saver.loop saved and stopped on a signal
"""

import importlib
import os
import sys
import warnings
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


class Error(Exception):
    """The base class of iterstate's errors.

    Example:
        >>> import iterstate as its
        >>> try:
        ...     its.Saver("checkpoints", {}).restore(5)
        ... except its.Error as error:
        ...     print("no checkpoint 5" in str(error))
        True
    """


class MismatchError(Error):
    """A state or checkpoint does not fit the object that it is being loaded into.

    The message names the difference, and says how to resume or to start afresh.

    Attributes:
        comparison: The saved and the present stages side by side, if they differ. It is printed
            after the message.

    Example:
        >>> import iterstate as its
        >>> state = iter(its.range(9).shuffle(seed=0)).state_dict()
        >>> try:
        ...     iter(its.range(9).shuffle(seed=1)).load_state_dict(state)
        ... except its.MismatchError as error:
        ...     print("seed=0" in str(error))
        True
    """

    comparison = ""
    # For a difference that `allow` may accept: that name, the difference, and how to take it back.
    allowance = finding = undo = ""
    # Whether it would be wrong to keep the other items, as a model has seen what is now held out.
    affects_other_items = False

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [super().__str__(), self.comparison]))


class CorruptError(Error):
    """A state or checkpoint is damaged: it is incomplete, or fails a checksum.

    Example:
        >>> import iterstate as its
        >>> try:
        ...     iter(its.range(9)).load_state_dict({"iterstate": "AAAA"})
        ... except its.CorruptError as error:
        ...     print(error)
        the state is damaged: it is cut short.
    """


class DataError(Error):
    """An input file is missing or malformed, or has changed. The message names the file.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> _ = Path("bad.jsonl").write_text("not JSON")
        >>> try:
        ...     list(its.read_jsonl("bad.jsonl"))
        ... except its.DataError as error:
        ...     print("bad.jsonl" in str(error))
        True
    """


class UnstorableError(Error):
    """A value cannot be put into a state or checkpoint. The message says where the value is.

    Example:
        >>> import iterstate as its
        >>> try:
        ...     its.Saver("checkpoints", {"config": {"activation": abs}}).save(1)
        ... except its.UnstorableError as error:
        ...     print(str(error).partition(":")[0])
        "config"['activation']
    """


class WorkerError(Error):
    """A worker could not run its work, for example because its process keeps dying.

    An exception from your own function is raised as itself, and not as a WorkerError.

    Example:
        >>> import iterstate as its
        >>> import os
        >>> try:
        ...     list(its.range(1).map(os._exit, workers=1, executor="process"))
        ... except its.WorkerError:
        ...     print("the worker died")
        the worker died
    """


class Preempted(SystemExit):
    """`Saver.loop` got SIGTERM or SIGUSR1, saved a checkpoint, and stopped.

    It is a SystemExit, so if you do not catch it, the program exits without a traceback.

    Attributes:
        code: The exit code, which is 128 plus the signal's number.

    Example:
        >>> import iterstate as its
        >>> import signal
        >>> data = iter(its.range(100))
        >>> saver = its.Saver("checkpoints", {"data": data})
        >>> try:
        ...     for step, element in saver.loop(data):
        ...         signal.raise_signal(signal.SIGTERM)
        ... except its.Preempted as stop:
        ...     print(stop.code, saver.steps())
        143 [1]
    """


class ChangedFileError(MismatchError, DataError):
    """The input files differ from those that were saved. Either base class catches it."""


class MissingFileError(DataError, FileNotFoundError):
    """An input path or pattern matches no file."""


class StorageError(Error, OSError):
    """An operation on a folder or bucket failed. `errno` is that of the original error."""


class OutOfMemoryError(Error, MemoryError):
    """An item of a checkpoint does not fit into memory. The message names it and its size."""


def quoted(text: object) -> str:
    """Quote a user's name or path so that it cannot act on a terminal."""
    import json  # Imported here to keep `import iterstate` quick.

    return printable(json.dumps(str(text), ensure_ascii=False))


def printable(text: str) -> str:
    """Escape control characters and lone surrogates."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(message: str) -> None:
    """Warn, pointing at the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def need(module: str, extra: str) -> Any:
    """Import an optional module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'Install iterstate with its "{extra}" extra: iterstate[{extra}]'
        raise ImportError(f"{module} is missing. {advice}") from error
