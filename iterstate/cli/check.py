"""`check`: check_resume, on a function that is named on the command line."""

import contextlib
import importlib
import os
import sys
from typing import Any

from ..api.pipeline import Pipeline
from ..errors import quoted
from ..testing import check_resume
from .report import Report, UsageError


def run(target: str, limit: int, fresh_process: bool) -> Report:
    if limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is not our report.
        make = _find(target)
        try:
            check_resume(make, limit=limit, fresh_process=fresh_process)
        except (Exception, SystemExit) as error:
            notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ())[-1:])
            text = str(error) if type(error) is AssertionError else f"it raises {error!r}{notes}"
            return Report(False, {"ok": False, "error": text}, text.splitlines())
    return Report(True, {"ok": True}, [f"{target} resumes exactly, for up to {limit} elements"])


def _find(target: str) -> Any:
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise UsageError(f"expected MODULE:FUNCTION, not {quoted(target)}")
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        make = getattr(importlib.import_module(module), name)
        made = make()
    except (Exception, SystemExit) as error:
        raise UsageError(f"{quoted(target)} cannot be called: {error!r}") from error
    if not isinstance(made, Pipeline):
        raise UsageError(f"{quoted(target)} must return a Pipeline, not {type(made).__name__}")
    return make
