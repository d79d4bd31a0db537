"""Lightning: exact resume from a checkpoint at any step, on any number of ranks."""

from .module import DataModule
from .resume import Resume

__all__ = ["DataModule", "Resume"]
