"""Warnings and log records of a worker, passed on to the trainer's process."""

import contextlib
import functools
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
def collecting(all_threads: bool = False) -> Iterator[list[Notice]]:
    """Collect what this thread warns of or logs. The process may have other work, left as it is.

    In a process of our own, `all_threads` collects from the other threads too.
    """
    log.addFilter(_filter_record)
    if getattr(warnings.showwarning, "func", None) is not _show_warning:
        warnings.showwarning = functools.partial(_show_warning, warnings.showwarning)
    thread = None if all_threads else threading.get_ident()
    try:
        yield _collected.setdefault(thread, [])
    finally:
        del _collected[thread]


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


def _show_warning(show: Any, message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
    if not _take((str(message), category, file, line)):
        show(message, category, file, line, *rest)
