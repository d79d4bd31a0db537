"""PyTorch: a DataLoader that resumes exactly, and the ranks of a distributed job."""

from .group import Group
from .loader import DataLoader
from .sharded import Sharded

__all__ = ["DataLoader", "Group", "Sharded"]
