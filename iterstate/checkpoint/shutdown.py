"""Completing background saves when the program exits, and exiting with 1 if one fails."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

log = logging.getLogger("iterstate")


if TYPE_CHECKING:
    from .writing import Save


unfinished: set["Save"] = set()
"""Background saves that are not committed, and whose failure no call has raised."""

_registered = _exiting = False
os.register_at_fork(after_in_child=unfinished.clear)


def finish_saves_at_exit() -> bool:
    """Register the exit hook. Return False if the program is already exiting."""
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
    atexit.unregister(_fail_if_unsaved)
    atexit.register(_fail_if_unsaved)  # Hooks run in reverse, so this one is now the first.
    for save in list(unfinished):
        save.finish_writing()
    for save in list(unfinished):
        save.finish_committing()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # A child process may skip atexit.
        _fail_if_unsaved(run_hooks=False)


def _fail_if_unsaved(run_hooks: bool = True) -> None:
    """If a save failed, run the other exit hooks, flush open files, and exit with code 1.

    An exit hook cannot change the exit code in any other way than by ending the process.
    """
    atexit.unregister(_fail_if_unsaved)
    if unfinished:
        for save in list(unfinished):
            log.error("%s", save.failure_message())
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
