"""Reading byte ranges of one file from each kind of store.

Each read also returns the file's stamp: its size and a value that changes with its content, such as
an ETag. The caller compares stamps, so that bytes of two versions of a file are never joined.

Many threads may call `read` and `stamp` at once, and `close` may come while they do.
"""

import asyncio
import contextlib
import errno
import io
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...errors import need
from ...store import clients, remote, storage

T = TypeVar("T")

# The keys of fsspec's `info` that change with a file's content, the most exact first. GCS changes
# its ETag and its time when only the metadata changes, so its generation comes before them.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash", "CRC"),
    *("mtime", "modify", "Last-Modified", "created"),
)


class Stamp(NamedTuple):
    size: int
    version: Any


def version_in(info: dict[str, Any]) -> str | None:
    """Return a remote file's version from fsspec's `info`, in the form that stamps have."""
    return _normal(next(filter(None, map(info.get, _VERSION_KEYS)), None))


def _normal(version: object) -> str | None:
    """Stores put an ETag in quotes in some replies, and not in others."""
    return str(version).replace('"', "") if version else None


class _Access:
    file: Any = None
    stamps_reads = False  # Whether the reply to a read has the stamp, so that none is looked up.

    def close_file(self) -> None:
        if (file := vars(self).pop("file", None)) is not None:
            with contextlib.suppress(OSError, EOFError):  # The connection may be gone.
                file.close()

    def close(self) -> None:
        self.close_file()


class _Local(_Access):
    """A file on a local or network disk. It is opened when it is first needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    def stamp(self) -> Stamp:
        return self.read(0, 0)[1]

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        return storage.retry_if_stale(lambda: self.read_once(offset, size))

    def read_once(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        """Read a range. A stale NFS handle is closed, so that the next attempt opens a new one."""
        if (file := self.file) is None:
            opened = io.FileIO(self.path)
            if (file := vars(self).setdefault("file", opened)) is not opened:
                opened.close()
        try:
            data, descriptor = b"", file.fileno()
            while (left := size - len(data)) and (more := os.pread(descriptor, left, offset)):
                data, offset = data + more, offset + len(more)
            status = os.fstat(descriptor)
        except OSError as error:
            if error.errno == errno.ESTALE:
                self.close()
            raise
        if file.closed:  # Its descriptor may have gone to another file.
            raise _closed_error()
        return data, Stamp(status.st_size, status.st_mtime_ns)


class _Remote(_Access):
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
                raise _closed_error()
            return action(self.connection.fs, self.connection.path)

        self.users.append(None)
        try:
            if self.connection is None:
                with self.connecting:
                    if self.closed.is_set():
                        raise _closed_error()
                    if self.connection is None:
                        self.connection = clients.SharedConnection(self.url, self.options)
            result: T = self.connection.run(attempt, abandoned=self.closed)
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


class _RangeRequests(_Remote):
    """A store whose replies carry the stamp in their headers, which saves a request for each read.

    fsspec drops those headers, so `get` uses the store's own client.
    """

    stamps_reads = True

    async def get(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        raise NotImplementedError

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        sync = need("fsspec.asyn", "s3").sync
        data, stamp = self.run(lambda fs, path: sync(fs.loop, self.get, fs, path, offset, size))
        return data, stamp


class _S3(_RangeRequests):
    async def get(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        bucket, key, version = fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": _span(offset, size)}
        request |= fs.req_kw | ({"VersionId": version} if version else {})
        reply = await fs._call_s3("get_object", **request)
        with contextlib.closing(reply["Body"]) as body:
            total = _file_size(reply.get("ContentRange") or reply["ContentLength"])
            return await body.read(), Stamp(total, _normal(reply.get("ETag")))


class _Http(_RangeRequests):
    """If the server ignores ranges, `file` is a temporary copy of the whole file.

    Until a server has answered with a range, a file's reads take turns, so that one downloads it.
    """

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        super().__init__(url, options)
        self.stamp_of_copy: Stamp | None = None  # It is set once the copy is complete.
        self.probing, self.copying = asyncio.Lock(), asyncio.Lock()

    async def get(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        if self.connection.store not in _servers_with_ranges:
            async with self.probing:
                if self.connection.store not in _servers_with_ranges:
                    return await self.request(fs, path, offset, size)
        return await self.request(fs, path, offset, size)

    async def request(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        if self.stamp_of_copy is None:
            headers = {"Range": _span(offset, size), "Accept-Encoding": "identity"}
            options = fs.kwargs | {"headers": fs.kwargs.get("headers", {}) | headers}
            session = await fs.set_session()
            async with session.get(fs.encode_url(path), **options) as reply:
                reply.raise_for_status()
                version = _normal(reply.headers.get("ETag") or reply.headers.get("Last-Modified"))
                if reply.status == 206:
                    _servers_with_ranges.add(self.connection.store)
                    total = _checked_size(reply.headers, offset)
                    return await reply.read(), Stamp(total, version)
                async with self.copying:
                    self.stamp_of_copy = self.stamp_of_copy or await self.copy(reply, version)
        return os.pread(self.file.fileno(), size, offset), self.stamp_of_copy

    async def copy(self, reply: Any, version: str | None) -> Stamp:
        self.close_file()  # An attempt that failed may have left part of a copy.
        self.file = copy = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        async for chunk in reply.content.iter_any():
            if self.closed.is_set():
                raise _closed_error()
            copy.write(chunk)
        copy.flush()
        return Stamp(copy.tell(), version)


_servers_with_ranges = set[str]()
_KINDS: dict[str, type[_Remote]] = {"s3": _S3, "s3a": _S3, "http": _Http, "https": _Http}


def open_access(location: str, options: dict[str, Any] | None) -> _Local | _Remote:
    """Return the way to read a file. This makes no request, and opens nothing."""
    if not remote.is_url(location):
        return _Local(location)
    return _KINDS.get("::".join(clients.schemes(location)), _Remote)(location, options)


def _closed_error() -> OSError:
    return OSError(errno.EBADF, "the file was closed")


def _span(offset: int, size: int) -> str:
    return f"bytes={offset}-{offset + size - 1}"


def _checked_size(headers: Any, offset: int) -> int:
    """Return the size of the whole file from a reply whose range has to be the right one."""
    if not (span := headers["Content-Range"]).startswith(f"bytes {offset}-"):
        raise OSError(f"the server sent {span!r} when asked for the bytes from {offset}")
    return _file_size(span)


def _file_size(content_range: object) -> int:
    """Return the size of the whole file, from a header such as "bytes 0-9/500"."""
    return int(str(content_range).rpartition("/")[2])
