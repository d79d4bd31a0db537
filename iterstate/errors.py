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
    """The base of iterstate's errors."""


class MismatchError(Error):
    """A state or checkpoint does not fit the thing that it is loaded into."""


class CorruptError(Error):
    """A state or checkpoint is damaged."""


class DataError(Error):
    """An input file is bad, or has changed."""


class UnstorableError(Error):
    """A value cannot be put into a checkpoint."""


class WorkerError(Error):
    """A worker could not run its work."""


class Preempted(SystemExit):
    """`Saver.loop` saved and stopped on a signal. The exit code is 128 plus the signal."""


class ChangedFileError(MismatchError, DataError):
    """A restore met files other than those that were saved: both of its bases are true."""


class MissingFileError(DataError, FileNotFoundError):
    """An input path names no file."""


class StorageError(Error, OSError):
    """The folder or bucket refused an operation."""


def quoted(text: object) -> str:
    """Quote a user's name or path so that it cannot act on a terminal."""
    import json  # Late, for a quick `import iterstate`.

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
        raise ImportError(
            f'{module} is missing. Install iterstate with its "{extra}" extra: iterstate[{extra}]'
        ) from error
