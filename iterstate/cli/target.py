"""Find the function that a command's MODULE:FUNCTION names."""

import importlib
import os
import sys
from typing import Any

from ..api.pipeline import Pipeline
from ..errors import quoted
from .report import UsageError


def call_target(target: str) -> tuple[Any, Any]:
    """Import the function named by MODULE:FUNCTION, and return it with what it returns."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise UsageError(f"expected MODULE:FUNCTION, not {quoted(target)}")
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        make = getattr(importlib.import_module(module), name)
        return make, make()
    except (Exception, SystemExit) as error:
        raise UsageError(f"{quoted(target)} cannot be called: {error!r}") from error


def import_factory(target: str) -> Any:
    """Import the function named by MODULE:FUNCTION, and check that it returns a Pipeline."""
    make, made = call_target(target)
    if not isinstance(made, Pipeline):
        raise UsageError(f"{quoted(target)} must return a Pipeline, not {type(made).__name__}")
    return make
