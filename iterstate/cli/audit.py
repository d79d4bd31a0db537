"""`iterstate audit`: run `audit` on a function that is named on the command line."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from ..api.pipeline import Pipeline
from ..errors import need, quoted
from ..testing import audit
from ..testing.auditing.observing import EndlessError
from ..testing.auditing.run import what_to_return
from .common import Report, UsageError, failure, import_target, raised


def run(
    target: str, ranks: int, epochs: int, steps: int | None, against: str | None, plot: str | None
) -> Report:
    for name, value in {"--ranks": ranks, "--epochs": epochs, "--steps": steps}.items():
        if value is not None and value < 1:
            raise UsageError(f"{name} must be at least 1, not {value}")
    if plot is not None:
        _check_plot(plot)
    function, other = import_target(target), None if against is None else import_target(against)
    make = _maker(target, function)
    if ranks > 1 and not _takes_arguments(function):
        raise UsageError(
            f"{quoted(target)} takes no rank, so it cannot be audited on {ranks} ranks. Give it "
            "the parameters (rank, world_size)"
        )
    if against is not None and not isinstance(other, Pipeline):
        other = _maker(against, other)
    try:
        report = audit(make, world_size=ranks, epochs=epochs, steps=steps, against=other)
    except EndlessError as error:
        raise UsageError(f"{error.subject} never ends, so give --steps, as in --steps 1000")
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        return failure(f"it {raised(error)}")
    if plot is not None:
        report.plot(plot)
    is_sound = not report.problems
    return Report(is_sound, {"ok": is_sound} | report._as_dict(), str(report).splitlines())


def _check_plot(file: str) -> None:
    """Refuse now what would otherwise fail after a long run."""
    formats = need("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
    if os.path.splitext(file)[1][1:].lower() not in formats:
        raise UsageError(f"--plot needs an ending such as .png, .svg or .pdf, not {quoted(file)}")
    if not os.path.isdir(folder := os.path.dirname(file) or "."):
        raise UsageError(f"--plot cannot be written, as {quoted(folder)} is not a folder")


def _takes_arguments(function: Any) -> bool:
    try:
        return bool(inspect.signature(function).parameters)
    except ValueError:  # Some built-in functions have no signature.
        return True


def _maker(target: str, function: Any) -> Callable[[int, int], Pipeline[Any]]:
    """Return the function that is named. One without parameters is the same on all ranks."""
    if not callable(function):
        raise UsageError(
            f"{quoted(target)} must be a function, not {type(function).__name__}. Write def "
            "make_pipeline(rank, world_size), return the pipeline from it, and name that"
        )

    def make(rank: int, world_size: int) -> Pipeline[Any]:
        try:
            made = function(rank, world_size) if _takes_arguments(function) else function()
        except (Exception, SystemExit) as error:
            text = f"{quoted(target)} cannot be called with rank {rank} and world size {world_size}"
            raise UsageError(f"{text}: {error!r}") from error
        if not isinstance(made, Pipeline):
            raise UsageError(f"{quoted(target)} must return a Pipeline{what_to_return(made)}")
        return made

    return make
