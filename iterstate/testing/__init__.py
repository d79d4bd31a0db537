"""Tools to prove that a pipeline resumes exactly."""

from .check import check_resume
from .strategies import pipelines

__all__ = ["check_resume", "pipelines"]
