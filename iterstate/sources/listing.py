"""From paths and patterns to a list of files, and whether that list is the one that was saved."""

import functools
import glob
import operator
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import xxhash

from ..core import storage
from ..core.errors import MissingFileError, quoted

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_NAMED = 16  # A state lists up to this many files. Of more, it holds a summary of fixed size.


class Listing:
    def __init__(self, paths: Paths, options: dict[str, Any] | None) -> None:
        patterns = (
            list(paths)
            if isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
            else [paths]
        )
        if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise TypeError(f"paths must be a path, URL or pattern, or a list of them: {paths!r}")
        if not patterns:
            raise ValueError("paths is empty")
        self.given = [os.fsdecode(pattern) for pattern in patterns]
        self.options = options
        found = [match for pattern in self.given for match in _find(pattern, options)]
        self.paths, self.sizes = [path for path, _ in found], [size for _, size in found]
        self.locations = [locate(path) for path in self.paths]
        first, last = min(self.locations), max(self.locations)
        common = first[: first.rindex("/") + 1]
        while not last.startswith(common):
            common = common[: common.rfind("/", 0, -1) + 1]
        self.names = [location[len(common) :] for location in self.locations]

    @property
    def shown(self) -> str | list[str]:
        return self.given[0] if len(self.given) == 1 else self.given[:4]

    def identity(self) -> dict[str, Any]:
        rows = list(map(_row, self.names, self.sizes))
        record: dict[str, Any] = {"files": len(rows), "bytes": sum(self.sizes)}
        record["_names"] = self.digest_of_names(len(rows))
        if len(rows) <= _NAMED:
            return record | {"_sizes": list(map(list, zip(self.names, self.sizes, strict=True)))}
        # The XOR of all rows: if one file differs, it can be told from this and the present rows.
        mixed = functools.reduce(operator.xor, map(_number, rows))
        return record | {"_digest": xxhash.xxh3_64_digest(b"\n".join(rows)), "_xor": _bytes(mixed)}

    def digest_of_names(self, count: int) -> bytes:
        return xxhash.xxh3_64_digest(os.fsencode("\0".join(self.names[:count])))

    def place_of(self, name: str) -> int:
        """Where a file is in the list; for one that is gone, where the next would be."""
        names = self.names
        return names.index(name) if name in names else sum(other < name for other in names)

    def changes(self, saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
        """How the present files differ from a saved identity."""
        if all(saved.get(key) == now.get(key) for key in ("_sizes", "_digest")):
            return []
        sizes = dict(zip(self.names, self.sizes, strict=True))
        before = dict(saved["_sizes"]) if "_sizes" in saved else self.guess(saved, sizes)
        if before is None:
            totals = "{files} files of {bytes} bytes"
            return [
                f"there were {totals.format(**saved)}, and now are {totals.format(**now)}, "
                "with other names or sizes"
            ]
        notes = []
        for name in before | sizes:
            if name not in sizes:
                notes.append(f"the file {quoted(name)} is gone")
            elif name not in before:
                notes.append(f"the file {quoted(name)} is new")
            elif before[name] != sizes[name]:
                notes.append(
                    f"the file {quoted(name)} had {before[name]} bytes and now has {sizes[name]}"
                )
        return notes or ["the same files are listed in another order, or another number of times"]

    def guess(self, saved: dict[str, Any], sizes: dict[str, int]) -> dict[str, int] | None:
        """The saved sizes, if just one file was added, removed, renamed or resized."""
        rows = {name: _number(_row(name, size)) for name, size in sizes.items()}
        gap = functools.reduce(operator.xor, rows.values(), _number(saved["_xor"]))
        for name, row in [(None, 0), *rows.items()]:
            other = _parse(gap ^ row)
            if other is not None:
                before = {key: size for key, size in sizes.items() if key != name} | other
                if (len(before), sum(before.values())) == (saved["files"], saved["bytes"]):
                    return before
        return None


def locate(path: str) -> str:
    return path if storage.is_url(path) else os.path.abspath(path)


def _row(name: str, size: int) -> bytes:
    text = os.fsencode(f"{size}/{name}")
    return xxhash.xxh3_64_digest(text) + text


def _parse(number: int) -> dict[str, int] | None:
    row = _bytes(number)
    if not row:
        return {}
    if xxhash.xxh3_64_digest(row[8:]) != row[:8]:
        return None
    size, _, name = os.fsdecode(row[8:]).partition("/")
    return {name: int(size)}


def _number(row: bytes) -> int:
    return int.from_bytes(row, "little")


def _bytes(number: int) -> bytes:
    return number.to_bytes((number.bit_length() + 7) // 8, "little")


def _find(pattern: str, options: dict[str, Any] | None) -> list[tuple[str, int]]:
    """A file of just that name comes first, so brackets and braces in names are safe."""
    remote = storage.is_url(pattern)
    path = pattern if remote else storage.local_path(pattern)
    if not remote and os.path.isfile(path):
        return [(path, os.path.getsize(path))]
    if match := _RANGE.search(path):
        return [found for one in _expand(path, match) for found in _find(one, options)]
    matches = sorted(_remote(path, options) if remote else _local(path))
    if not matches:
        folder = not remote and os.path.isdir(path)
        advice = f": it is a folder. For its files, use {quoted(path + '/*')}" if folder else ""
        raise MissingFileError(f"no file matches {quoted(pattern)}{advice}")
    return matches


def _expand(pattern: str, match: re.Match[str]) -> Iterator[str]:
    first, last = int(match[1]), int(match[2])
    if last < first:
        raise ValueError(f"the range {match[0]} in {quoted(pattern)} must rise")
    for number in range(first, last + 1):
        yield f"{pattern[: match.start()]}{number:0{len(match[1])}}{pattern[match.end() :]}"


def _local(pattern: str) -> Iterator[tuple[str, int]]:
    parts = pattern.split("/")
    count = len(parts) - 1  # A folder that exists under just that name is no pattern either.
    while count and not os.path.isdir("/".join(parts[:count]) or "/"):
        count -= 1
    escaped = "/".join([*map(glob.escape, parts[:count]), *parts[count:]])
    for path in glob.iglob(escaped, recursive=True):
        if os.path.islink(path) and not os.path.exists(path):
            raise MissingFileError(f"{quoted(path)} is a link to nothing")
        if os.path.isfile(path):
            yield path, os.path.getsize(path)


def _remote(url: str, options: dict[str, Any] | None) -> list[tuple[str, int]]:
    fs, path = storage.filesystem(url, options)
    try:
        if "*" not in path and (info := storage.patiently(lambda: fs.info(path)))["type"] == "file":
            if info["size"] is None:
                raise OSError(f"{quoted(url)} has no known size, so it cannot be resumed")
            return [(url, info["size"])]
    except FileNotFoundError:
        pass
    found = storage.patiently(lambda: fs.glob(path, detail=True)) if glob.has_magic(path) else {}
    names = (name for name, info in found.items() if info["type"] == "file")
    return [(fs.unstrip_protocol(name), found[name]["size"]) for name in names]
