"""Reading a remote file through fsspec's general interface."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ....store import clients
from .base import Access, Stamp, closed_error, version_in

T = TypeVar("T")


class Remote(Access):
    """A file in any fsspec store. Its stamp is looked up before the first read, and after each.

    It connects when it is first used. Once it is closed, it makes no more requests.
    """

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        self.url, self.options = url, options
        self.connection: Any = None
        self.connecting, self.closed = threading.Lock(), threading.Event()
        self.users = list[None]()  # One entry for each call that is under way.

    def run(self, action: Callable[[Any, str], T]) -> T:
        """Return `action(fs, path)`, with retries."""

        def attempt() -> T:
            if self.closed.is_set():
                raise closed_error()
            return action(self.connection.fs, self.connection.path)

        self.users.append(None)
        try:
            if self.connection is None:
                with self.connecting:
                    if self.closed.is_set():
                        raise closed_error()
                    if self.connection is None:
                        self.connection = clients.SharedConnection(
                            self.url, self.options, self.closed
                        )
            result: T = self.connection.run(attempt)
            return result
        finally:
            self.users.pop()
            if self.closed.is_set():
                self.close()

    def close(self) -> None:
        """Return at once. If calls are under way, the last of them closes the file."""
        self.closed.set()
        if self.users or self.file is None:
            return
        if (lock := self.connection.lock) is None:
            self.close_file()
        elif lock.acquire(blocking=False):
            try:
                self.close_file()
            finally:
                lock.release()
        else:  # The client is busy with another file.
            threading.Thread(target=self.close_in_turn, name="iterstate-close", daemon=True).start()

    def close_in_turn(self) -> None:
        with self.connection.lock:
            self.close_file()

    def stamp(self) -> Stamp:
        # Hugging Face gives a file's hash only when asked for details.
        details = {"refresh": True, "expand_info": True} if self.url.startswith("hf://") else {}
        info = self.run(lambda fs, path: fs.info(path, **details))
        return Stamp(info["size"], version_in(info))

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        return self.run(lambda fs, path: self.read_once(fs, path, offset, size)), self.stamp()

    def read_once(self, fs: Any, path: str, offset: int, size: int) -> bytes:
        if self.connection.lock is None:  # Threads may share the client, but not an open file.
            return bytes(fs.cat_file(path, start=offset, end=offset + size))
        try:
            if self.file is None:
                self.file = fs.open(path, cache_type="none")
            self.file.seek(offset)
            return bytes(self.file.read(size))
        except Exception:
            self.close_file()
            raise


class CachedCopy(Remote):
    """A file behind `simplecache::` or `filecache::`, which download all of it when it is opened.

    The copy does not change, so all reads have the stamp that the file had then.
    """

    stamps_reads = True
    stamp_of_copy: Stamp

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        def attempt(fs: Any, path: str) -> tuple[bytes, Stamp]:
            if self.file is None:
                with _download_lock(fs, path):
                    self.open_copy(fs, path)
            return os.pread(self.file.fileno(), size, offset), self.stamp_of_copy

        return self.run(attempt)

    def open_copy(self, fs: Any, path: str) -> None:
        def look_up() -> Stamp:
            info = fs.fs.info(path)
            return Stamp(info["size"], version_in(info))

        stamp, copy = look_up(), _copy_of(fs, path)
        if copy and os.path.getsize(copy) != stamp.size:  # It is old, or its download was cut off.
            os.remove(copy)
            copy = None
        try:
            # `open` would first ask whether the file exists, which over HTTP is a request for it.
            if not copy and (download := getattr(fs, "_get_cached_file_before_open", None)):
                download(path)
            self.file, self.stamp_of_copy = fs.open(path), stamp
            if not copy and look_up() != stamp:
                raise OSError("the file was replaced while it was downloaded")
            if not copy and (size := os.fstat(self.file.fileno()).st_size) != stamp.size:
                raise OSError(f"the cached copy has {size} bytes, and the file has {stamp.size}")
        except BaseException:
            self.close_file()
            if not copy and (partial := _copy_of(fs, path)):  # fsspec would take it for complete.
                os.remove(partial)
            raise


def _copy_of(fs: Any, path: str) -> str | None:
    found = fs._check_file(path)  # With `filecache`, the copy's details come before its path.
    return (found[1] if isinstance(found, tuple) else found) or None


@contextlib.contextmanager
def _download_lock(fs: Any, path: str) -> Iterator[None]:
    """Keep other processes from a copy until it is complete, as fsspec writes it in place."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The folder may be read-only, or have no locks.
            name = os.path.join(fs.storage[-1], f".{fs._mapper(path)}.lock")
            lock = stack.enter_context(open(name, "ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child shares the lock.
        yield
