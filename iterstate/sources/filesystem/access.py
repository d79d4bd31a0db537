"""Reading byte ranges of one file from each kind of store.

Each read also returns the file's stamp, so that bytes of two versions are never joined.
"""

import contextlib
import errno
import io
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ...errors import need
from ...store import remote, storage

# Where stores keep what changes with a file's content, the most exact first. GCS moves its ETag
# and its time when only the metadata changes, so its generation comes before them.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash", "CRC"),
    *("mtime", "modify", "Last-Modified", "created"),
)


class Stamp(NamedTuple):
    size: int
    version: Any


class Access:
    def stamp(self) -> Stamp | None:
        """The stamp before any read, or None if the reply to each read carries it."""
        return None

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        raise NotImplementedError

    def close(self) -> None:
        pass


def open_access(location: str, options: dict[str, Any] | None) -> Access:
    if not remote.is_url(location):
        return _Local(location)
    connection = remote.Connection(location, options)
    protocols = remote.protocols(connection.fs)
    return (_S3 if "s3" in protocols else _Http if "http" in protocols else _Fsspec)(connection)


class _Local(Access):
    def __init__(self, path: str) -> None:
        self.path, self.file = path, storage.retry_if_stale(lambda: io.FileIO(path))

    def stamp(self) -> Stamp:
        status = os.fstat(self.file.fileno())
        return Stamp(status.st_size, status.st_mtime_ns)

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        try:
            return self.read_once(offset, size)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise

        def reopen_and_read() -> tuple[bytes, Stamp]:
            stale, self.file = self.file, io.FileIO(self.path)
            with contextlib.suppress(OSError):
                stale.close()
            return self.read_once(offset, size)

        return storage.retry_if_stale(reopen_and_read)

    def read_once(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        descriptor = self.file.fileno()
        data = os.pread(descriptor, size, offset)
        while len(data) < size and (
            more := os.pread(descriptor, size - len(data), offset + len(data))
        ):
            data += more
        return data, self.stamp()

    def close(self) -> None:
        self.file.close()


class _Fsspec(Access):
    """Any store. Its stamp is looked up before the first read, and after each."""

    def __init__(self, connection: remote.Connection) -> None:
        self.connection = connection
        self.file: Any = None

    def stamp(self) -> Stamp:
        connection = self.connection
        # Hugging Face gives a file's hash only when asked for details.
        hub = "hf" in remote.protocols(connection.fs)
        details = {"refresh": True, "expand_info": True} if hub else {}
        info = connection.run(lambda: connection.fs.info(connection.path, **details))
        versions = map(info.get, _VERSION_KEYS)
        return Stamp(info["size"], next(filter(None, versions), None))

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        def attempt() -> bytes:
            try:
                if self.file is None:
                    fs, path = self.connection.fs, self.connection.path
                    self.file = fs.open(path, "rb", cache_type="none")
                self.file.seek(offset)
                return bytes(self.file.read(size))
            except Exception:
                self.close()
                raise

        return self.connection.run(attempt), self.stamp()

    def close(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            with contextlib.suppress(OSError, EOFError):  # The connection may be gone.
                file.close()


class _Ranged(Access):
    """A store whose replies carry the stamp. fsspec drops their headers, so its client is used."""

    def __init__(self, connection: remote.Connection) -> None:
        self.connection = connection

    async def get(self, fs: Any, offset: int, size: int) -> tuple[bytes, Stamp]:
        raise NotImplementedError

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        sync: Callable[..., tuple[bytes, Stamp]] = need("fsspec.asyn", "s3").sync
        fs = self.connection.fs
        return self.connection.run(lambda: sync(fs.loop, self.get, fs, offset, size))


class _S3(_Ranged):
    async def get(self, fs: Any, offset: int, size: int) -> tuple[bytes, Stamp]:
        bucket, key, version = fs.split_path(self.connection.path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + size - 1}"}
        request |= fs.req_kw | ({"VersionId": version} if version else {})
        reply = await fs._call_s3("get_object", **request)
        with contextlib.closing(reply["Body"]) as body:
            total = _total(reply.get("ContentRange") or reply["ContentLength"])
            return await body.read(), Stamp(total, reply.get("ETag"))


class _Http(_Ranged):
    download: tuple[IO[bytes], Stamp] | None = None  # The whole file, if the server has no ranges.

    def read(self, offset: int, size: int) -> tuple[bytes, Stamp]:
        if self.download is None:
            return super().read(offset, size)
        copy, stamp = self.download
        return os.pread(copy.fileno(), size, offset), stamp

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
                return await reply.read(), Stamp(_total(span), version)
            with contextlib.ExitStack() as on_failure:
                copy = on_failure.enter_context(tempfile.TemporaryFile())
                async for chunk in reply.content.iter_any():
                    copy.write(chunk)
                copy.flush()
                on_failure.pop_all()
            self.download = copy, Stamp(copy.tell(), version)
            return self.read(offset, size)

    def close(self) -> None:
        if self.download:
            self.download[0].close()


def _total(content_range: object) -> int:
    """The size of the whole file, from a header such as "bytes 0-9/500"."""
    return int(str(content_range).rpartition("/")[2])
