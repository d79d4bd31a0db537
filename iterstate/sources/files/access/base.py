"""Stamps, what every access has, and the access to a local file."""

import contextlib
import errno
import io
import os
from typing import Any, NamedTuple

from ....store import storage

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
    return normal_version(next(filter(None, map(info.get, _VERSION_KEYS)), None))


def normal_version(version: object) -> str | None:
    """Stores put an ETag in quotes in some replies, and not in others."""
    return str(version).replace('"', "") if version else None


class Access:
    file: Any = None
    stamps_reads = False  # Whether the reply to a read has the stamp, so that none is looked up.

    def close_file(self) -> None:
        if (file := vars(self).pop("file", None)) is not None:
            with contextlib.suppress(OSError, EOFError):  # The connection may be gone.
                file.close()

    def close(self) -> None:
        self.close_file()


class Local(Access):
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
            raise closed_error()
        return data, Stamp(status.st_size, status.st_mtime_ns)


def closed_error() -> OSError:
    return OSError(errno.EBADF, "the file was closed")
