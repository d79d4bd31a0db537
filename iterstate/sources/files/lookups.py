"""Finding remote files, with few requests or with many at once."""

import contextlib
import fnmatch
import glob
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

from ...errors import DataError, need, quoted
from ...store import clients, remote, storage
from . import hub
from .access.base import version_in

Options: TypeAlias = dict[str, Any] | None

_MIN_FILES_TO_LIST = 4  # So many files of one remote folder are found by listing it once.
# The stores whose listings give a file the version that reads of it give.
_LISTS_VERSIONS = {"s3", "s3a", "http", "https", "gs", "gcs", "abfs", "abfss", "az", "hf", "sftp"}
_DIRECTORY_BUCKETS = "--x-s3", "--xa-s3"  # How their names, and those of their access points, end.


class Match(NamedTuple):
    path: str
    size: int
    version: str | None = None
    pin: hub.Pin | None = None


def match_urls(urls: list[str], options: Options) -> dict[str, list[Match]]:
    """Return the file that each URL names, or else its sorted matches as a glob."""

    def sorted_matches(url: str) -> list[Match]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(_glob(url, options))
        return []

    named = named_files(urls, options)
    found = {url: [named[url]] if url in named else [] for url in urls}
    globs = [url for url in found if url not in named and glob.has_magic(_without_query(url))]
    return found | dict(zip(globs, remote.look_up_each(sorted_matches, globs), strict=True))


def named_files(urls: list[str], options: Options) -> dict[str, Match]:
    """Return the matches of those URLs that name a file when they are not read as patterns."""

    def listed(wanted: dict[str, str]) -> list[Match]:
        try:
            matches = _glob(storage.common_prefix(wanted.values()) + "*", options)
        except OSError:  # Listing may be forbidden. The lookups below report any other fault.
            return []
        pairs = ((match, wanted.get(match.path.rpartition("/")[2])) for match in matches)
        return [match._replace(path=url) for match, url in pairs if url]

    urls = [url for url in dict.fromkeys(urls) if "*" not in _without_query(url)]
    pins = hub.look_up(list(filter(hub.has_commits, urls)), options)
    found = {url: _pinned_match(url, pin) for url, pin in pins.items()}
    urls = [url for url in urls if not hub.has_commits(url)]
    folders = defaultdict[str, dict[str, str]](dict)  # The URLs in each folder, by file name.
    for url in urls:
        folder, _, name = url.rpartition("/")
        if not _is_http(url) and not glob.has_magic(url) and "::" not in url.rpartition("://")[2]:
            folders[folder][name] = url
    to_list = [wanted for wanted in folders.values() if len(wanted) >= _MIN_FILES_TO_LIST]
    found |= {match.path: match for some in remote.look_up_each(listed, to_list) for match in some}
    return found | _look_up([url for url in urls if url not in found], options)


def _is_http(url: str) -> bool:
    return url.rpartition("::")[2].startswith(("http://", "https://"))


def _without_query(url: str) -> str:
    return url.partition("?")[0] if _is_http(url) else url


def _match(url: str, info: dict[str, Any]) -> Match:
    is_comparable = "::" not in url and url.partition("://")[0] in _LISTS_VERSIONS
    return Match(url, int(info["size"]), version_in(info) if is_comparable else None)


def _pinned_match(url: str, pin: hub.Pin) -> Match:
    return Match(url, pin.size, pin.blob_id, pin)


def _look_up(urls: list[str], options: Options) -> dict[str, Match]:
    """Ask for the size and version of each URL, and leave out those that are no file."""

    def look_up(url: str) -> Match | None:
        def ask() -> Any:
            if "hf" in remote.protocols(connection.fs):  # It keeps listings even when told not to.
                connection.fs.dircache.clear()
            return connection.fs.info(connection.path)

        connection, shown = clients.SharedConnection(url, options), quoted(remote.printed(url))
        try:
            info = connection.run(ask)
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


class _Glob:
    """A pattern, as the `folder` before its first wildcard and the `rest`."""

    def __init__(self, pattern: str) -> None:
        literal = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        self.pattern, self.folder = pattern, literal[: literal.rfind("/") + 1]
        self.prefix, self.rest = literal[len(self.folder) :], pattern[len(self.folder) :]
        self.depth = math.inf if "**" in self.rest else self.rest.count("/") + 1

    def matching(self, entries: dict[str, Any]) -> dict[str, Any]:
        matches = re.compile(need("fsspec.utils", "s3").glob_translate(self.pattern)).match
        return {name: entry for name, entry in entries.items() if matches(name)}

    def shows(self, name: str) -> bool:
        """Say whether a match also holds by the rule that a leading dot must be spelled out."""
        if "/." not in f"/{name}":
            return True
        skipped = self.folder.lstrip("/").count("/")
        return _is_visible(name.lstrip("/").split("/")[skipped:], self.rest.split("/"))


