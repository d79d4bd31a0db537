"""Reading byte ranges of one file from each kind of store.

Each read also returns the file's stamp: its size and a value that changes with its content, such as
an ETag. The caller compares stamps, so that bytes of two versions of a file are never joined.

Many threads may call `read` and `stamp` at once, and `close` may come while they do.
"""

from typing import Any

from ....store import clients, remote
from ..hub import PinnedUrl
from .base import Local
from .general import CachedCopy, Remote
from .ranges import S3, Azure, Gcs, Http, Hub

_KINDS: dict[str, type[Remote]] = {
    **dict.fromkeys(["s3", "s3a"], S3),
    **dict.fromkeys(["http", "https"], Http),
    **dict.fromkeys(["gs", "gcs"], Gcs),
    **dict.fromkeys(["abfs", "abfss", "az"], Azure),
}


def open_access(location: str, options: dict[str, Any] | None) -> Local | Remote:
    """Return the way to read a file. This makes no request, and opens nothing."""
    if not remote.is_url(location):
        return Local(location)
    if isinstance(location, PinnedUrl):
        return Hub(location, options)
    first, *inner = clients.schemes(location)
    if inner:
        return (CachedCopy if first in clients.WHOLE_FILE_CACHES else Remote)(location, options)
    return _KINDS.get(first, Remote)(location, options)
