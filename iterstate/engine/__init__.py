"""Runs any stage, and saves and restores it. It knows no particular stage.

The names here are those that the optional hooks of `iterstate.Stage` take or return. A stage makes
a `LazyBlock`, a `Plan` or a `Tracer` itself, and is handed the others.
"""

from .blocks import LazyBlock
from .context import Context as Context
from .node import Node as Node
from .recipe import Plan, Recipe
from .restore.matching import Change as Change
from .restore.outcome import Edit as Edit
from .restore.rules import RestoreRules as RestoreRules
from .roles import Role as Role
from .saved import SavedStage as SavedStage
from .saved import Snapshot as Snapshot
from .stage import Stage as Stage
from .stage import Tracer

__all__ = ["LazyBlock", "Plan", "Recipe", "Tracer"]
