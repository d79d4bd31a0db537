"""`iterstate replay`: print the element that a run was given at a step, or its records."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..checkpoint.folder.catalog import Catalog, read_manifest
from ..checkpoint.folder.manifest import REPLICATED, Manifest, decode, rank_part, read_part
from ..checkpoint.records.journal import entries_of, iterator_of
from ..checkpoint.saver import Saver
from ..errors import CorruptError, Error, quoted
from .common import Report, Row, UsageError, as_array, call_target, jsonable, open_catalog

_MOST_VALUES = 200  # An array or list with more is shown by its two ends.
_MOST_CHARACTERS = 2000


def run(
    target: str, directory: str, step: int, item: str | None, rank: int | None, origins: bool
) -> Report:
    catalog = open_catalog(directory)
    if not catalog.steps:
        raise UsageError(f"{quoted(directory)} has no checkpoints")
    manifest, kinds = _nearest(catalog, step)
    name = _source_at(manifest, step) if item is None else item
    if name not in manifest.items:
        raise UsageError(f"the run has no item {quoted(name)}, only {list(manifest.items)}")
    _, made = call_target(target)
    if isinstance(made, Pipeline):
        made = Loader(made) if kinds.get(name) == "Loader" else iter(made)
    if iterator_of(made) is None:
        found = type(made).__name__
        raise UsageError(f"{quoted(target)} must return a Pipeline or its.Loader, not {found}")
    saver = Saver(directory, {name: made})
    try:
        result = (saver.origins if origins else saver.replay)(step, name, rank=rank)
    except (Exception, SystemExit) as error:
        if isinstance(error, Error | ValueError):
            raise
        raise UsageError(f"{quoted(target)} raises {error!r}") from error
    data: Row = {"step": step, "item": name, "saved": step <= catalog.steps[-1]}
    data |= {"origins": result} if origins else {"element": jsonable(result)}
    lines = _records(result) if origins else list(_describe(result, "", ""))
    if not data["saved"]:
        lines.append(f"(the newest checkpoint is {catalog.steps[-1]}, so this may be yet to come)")
    return Report(True, data, lines)


def _nearest(catalog: Catalog, step: int) -> tuple[Manifest, dict[str, str]]:
    """Return the first readable checkpoint from a step on, or else the last before it.

    The dict has the kind of each item that the loop has read from.
    """
    for saved in sorted(catalog.steps, key=lambda saved: (saved < step, abs(saved - step))):
        with contextlib.suppress(CorruptError):  # It is damaged, or a job has just pruned it.
            manifest, kinds = decode(read_manifest(catalog.store, saved) or b"", saved), {}
            for name in {entry["item"] for entry in entries_of(manifest)} & manifest.items.keys():
                part = REPLICATED if manifest.items[name] == REPLICATED else rank_part(0)
                kinds[name] = read_part(catalog.store, manifest, part, [name])[name].kind
            return manifest, kinds
    raise CorruptError(f"{quoted(catalog.store.root)} has no intact checkpoint")


def _source_at(manifest: Manifest, step: int) -> str:
    """Return the name of the item that the loop read at a step, or else last before it."""
    entries = [entry for entry in entries_of(manifest) if entry["item"] is not None]
    if not entries:
        raise UsageError("the run's steps were not made by loop() on an Iterator or an its.Loader")
    return str(([e for e in entries if e["step"] < step] or entries[:1])[-1]["item"])


def _records(origins: list[Row]) -> list[str]:
    """Return a line for each run of records from one file, in the element's order."""
    lines = []
    for (file, is_known), rows in groupby(origins, lambda r: (r["file"], r["record"] is not None)):
        if is_known:
            numbers = [str(row["record"]) for row in rows]
            source = "(no file)" if file is None else quoted(file)
            lines.append(f"{source}  record{'s' * (len(numbers) > 1)} {', '.join(numbers)}")
        else:
            source = "" if file is None else f"{quoted(file)}  record "
            lines += [f"{source}unknown: {row['unknown']}" for row in rows]
    return [*lines, "(records count from 0)"]


def _describe(value: Any, label: str, indent: str) -> Iterator[str]:
    """Yield an outline of an element, with one line or more for each array and text."""
    value, head = as_array(value), f"{indent}{label}: " if label else ""
    inner = indent + "  " * bool(label)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUST":
        value = value.tolist()
    if isinstance(value, np.ndarray):
        yield f"{head}{value.dtype} array of shape {value.shape}"
        text = np.array2string(value, 100 - len(indent), threshold=_MOST_VALUES, edgeitems=5)
        yield from (f"{indent}  {line}" for line in text.splitlines())
    elif isinstance(value, Mapping) and value:
        yield from [head.rstrip()] * bool(label)
        for key, part in value.items():
            yield from _describe(part, _brief(key), inner)
    elif isinstance(value, list | tuple) and not all(isinstance(x, int | float) for x in value):
        yield from [head.rstrip()] * bool(label)
        for index, part in enumerate(value[:_MOST_VALUES]):
            yield from _describe(part, str(index), inner)
        if (rest := len(value) - _MOST_VALUES) > 0:
            yield f"{inner}... and {rest} more"
    else:
        yield head + _brief(value)


def _brief(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple) and len(value) > _MOST_VALUES:
        return f"{str([*value[:5]])[:-1]}, ..., {str([*value[-5:]])[1:]} ({len(value)} values)"
    text = value if isinstance(value, str) else repr(value)
    shown = quoted(text[:_MOST_CHARACTERS]) if text is value else text[:_MOST_CHARACTERS]
    rest = len(text) - _MOST_CHARACTERS
    return f"{shown} ... and {rest} more characters" if rest > 0 else shown
