"""A folder or bucket, as the few operations that behave alike on both."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .errors import need

T = TypeVar("T")
log = logging.getLogger("iterstate")

_PAUSES = (0.1, 0.4, 1.5, 4.0)
_PASSING = {errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ECONNRESET, 121}  # 121: EREMOTEIO


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def local_path(path: str) -> str:
    return os.path.expanduser(path.removeprefix("file://"))


def filesystem(url: str, options: dict[str, Any] | None) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    fsspec = need("fsspec", "s3")
    if url.startswith(("s3://", "s3a://")):
        need("s3fs", "s3")
    # A cached listing would hide what other processes write, and it never expires.
    fs, path = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
    return fs, path


def _s3_code(error: BaseException) -> str:
    response = getattr(error.__cause__ or error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""


def _is_passing(error: Exception) -> bool:
    families = {kind.__name__ for kind in type(error).__mro__}
    network = {"ConnectionError", "TimeoutError", "HTTPClientError", "ClientPayloadError"}
    return (
        bool(families & network)
        or getattr(error, "errno", None) in _PASSING
        or _s3_code(error) == "ConditionalRequestConflict"
    )


def patiently(action: Callable[[], T]) -> T:
    """Run a remote operation, again after a fault that may pass. All failures are OSErrors."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return action()
        except Exception as error:
            pause = next(pauses, None) if _is_passing(error) else None
            if pause is None:
                if isinstance(error, OSError):
                    raise
                raise OSError(f"{type(error).__name__}: {error}") from error
            log.warning("storage fault, trying again in %s s: %r", pause, error)
            time.sleep(pause)


class Folder:
    """A local folder. What is written is on the disk when the call returns."""

    def __init__(self, root: str) -> None:
        self.root = root

    def locate(self, name: str) -> str:
        return f"{self.root}/{name}"

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder, or nothing if it does not exist."""
        try:
            return os.listdir(self.locate(folder))
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below `folder`, by its name in the store."""
        paths = [f"{top}/{f}" for top, _, files in os.walk(self.locate(folder)) for f in files]
        return {path[len(self.root) + 1 :]: os.path.getsize(path) for path in paths}

    def get(self, name: str, start: int = 0, size: int = -1) -> bytes:
        with open(self.locate(name), "rb") as file:
            file.seek(start)
            return file.read(size)

    def make(self, folder: str) -> None:
        _make_folders(os.path.abspath(self.locate(folder)))

    def put(self, name: str, pieces: Sequence[Any]) -> None:
        """Write a file under a name that nobody else uses. Call `settle` on its folder after."""
        with open(self.locate(name), "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())

    def settle(self, name: str) -> None:
        """Make a file, or the names in a folder, durable."""
        _sync(self.locate(name))

    def publish(self, name: str, data: bytes, *, via: str, replace: bool) -> None:
        """Make a file appear whole or not at all. Unless `replace`, it must not exist yet."""
        draft = f"{via}/{os.urandom(4).hex()}.draft"
        self.put(draft, [data])
        source, target = self.locate(draft), self.locate(name)
        if not replace:
            try:
                os.link(source, target)
                os.unlink(source)
            except OSError as error:
                if os.path.exists(target) or error.errno == errno.ENOSPC:
                    raise
                replace = True  # Some file systems have no hard links.
        if replace:
            os.replace(source, target)
        _sync(self.root)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def remove_folder(self, name: str) -> None:
        import shutil

        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.locate(name))


class Bucket(Folder):
    """Any fsspec store. Each file is one request, so none is ever partial."""

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        super().__init__(url)
        self.fs, self.path = filesystem(url, options)

    def _run(self, operation: str, name: str, *args: Any, **kwargs: Any) -> Any:
        path = f"{self.path}/{name}".rstrip("/")
        return patiently(lambda: getattr(self.fs, operation)(path, *args, **kwargs))

    def names(self, folder: str = "") -> list[str]:
        try:
            paths = self._run("ls", folder, detail=False)
        except FileNotFoundError as error:
            if _s3_code(error) == "NoSuchBucket":  # A typing error must not look like a new run.
                raise
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def sizes(self, folder: str) -> dict[str, int]:
        found = self._run("find", folder, detail=True).items()
        return {p[len(self.path) + 1 :]: info["size"] for p, info in found if p[-1] != "/"}

    def get(self, name: str, start: int = 0, size: int = -1) -> bytes:
        span = {} if size < 0 else {"start": start, "end": start + size}
        return bytes(self._run("cat_file", name, **span))

    def make(self, folder: str) -> None:
        if not self.fs.async_impl:  # Object stores have no folders; s3fs would make the bucket.
            self._run("makedirs", folder, exist_ok=True)

    def put(self, name: str, pieces: Sequence[Any]) -> None:
        self._run("pipe_file", name, b"".join(pieces))

    def settle(self, name: str) -> None:
        pass

    def publish(self, name: str, data: bytes, *, via: str, replace: bool) -> None:
        try:
            self._run("pipe_file", name, data, mode="overwrite" if replace else "create")
        except OSError as error:
            if not isinstance(error, FileExistsError) and _s3_code(error) != "PreconditionFailed":
                raise
            if self.get(name) != data:  # Else it was our own request, whose reply got lost.
                raise FileExistsError(errno.EEXIST, "it exists", self.locate(name)) from error

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run("rm_file", name)

    def remove_folder(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.fs.async_impl:  # `rm` would read brackets in the path as a pattern.
                for file in self.sizes(name):
                    self.remove(file)
            else:
                self._run("rm", name, recursive=True)


def open_store(where: str | os.PathLike[str], options: dict[str, Any] | None = None) -> Folder:
    path = os.fspath(where)
    if not path:
        raise ValueError("the directory is an empty string")
    if is_url(path):
        return Bucket(path.rstrip("/"), options)
    return Folder(os.path.abspath(local_path(path)))


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not all mounts can sync a folder.
            raise
    finally:
        os.close(descriptor)


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        _sync(os.path.dirname(path))
