"""Inspecting the files of a source concurrently, and keeping what that learns in `index_dir`.

A result is kept under the file's location and store, with a tag of its size and version. It is used
again only while the file has that tag.
"""

import contextlib
import datetime
import email.utils
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
import xxhash

from ...errors import StorageError, quoted
from ...store import remote, storage
from .access import open_access
from .access.base import Stamp
from .file_set import SAMPLED_FILES, FileSet, spaced
from .listing import Listing
from .packs import Item, add_items, find_items, locked

T = TypeVar("T")

_LAYOUT = 2  # Raise it when anything that is kept changes its form or its meaning.
_FEW_LOCAL_FILES = 32  # So few are inspected at each start, unless `index_dir` is given.
_ADDRESS_OPTIONS = "endpoint", "endpoint_url", "host", "port", "account_name", "account_host"
# A file that changed so lately may change again and keep its time. The first figure is for times in
# whole seconds, and the second for finer ones.
SETTLING_SECONDS = 2.0, 0.02


def check_index_dir(index_dir: Any) -> str | None:
    if index_dir is None:
        return None
    if not isinstance(index_dir, str | os.PathLike):
        raise TypeError(f"index_dir must be a path, not {type(index_dir).__name__}")
    if remote.is_url(path := os.fsdecode(index_dir)):
        raise ValueError(f"index_dir must be a folder on a disk: {quoted(remote.redact(path))}")
    return os.path.abspath(os.path.expanduser(storage.local_path(path)))


def inspect_each(
    files: FileSet,
    index_dir: str | None,
    key: tuple[Any, ...],
    describe: Callable[[int], T],
    places: Iterable[int] | None = None,
    companions: Callable[[int], Iterable[int]] = lambda _: (),
) -> list[T]:
    """Return `describe(place)` for some entries of the listing, by default for all.

    `index_dir` has been through `check_index_dir`. `key` names the kind of result, and all that it
    depends on besides the file and its `companions`. Results are given as msgpack gives them back,
    so a tuple is a list. From now on `files.open` expects the versions that were inspected.
    """
    places = range(len(files.listing.paths)) if places is None else places
    groups = [[place, *companions(place)] for place in places]
    return _Description(files, index_dir, key, groups, describe).run()


def kept_samples(files: FileSet, index_dir: str | None, count: int = SAMPLED_FILES) -> list[str]:
    """Return what `files.samples` does, without a request for those that are known."""
    places = spaced(range(len(files.listing.paths)), count)
    return inspect_each(files, index_dir, ("sample",), files.sample, places)


def folder_for(index_dir: str | None, key: tuple[Any, ...]) -> str:
    """Return the folder for one kind of result, by default in the user's cache."""
    import platformdirs

    root = index_dir or os.path.join(platformdirs.user_cache_dir("iterstate"), "indexes")
    return os.path.join(root, xxhash.xxh3_128_hexdigest(ascii((_LAYOUT, *key)).encode()))


def ids_of(listing: Listing, groups: Iterable[Iterable[int]]) -> list[int]:
    """Return a number for each group of entries, which it has in any listing."""
    store, locations, ids = _store_of(listing.options), listing.public_locations, []
    for group in groups:
        names = [
            (locations[at], remote.is_url(locations[at]) and store)
            + (True,) * (listing.paths[at] in listing.bookkeeping)  # It is then read as empty.
            for at in group
        ]
        ids.append(xxhash.xxh3_64_intdigest(ascii(names).encode()))
    return ids


def _store_of(options: dict[str, Any] | None) -> str:
    """Return what tells two stores with equal URLs apart. Keys are left out, as they may rotate."""

    def addresses(options: dict[str, Any]) -> Iterator[str]:
        for name, value in options.items():
            if isinstance(value, dict):
                yield from addresses(value)
            elif name in _ADDRESS_OPTIONS:
                yield f"{name}={value}"

    variables = "AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL FSSPEC_S3_ENDPOINT_URL STORAGE_EMULATOR_HOST"
    named = sorted(addresses(options or {})) or filter(None, map(os.getenv, variables.split()))
    return remote.redact(" ".join(named))


