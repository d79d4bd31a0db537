"""Reading byte ranges of one file from each kind of store.

Each read also returns the file's stamp: its size and a value that changes with its content, such as
an ETag. The caller compares stamps, so that bytes of two versions of a file are never joined.
"""

import contextlib
import errno
import io
import os
import tempfile
from typing import Any, NamedTuple

from ...errors import need
from ...store import remote, storage

# The keys of fsspec's `info` that change with a file's content, the most exact first. GCS changes
# its ETag and its time when only the metadata changes, so its generation comes before them.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash", "CRC"),
    *("mtime", "modify", "Last-Modified", "created"),
)


class Stamp(NamedTuple):
    size: int
    version: Any


class _Access:
    file: Any = None

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            with contextlib.suppress(OSError, EOFError):  # The connection may be gone.
                file.close()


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
        self.file = self.file or io.FileIO(self.path)
        try:
            data, descriptor = b"", self.file.fileno()
            while (left := size - len(data)) and (more := os.pread(descriptor, left, offset)):
                data, offset = data + more, offset + len(more)
            status = os.fstat(descriptor)
            return data, Stamp(status.st_size, status.st_mtime_ns)
        except OSError as error:
            if error.errno == errno.ESTALE:
                self.close()
            raise


class _Fsspec(_Access):
    """A file in any fsspec store. Its stamp is looked up before the first read, and after each."""

    def __init__(self, connection: remote.Connection) -> None:
        self.connection = connection

    def stamp(self) -> Stamp:
        connection = self.connection
        # Hugging Face gives a file's hash only when asked for details.
        is_hugging_face = "hf" in remote.protocols(connection.fs)
        details = {"refresh": True, "expand_info": True} if is_hugging_face else {}
        info = connection.run(lambda: connection.fs.info(connection.path, **details))
        return Stamp(info["size"], next(filter(None, map(info.get, _VERSION_KEYS)), None))

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        def attempt() -> bytes:
            try:
                if self.file is None:
                    self.file = self.connection.fs.open(self.connection.path, cache_type="none")
                self.file.seek(offset)
                return bytes(self.file.read(size))
            except Exception:
                self.close()
                raise

        return self.connection.run(attempt), self.stamp()


class RangeRequests(_Fsspec):
    """A store whose replies carry the stamp in their headers, which saves a request for each read.

    fsspec drops those headers, so `get` uses the store's own client.
    """

    async def get(self, fs: Any, offset: int, size: int) -> tuple[bytes, Stamp]:
        raise NotImplementedError

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        sync, fs = need("fsspec.asyn", "s3").sync, self.connection.fs
        data, stamp = self.connection.run(lambda: sync(fs.loop, self.get, fs, offset, size))
        return data, stamp


class _S3(RangeRequests):
    async def get(self, fs: Any, offset: int, size: int) -> tuple[bytes, Stamp]:
        bucket, key, version = fs.split_path(self.connection.path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + size - 1}"}
        request |= fs.req_kw | ({"VersionId": version} if version else {})
        reply = await fs._call_s3("get_object", **request)
        with contextlib.closing(reply["Body"]) as body:
            total = _file_size(reply.get("ContentRange") or reply["ContentLength"])
            return await body.read(), Stamp(total, reply.get("ETag"))


class _Http(RangeRequests):
    """If the server ignores ranges, `file` is a temporary copy of the whole file."""

    stamp_of_copy: Stamp | None = None  # It is set once the copy is complete.

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        if self.stamp_of_copy is None:
            return super().read(offset, size)
        return os.pread(self.file.fileno(), size, offset), self.stamp_of_copy

    async def get(self, fs: Any, offset: int, size: int) -> tuple[bytes, Stamp]:
        headers = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        options = fs.kwargs | {"headers": fs.kwargs.get("headers", {}) | headers}
        session = await fs.set_session()
        async with session.get(fs.encode_url(self.connection.path), **options) as reply:
            reply.raise_for_status()
            version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
            if reply.status == 206:
                span = reply.headers["Content-Range"]
                if not span.startswith(f"bytes {offset}-"):
                    raise OSError(f"the server sent {span!r} when asked for {headers['Range']!r}")
                return await reply.read(), Stamp(_file_size(span), version)
            self.close()  # An attempt that failed may have left part of a copy.
            self.file = copy = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
            async for chunk in reply.content.iter_any():
                copy.write(chunk)
            copy.flush()
            self.stamp_of_copy = Stamp(copy.tell(), version)
            return self.read(offset, size)


def open_access(location: str, options: dict[str, Any] | None) -> _Local | _Fsspec:
    if not remote.is_url(location):
        return _Local(location)
    connection = remote.Connection(location, options)
    protocols = remote.protocols(connection.fs)
    kind = _S3 if "s3" in protocols else _Http if "http" in protocols else _Fsspec
    return kind(connection)


def _file_size(content_range: object) -> int:
    """Return the size of the whole file, from a header such as "bytes 0-9/500"."""
    return int(str(content_range).rpartition("/")[2])
