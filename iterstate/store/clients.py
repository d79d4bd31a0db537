"""The clients through which readers list and read remote files, from many threads at once."""

import atexit
import contextlib
import copy
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import need
from . import remote

T = TypeVar("T")

POOL_SIZE = 128  # How many connections an S3 or HTTP client may have open.
STALL_SECONDS = 30.0  # An HTTP request fails after so long without a byte. s3fs has its own limit.

WHOLE_FILE_CACHES = {"simplecache", "filecache"}

_THREAD_SAFE = {"s3", "s3a", "http", "https", "gs", "gcs", "abfs", "abfss", "az", "hf", "file"}
_LOGINS = {"sftp", "ssh", "ftp", "hf"}  # These get a client that a saver does not use.

_locks: dict[str, Any] = {}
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

    waits_for_rate_limits = True

    def __init__(
        self, url: str, options: dict[str, Any] | None, abandoned: threading.Event | None = None
    ) -> None:
        *wrappers, scheme = self.schemes = schemes(url)
        self.lock: Any = None
        if scheme not in _THREAD_SAFE or "hf://buckets/" in url:
            self.lock = _lock_of(remote.store_of(url))
        elif WHOLE_FILE_CACHES.intersection(wrappers):  # One thread downloads the file.
            self.lock = _lock_of(url.rpartition("::")[2])
        elif wrappers:
            self.lock = threading.RLock()
        options = _with_cache_folder(url, self.schemes, options or {})
        super().__init__(url, _with_large_pool(self.schemes, options), abandoned)

    def attempt(self, action: Callable[[], T]) -> T:
        with self.lock or contextlib.nullcontext():
            return super().attempt(action)

    def connect(self) -> None:
        """Use one client for all threads, where fsspec may make one for each of them."""
        scheme, *others = self.schemes
        if others or scheme not in _THREAD_SAFE | _LOGINS:
            return super().connect()
        login = self.url.partition("://")[2].partition("/")[0]
        key = f"{scheme}://{login}", _token(self.options, need("fsspec.config", "s3").conf)
        with _lock_of(f"client of {key[0]}"):
            fs, is_own = _clients.get(key), scheme in _LOGINS
            # Clearing fsspec's instances is how a program makes it read new credentials.
            is_current = fs is not None and (is_own or fs._cache.get(fs._fs_token) is fs)
            if not is_current or remote.is_disconnected(fs):
                options = self.options | ({"skip_instance_cache": True} if is_own else {})
                fs = _clients[key] = self.url_to_fs(self.url, **options)[0]
        self.fs = fs
        self.path = self.fs._strip_protocol(self.url)


def _lock_of(name: str) -> Any:
    return _locks.setdefault(name, threading.RLock())


def _token(*values: Any) -> str:
    return str(need("fsspec.utils", "s3").tokenize(*values))


def _given(schemes: list[str], scheme: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of one link of a URL, from fsspec's configuration and from the user."""
    configured: dict[str, Any] = need("fsspec.config", "s3").conf.get(scheme, {})
    return configured | dict(options.get(scheme, {})) | (options if scheme == schemes[0] else {})


def _with_settings(
    schemes: list[str], scheme: str, options: dict[str, Any], added: dict[str, Any]
) -> dict[str, Any]:
    if scheme == schemes[0]:
        return options | added
    return options | {scheme: options.get(scheme, {}) | added}


def _with_large_pool(schemes: list[str], options: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {}
    if (scheme := schemes[-1]) in ("s3", "s3a"):
        given = _given(schemes, scheme, options)
        config = {"max_pool_connections": POOL_SIZE} | (given.get("config_kwargs") or {})
        added["config_kwargs"] = copy.deepcopy(config)  # botocore writes to its parts.
        if WHOLE_FILE_CACHES.intersection(schemes):
            # Before it downloads a large file in parts, s3fs asks for all of it.
            added["max_concurrency"] = given.get("max_concurrency", 1)
    elif scheme in ("http", "https"):
        added["get_client"] = _given(schemes, scheme, options).get("get_client", _http_client)
    return _with_settings(schemes, scheme, options, added) if added else options


def _with_cache_folder(url: str, schemes: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """Give a cache that has no folder the same one in all threads. fsspec gives each its own."""
    for scheme in WHOLE_FILE_CACHES.intersection(schemes):
        if _given(schemes, scheme, options).get("cache_storage", "TMP") == "TMP":
            with _lock_of("temporary folder"):
                parent = _temporary_folder(os.getpid())
            folder = os.path.join(parent, _token(url.rpartition("::")[2], options))
            options = _with_settings(schemes, scheme, options, {"cache_storage": folder})
    return options


@functools.cache
def _temporary_folder(process: int) -> str:
    folder = tempfile.mkdtemp(prefix="iterstate-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # A forked child inherits this hook.
            shutil.rmtree(folder, ignore_errors=True)

    return folder


async def _http_client(**options: Any) -> Any:
    aiohttp = need("aiohttp", "s3")
    # aiohttp's default limits the whole request: too long for a stall, too short for a large file.
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=POOL_SIZE)
    return aiohttp.ClientSession(**{"timeout": timeout} | options)
