"""What the commands share: their report to `main`, and finding the function or folder they name."""

import contextlib
import datetime as dt
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..checkpoint.folder.catalog import Catalog
from ..checkpoint.folder.manifest import Manifest
from ..errors import quoted
from ..store.decoder import Opaque
from ..store.storage import Bucket, open_store

Row: TypeAlias = dict[str, Any]  # One object of the --json output.


class UsageError(Exception):
    """The command was called wrongly. It is reported in one line, with exit code 2."""


class Report(NamedTuple):
    ok: bool
    data: Any  # For --json.
    lines: list[str]


def failure(text: str) -> Report:
    return Report(False, {"ok": False, "error": text}, text.splitlines())


def raised(error: BaseException) -> str:
    """Describe an error of the user's code, with its last note, which names the stage."""
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ())[-1:])
    return f"raises {error!r}{notes}"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{unit != 'B':d}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def call_target(target: str) -> tuple[Any, Any]:
    """Import the function named by MODULE:FUNCTION, and return it with what it returns."""
    make = import_target(target)
    try:
        return make, make()
    except (Exception, SystemExit) as error:
        raise UsageError(f"{quoted(target)} cannot be called: {error!r}") from error


def import_target(target: str) -> Any:
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise UsageError(f"expected MODULE:FUNCTION, not {quoted(target)}")
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        return getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{quoted(target)} cannot be called: {error!r}") from error


def open_catalog(directory: str) -> Catalog:
    store = open_store(directory)
    if not isinstance(store, Bucket) and not os.path.isdir(store.root):
        raise UsageError(f"{quoted(directory)} is not a folder")
    return Catalog(store)


def summary(manifest: Manifest) -> Row:
    saved = dt.datetime.fromtimestamp(manifest.time, dt.UTC).isoformat(timespec="seconds")
    step, world_size = manifest.step, manifest.world_size
    return {"step": step, "time": saved, "world_size": world_size, "bytes": manifest.size}


def as_array(value: Any) -> Any:
    """Return a tensor of any library as a NumPy array, and any other value as it is."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "shape"):
        return value
    with contextlib.suppress(Exception):
        return np.asarray(value)
    with contextlib.suppress(Exception):  # NumPy has no bfloat16, and cannot read from a GPU.
        return np.array(value.tolist())
    return value


def jsonable(value: Any) -> Any:
    """Return the whole of an element or a setting in the types that JSON has."""
    if isinstance(value, Opaque):
        return f"<{value.kind}>"
    value = as_array(value)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): jsonable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    is_finite = isinstance(value, float) and np.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else repr(value)
