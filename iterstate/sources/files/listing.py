"""The list of files that a source reads, with their sizes and their names."""

import copy
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias, TypeVar

from ...engine.listing_scope import seen_files, shared_listings
from ...errors import MissingFileError, quoted
from ...store import remote, urls
from ...store.storage import common_prefix, local_path
from . import hub
from .cache_settings import CacheSettings, check_cache
from .identity import Identity
from .lookups import Match, Options
from .patterns import find, find_bookkeeping

T = TypeVar("T")
Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Under this key, `Context.seen_files` has the listing and index of each path that `files` delivers.
LISTED = "listed"
_PER_FILE = "paths", "locations", "sizes", "versions", "public_paths", "public_locations", "names"


class _PathsWithCache(list[str]):
    cache: CacheSettings


def with_cache(paths: Paths, cache_dir: Any, cache_limit: Any) -> Paths:
    """Check a reader's cache arguments, and attach them to its paths for `cache_of` to find."""
    if (cache := check_cache(cache_dir, cache_limit)) is None:
        return paths
    return _attach(_patterns(paths), cache)


def cache_of(patterns: list[str]) -> CacheSettings | None:
    """Return the reader's own cache, or else the one that `files` had for one of these URLs."""
    if isinstance(patterns, _PathsWithCache):
        return patterns.cache
    given = [url.cache for url in patterns if isinstance(url, urls.UrlWithOptions)]
    listed = [listing.cache for _, listing, _ in listed_among(patterns)]
    return next(filter(None, given + listed), None)


def _attach(patterns: list[str], cache: CacheSettings | None) -> list[str]:
    if cache is None:
        return patterns
    attached = _PathsWithCache(patterns)
    attached.cache = cache
    return attached


def list_files(paths: Paths, options: Options) -> "Listing":
    """List the files. Within one call of `lanes`, the same patterns are listed only once."""
    patterns, options = patterns_and_options(paths, options)
    cache = cache_of(patterns)
    key = cache, *patterns
    return once_for_all_lanes(key, options, lambda: Listing(patterns, options, cache))


def once_for_all_lanes(key: tuple[Any, ...], options: Options, make: Callable[[], T]) -> T:
    """Return `make()`, or what it gave another lane of the same `lanes` for an equal key."""
    if (shared := shared_listings.get()) is None:
        return make()
    earlier: list[tuple[Options, T]] = shared.setdefault((working_folder(), *key), [])
    for known, made in earlier:  # The options need not be hashable.
        if known == options:
            return made
    earlier.append((options, made := make()))
    return made


def patterns_and_options(paths: Paths, options: Options) -> tuple[list[str], Options]:
    """Check `paths`. Without `options`, a URL from `files` has those that it was listed with."""
    patterns = _patterns(paths)
    if options is None:
        listed = (seen_files.get() or {}).get(LISTED, {})
        found = [url.options for url in patterns if urls.carries_options(url)]
        # A cache, or `str(url)`, gives a plain string.
        found = found or [listed[url][0].options for url in patterns if url in listed]
        found = list(filter(None, found))
        if any(one != found[0] for one in found):
            raise ValueError(
                "these paths were listed with different storage_options, and one reader has only "
                "one set of them. Give each store a reader of its own"
            )
        options = found[0] if found else None
    return _attach(list(map(str, patterns)), cache_of(patterns)), options


def _patterns(paths: Paths) -> list[str]:
    if isinstance(paths, _PathsWithCache):
        return paths
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    patterns: list[Any] = list(paths) if several else [paths]  # type: ignore[arg-type]
    if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        shown = remote.redact(repr(paths))
        raise TypeError(f"paths must be a path, URL or pattern, or a list of them: {shown}")
    if not patterns:
        raise ValueError("paths is empty")
    return list(map(os.fsdecode, patterns))