def is_settled(version: str | None) -> bool:
    """Whether any change of a remote file from now on would give it another version."""
    if version is None:
        return False
    seconds = None  # It stays None unless the version is a time.
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"\d{1,10}(\.\d+)?", version):
            seconds = float(version)
        elif re.match(r"\d{4}-\d\d-\d\d[ T]", version):
            seconds = datetime.datetime.fromisoformat(version).timestamp()
        elif re.fullmatch(r"20\d{12}(\.\d+)?", version):  # FTP
            seconds = datetime.datetime.fromisoformat(f"{version[:8]}T{version[8:]}Z").timestamp()
        elif version.endswith(" GMT"):
            seconds = email.utils.parsedate_to_datetime(version).timestamp()
    return seconds is None or _is_old(seconds)


def _is_old(seconds: float) -> bool:
    """Some images give all their files the time 0 or 1, which tells nothing."""
    return 1 < seconds < time.time() - SETTLING_SECONDS[bool(seconds % 1)]


@contextlib.contextmanager
def writing(folder: str) -> Iterator[None]:
    """Explain a failure to write in a folder of `index_dir`."""
    try:
        yield
    except OSError as error:
        text = f"could not write an index in {quoted(os.path.dirname(folder))}: {error.strerror}"
        failure = StorageError(f"{text}. Name another folder with index_dir=")
        failure.errno = error.errno
        raise failure from error


