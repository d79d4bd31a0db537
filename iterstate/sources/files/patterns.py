"""Finding the files that paths, URLs, globs and brace patterns name.

A folder that cannot be listed is an error here, and is never taken for an empty one.
"""

import contextlib
import errno
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterator

from ...errors import MissingFileError, quoted
from ...store import clients, remote, storage
from . import hub
from .lookups import Match, Options, match_urls, named_files

_MAX_EXPANSION = 1_000_000
_LONG_RANGE = 1000  # Of a longer one the last URL is looked up first, in case it is mistyped.
_BOOKKEEPING = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|delta_log|(started|committed)_(vacuum)?\d+)"
)
_SPELLED = re.compile(r"(?<![^/{,])(_[^/{},:]*)([{},]?)")  # A name in a pattern, or its start.


@hub.one_commit()
def find(patterns: list[str], options: Options) -> list[Match]:
    """Return the matches of each pattern in turn. Those of one glob are sorted."""
    urls = {pattern: _expand_braces(pattern) for pattern in patterns if remote.is_url(pattern)}
    for last in (group[-1] for group in urls.values() if len(group) > _LONG_RANGE):
        _find_remote(last, match_urls([last], options), options)
    matched = match_urls([url for group in urls.values() for url in group], options)
    found = []
    for pattern in patterns:
        if pattern not in urls:
            found += _find_local(storage.local_path(pattern))
            continue
        try:
            found += [
                match for url in urls[pattern] for match in _find_remote(url, matched, options)
            ]
        except MissingFileError:
            # The braces may be part of the name.
            literal = {} if urls[pattern] == [pattern] else named_files([pattern], options)
            if not literal:
                raise
            found += literal.values()
    return found


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    import bracex

    longest = 0
    for span in re.finditer(r"\{(\d+)\.\.(\d+)\}", pattern):
        if int(span[2]) < int(span[1]):
            raise ValueError(f"the range {span[0]} in {quoted(remote.printed(pattern))} must rise")
        longest = max(longest, int(span[2]) - int(span[1]) + 1)
    if longest <= _MAX_EXPANSION:  # Older versions of bracex count only as they expand.
        with contextlib.suppress(bracex.ExpansionLimitException):
            return bracex.expand(pattern, keep_escapes=True, limit=_MAX_EXPANSION)
    raise ValueError(
        f"the braces in {quoted(remote.printed(pattern))} stand for more than the limit of "
        f"{_MAX_EXPANSION:,} names. Check the range, or use a glob or a list of paths"
    )


def _no_match(pattern: str, advice: str = "") -> MissingFileError:
    return MissingFileError(f"no file matches {quoted(remote.printed(pattern))}{advice}")


def _stat_or_none(path: str) -> os.stat_result | None:
    try:
        return storage.retry_if_stale(lambda: os.stat(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return None


def _find_local(pattern: str) -> list[Match]:
    """Match a local pattern. It is first tried as a plain name, which may hold `[` or `{`."""
    if status := _stat_or_none(pattern):
        if stat.S_ISREG(status.st_mode):
            return [Match(pattern, status.st_size)]
        if stat.S_ISDIR(status.st_mode):
            advice = f": it is a folder. For its files, use {quoted(pattern + '/*')}"
            advice += f", or {quoted(pattern + '/**/*')} to take in those of its subfolders"
            raise _no_match(pattern, advice)
    folder = pattern
    while (folder := os.path.dirname(folder)) and not os.path.isdir(folder):
        pass
    rest = pattern[len(folder) :].lstrip("/")
    if (choices := _expand_braces(rest)) != [rest]:
        return [match for one in choices for match in _find_local(os.path.join(folder, one))]
    matches = []
    for path in _local_glob(folder, rest.split("/")):
        if (status := _stat_or_none(path)) is None and os.path.islink(path):
            raise MissingFileError(f"{quoted(path)} is a link to nothing")
        if status and stat.S_ISREG(status.st_mode):
            matches.append(Match(path, status.st_size))
    if not matches:
        raise _no_match(pattern)
    return sorted(matches)


def _local_glob(path: str, parts: list[str]) -> Iterator[str]:
    """Match as `glob.glob` does, but raise where it would pass over a folder it cannot list."""
    if not parts:
        yield path
    elif not glob.has_magic(parts[0]):
        yield from _local_glob(os.path.join(path, parts[0]), parts[1:])
    else:
        try:
            names = storage.retry_if_stale(lambda: os.listdir(path or "."))
        except (FileNotFoundError, NotADirectoryError):
            return
        if not parts[0].startswith("."):
            names = [name for name in names if not name.startswith(".")]
        recursive = parts[0] == "**"
        if recursive and parts[1:]:
            yield from _local_glob(path, parts[1:])
        for name in fnmatch.filter(names, parts[0]):
            child = os.path.join(path, name)
            if recursive and not parts[1:]:
                yield child
            yield from _local_glob(child, parts if recursive else parts[1:])


def _find_remote(url: str, found: dict[str, list[Match]], options: Options) -> list[Match]:
    if matches := found[url]:
        return matches
    try:
        clients.SharedConnection(url, options).check_bucket()
    except FileNotFoundError as error:
        raise _no_match(url, f": {error}") from None
    is_folder = url.endswith("/")
    raise _no_match(url, ". For the files of a folder, add * to the path" if is_folder else "")


def find_bookkeeping(paths: list[str], patterns: list[str]) -> tuple[set[str], set[str]]:
    """Return the paths that no reader reads, and those that are no part of a Parquet table.

    Spark, Dask and similar writers leave such files beside their data. They stay in a listing, so
    that they change neither a seed's order nor a saved state. A reader takes them for empty.

    Only a name that a wildcard matched counts. Photos and videos often have names that start with
    an underscore, so pyarrow's rule holds only where a pattern takes all the files of a folder.
    """
    known, outside_table = set[str](), set[str]()
    if not (suspects := {path for path in paths if "/_" in f"/{path}"}.difference(patterns)):
        return known, outside_table
    parts = {part for pattern in patterns for part in _SPELLED.findall(pattern)}
    asked_for = [part + "*" * bool(brace) for part, brace in parts]
    wildcards = [pattern.partition("::")[0] for pattern in patterns if "*" in pattern]
    takes_all = bool(wildcards) and all(pattern.endswith("*") for pattern in wildcards)
    for path in suspects:
        for name in path.partition("::")[0].split("/"):
            fits = (name == part or fnmatch.fnmatchcase(name, part) for part in asked_for)
            if name.startswith("_") and not any(fits):
                if _BOOKKEEPING.fullmatch(name):
                    known.add(path)
                elif takes_all and "=" not in name:
                    outside_table.add(path)
    return known, known | outside_table
