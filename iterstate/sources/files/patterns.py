"""Finding the files that paths, URLs, globs and brace patterns name.

A folder that cannot be listed is an error here, and is never taken for an empty one.
"""

import contextlib
import errno
import fnmatch
import glob
import math
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from ...errors import DataError, MissingFileError, need, quoted
from ...store import clients, remote, storage
from .access import version_in

Options: TypeAlias = dict[str, Any] | None

_MIN_FILES_TO_LIST = 4  # So many files of one remote folder are found by listing it once.
_MAX_EXPANSION = 1_000_000
_LONG_RANGE = 1000  # Of a longer one the last URL is looked up first, in case it is mistyped.
_BOOKKEEPING = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|delta_log|(started|committed)_(vacuum)?\d+)"
)
_SPELLED = re.compile(r"(?<![^/{,])(_[^/{},:]*)([{},]?)")  # A name in a pattern, or its start.
# The stores whose listings give a file the version that reads of it give.
_LISTS_VERSIONS = {"s3", "s3a", "http", "https", "gs", "gcs", "abfs", "abfss", "az", "hf", "sftp"}


class Match(NamedTuple):
    path: str
    size: int
    version: str | None = None


def find(patterns: list[str], options: Options) -> list[Match]:
    """Return the matches of each pattern in turn. Those of one glob are sorted."""
    urls = {pattern: _expand_braces(pattern) for pattern in patterns if remote.is_url(pattern)}
    for last in (group[-1] for group in urls.values() if len(group) > _LONG_RANGE):
        _find_remote(last, _named_files([last], options), options)
    named = _named_files([url for group in urls.values() for url in group], options)
    found = []
    for pattern in patterns:
        if pattern not in urls:
            found += _find_local(storage.local_path(pattern))
            continue
        try:
            found += [match for url in urls[pattern] for match in _find_remote(url, named, options)]
        except MissingFileError:
            # The braces may be part of the name.
            literal = {} if urls[pattern] == [pattern] else _named_files([pattern], options)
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


def _is_visible(names: list[str], parts: list[str]) -> bool:
    """Say whether a match also holds by `_local_glob`'s rule: a leading dot must be spelled out."""
    if not any(name.startswith(".") for name in names):
        return True
    if parts[:1] == ["**"] and _is_visible(names, parts[1:]):
        return True
    if not parts or (names[0].startswith(".") and not parts[0].startswith(".")):
        return False
    rest = parts if parts[0] == "**" else parts[1:]
    return fnmatch.fnmatchcase(names[0], parts[0]) and _is_visible(names[1:], rest)


def _is_http(url: str) -> bool:
    return url.rpartition("::")[2].startswith(("http://", "https://"))


def _without_query(url: str) -> str:
    return url.partition("?")[0] if _is_http(url) else url


def _named_files(urls: list[str], options: Options) -> dict[str, Match]:
    """Return the matches of those URLs that name a file when they are not read as patterns."""
    folders = defaultdict[str, dict[str, str]](dict)  # The URLs in each folder, by file name.
    urls = [url for url in dict.fromkeys(urls) if "*" not in _without_query(url)]
    for url in urls:
        folder, _, name = url.rpartition("/")
        if not _is_http(url) and not glob.has_magic(url) and "::" not in url.rpartition("://")[2]:
            folders[folder][name] = url
    found: dict[str, Match] = {}
    for wanted in folders.values():
        if len(wanted) >= _MIN_FILES_TO_LIST:
            prefix = storage.common_prefix(wanted.values())
            # Listing may be forbidden. The lookups below report any other fault.
            with contextlib.suppress(OSError):
                for match in _remote_glob(prefix + "*", options):
                    if url := wanted.get(match.path.rpartition("/")[2], ""):
                        found[url] = match._replace(path=url)
    return found | _look_up([url for url in urls if url not in found], options)


def _match(url: str, info: dict[str, Any]) -> Match:
    is_comparable = "::" not in url and url.partition("://")[0] in _LISTS_VERSIONS
    return Match(url, int(info["size"]), version_in(info) if is_comparable else None)


