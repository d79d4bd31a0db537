"""PyTorch: a DataLoader that resumes exactly, and the ranks of a distributed job."""

from .group import Group
from .loader import DataLoader

__all__ = ["DataLoader", "Group"]
