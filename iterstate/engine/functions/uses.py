"""What reading a function's code finds out."""

from typing import Any, Literal, NamedTuple, TypeAlias


class Key(NamedTuple):
    """A constant subscript, as in `config["limit"]`."""

    value: Any


class Module(NamedTuple):
    """A module that the function imports, or the one to which `globals()` belongs if unnamed."""

    name: str


CALL = "()"  # The step of a call without arguments, as in `get_args().limit`.
SUPER = "super()"

# A variable and the attributes and keys that follow it. `args.limit` is ("args", "limit").
# It may also start with a `Module` or with `SUPER`.
Path: TypeAlias = tuple[Any, ...]


class Use(NamedTuple):
    """One place where a function uses a variable.

    Attributes:
        path: What it uses.
        role: "read" takes the value, "assign" gives the path a new one, "change" alters the
            container that it names, "run" calls it and drops the result, and "test" lets the
            result depend on whether something is in it.
        arguments: For a call, the arguments that are paths themselves, by position or keyword.
    """

    path: Path
    role: Literal["read", "assign", "change", "run", "test"] = "read"
    arguments: tuple[tuple[int | str, Path], ...] = ()


class Reading(NamedTuple):
    """A digest of a function's code, its uses of variables, and the path that it returns."""

    digest: str
    uses: tuple[Use, ...]
    returns: Path = ()


def spell(step: Any) -> str:
    return f"[{step.value!r}]" if isinstance(step, Key) else f".{step}"
