"""Access to remote stores through fsspec: connecting, retrying, and hiding credentials."""

import contextvars
import errno
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..errors import need, printable, quoted
from . import rate_limits

T = TypeVar("T")
log = logging.getLogger("iterstate")

ATTEMPTS = 6
FIRST_PAUSE = 0.2  # In seconds. Each pause is twice as long as the one before.

# One call waits for a rate limit at most so many times, and so many seconds in all.
_MOST_HOLDS, _LONGEST_HOLD = 30, 3600
_PARALLEL_LOOKUPS = 64
_jitter = random.SystemRandom()  # The global generator is part of a run's state.
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ESTALE, 121}  # EREMOTEIO
# These classes are matched by name, because their libraries are optional.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError"),  # Python, requests and botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError"),  # botocore and Azure
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
    "TransportError",  # httpx
}
# The query parameters with which S3, GCS, CloudFront, Azure and others sign a URL.
_SIGNING_PARAMETER = re.compile(
    r"(x-(amz|goog|oss)-[\w-]+|[\w-]*(signature|token|secret|credential|hmac|api[_-]?key|jwt)"
    r"|sig|sign|auth|authorization|password|exp|expires|expiry|policy|key-pair-id|keyname"
    r"|(aws|oss)accesskeyid|googleaccessid|s[veprts]|s(pr|rt|ip|i|dd|es)|sk(oid|tid|[tesv]))=",
    re.IGNORECASE,
)
# In a thread of `look_up_each`: an event that is set once nobody waits for the result, and how
# many threads a nested call may start.
_lookup = contextvars.ContextVar[tuple[threading.Event | None, int]](
    "lookup", default=(None, _PARALLEL_LOOKUPS)
)


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def redact(text: str) -> str:
    """Remove the passwords and signatures from the URLs in a text."""

    def without_signature(query: re.Match[str]) -> str:
        kept = [part for part in query[1].split("&") if not _SIGNING_PARAMETER.match(part)]
        return "?" + "&".join(kept) if kept else ""

    text = re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1@", text)
    return re.sub(r"""\?([^\s'"]+)""", without_signature, text)


def printed(path: str) -> str:
    """Return a path or URL without credentials, so that it may be shown or stored."""
    return redact(path) if is_url(path) else path


def store_of(url: str) -> str:
    """Return the protocol and the host or bucket of a URL, or of the last link of a chain."""
    scheme, _, rest = url.rpartition("::")[2].partition("://")
    return printed(f"{scheme}://{rest.partition('/')[0].partition('?')[0]}")


def protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


class Connection:
    """The fsspec file system of a URL, and the path that the URL names in it."""

    # A saver does not wait out a rate limit: after a signal, it has only seconds to save.
    waits_for_rate_limits = False

    def __init__(
        self, url: str, options: dict[str, Any] | None, abandoned: threading.Event | None = None
    ) -> None:
        self.url_to_fs = need("fsspec", "s3").core.url_to_fs
        if url.startswith(("s3://", "s3a://")):
            need("s3fs", "s3")
        # A cached listing would hide what other processes write, and it never expires.
        # SFTP has no such cache, and refuses the option.
        uncached = {} if url.startswith(("sftp://", "ssh://")) else {"use_listings_cache": False}
        self.url, self.options = url, uncached | (options or {})
        self.store, self.abandoned = store_of(url), abandoned  # Setting it ends all retries.
        self.fs: Any = None
        self.path: str = ""
        self.requests: dict[int, tuple[float, int]] = {}  # Each thread's start time and size.
        self.run(lambda: None)

    def run(self, action: Callable[[], T], size: int = 0) -> T:
        """Call `action`, which uses `self.fs` and moves about `size` bytes, with retries."""
        self.requests[thread := threading.get_ident()] = time.monotonic(), size
        try:
            store = self.store if self.waits_for_rate_limits else ""
            return with_retries(lambda: self.attempt(action), self.abandoned, store)
        finally:
            self.requests.pop(thread, None)

    def attempt(self, action: Callable[[], T]) -> T:
        if self.fs is None or is_disconnected(self.fs):
            self.connect()
        try:
            return action()
        except Exception as error:
            # paramiko may raise this a moment before it marks its session as ended.
            is_ssh = type(error).__name__ == "SSHException"
            if is_disconnected(self.fs) or (is_ssh and "connection dropped" in str(error)):
                self.fs.client.close()
                raise ConnectionError(f"the SSH connection was lost ({error!r})") from error
            raise

    def connect(self) -> None:
        self.fs, self.path = self.url_to_fs(self.url, **self.options)
        if is_disconnected(self.fs):  # fsspec keeps an SFTP session for reuse after it has died.
            self.fs.clear_instance_cache()
            self.fs, self.path = self.url_to_fs(self.url, **self.options)

    def check_bucket(self) -> None:
        """Raise if the bucket is missing, which object stores report much like an empty folder."""
        if protocols(self.fs) & {"gs", "gcs", "abfs"}:
            bucket = self.path.partition("/")[0]
            try:
                self.run(lambda: self.fs.info(bucket))
            except FileNotFoundError:
                raise FileNotFoundError(f"the bucket {quoted(bucket)} does not exist") from None
            except OSError as error:
                # A role may be allowed to use a bucket, and not to look at its properties.
                if http_status(error) != 403 and "Forbidden" not in str(error):
                    raise


def allows_threads(urls: list[str]) -> bool:
    """Whether any of the files is remote, so that threads would save time."""
    return any(map(is_url, urls))


