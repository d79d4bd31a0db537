"""The versions of the trainers that we work with. pyproject.toml has the same ranges."""

import re
from typing import Any

from ..errors import need

# The integrations use private hooks, so each new release has to be tried before it is let in.
RANGES = {"lightning": ("2.5", "2.7"), "transformers": ("5.25", "5.28")}


def need_supported(name: str) -> Any:
    """Import a trainer library, and refuse a version with which a run might not resume."""
    module, (lowest, beyond) = need(name, name), RANGES[name]
    if not _release(lowest) <= _release(module.__version__) < _release(beyond):
        raise ImportError(
            f"iterstate needs {name}>={lowest},<{beyond} to resume a run, but {module.__version__} "
            f'is installed. Run: pip install "{name}>={lowest},<{beyond}"'
        )
    return module


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
