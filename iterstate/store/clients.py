"""The clients through which readers list and read remote files, from many threads at once."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import need
from . import remote

T = TypeVar("T")

POOL_SIZE = 128  # How many connections an S3 or HTTP client may have open.
STALL_SECONDS = 30.0  # An HTTP request fails after so long without a byte. s3fs has its own limit.

_THREAD_SAFE = {"s3", "s3a", "http", "https", "gs", "gcs", "abfs", "abfss", "az", "hf", "file"}

_locks: dict[str, Any] = {}  # One for each store whose client is not thread-safe.
_clients: dict[tuple[str, str], Any] = {}
os.register_at_fork(after_in_child=_locks.clear)
os.register_at_fork(after_in_child=_clients.clear)


def schemes(url: str) -> list[str]:
    """Return the protocol of each link of a URL, such as ["zip", "s3"]."""
    *wrappers, last = url.split("::")
    inner = last.partition("://")[0] if "://" in last else "file"
    return [link.partition("://")[0] for link in wrappers] + [inner]


class SharedConnection(remote.Connection):
    """A connection that threads may share. They take turns if the client is not thread-safe."""

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        *wrappers, scheme = self.schemes = schemes(url)
        self.lock: Any = None
        if scheme not in _THREAD_SAFE:
            self.lock = _locks.setdefault(remote.store_of(url), threading.RLock())
        elif wrappers:
            self.lock = threading.RLock()
        super().__init__(url, _with_large_pool(self.schemes, options or {}))

    def attempt(self, action: Callable[[], T]) -> T:
        with self.lock or contextlib.nullcontext():
            return super().attempt(action)

    def connect(self) -> None:
        """Use one client for all threads, where fsspec would log in again for each of them."""
        if self.schemes not in (["sftp"], ["ssh"], ["ftp"], ["hf"]):
            return super().connect()
        login = self.url[: self.url.find("/", self.url.index("://") + 3)]
        key = login, need("fsspec.utils", "s3").tokenize(self.options)
        if (fs := _clients.get(key)) is None or remote.is_disconnected(fs):
            options = self.options | {"skip_instance_cache": True}
            fs = _clients[key] = self.url_to_fs(self.url, **options)[0]
        self.fs, self.path = fs, fs._strip_protocol(self.url)


def _with_large_pool(schemes: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """Add our settings for S3 and HTTP to those from the user and from fsspec's configuration."""
    if (scheme := schemes[-1]) not in ("s3", "s3a", "http", "https"):
        return options
    configured = need("fsspec.config", "s3").conf
    given = configured.get(scheme, {}) | options.get(scheme, {})
    given |= options if len(schemes) == 1 else {}
    if scheme.startswith("s3"):
        config = {"max_pool_connections": POOL_SIZE} | (given.get("config_kwargs") or {})
        added: dict[str, Any] = {"config_kwargs": config}
    else:
        added = {"get_client": given.get("get_client", _http_client)}
    if len(schemes) == 1:
        return options | added
    return options | {scheme: options.get(scheme, {}) | added}


async def _http_client(**options: Any) -> Any:
    aiohttp = need("aiohttp", "s3")
    # aiohttp's default limits the whole request: too long for a stall, too short for a large file.
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=POOL_SIZE)
    return aiohttp.ClientSession(**{"timeout": timeout} | options)
