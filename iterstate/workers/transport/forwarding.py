"""Warnings and log records of a worker, passed on to the trainer's process."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

# A log record's attributes, or a warning's text, category, file and line.
Notice: TypeAlias = dict[str, Any] | tuple[str, type[Warning], str, int]

log = logging.getLogger("iterstate")

_collected: dict[int | None, list[Notice]] = {}  # By thread. None stands for all threads.
_already_shown: dict[Any, Any] = {}


@contextlib.contextmanager
def collecting() -> Iterator[list[Notice]]:
    """Collect what this thread warns of or logs. The process may have other work, left as it is."""
    _install_hooks()
    try:
        yield _collected.setdefault(threading.get_ident(), [])
    finally:
        del _collected[threading.get_ident()]


def collect_for_ever() -> list[Notice]:
    """Return a list that gets what any thread of this process warns of or logs from now on."""
    _install_hooks()
    return _collected.setdefault(None, [])


def emit(notices: list[Notice]) -> None:
    """Issue warnings and log records again, under the filters and handlers of this process."""
    for notice in notices:
        if not isinstance(notice, dict):
            warnings.warn_explicit(*notice, registry=_already_shown)
        elif log.isEnabledFor(notice["levelno"]):
            log.handle(logging.makeLogRecord(notice))


def _take(notice: Notice) -> bool:
    found = _collected.get(threading.get_ident(), _collected.get(None))
    if found is not None:
        found.append(notice)
    return found is not None


def _filter_record(record: logging.LogRecord) -> bool:
    return not _take(vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None})


class _ShowWarning:
    def __init__(self) -> None:
        self.original = warnings.showwarning

    def __call__(self, message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
        if not _take((str(message), category, file, line)):
            self.original(message, category, file, line, *rest)


def _install_hooks() -> None:
    log.addFilter(_filter_record)
    if not isinstance(warnings.showwarning, _ShowWarning):
        warnings.showwarning = _ShowWarning()  # type: ignore[assignment]
