"""What reading a function's code finds out."""

from typing import Any, Literal, NamedTuple, TypeAlias


class Key(NamedTuple):
    """A constant subscript, as in `config["limit"]`."""

    value: Any


# A variable and the attributes and keys that follow it. `args.limit` is ("args", "limit").
Path: TypeAlias = tuple[Any, ...]


class Use(NamedTuple):
    """One place where a function uses a variable.

    Attributes:
        path: What it uses.
        role: "read" takes the value, "assign" gives the path a new one, "change" alters the
            container that it names, and "run" calls it and drops the result.
        arguments: For a call, the arguments that are paths themselves, by position or keyword.
    """

    path: Path
    role: Literal["read", "assign", "change", "run"] = "read"
    arguments: tuple[tuple[int | str, Path], ...] = ()


class Reading(NamedTuple):
    """A digest of a function's code, and its uses of variables."""

    digest: str
    uses: tuple[Use, ...]


def spell(step: Any) -> str:
    return f"[{step.value!r}]" if isinstance(step, Key) else f".{step}"
