"""`iterstate check`: run `check_resume` on a function that is named on the command line."""

import contextlib
import importlib
import os
import sys
from typing import Any

from ..api.pipeline import Pipeline
from ..errors import quoted
from ..testing import check_resume
from .report import Report, UsageError


def run(target: str, limit: int, no_fresh_process: bool) -> Report:
    if limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    with contextlib.redirect_stdout(sys.stderr):  # Keep the user's prints out of the report.
        make = _import_factory(target)
        try:
            check_resume(make, limit=limit, fresh_process=not no_fresh_process)
        except (Exception, SystemExit) as error:
            notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ())[-1:])
            text = str(error) if type(error) is AssertionError else f"it raises {error!r}{notes}"
            return Report(False, {"ok": False, "error": text}, text.splitlines())
    return Report(True, {"ok": True}, [f"{target} resumes exactly, for up to {limit} elements"])


def _import_factory(target: str) -> Any:
    """Import the function named by MODULE:FUNCTION, and check that it returns a Pipeline."""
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
