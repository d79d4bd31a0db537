"""Which token files some paths name, and which indexes go with them."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...errors import MissingFileError, quoted
from ...store import remote
from ..files.patterns import Options, find

T = TypeVar("T")

_COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.metadata"), ".npy": ()}
_INDEXES = {".idx": ".bin", ".ds.index": ".ds"}
_PARALLEL_REQUESTS = 16


def find_token_files(patterns: list[str], options: Options) -> list[dict[str, str]]:
    """Return each token file with its companions, by suffix, which is "" for itself."""
    matches = _matches(patterns, options)
    known = {_key(path): path for path in matches}
    tokens: dict[str, str] = {}
    for path in matches:
        if suffix := suffix_of(path, _INDEXES):
            path = _with_suffix(path, suffix, _INDEXES[suffix])
            if _key(path) not in known and not _exists(path, options):
                shown = quoted(remote.printed(path))
                raise MissingFileError(f"{shown} is missing, though its {suffix} file is there")
        tokens.setdefault(_key(path), known.get(_key(path), path))

    def with_companions(path: str) -> dict[str, str]:
        group, own = {"": path}, suffix_of(path, _COMPANIONS)
        for suffix in _COMPANIONS.get(own, ()):
            other = _with_suffix(path, own, suffix)
            if _key(other) in known or _exists(other, options):
                group[suffix] = known.get(_key(other), other)
        return group

    paths = list(tokens.values())
    return for_each(with_companions, paths, paths)


def for_each(function: Callable[[Any], T], items: Sequence[Any], paths: list[str]) -> list[T]:
    """Call `function` on each item, on several threads if `paths` are in stores that allow it."""
    if len(items) < 2 or not all(p.startswith(("s3://", "gs://", "https://")) for p in paths):
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_PARALLEL_REQUESTS, "iterstate-lookup") as pool:
        return list(pool.map(function, items))


def suffix_of(path: str, suffixes: Any) -> str:
    return next(filter(_split_query(path)[0].endswith, suffixes), "")


def _matches(patterns: list[str], options: Options) -> list[str]:
    """Match the patterns as they are, or else as Megatron's prefixes, or else as folders."""
    if len(patterns) > 1:
        # A remote store finds many names with one request, so they are first tried together.
        for suffix in ("", ".idx") if not any(p.endswith("*") for p in patterns) else ():
            with contextlib.suppress(MissingFileError):
                return [path for path, _ in find([p + suffix for p in patterns], options)]
        return [path for pattern in patterns for path in _matches([pattern], options)]
    (pattern,), errors = patterns, list[MissingFileError]()
    for attempt in (pattern, pattern + ".idx", pattern.rstrip("/") + "/*")[: 3 if pattern else 1]:
        try:
            paths = [path for path, _ in find([attempt], options)]
        except MissingFileError as error:
            # The local folder itself is no match, and its advice does not apply here.
            errors = [error] if attempt == pattern or os.path.isdir(pattern) else errors
            continue
        if attempt.endswith("*"):  # It also matches a tokenizer, a README and the like.
            paths = [path for path in paths if suffix_of(path, [*_COMPANIONS, *_INDEXES])]
        if not paths:
            shown = quoted(remote.printed(attempt))
            raise MissingFileError(f"no file that matches {shown} ends in .bin, .ds or .npy")
        return paths
    raise errors[0]


def _exists(path: str, options: Options) -> bool:
    try:
        return [_key(found) for found, _ in find([path], options)] == [_key(path)]
    except MissingFileError:
        return False


def _split_query(path: str) -> tuple[str, str, str]:
    return path.partition("?") if path.startswith(("http://", "https://")) else (path, "", "")


def _with_suffix(path: str, old: str, new: str) -> str:
    name, *query = _split_query(path)
    return name.removesuffix(old) + new + "".join(query)


def _key(path: str) -> str:
    """Return the same text for each way to write a path or to sign a URL."""
    return remote.redact(path) if remote.is_url(path) else os.path.abspath(path)
