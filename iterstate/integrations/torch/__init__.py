"""PyTorch: a DataLoader that resumes exactly, and the ranks of a distributed job."""

from .dataloader import DataLoader, replace_torchdata
from .group import Group
from .sharded import Sharded

__all__ = ["DataLoader", "Group", "Sharded", "replace_torchdata"]
