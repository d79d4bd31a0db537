"""A replacement for `os.path.commonprefix`, which Python 3.15 deprecates."""

from collections.abc import Collection


def common_prefix(texts: Collection[str]) -> str:
    """Return the longest start that all texts share. They need not be paths."""
    first, last = min(texts, default=""), max(texts, default="")
    return next((first[:i] for i, char in enumerate(first) if char != last[i]), first)
