"""Tools to prove that a pipeline resumes exactly, and that it gives the right stream."""

from .auditing.run import audit
from .check import check_resume
from .strategies import pipelines

__all__ = ["audit", "check_resume", "pipelines"]