def _look_up(urls: list[str], options: Options) -> dict[str, Match]:
    """Ask for the size and version of each URL, and leave out those that are no file."""

    def look_up(url: str) -> Match | None:
        connection = clients.SharedConnection(url, options)
        shown = quoted(remote.printed(connection.url))
        if "hf" in remote.protocols(connection.fs):  # It keeps listings even when told not to.
            connection.fs.dircache.clear()
        try:
            info = connection.run(lambda: connection.fs.info(connection.path))
        except FileNotFoundError:
            return None
        except OSError as error:
            error.add_note(f"while looking up {shown}")
            raise
        if info["type"] != "file":
            return None
        if info["size"] is None:
            raise OSError(f"{shown} has no known size, so it cannot be resumed")
        return _match(url, info)

    return {match.path: match for match in remote.look_up_each(look_up, urls) if match}


def _find_remote(url: str, named: dict[str, Match], options: Options) -> list[Match]:
    if url in named:
        return [named[url]]
    try:
        with contextlib.suppress(FileNotFoundError):
            if glob.has_magic(_without_query(url)) and (matches := _remote_glob(url, options)):
                return sorted(matches)
        clients.SharedConnection(url, options).check_bucket()
    except FileNotFoundError as error:
        raise _no_match(url, f": {error}") from None
    raise _no_match(url)


def _remote_glob(url: str, options: Options) -> list[Match]:
    connection = clients.SharedConnection(url, options)
    if not (wildcard := re.search(r"[*?[]", pattern := connection.path)):
        return []
    folder = pattern[: pattern.rfind("/", 0, wildcard.start()) + 1]

    def list_matches() -> dict[str, Any]:
        fs = connection.fs
        if any(protocol.endswith("cache") for protocol in remote.protocols(fs)):
            fs = fs.fs
        fs.invalidate_cache()  # Some stores keep listings even when they are told not to.
        rest = pattern[len(folder) :]
        depth = math.inf if "**" in rest else rest.count("/") + 1
        prefix = pattern[len(folder) : wildcard.start()].rstrip(".")  # MinIO refuses a lone dot.
        # On S3 and some other stores, fsspec's glob leaves out a folder that cannot be listed.
        is_s3 = "s3" in remote.protocols(fs) and bool(folder)
        if is_s3 and (prefix or depth > 1):
            entries = fs.find(folder, prefix=prefix, detail=True)
        elif is_s3 or remote.hides_listing_errors(fs):
            entries = remote.list_tree(fs, folder, depth)
        else:
            return dict(fs.glob(pattern, detail=True))
        matches = re.compile(need("fsspec.utils", "s3").glob_translate(pattern)).match
        return {name: entry for name, entry in entries.items() if matches(name)}

    def url_of(name: str) -> str:
        # fsspec's names lack the host and the other parts of a chained URL, so take ours.
        if "::" not in url and not connection.fs._get_kwargs_from_urls(url):
            return str(connection.fs.unstrip_protocol(name))
        before, _, after = url.partition(pattern[len(folder) :])
        return f"{before}{name[len(folder) :]}{after}"

    parts, skipped = pattern[len(folder) :].split("/"), folder.lstrip("/").count("/")
    found = {
        url_of(name): info
        for name, info in connection.run(list_matches).items()
        if "/." not in f"/{name}" or _is_visible(name.lstrip("/").split("/")[skipped:], parts)
    }
    files = {url: info for url, info in found.items() if info["type"] == "file"}
    matches = {url: _match(url, info) for url, info in files.items() if info["size"] is not None}
    # An HTML index has no sizes, and a listing does not follow links.
    links = [url for url, info in found.items() if info["type"] == "link"]
    matches |= _look_up([url for url in files if url not in matches] + links, options)
    if missing := [url for url in files if url not in matches]:
        raise DataError(f"{quoted(remote.printed(missing[0]))} is listed, but is not there")
    return list(matches.values())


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
