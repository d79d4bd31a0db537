"""`iterstate check`: run `check_resume` on a function that is named on the command line."""

import contextlib
import sys

from ..testing import check_resume
from .report import Report, UsageError
from .target import import_factory


def run(target: str, limit: int, no_fresh_process: bool) -> Report:
    if limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    with contextlib.redirect_stdout(sys.stderr):  # Keep the user's prints out of the report.
        make = import_factory(target)
        try:
            check_resume(make, limit=limit, fresh_process=not no_fresh_process)
        except (Exception, SystemExit) as error:
            notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ())[-1:])
            text = str(error) if type(error) is AssertionError else f"it raises {error!r}{notes}"
            return Report(False, {"ok": False, "error": text}, text.splitlines())
    return Report(True, {"ok": True}, [f"{target} resumes exactly, for up to {limit} elements"])
