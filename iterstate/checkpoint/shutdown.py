"""What is due when the program exits: background saves, and a signal that no loop acted on."""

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
    from .folder.write import Save
    from .signals import Signals


unfinished: set["Save"] = set()
"""Background saves that are not committed, and whose failure no call has raised."""

listening: set["Signals"] = set()
"""The signal handlers of loops that have not ended, and that the program may have left."""

_registered = _exiting = False
os.register_at_fork(after_in_child=unfinished.clear)
os.register_at_fork(after_in_child=listening.clear)


def watch(signals: "Signals") -> None:
    """Have the program exit with the code of any signal that these handlers hold at its end."""
    listening.add(signals)
    finish_saves_at_exit()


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
    atexit.unregister(_set_exit_code)
    atexit.register(_set_exit_code)  # Hooks run in reverse, so this one is now the first.
    for save in list(unfinished):
        save.finish_writing()
    for save in list(unfinished):
        save.finish_committing()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # A child process may skip atexit.
        _set_exit_code(run_hooks=False)


def _set_exit_code(run_hooks: bool = True) -> None:
    """After a failed save or a held signal, run the other exit hooks, flush open files, and exit.

    An exit hook cannot change the exit code in any other way than by ending the process.
    """
    atexit.unregister(_set_exit_code)
    code = max((128 + one.received for one in listening if one.received), default=0)
    for signals in list(listening):
        signals.call_previous_handler()
        signals.uninstall()
    for save in list(unfinished):
        log.error("%s", save.failure_message())
        code = 1
    if code:
        if run_hooks:
            atexit._run_exitfuncs()
        for file in gc.get_objects():
            if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    file.flush()
        exit_now(code)


def exit_now(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
