"""The end of the program: background saves are completed, and a lost one fails the process."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
from typing import NoReturn, Protocol

log = logging.getLogger("iterstate")


class Unfinished(Protocol):
    def finish_writing(self) -> None: ...
    def finish_committing(self) -> None: ...
    def why_lost(self) -> str: ...


unfinished: set[Unfinished] = set()
"""Background saves that are not committed, and whose failure no call has raised."""

_registered = _exiting = False
os.register_at_fork(after_in_child=unfinished.clear)


def watch() -> bool:
    """Arrange for `unfinished` to be completed at exit. False if the exit has begun already."""
    global _registered
    if not _registered:
        # s3fs needs concurrent.futures, which refuses work once its own exit hook has run. That is
        # before atexit's hooks, so ours must be of the same kind. They run in reverse order.
        try:
            import concurrent.futures.thread  # noqa: F401

            threading._register_atexit(_finish)  # type: ignore[attr-defined]
        except RuntimeError:
            return False
        _registered = True
    return not _exiting


def _finish() -> None:
    global _exiting
    _exiting = True
    atexit.unregister(_fail_if_lost)
    atexit.register(_fail_if_lost)  # Only now, so that it is the first to run.
    for save in list(unfinished):
        save.finish_writing()
    for save in list(unfinished):
        save.finish_committing()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # Its children may skip atexit.
        _fail_if_lost(run_hooks=False)


def _fail_if_lost(run_hooks: bool = True) -> None:
    """No hook can change the exit code, so this runs the other hooks and then ends the process."""
    atexit.unregister(_fail_if_lost)
    if unfinished:
        for save in list(unfinished):
            log.error("%s", save.why_lost())
        if run_hooks:
            atexit._run_exitfuncs()
        for file in gc.get_objects():
            if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    file.flush()
        exit_now(1)


def exit_now(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
