"""Keeping the bytes of remote files on a local disk, for `cache_dir`.

`CachedAccess` stands in for an object of `access`. It widens each read to whole pages, takes those
that its `CacheEntry` has, and fetches the others. No failure of the cache reaches the caller.
"""

import os
import threading
import time
from email.utils import formatdate
from itertools import pairwise
from typing import Any

from ...store import clients, remote
from .access.base import Stamp
from .cache_entry import CacheEntry, Pages, split
from .cache_folder import PAGE_BYTES, CacheFolder, cache_folder
from .listing import Listing

_MOST_REQUESTS = 8  # For one read. Beyond that, cached pages between missing ones are fetched too.
# The options and attributes of file systems that say which server is meant.
_ENDPOINT_NAMES = "endpoint", "endpoint_url", "host", "port", "account_name", "account_host"


def cached(access: Any, listing: Listing, index: int) -> Any:
    """Put the listing's cache, if it has one, in front of the access to a remote file."""
    url = listing.public_locations[index]
    if listing.cache is None or not remote.is_url(url):
        return access
    *wrappers, scheme = clients.schemes(url)
    # One of fsspec's own caches may give old bytes under a new version.
    if scheme == "file" or any("cache" in wrapper for wrapper in wrappers):
        return access
    return CachedAccess(access, cache_folder(listing.cache), url)


class CachedAccess:
    file = None

    def __init__(self, access: Any, folder: CacheFolder, url: str) -> None:
        self.access, self.folder, self.url = access, folder, url
        self.stamps_reads = access.stamps_reads
        self.present: tuple[Stamp, CacheEntry | None] | None = None
        self.locks: dict[int, threading.Lock] = {}  # By process, as one may be held at a fork.

    def stamp(self) -> Stamp:
        return self.look_up()[0]

    def look_up(self) -> tuple[Stamp, CacheEntry | None]:
        """Return the file's version and its entry. Only the first call asks the store."""
        if self.present is None:
            with self.locks.setdefault(os.getpid(), threading.Lock()):
                if self.present is None:
                    self.access.run(_forget_listings)
                    self.present = self.with_entry(self.access.stamp())
        return self.present

    def with_entry(self, stamp: Stamp) -> tuple[Stamp, CacheEntry | None]:
        if stamp.version is not None and not _is_about_now(stamp.version):
            endpoint = self.access.run(lambda fs, _: _endpoint(fs, self.access.options or {}))
            identity = self.url, endpoint, stamp.version
            with self.folder.pausing_on_error():
                self.folder.create()
                return stamp, CacheEntry(self.folder, identity, stamp.size)
        return stamp, None

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        stamp, entry = self.look_up()
        if entry and offset < offset + size <= stamp.size:
            pages = range(offset // PAGE_BYTES, (offset + size - 1) // PAGE_BYTES + 1)
            found = entry.load(pages)
            if len(found) == len(pages) or self.fill(found, pages, stamp, entry):
                parts = list(map(found.__getitem__, pages))
                parts[-1] = parts[-1][: offset + size - pages[-1] * PAGE_BYTES]
                parts[0] = parts[0][offset % PAGE_BYTES :]
                return b"".join(parts), stamp
        return self.access.read(offset, size)  # type: ignore[no-any-return]

    def fill(self, found: Pages, pages: range, stamp: Stamp, entry: CacheEntry) -> bool:
        """Add the missing pages to `found` and to the cache, or return False."""
        if not self.folder.accepts(entry.bytes_in(pages)):
            return False
        wanted = _missing(pages, found, _MOST_REQUESTS)
        while wanted:
            with entry.claim(run := wanted.pop()) as ours:
                known = len(found)
                found |= entry.load(ours)  # Whoever held the lock may have stored some.
                for part in _missing(ours, found, _MOST_REQUESTS if len(found) > known else 1):
                    data, now = self.access.read(part.start * PAGE_BYTES, entry.bytes_in(part))
                    if now != stamp or len(data) != entry.bytes_in(part):
                        self.present = self.with_entry(now)
                        return False
                    entry.store(part, data)
                    found.update(split(part, data))
            wanted += filter(None, [range(run.start, ours.start), range(ours.stop, run.stop)])
        return True

    def close(self) -> None:
        self.access.close()


def _missing(pages: range, found: Pages, most: int) -> list[range]:
    """Return up to `most` ranges that cover the missing pages, and leave out the widest gaps."""
    if not (missing := [page for page in pages if page not in found]):
        return []
    gaps = [range(a + 1, b) for a, b in pairwise(missing) if b > a + 1]
    widest = sorted(gaps, key=len, reverse=True)[: most - 1]
    starts = sorted([missing[0], *(gap.stop for gap in widest)])
    stops = sorted([missing[-1] + 1, *(gap.start for gap in widest)])
    return list(map(range, starts, stops))


def _forget_listings(fs: Any, path: str) -> None:
    """With `use_listings_cache`, a client would answer with the version that it listed."""
    if "hf" not in remote.protocols(fs):  # It would only cost requests, as a commit cannot change.
        fs.invalidate_cache(path)


def _is_about_now(version: str) -> bool:
    """Say whether a version is a time so recent that the file could be replaced and keep it."""
    seconds = range(int(time.time()) - 2, int(time.time()) + 3)
    forms = "%Y-%m-%d %H:%M:%S+00:00", "%Y%m%d%H%M%S"  # Those of SFTP and FTP.
    texts = [time.strftime(form, time.gmtime(at)) for form in forms for at in seconds]
    return version in texts + [formatdate(at, usegmt=True) for at in seconds]


def _endpoint(fs: Any, given: dict[str, Any]) -> list[str]:
    """Return what tells apart two stores that have the same URLs. It has no secrets."""
    found = [getattr(fs, name, None) for name in _ENDPOINT_NAMES]
    # These clients also know an endpoint that came from the environment or a connection string.
    if "s3" in remote.protocols(fs):
        found.append(fs.s3.meta.endpoint_url)
    found += getattr(getattr(fs, "service_client", None), "url", None), getattr(fs, "base", None)
    levels = [given]
    for options in levels:  # A chained URL has the options of each store under its name.
        found += map(options.get, _ENDPOINT_NAMES)
        levels += [inner for inner in options.values() if isinstance(inner, dict)]
    return sorted({remote.redact(str(one)) for one in found if isinstance(one, str | int)})
