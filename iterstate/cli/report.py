"""What a command returns to `main` for printing."""

from typing import Any, NamedTuple, TypeAlias

Row: TypeAlias = dict[str, Any]  # One object of the --json output.


class UsageError(Exception):
    """The command was called wrongly. It is reported in one line, with exit code 2."""


class Report(NamedTuple):
    ok: bool
    data: Any  # For --json.
    lines: list[str]


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{unit != 'B':d}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