def _glob(url: str, options: Options) -> list[Match]:
    if hub.has_commits(url):
        return _glob_on_hub(_Glob(url), options)
    connection = clients.SharedConnection(url, options)
    if not glob.has_magic(connection.path):
        return []
    pattern = _Glob(connection.path)

    def url_of(name: str) -> str:
        # fsspec's names lack the host and the other parts of a chained URL, so take ours.
        if "::" not in url and not connection.fs._get_kwargs_from_urls(url):
            return str(connection.fs.unstrip_protocol(name))
        before, _, after = url.partition(pattern.rest)
        return f"{before}{name[len(pattern.folder) :]}{after}"

    entries = _entries(connection, pattern)
    found = {url_of(name): info for name, info in entries.items() if pattern.shows(name)}
    files = {url: info for url, info in found.items() if info["type"] == "file"}
    matches = {url: _match(url, info) for url, info in files.items() if info["size"] is not None}
    # An HTML index has no sizes, and a listing does not follow links.
    links = [url for url, info in found.items() if info["type"] == "link"]
    matches |= _look_up([url for url in files if url not in matches] + links, options)
    if missing := [url for url in files if url not in matches]:
        raise DataError(f"{quoted(remote.printed(missing[0]))} is listed, but is not there")
    return list(matches.values())


def _glob_on_hub(given: _Glob, options: Options) -> list[Match]:
    folder, pins = hub.files_below(given.folder, given.depth > 1, options)
    pattern = _Glob(folder + given.rest)
    found = pattern.matching({folder + name: pin for name, pin in pins.items()})
    return [_pinned_match(url, pin) for url, pin in found.items() if pattern.shows(url)]


def _entries(connection: remote.Connection, pattern: _Glob) -> dict[str, Any]:
    """Return fsspec's details of what matches a glob, by name."""

    def store() -> Any:
        is_cache = any(protocol.endswith("cache") for protocol in remote.protocols(connection.fs))
        return connection.fs.fs if is_cache else connection.fs

    def listed(folder: str) -> list[Any]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            entries = connection.run(lambda: store().ls(folder, detail=True))
            return [entry for entry in entries if entry["name"].rstrip("/") != folder.rstrip("/")]
        return []

    connection.run(lambda: store().invalidate_cache())  # Some keep listings even when told not to.
    folder, depth = pattern.folder, pattern.depth
    prefix = pattern.prefix.rstrip(".")  # MinIO refuses a lone dot.
    # On S3 and some other stores, fsspec's glob leaves out a folder that cannot be listed.
    is_s3 = "s3" in remote.protocols(store()) and bool(folder)
    # A directory bucket lists only whole folders.
    if is_s3 and (prefix or depth > 1) and not folder.split("/")[0].endswith(_DIRECTORY_BUCKETS):
        found = connection.run(lambda: store().find(folder, prefix=prefix, detail=True))
        return pattern.matching(found)
    if not is_s3 and not remote.hides_listing_errors(store()):
        return dict(connection.run(lambda: store().glob(pattern.pattern, detail=True)))
    found, folders = {}, [folder]
    while folders and depth > 0:
        entries = [entry for some in remote.look_up_each(listed, folders) for entry in some]
        found |= {entry["name"]: entry for entry in entries if entry["type"] != "directory"}
        folders = [entry["name"] for entry in entries if entry["type"] == "directory"]
        depth -= 1
    return pattern.matching(found)


def _is_visible(names: list[str], parts: list[str]) -> bool:
    """Say whether each name that starts with a dot is matched by a part that does."""
    if not any(name.startswith(".") for name in names):
        return True
    if parts[:1] == ["**"] and _is_visible(names, parts[1:]):
        return True
    if not parts or (names[0].startswith(".") and not parts[0].startswith(".")):
        return False
    rest = parts if parts[0] == "**" else parts[1:]
    return fnmatch.fnmatchcase(names[0], parts[0]) and _is_visible(names[1:], rest)
