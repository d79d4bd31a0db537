"""PyTorch: a DataLoader that resumes exactly, and the ranks of a distributed job."""

from .dataloader import DataLoader
from .group import Group
from .sharded import Sharded
from .torchdata import replace_torchdata

__all__ = ["DataLoader", "Group", "Sharded", "replace_torchdata"]