class Listing:
    """Files in order, with their sizes. Four lists name them, each for its own purpose.

    `paths` are what the patterns matched, and `locations` are absolute. `public_paths` lack
    passwords and signatures, and only they may be printed or stored. `names` identify the files in
    a state: they are relative to the common `folder`, so that the data may move.

    `versions` has the `Stamp.version` of each remote file when it was listed, or None.
    On the Hugging Face Hub, `locations` are pinned to the `commits` that were listed.
    """

    def __init__(
        self,
        patterns: list[str],
        options: Options,
        cache: CacheSettings | None = None,
        matches: list[Match] | None = None,
    ) -> None:
        """A caller that has found the files gives their `matches`, and their paths as patterns."""
        self.cache = cache
        self.patterns, self.options, self.working_folder = patterns, options, working_folder()
        self.is_nested = seen_files.get() is not None  # Whether a stage's function asked for it.
        found = _already_listed(patterns, options)
        found = found or [(_absolute(one.path), one) for one in matches or find(patterns, options)]
        self.locations, chosen = map(list[Any], zip(*found, strict=True))
        self.paths, self.sizes, self.versions, pins = map(list[Any], zip(*chosen, strict=True))
        self.commits = {pin.revision: pin.commit for pin in pins if pin}
        if self.commits:
            self.locations = list(map(hub.pinned, self.locations, pins))
        self.bookkeeping, self.outside_table = find_bookkeeping(self.paths, patterns)
        self.require_data(self.bookkeeping)
        for path, listing, index in listed_among(patterns):
            if listing.paths[index] in listing.bookkeeping:
                self.bookkeeping.add(path)
            if listing.paths[index] in listing.outside_table:
                self.outside_table.add(path)
        self.public_paths = _without_secrets(self.paths)
        self.public_locations = _without_secrets(self.locations)
        self.folder = _common_folder(self.public_locations)
        self.names = [location[len(self.folder) :] for location in self.public_locations]
        self.identity = Identity(self.names, self.sizes)
        self.older_orders: dict[Any, Any] = {}  # Those that are in use, for all lanes to share.
        pairs = zip(self.paths, self.public_paths, strict=True)
        self.signed_hosts = urls.signed_hosts_of([path for path, public in pairs if path != public])
        urls.add_signed_hosts(self.signed_hosts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        urls.add_signed_hosts(self.signed_hosts)  # A worker takes states too.

    def require_data(self, left_out: set[str]) -> None:
        """Raise if the patterns matched nothing but files that are not read."""
        if left_out.issuperset(self.paths):
            pattern = quoted(remote.printed(self.patterns[0]))
            raise MissingFileError(
                f"no file matches {pattern} but ones that a writer leaves beside its "
                f"data, such as {quoted(remote.printed(self.paths[0]))}. "
                "For files in subfolders, use **"
            )

    def as_given(self, path: str) -> str:
        """Return a path as `files` delivers it."""
        if (self.options or self.cache) and remote.is_url(path):
            return urls.UrlWithOptions(path, self.options or {}, self.cache)
        return str(path)

    @functools.cached_property
    def redacted(self) -> dict[str, str]:
        """The public form of each delivered path that has a signature or options."""
        pairs = zip(map(self.as_given, self.paths), self.public_paths, strict=True)
        return {
            path: public for path, public in pairs if path != public or urls.carries_options(path)
        }

    @property
    def shown(self) -> str | list[str]:
        """The first few patterns without their secrets, for the pipeline's `repr`."""
        patterns = list(map(remote.printed, self.patterns[:4]))
        return patterns[0] if len(patterns) == 1 else patterns

    @functools.cached_property
    def by_path(self) -> dict[str, tuple[Self, int]]:
        return {path_key(path): (self, index) for index, path in enumerate(self.paths)}

    def named_as_in(self, saved: dict[str, Any], saved_folder: str | None) -> Identity:
        """Return the identity of these files under the names that they had in a saved summary.

        Adding or removing files can change the common folder, and with it every name.
        """
        if saved["_names"] == self.identity.summary["_names"]:
            return self.identity
        public, count = self.public_locations, saved["files"]
        folders = [self.folder, _common_folder(public[:count])]
        if saved_folder and any(location.startswith(saved_folder) for location in public):
            folders.insert(0, saved_folder)
        namings = [_names_from(folder, public) for folder in dict.fromkeys(folders)]
        candidates = [Identity(names, self.sizes) for names in namings + self.names_in_format_1()]
        saved_names = {name for name, _ in saved.get("_sizes", ())}

        def agreement(identity: Identity) -> tuple[int, bool]:
            known = len(saved_names.intersection(identity.names))
            return known, not saved_names and identity.digest_of_names(count) == saved["_names"]

        return max(candidates, key=agreement)  # A tie goes to the first candidate.

    def names_in_format_1(self) -> list[list[str]]:
        """Return any other naming that format 1 had. There, a signed URL kept its signature."""
        if self.public_locations == self.locations:
            return []
        return [_names_from(_common_folder(self.locations), self.locations)]

    def only(self, indices: list[int]) -> Self:
        """Return a listing of some of the files. They keep their names."""
        listing = copy.copy(self)
        for name in _PER_FILE:
            setattr(listing, name, list(map(getattr(self, name).__getitem__, indices)))
        listing.identity = Identity(listing.names, listing.sizes)
        return listing


def working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def path_key(path: str) -> str:
    """Return the same key for a local path and for `str(Path(path))`."""
    return path if remote.is_url(path) else os.path.normpath(path)


def listed_among(paths: list[str]) -> list[tuple[str, Listing, int]]:
    """Return the paths that a running `files` stage gave, each with its listing and index."""
    listed = (seen_files.get() or {}).get(LISTED)
    found = ((path, listed.get(path_key(path))) for path in paths) if listed else ()
    return [(path, entry[0], entry[1]) for path, entry in found if entry]


def _already_listed(patterns: list[str], options: Options) -> list[tuple[str, Match]]:
    """Return each file's location and match if an earlier `files` stage listed them all."""
    listed, found = listed_among(patterns), []
    if len(listed) < len(patterns):
        return []
    for path, listing, index in listed:
        location, size = listing.locations[index], listing.sizes[index]
        if not remote.is_url(location):
            size = find([location], None)[0].size
        elif listing.options != options:
            return []
        found.append((location, Match(path, size, listing.versions[index])))
    return found


def _absolute(path: str) -> str:
    if not remote.is_url(path):
        return os.path.abspath(path)
    chain, separator, archive = path.rpartition("::")
    in_local_archive = "://" in chain and "://" not in archive and "]" not in archive
    return chain + separator + os.path.abspath(local_path(archive)) if in_local_archive else path


def _without_secrets(paths: list[str]) -> list[str]:
    """Return the paths without their secrets. URLs that differ in nothing else are numbered."""
    public, counts = {}, Counter[str]()
    for url in filter(remote.is_url, dict.fromkeys(paths)):
        counts[redacted := remote.redact(url)] += 1
        public[url] = redacted if counts[redacted] == 1 else f"{redacted}#{counts[redacted]}"
    return [public.get(path, path) for path in paths] if public else paths


def _common_folder(locations: list[str]) -> str:
    prefix = common_prefix(locations)
    return prefix[: prefix.rfind("/") + 1]


def _names_from(folder: str, locations: list[str]) -> list[str]:
    return [
        one[len(folder) :] if one.startswith(folder) else os.path.relpath(one, folder)
        for one in locations
    ]
