"""`iterstate check`: run `check_resume` on a function that is named on the command line."""

from ..api.pipeline import Pipeline
from ..errors import quoted
from ..testing import check_resume
from .common import Report, UsageError, call_target, failure, raised


def run(target: str, limit: int, no_fresh_process: bool) -> Report:
    if limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    make, made = call_target(target)
    if not isinstance(made, Pipeline):
        raise UsageError(f"{quoted(target)} must return a Pipeline, not {type(made).__name__}")
    try:
        check_resume(make, limit=limit, fresh_process=not no_fresh_process)
    except (Exception, SystemExit) as error:
        return failure(str(error) if type(error) is AssertionError else f"it {raised(error)}")
    return Report(True, {"ok": True}, [f"{target} resumes exactly, for up to {limit} elements"])