def look_up_each(
    function: Callable[[Any], T], items: Iterable[Any], on_threads: bool = True
) -> list[T]:
    """Call `function`, which makes requests, on each item, from many threads.

    That is safe on every store, as readers' connections take turns where they have to. The error
    of the first item that fails is raised, and the calls after it are abandoned.
    """
    items, (outer, most_threads) = list(items), _lookup.get()
    if not on_threads or (threads := min(len(items), most_threads)) < 2:
        return list(map(function, items))
    from concurrent.futures import Future

    ended, results = threading.Event(), [Future[T]() for _ in items]
    abandoned, waiting = outer or ended, zip(items, results, strict=True)

    def work() -> None:
        _lookup.set((abandoned, most_threads // threads))
        for item, result in waiting:
            try:
                if ended.is_set() or abandoned.is_set():
                    raise _abandoned_error()
                result.set_result(function(item))
            except BaseException as error:
                result.set_exception(error)

    try:
        # An executor's threads would hold up Ctrl-C, and the exit, until their requests end.
        for _ in range(threads):
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=[work], name="iterstate-lookup", daemon=True).start()
        return [result.result() for result in results]
    finally:
        ended.set()


def _abandoned_error() -> OSError:
    return OSError(errno.ECANCELED, "the request was abandoned")


def hides_listing_errors(fs: Any) -> bool:
    """Whether a store uses fsspec's general `find`, which drops the errors of subfolders."""
    find = getattr(type(fs), "_find", None) or type(fs).find
    return find.__module__ in ("fsspec.spec", "fsspec.asyn")


def list_tree(fs: Any, folder: str) -> dict[str, Any]:
    """The files below a folder, by name. A failed listing raises."""
    try:
        entries = fs.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {}
    for entry in entries:
        name = entry["name"]
        if entry["type"] != "directory":
            found[name] = entry
        elif name.rstrip("/") != folder.rstrip("/"):
            found |= list_tree(fs, name)
    return found


def with_retries(
    action: Callable[[], T], abandoned: threading.Event | None = None, store: str = ""
) -> T:
    """Call `action`, and again after a transient failure. A store's errors become OSErrors.

    Once `abandoned` is set, there is no further attempt. With a `store`, its rate limit is
    waited out.
    """
    try:
        return _retry(action, abandoned or _lookup.get()[0] or threading.Event(), store)
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        status = http_status(error)
        # Over HTTP, fsspec reports every failure of `info` as a missing file.
        other_fault = status not in (None, 404) or _is_transient(error)
        not_really_missing = isinstance(error, FileNotFoundError) and other_fault
        leaks_secret = any(redact(str(cause)) != str(cause) for cause in _causes(error))
        if isinstance(error, OSError) and not not_really_missing and not leaks_secret:
            raise
        missing = status == 404 or (isinstance(error, FileNotFoundError) and not not_really_missing)
        missing &= not any("SSL" in type(cause).__name__ for cause in _causes(error))
        kind = FileNotFoundError if missing else PermissionError if status == 403 else OSError
        failure = kind(_safe_message(error))
        failure.__cause__ = None if leaks_secret else error
    raise failure  # Raised outside `except`, so that no traceback shows the original's URL.


def _retry(action: Callable[[], T], abandoned: threading.Event, store: str) -> T:
    failures, holds = 0, list[float]()
    while rate_limits.wait(store, abandoned):
        try:
            return action()
        except Exception as error:
            if store and (asked := _requested_pause(error)):
                holds.append(asked)
                if len(holds) <= _MOST_HOLDS and sum(holds) <= _LONGEST_HOLD:
                    rate_limits.hold(store, asked)
                    continue
            failures += 1
            if failures == ATTEMPTS or abandoned.is_set() or not _is_transient(error):
                raise
            pause = FIRST_PAUSE * (2 ** (failures - 1) + _jitter.random())
            log.warning("storage fault, trying again in %.1f s: %s", pause, _safe_message(error))
            if abandoned.wait(pause):
                raise
    raise _abandoned_error()


def _requested_pause(error: BaseException) -> float:
    """How long the reply behind an error asks to wait, wherever the client keeps its headers."""
    for cause in _causes(error) if http_status(error) in (429, 503) else ():
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(response, "headers", None) or getattr(cause, "headers", None)
        if headers:
            return rate_limits.requested_pause(headers)
    return 0


def s3_code(error: BaseException) -> str:
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return str(response.get("Error", {}).get("Code", ""))
    return ""


def is_not_implemented(error: BaseException) -> bool:
    """Whether a store, or its client, has answered that it lacks a feature."""
    in_client = any(isinstance(cause, NotImplementedError) for cause in _causes(error))
    return in_client or http_status(error) == 501 or s3_code(error) == "NotImplemented"


def http_status(error: BaseException) -> int | None:
    """The status of the reply behind an error, wherever the store's client keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status := status or getattr(cause, "code", None), int):
            return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _safe_message(error: BaseException) -> str:
    """Describe an error without credentials or control characters."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    return printable(redact(f"{type(error).__name__}: {error}"))


def _is_transient(error: BaseException) -> bool:
    classes = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return isinstance(error, Exception) and (
        bool(classes & _NETWORK_ERRORS)
        or http_status(error) in _TRANSIENT_STATUSES
        or getattr(error, "errno", None) in _TRANSIENT_ERRNOS
        or s3_code(error) == "ConditionalRequestConflict"
    )


def is_disconnected(fs: Any) -> bool:
    if "sftp" not in protocols(fs):
        return False
    transport = fs.client.get_transport()
    return transport is None or not transport.is_active()
