"""The folder of the cache of remote bytes: its permissions, its locks and its size limit.

Beside the entries it has two files. "locks" is empty, and processes lock byte ranges of it. "usage"
has one byte for each page of disk in use, so a writer adds to the count with an append, which needs
no lock. The folder is scanned only to evict, and before a process first writes. Each scan sets the
count right again.
"""

import contextlib
import errno
import fcntl
import logging
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Iterator

from ...errors import quoted
from .cache_settings import CacheSettings

log = logging.getLogger("iterstate")

PAGE_BYTES = 4096
LOCK_SECONDS = 30.0  # After so long, the holder of a lock is taken to be stopped.
PAUSE_SECONDS = 60.0  # After an error, nothing is written for so long.

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-\d+")
_EVICTION_LOCK = range(1)
_MOST_EVICTED_AHEAD = 4 << 30
_OVERHEAD_BYTES = 6 * PAGE_BYTES  # What a write may take for checksums, the count and the folder.

_folders: dict[CacheSettings, "CacheFolder"] = {}


def cache_folder(settings: CacheSettings) -> "CacheFolder":
    """Return the object that all threads of this process use for a cache."""
    return _folders.get(settings) or _folders.setdefault(settings, CacheFolder(settings))


class CacheFolder:
    """A subfolder of `cache_dir`. It keeps no file open and has no thread lock, so it may fork.

    It is the user's own, unless the group may write to `cache_dir` and that has the setgid bit.
    """

    def __init__(self, settings: CacheSettings) -> None:
        self.parent, self.limit = settings
        self.is_shared, shared = False, stat.S_ISGID | stat.S_IWGRP
        with contextlib.suppress(OSError):
            self.is_shared = os.stat(self.parent).st_mode & shared == shared
        owner = "group" if self.is_shared else os.geteuid()
        self.path = os.path.join(self.parent, f"iterstate-{owner}")
        self.is_counted, self.paused_until = False, 0.0
        self.first_error: dict[None, OSError] = {}
        self.stalled = set[int]()  # The regions of "locks" at which a wait has run out.

    def create(self) -> None:
        """Make the folder if it is missing, and raise if a stranger could have filled it."""
        try:
            os.makedirs(self.parent, exist_ok=True)
        except FileNotFoundError as error:  # Unlike others of its kind, this one will last.
            raise OSError(str(error)) from None
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
            if self.is_shared:
                os.chmod(self.path, 0o2770)
        status = os.lstat(self.path)
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(f"{quoted(self.path)} is not a folder")
        if not self.is_shared and status.st_uid != os.geteuid():
            raise PermissionError(f"{quoted(self.path)} belongs to another user")

    @contextlib.contextmanager
    def open(self, name: str, flags: int) -> Iterator[int]:
        path, flags = os.path.join(self.path, name), flags | os.O_NOFOLLOW
        try:
            descriptor = os.open(path, flags, 0o600)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            self.create()
            descriptor = os.open(path, flags, 0o600)
        try:
            if self.is_shared and flags & os.O_CREAT:
                with contextlib.suppress(PermissionError):  # Its owner has done so.
                    os.fchmod(descriptor, 0o660)
            yield descriptor
        finally:
            os.close(descriptor)

    # Failures

    def accepts(self, size: int) -> bool:
        """Say whether it is worth trying to store so many bytes."""
        fits = self.limit is None or size + 2 * _OVERHEAD_BYTES <= self.limit
        return fits and time.monotonic() >= self.paused_until

    @contextlib.contextmanager
    def pausing_on_error(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # The folder is being deleted. The next write makes it again.
        except OSError as error:
            self.paused_until = time.monotonic() + PAUSE_SECONDS
            if self.first_error.setdefault(None, error) is error:
                text = "cannot add to the cache in %s, so reading goes on without that: %s"
                log.warning(text, quoted(self.parent), str(error.with_traceback(None)))

    # Locks

    @contextlib.contextmanager
    def lock(self, *choices: range, wait: bool = True) -> Iterator[range | None]:
        """Lock the first of some ranges of numbers that is free, and yield it, or else None."""
        with contextlib.ExitStack() as stack:
            held = None
            with self.pausing_on_error():
                descriptor = stack.enter_context(self.open("locks", os.O_RDWR | os.O_CREAT))
                # Closing is not enough, as a child that was forked meanwhile has the descriptor.
                stack.callback(_set_lock, descriptor, fcntl.F_UNLCK, range(0))
                held = self.acquire(descriptor, choices, wait)
            yield held

    def acquire(self, descriptor: int, choices: tuple[range, ...], wait: bool) -> range | None:
        region, start = choices[0].start >> 11, time.monotonic()
        while True:
            for choice in choices:
                if _set_lock(descriptor, fcntl.F_WRLCK, choice):
                    return choice
            if not wait or region in self.stalled:
                return None
            if (waited := time.monotonic() - start) > LOCK_SECONDS:
                self.stalled.add(region)
            time.sleep(min(0.001 + waited / 8, 0.05))

    # The limit

    @contextlib.contextmanager
    def writing(self, name: str, size: int) -> Iterator[int]:
        """Make room for `size` bytes, open an entry, and afterwards count what it has grown by."""
        self.make_room(size + _OVERHEAD_BYTES)
        with self.open(name, os.O_WRONLY | os.O_CREAT) as descriptor:
            before = os.fstat(descriptor).st_blocks
            try:
                yield descriptor
            finally:
                # Some file systems allocate late, and a new name takes room in the folder.
                grown = max(size, (os.fstat(descriptor).st_blocks - before) * 512)
                with self.open("usage", os.O_WRONLY | os.O_APPEND) as usage:
                    os.write(usage, bytes(_pages(grown) + (not before)))

    def make_room(self, size: int) -> None:
        fits = self.has_room(size)
        if fits and self.is_counted:
            return
        with self.lock(_EVICTION_LOCK, wait=not fits) as held:
            if held:
                self.stalled.discard(_EVICTION_LOCK.start)
            if self.has_room(size) and (self.is_counted or not held):
                return
            if not held:
                raise TimeoutError("it is full, and another process keeps it locked")
            self.evict(size, must_evict=self.is_counted)
            self.is_counted = True

    def has_room(self, size: int) -> bool:
        try:
            pages = os.stat(os.path.join(self.path, "usage")).st_size
        except FileNotFoundError:
            return False
        return pages > 0 and self.room(pages * (PAGE_BYTES + 1)) >= size

    def room(self, used: int) -> int:
        if self.limit is not None:
            return self.limit - used
        disk = os.statvfs(self.path)
        return (disk.f_bavail - disk.f_blocks // 10) * disk.f_frsize

    def evict(self, size: int, must_evict: bool) -> None:
        """Count the disk use, and delete the entries that were used longest ago if need be."""
        with self.open("usage", os.O_WRONLY | os.O_CREAT) as usage:
            counted, entries = os.fstat(usage).st_size, self.scan()
            used = sum(taken for _, taken, _ in entries) + os.stat(self.path).st_blocks * 512
            limit = used + self.room(used)
            limit -= limit // PAGE_BYTES + PAGE_BYTES  # For the count itself.
            # Making more room than is needed keeps scans rare.
            target = limit - size - min(limit // 10, _MOST_EVICTED_AHEAD)
            for _, taken, name in sorted(entries) if must_evict or used + size > limit else ():
                if used <= target:
                    break
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.path, name))
                used -= taken
            written_meanwhile = max(0, os.fstat(usage).st_size - counted)
            os.ftruncate(usage, _pages(used) + 1 + written_meanwhile)
        if used + size > limit and self.limit is None:
            raise OSError(errno.ENOSPC, "less than a tenth of the disk is free")

    def scan(self) -> list[tuple[int, int, str]]:
        """Return the time of last use, the bytes of disk and the name of each entry."""
        found = []
        for name in filter(_ENTRY_NAME.fullmatch, os.listdir(self.path)):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.lstat(os.path.join(self.path, name))).st_mode):
                    found.append((status.st_mtime_ns, status.st_blocks * 512, name))
        return found


def _pages(size: int) -> int:
    return -(-size // PAGE_BYTES)


def _set_lock(descriptor: int, kind: int, span: range) -> bool:
    """Lock or unlock without waiting, and say whether that worked. An empty span means all.

    Linux has locks that belong to an open file, and so keep threads apart too. Elsewhere, and on a
    file system without locks, some bytes are fetched twice.
    """
    try:
        if sys.platform == "linux":
            request = struct.pack("hhqqi4x", kind, os.SEEK_SET, span.start, len(span), 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        else:
            command = fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX | fcntl.LOCK_NB
            fcntl.lockf(descriptor, command, len(span), span.start)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
