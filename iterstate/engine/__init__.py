"""Runs any stage, and saves and restores it. It knows no particular stage.

The names here are those that the optional hooks of `iterstate.Stage` take or return.
"""

from .blocks import LazyBlock
from .context import Context
from .node import Node
from .recipe import Plan, Recipe
from .restore import Change, RestoreRules
from .saved import SavedStage, Snapshot
from .stage import Stage

__all__ = [
    "Change",
    "Context",
    "LazyBlock",
    "Node",
    "Plan",
    "Recipe",
    "RestoreRules",
    "SavedStage",
    "Snapshot",
    "Stage",
]
