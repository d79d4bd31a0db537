"""Reading from the stores that need only one request for a range and its stamp."""

import asyncio
import contextlib
import os
import tempfile
from typing import Any

from ....errors import need
from ..hub import PinnedUrl
from .base import Stamp, closed_error, normal_version, version_in
from .general import Remote

_servers_with_ranges = set[str]()


class _RangeRequests(Remote):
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


class S3(_RangeRequests):
    async def get(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        bucket, key, version = fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": _span(offset, size)}
        request |= fs.req_kw | ({"VersionId": version} if version else {})
        reply = await fs._call_s3("get_object", **request)
        with contextlib.closing(reply["Body"]) as body:
            total = _file_size(reply.get("ContentRange") or reply["ContentLength"])
            return await body.read(), Stamp(total, normal_version(reply.get("ETag")))


class Http(_RangeRequests):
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
                version = normal_version(
                    reply.headers.get("ETag") or reply.headers.get("Last-Modified")
                )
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
                raise closed_error()
            copy.write(chunk)
        copy.flush()
        return Stamp(copy.tell(), version)


class Gcs(_RangeRequests):
    async def get(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        is_zonal = getattr(fs, "_is_zonal_bucket", None)
        if is_zonal and await is_zonal(fs.split_path(path)[0]):  # It is read only through gRPC.
            headers, data = {}, await fs._cat_file(path, start=offset, end=offset + size)
        else:
            asked = {"Range": _span(offset, size)}
            headers, data = await fs._call("GET", fs.url(path), headers=asked)
        if "Content-Range" in headers and (generation := headers.get("x-goog-generation")):
            return data, Stamp(_checked_size(headers, offset), generation)
        info = await fs._info(path)
        return data, Stamp(info["size"], version_in(info))


class Azure(_RangeRequests):
    async def get(self, fs: Any, path: str, offset: int, size: int) -> tuple[bytes, Stamp]:
        container, name, version = fs.split_path(path)
        options = {"version_id": version} | getattr(fs, "_timeout_kwargs", {})
        async with fs.service_client.get_blob_client(container, name) as blob:
            reply = await blob.download_blob(offset, size, **options)
            total, etag = _file_size(reply.properties.content_range), reply.properties.etag
            return await reply.readall(), Stamp(total, normal_version(etag))


class Hub(Remote):
    """A file in one commit on the Hugging Face Hub, which cannot change."""

    stamps_reads = True

    def __init__(self, url: PinnedUrl, options: dict[str, Any] | None) -> None:
        super().__init__(str(url), options)
        self.pin = url.pin

    def stamp(self) -> Stamp:
        return Stamp(self.pin.size, self.pin.blob_id)

    def read_once(self, fs: Any, path: str, offset: int, size: int) -> bytes:
        reply = self.pin.download(fs, {"Range": _span(offset, size), "Accept-Encoding": "identity"})
        data: bytes = reply.content
        if reply.status_code != 206:
            return data[offset : offset + size]
        _checked_size(reply.headers, offset)
        return data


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
