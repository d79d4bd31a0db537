"""Finding the token files that some paths name, and their companions, with few requests."""

import contextlib
import glob
import os
import re
from collections import defaultdict
from typing import Any

from ...errors import MissingFileError, quoted
from ...store import remote, storage
from ..files.hub import one_commit
from ..files.lookups import Match, Options, named_files
from ..files.patterns import find

_COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.metadata"), ".npy": ()}
_INDEXES = {".idx": ".bin", ".ds.index": ".ds"}
_MIN_FILES_TO_LIST = 4
_BRACES = re.compile(r"\{([^{},]*?)(?:,|\.\.)[^{}]*\}")  # The group is the first choice.


@one_commit()
def find_token_files(patterns: list[str], options: Options) -> list[dict[str, Match]]:
    """Return each token file with its companions, by suffix, which is "" for itself."""
    matches = _matches(patterns, options)
    known = {_key(match.path): match for match in matches}
    groups: dict[str, dict[str, str]] = {}  # The paths that each token file's group may have.
    for match in matches:
        named = suffix_of(match.path, _INDEXES)
        path = _with_suffix(match.path, named, _INDEXES[named]) if named else match.path
        own = suffix_of(path, _COMPANIONS)
        others = {suffix: _with_suffix(path, own, suffix) for suffix in _COMPANIONS.get(own, ())}
        groups.setdefault(_key(path), {"": path} | others)
    wanted = [path for group in groups.values() for path in group.values()]
    known = _existing([one for one in wanted if _key(one) not in known], patterns, options) | known
    for key, (_, *suffixes) in groups.items():
        if key not in known:
            shown = quoted(remote.printed(groups[key][""]))
            raise MissingFileError(f"{shown} is missing, though its {suffixes[0]} file is there")
    return [
        {suffix: known[_key(path)] for suffix, path in group.items() if _key(path) in known}
        for group in groups.values()
    ]


def suffix_of(path: str, suffixes: Any) -> str:
    return next(filter(_split_query(path)[0].endswith, suffixes), "")


def _matches(patterns: list[str], options: Options) -> list[Match]:
    """Match the patterns as they are, or else as Megatron's prefixes, or else as folders."""
    if len(patterns) > 1:
        # A remote store finds many names with one request, so they are first tried together. The
        # first is tried alone before that, as each name that is not there costs a request.
        for suffix in ("", ".idx") if not any(p.endswith("*") for p in patterns) else ():
            with contextlib.suppress(MissingFileError):
                find([patterns[0] + suffix], options)
                return find([pattern + suffix for pattern in patterns], options)
        on_threads = remote.allows_threads(patterns)
        found = remote.look_up_each(lambda one: _matches([one], options), patterns, on_threads)
        return [match for some in found for match in some]
    (pattern,), errors = patterns, list[MissingFileError]()
    attempts = [pattern, pattern + ".idx", pattern.rstrip("/") + "/*"][: 3 if pattern else 1]
    if _stands_for_prefixes(pattern, options):
        attempts.insert(0, attempts.pop(1))
    for attempt in attempts:
        try:
            matches = find([attempt], options)
        except MissingFileError as error:
            # The local folder itself is no match, and its advice does not apply here.
            errors = [error] if attempt == pattern or os.path.isdir(pattern) else errors
            continue
        if attempt.endswith("*"):  # It also matches a tokenizer, a README and the like.
            matches = [one for one in matches if suffix_of(one.path, [*_COMPANIONS, *_INDEXES])]
        if not matches:
            shown = quoted(remote.printed(attempt))
            raise MissingFileError(f"no file that matches {shown} ends in .bin, .ds or .npy")
        return matches
    raise errors[0]


def _stands_for_prefixes(pattern: str, options: Options) -> bool:
    """Judge remote braces by their first name, as each name that is not there costs a request."""
    first = _BRACES.sub(r"\1", pattern)
    if first == pattern or not _can_be_listed(first) or suffix_of(first, [*_COMPANIONS, *_INDEXES]):
        return False
    return list(_existing([first, first + ".idx"], [], options)) == [_key(first + ".idx")]


def _existing(paths: list[str], patterns: list[str], options: Options) -> dict[str, Match]:
    """Return the matches of those paths that are files, by `_key`. Listings save requests."""
    found: dict[str, Match] = {}

    def listed(pattern: str) -> list[Match] | None:
        try:
            return find([pattern], options)
        except MissingFileError:
            return []
        except OSError:  # Listing may be forbidden. The lookups report any other fault.
            return None

    folders = defaultdict[str, list[str]](list)
    for path in filter(_can_be_listed, paths):
        folders[path.rpartition("/")[0]].append(path)
    if len(folders) >= _MIN_FILES_TO_LIST:  # What matched the files may match their companions too.
        for pattern in patterns:
            own = suffix_of(pattern, [*_COMPANIONS, *_INDEXES])
            if own and "*" in pattern and remote.is_url(pattern):
                matches = listed(pattern.removesuffix(own).removesuffix("*") + "*")
                found.update((_key(match.path), match) for match in matches or ())
    decided = set[str]()
    for wanted in folders.values():
        names = {path.rpartition("/")[2]: path for path in wanted if _key(path) not in found}
        if len(names) >= _MIN_FILES_TO_LIST:
            matches = listed(storage.common_prefix(names.values()) + "*")
            decided.update(() if matches is None else names.values())
            for match in matches or ():  # A listing may spell the folder in another way.
                if path := names.get(match.path.rpartition("/")[2], ""):
                    found[_key(path)] = match._replace(path=path)

    def look_up(path: str) -> list[Match]:
        with contextlib.suppress(MissingFileError):
            return [match for match in find([path], options) if _key(match.path) == _key(path)]
        return []

    rest = [path for path in paths if path not in decided and _key(path) not in found]
    urls = [path for path in rest if remote.is_url(path)]
    local = [look_up(path) for path in rest if not remote.is_url(path)]
    for some in [*local, list(named_files(urls, options).values())]:
        found.update((_key(match.path), match) for match in some)
    return found


def _can_be_listed(path: str) -> bool:
    is_plain = not glob.has_magic(path) and not any(mark in path for mark in ("::", "{", "/."))
    return is_plain and remote.is_url(path) and not path.startswith(("http://", "https://"))


def _split_query(path: str) -> tuple[str, str, str]:
    return path.partition("?") if path.startswith(("http://", "https://")) else (path, "", "")


def _with_suffix(path: str, old: str, new: str) -> str:
    name, *query = _split_query(path)
    return name.removesuffix(old) + new + "".join(query)


def _key(path: str) -> str:
    """Return the same text for each way to write a path or to sign a URL."""
    return remote.redact(path) if remote.is_url(path) else os.path.abspath(path)
