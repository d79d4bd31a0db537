"""Listing and reading one commit of a repository on the Hugging Face Hub.

The Hub allows few API requests, and a branch may move during a run. So a revision is resolved to
its commit once, and each listed file gets a `Pin`, with which it is read without the API. Only a
listing's `locations` hold pins, so no name or path in a state depends on the commit.

The requests are our own, because the library's have no time limit, or wait by themselves.
"""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

from ...engine.listing_scope import seen_files, shared_listings
from ...errors import need
from ...store import clients

Revision: TypeAlias = tuple[str, str, str, str]  # The endpoint, the type, the name and the branch.

COMMITS = "commits"  # Under this key, `Context.seen_files` has the commit of each revision.
_PATHS_PER_REQUEST = 500

_scope = ContextVar[tuple[dict[Revision, str], threading.Lock] | None]("commits", default=None)


class Pin(NamedTuple):
    """A file as it is in one commit."""

    revision: Revision
    commit: str
    path: str
    size: int
    blob_id: str

    def download(self, fs: Any, headers: dict[str, str]) -> Any:
        endpoint, kind, name, _ = self.revision
        repository = name if kind == "model" else f"{kind}s/{name}"
        url = f"{endpoint}/{repository}/resolve/{self.commit}/{quote(self.path)}"
        return _request(fs, "GET", url, headers)


class PinnedUrl(str):
    """A location that equals the URL without the commit, and takes its pin to workers."""

    pin: Pin


def pinned(url: str, pin: Pin | None) -> str:
    if pin is None:
        return url
    location = PinnedUrl(url)
    location.pin = pin
    return location


def has_commits(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/") and "::" not in url


@contextlib.contextmanager
def one_commit() -> Iterator[None]:
    """Resolve each revision once in this block, unless the run or another lane has done so."""
    outer = next((one for one in (seen_files.get(), shared_listings.get()) if one is not None), {})
    token = _scope.set(_scope.get() or (outer.setdefault(COMMITS, {}), threading.Lock()))
    try:
        yield
    finally:
        _scope.reset(token)


def look_up(urls: list[str], options: dict[str, Any] | None) -> dict[str, Pin]:
    """Return the pins of those URLs that are files."""
    wanted, missing = defaultdict[Revision, list[_Path]](list), set[str]()
    for url in urls:
        if (folder := url.rpartition("/")[0]) not in missing:
            try:
                path = _Path(url, options)
            except FileNotFoundError:  # The repository or its revision is missing.
                missing.add(folder)
            else:
                wanted[path.revision] += [path] if path.name else []
    found: dict[str, Pin] = {}
    for paths in wanted.values():
        for start in range(0, len(paths), _PATHS_PER_REQUEST):
            some = paths[start : start + _PATHS_PER_REQUEST]
            names = {"paths": [path.name for path in some]}
            pins = {pin.path: pin for pin in some[0].files("POST", "paths-info", data=names)}
            found |= {path.url: pins[path.name] for path in some if path.name in pins}
    return found


def files_below(
    folder: str, recursive: bool, options: dict[str, Any] | None
) -> tuple[str, dict[str, Pin]]:
    """Return a folder's URL as the Hub's client spells it, and its files by their names in it."""
    path = _Path(folder.rstrip("/"), options)
    below = f"/{quote(path.name, safe='')}" if path.name else ""
    pins = path.files("GET", "tree", f"{below}?recursive={str(recursive).lower()}")
    return f"{path.spelled}/", {pin.path.removeprefix(f"{path.name}/"): pin for pin in pins}


class _Path:
    """A path in a repository."""

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        self.url, self.connection = url, clients.SharedConnection(url, options)
        fs = self.connection.fs
        try:  # The client asks once whether the repository exists, and keeps the answer.
            parts = self.connection.run(lambda: fs.resolve_path(self.connection.path))
        except OSError:
            fs.invalidate_cache()
            raise
        self.revision: Revision = fs.endpoint, parts.repo_type, parts.repo_id, parts.revision
        self.name: str = parts.path_in_repo
        self.spelled = f"hf://{parts.unresolve()}"
        self.api = f"{fs.endpoint}/api/{parts.repo_type}s/{parts.repo_id}"

    def ask(self, method: str, url: str, **options: Any) -> Any:
        return self.connection.run(lambda: _request(self.connection.fs, method, url, {}, **options))

    def commit(self) -> str:
        if re.fullmatch("[0-9a-f]{40}", branch := self.revision[3]):
            return branch
        commits, lock = _scope.get() or ({}, threading.Lock())
        with lock:
            if self.revision not in commits:
                url = f"{self.api}/revision/{quote(branch, safe='')}?expand=sha"
                commits.setdefault(self.revision, self.ask("GET", url).json()["sha"])
            return commits[self.revision]

    def files(self, method: str, action: str, rest: str = "", **options: Any) -> list[Pin]:
        """Return the files on all pages of the API's answer."""
        commit, pins = self.commit(), []
        url = f"{self.api}/{action}/{commit}{rest}"
        while url:
            reply = self.ask(method, url, **options)
            files = (entry for entry in reply.json() if entry["type"] == "file")
            pins += [Pin(self.revision, commit, f["path"], f["size"], f["oid"]) for f in files]
            url = reply.links.get("next", {}).get("url")
        return pins


def _request(fs: Any, method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
    utils = need("huggingface_hub.utils", "s3")
    headers = fs._api._build_hf_headers() | headers
    options |= {"headers": headers, "timeout": clients.STALL_SECONDS}
    reply = utils.get_session().request(method, url, **options)
    try:
        utils.hf_raise_for_status(reply)
    except Exception as error:
        if reply.status_code == 404:
            raise FileNotFoundError(str(error)) from error
        raise
    return reply