class Inspection(Generic[T]):
    """Gets a result for each group of files: a kept one, or else a new one, which it keeps.

    Groups are numbered from 0, and are inspected in batches. A batch is locked meanwhile, so ranks
    that share the folder divide the work, and it is stored as one pack.
    """

    patience = 30.0  # How many seconds to wait for a batch that another process is inspecting.
    must_keep = True  # Whether a failure to write is an error.
    pins_local_files = True

    def __init__(self, files: FileSet, folder: str, groups: Sequence[Sequence[int]]) -> None:
        self.files, self.folder, self.groups = files, folder, groups
        locations = [files.listing.locations[group[0]] for group in groups]
        self.is_remote = any(map(remote.is_url, locations))
        self.ids, self.tags = ids_of(files.listing, groups), self.pin_versions()
        self.results: dict[int, T] = {}
        self.to_keep: dict[int, tuple[bytes, bytes]] = {}
        self.refused = set[Item]()
        self.stopped = threading.Event()  # A long `inspect` should end when this is set.

    def recall(self, number: int, item: Item) -> bool:
        """Put a kept result in `results` if it still holds, and say whether it does."""
        raise NotImplementedError

    def inspect(self, number: int) -> None:
        """Put a new result in `results`, and `keep` it."""
        raise NotImplementedError

    def keep(self, number: int, value: Any, blob: bytes = b"") -> None:
        self.to_keep[self.ids[number]] = msgspec.msgpack.encode(value), blob

    def batches(self) -> Iterable[range]:
        """Divide all the groups, in the same way on each rank."""
        numbers, size = range(len(self.groups)), 128 if self.is_remote else 512
        return (numbers[at : at + size] for at in numbers[::size])

    def run(self) -> list[T]:
        numbers = range(len(self.groups))
        self.recall_each(numbers)
        if len(self.results) < len(numbers):
            self.inspect_missing()
        return [self.results[number] for number in numbers]

    def pin_versions(self) -> list[str]:
        """Have the file set expect the present versions. Return a tag for each group, or ""."""
        listing, pinned = self.files.listing, self.files.inspected
        places = [place for group in self.groups for place in group]
        urls = [at for at in places if remote.is_url(listing.locations[at]) and at not in pinned]

        def look_up(place: int) -> Stamp:
            with contextlib.suppress(OSError):  # Opening the file explains it.
                access = open_access(listing.locations[place], listing.options)
                with contextlib.closing(access):
                    return access.stamp()
            return Stamp(listing.sizes[place], None)

        pinned |= {at: Stamp(listing.sizes[at], listing.versions[at]) for at in urls}
        unknown = [place for place in urls if pinned[place].version is None]
        pinned |= zip(unknown, remote.look_up_each(look_up, unknown), strict=True)
        tags = (list(map(self.tag_of, group)) for group in self.groups)
        return [";".join(parts) if all(parts) else "" for parts in tags]

    def tag_of(self, place: int) -> str:
        """Return a text that any change of a file would alter, or "" if there is none."""
        location, pinned = self.files.listing.locations[place], self.files.inspected
        if remote.is_url(location):
            size, version = pinned[place]
            return f"{size} {version}" if is_settled(version) else ""
        try:
            status = os.stat(location)
        except OSError:
            return ""
        stamp = Stamp(status.st_size, status.st_mtime_ns)
        if self.pins_local_files and pinned.setdefault(place, stamp) != stamp:
            return ""
        if stamp.size != self.files.listing.sizes[place] or not _is_old(status.st_ctime):
            return ""
        # The change time shows an edit even if the modification time was set back.
        return f"{stamp.size} {stamp.version} {status.st_ctime_ns} {status.st_ino}"

    def recall_each(self, numbers: Sequence[int]) -> None:
        items = find_items(self.folder, [self.ids[number] for number in numbers])

        def recall(number: int) -> None:
            item = items.get(self.ids[number])
            if item and item not in self.refused and not self.recall(number, item):
                self.refused.add(item)

        for at in range(0, len(numbers), 512):
            some = numbers[at : at + 512]
            self.for_each(recall, some, not all(map(self.tags.__getitem__, some)))
            with contextlib.suppress(OSError):  # The folder may be one that is only to be read.
                self.store(overrules=True)

    def inspect_missing(self) -> None:
        # At first a batch that another rank has locked is passed over.
        for seconds in 0, self.patience:
            for batch in self.batches():
                if not (missing := [number for number in batch if number not in self.results]):
                    continue
                with contextlib.ExitStack() as stack:
                    path, free = os.path.join(self.folder, f"{self.ids[batch[0]]:016x}.lock"), True
                    if self.has_something_to_keep(missing):
                        with self.writing():
                            free = stack.enter_context(locked(path, seconds))
                    if free or seconds:
                        self.recall_each(missing)
                        self.inspect_batch([n for n in missing if n not in self.results])

    def has_something_to_keep(self, numbers: list[int]) -> bool:
        return any(map(self.tags.__getitem__, numbers))

    def inspect_batch(self, numbers: list[int]) -> None:
        try:
            self.for_each(self.inspect, numbers)
        except BaseException:
            with contextlib.suppress(OSError):
                self.store()
            raise
        with self.writing():
            self.store()

    def for_each(
        self, function: Callable[[int], None], numbers: Sequence[int], makes_requests: bool = True
    ) -> None:
        try:
            remote.look_up_each(function, numbers, makes_requests and self.is_remote)
        except BaseException:
            self.stopped.set()
            raise

    def store(self, overrules: bool = False) -> None:
        items, self.to_keep = self.to_keep.copy(), {}  # Abandoned threads may still be adding.
        if items:
            add_items(self.folder, items, overrules or bool(self.refused))

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(self.folder) if self.must_keep else contextlib.suppress(OSError)


class _Description(Inspection[T]):
    def __init__(
        self,
        files: FileSet,
        index_dir: str | None,
        key: tuple[Any, ...],
        groups: list[list[int]],
        describe: Callable[[int], T],
    ) -> None:
        super().__init__(files, folder_for(index_dir, key), groups)
        self.describe, self.must_keep = describe, index_dir is not None
        if not (self.must_keep or self.is_remote or len(groups) > _FEW_LOCAL_FILES):
            self.tags = [""] * len(groups)

    def recall_each(self, numbers: Sequence[int]) -> None:
        if tagged := [number for number in numbers if self.tags[number]]:
            super().recall_each(tagged)

    def recall(self, number: int, item: Item) -> bool:
        tag, result = msgspec.msgpack.decode(item.value)
        if tag == self.tags[number]:
            self.results[number] = result
        return number in self.results

    def inspect(self, number: int) -> None:
        packed = msgspec.msgpack.encode(self.describe(self.groups[number][0]))
        self.results[number] = msgspec.msgpack.decode(packed)
        if self.tags[number]:
            self.keep(number, (self.tags[number], msgspec.Raw(packed)))
