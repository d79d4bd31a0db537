"""Where checkpoints and caches are kept: a folder or a bucket, with the same few operations."""

import contextlib
import errno
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from . import remote

T = TypeVar("T")

# The errors with which a file system reports an operation that it does not support.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL}


def common_prefix(texts: Collection[str]) -> str:
    """Return the longest start that all texts share. Python 3.15 deprecates its own function."""
    first, last = min(texts, default=""), max(texts, default="")
    return next((first[:i] for i, char in enumerate(first) if char != last[i]), first)


def local_path(path: str) -> str:
    return os.path.expanduser(path.removeprefix("file://"))


def retry_if_stale(action: Callable[[], T]) -> T:
    """NFS fails with ESTALE after another machine replaced a file. Opening it again cures that."""
    try:
        return action()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    return remote.with_retries(action)


class Folder:
    """A local folder. Methods take names relative to `root`, and writes are synced to the disk."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.requests: dict[int, tuple[float, int]] = {}  # The remote requests under way.

    def locate(self, name: str) -> str:
        """Return the full path or URL of a name."""
        return f"{self.root}/{name}"

    def names(self, folder: str = "") -> list[str]:
        """List a folder. The list is empty if the folder does not exist."""
        try:
            return retry_if_stale(lambda: os.listdir(self.locate(folder)))
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below `folder`, by its name relative to the root."""

        def walk() -> dict[str, int]:
            levels = os.walk(self.locate(folder), onerror=_raise_unless_missing)
            paths = [f"{top}/{file}" for top, _, files in levels for file in files]
            return {path[len(self.root) + 1 :]: os.path.getsize(path) for path in paths}

        return retry_if_stale(walk)

    def size(self, name: str) -> int:
        return retry_if_stale(lambda: os.path.getsize(self.locate(name)))

    def get(self, name: str, start: int = 0, size: int = -1) -> bytes:
        def read() -> bytes:
            with open(self.locate(name), "rb") as file:
                file.seek(start)
                return file.read(size)

        return retry_if_stale(read)

    def make(self, folder: str) -> None:
        _make_folders(os.path.abspath(self.locate(folder)))

    def put(self, name: str, pieces: Sequence[Any]) -> None:
        """Write a file under a name that nobody else uses. Call `sync` on its folder after."""
        with open(self.locate(name), "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())

    def sync(self, name: str) -> None:
        """Flush a file, or a folder's list of names, to the disk."""
        _sync(self.locate(name))

    def publish(self, name: str, data: bytes, *, via: str, replace: bool) -> None:
        """Write a file atomically, through a temporary file in the folder `via`.

        Unless `replace` is set, raise FileExistsError if the name is taken.
        """
        draft = f"{via}/{os.urandom(4).hex()}.draft"
        self.put(draft, [data])
        source, target = self.locate(draft), self.locate(name)
        if replace or not _link(source, target):
            _rename(source, target)
        else:
            os.unlink(source)
        _sync(self.root)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def remove_folder(self, name: str, last: str = "") -> None:
        """Remove a folder with all that is in it. Its file named `last` goes after the others."""
        # Ctrl-C can make shutil.rmtree close a descriptor twice, and raise EBADF in its place.
        with contextlib.suppress(FileNotFoundError):
            path = self.locate(name)
            if os.path.islink(path) or not os.path.isdir(path):
                os.unlink(path)
            else:
                for child in sorted(os.listdir(path), key=lambda child: child == last):
                    self.remove_folder(f"{name}/{child}")
                os.rmdir(path)


class Bucket(Folder):
    """A folder in any fsspec store."""

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        super().__init__(remote.printed(url))
        self.url, self.connection = url, remote.Connection(url, options)
        self.path, self.requests = self.connection.path, self.connection.requests
        self.can_create_atomically = True  # Until the store says that it cannot.

    @property
    def fs(self) -> Any:
        return self.connection.fs

    def locate(self, name: str) -> str:
        return f"{self.url}/{name}"

    def _run(self, operation: str, name: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        path = f"{self.path}/{name}".rstrip("/")
        return self._afresh(lambda: getattr(self.fs, operation)(path, *args, **kwargs), size)

    def _afresh(self, action: Callable[[], T], size: int = 0) -> T:
        """Run `action` without the listings that some stores keep even when told not to."""

        def run() -> T:
            if getattr(self.fs, "dircache", None):
                self.fs.dircache.clear()
            return action()

        return self.connection.run(run, size)

    def names(self, folder: str = "") -> list[str]:
        try:
            paths = self._run("ls", folder, detail=False)
        except FileNotFoundError as error:
            # A mistyped bucket must not look like a new run.
            if remote.s3_code(error) == "NoSuchBucket":
                raise
            self.connection.check_bucket()
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def sizes(self, folder: str) -> dict[str, int]:
        if remote.hides_listing_errors(self.fs):
            path = f"{self.path}/{folder}"
            found = self._afresh(lambda: remote.list_tree(self.fs, path)).items()
        else:
            found = self._run("find", folder, detail=True).items()
        return {p[len(self.path) + 1 :]: info["size"] for p, info in found if p[-1] != "/"}

    def size(self, name: str) -> int:
        return int(self._run("size", name))

    def get(self, name: str, start: int = 0, size: int = -1) -> bytes:
        span = {} if size < 0 else {"start": start, "end": start + size}
        return bytes(self._run("cat_file", name, size=max(size, 0), **span))

    def make(self, folder: str) -> None:
        if self.fs.async_impl:  # Object stores have no folders; s3fs would make the bucket.
            return
        # Ranks race to make the same folders, and over SFTP the loser gets an error. It can lose
        # once for each level of the path.
        for retries_left in range(f"{self.path}/{folder}".count("/"), -1, -1):
            try:
                self._run("makedirs", folder, exist_ok=True)
                return
            except OSError as error:
                if not retries_left or type(error) not in (OSError, FileExistsError):
                    raise

    def put(self, name: str, pieces: Sequence[Any]) -> None:
        self._run("pipe_file", name, b"".join(pieces), size=sum(map(len, pieces)))

    def sync(self, name: str) -> None:
        pass

    def publish(self, name: str, data: bytes, *, via: str, replace: bool) -> None:
        try:
            if "sftp" in remote.protocols(self.fs):
                self._publish_by_rename(name, data, via, replace)
            elif replace:  # An object appears only when its upload is complete.
                self._run("pipe_file", name, data, mode="overwrite")
            else:
                self._create(name, data)
        except OSError as error:
            exists = isinstance(error, FileExistsError)
            if not exists and remote.s3_code(error) != "PreconditionFailed":
                raise
            if self.get(name) != data:  # If equal, we wrote it and only the reply was lost.
                raise FileExistsError(errno.EEXIST, "it exists", f"{self.root}/{name}") from error

    def _create(self, name: str, data: bytes) -> None:
        """Write an object unless it exists. On a store with no conditional write, look first."""
        if self.can_create_atomically:
            try:
                self._run("pipe_file", name, data, mode="create")
                return
            except OSError as error:
                if not remote.is_not_implemented(error):
                    raise
            self.can_create_atomically = False
        try:
            self.size(name)
        except FileNotFoundError:
            self._run("pipe_file", name, data, mode="overwrite")
        else:
            raise FileExistsError(errno.EEXIST, "it exists")

    def _publish_by_rename(self, name: str, data: bytes, via: str, replace: bool) -> None:
        draft, target = f"{self.path}/{via}/{os.urandom(4).hex()}.draft", f"{self.path}/{name}"

        def upload_and_rename() -> None:
            self.fs.pipe_file(draft, data)
            try:  # SFTP's own rename never replaces a file.
                (self.fs.mv if replace else self.fs.ftp.rename)(draft, target)
            except OSError as error:
                if replace or not self.fs.exists(target):
                    raise
                raise FileExistsError(errno.EEXIST, "it exists") from error

        self.connection.run(upload_and_rename)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run("rm_file", name)

    def remove_folder(self, name: str, last: str = "") -> None:
        with contextlib.suppress(FileNotFoundError):
            for file in sorted(self.sizes(name), key=lambda file: file == f"{name}/{last}"):
                self.remove(file)
            if not self.fs.async_impl:  # An object store has no folders.
                self._run("rm", name, recursive=True)


def open_store(where: str | os.PathLike[str], options: dict[str, Any] | None = None) -> Folder:
    """Return a `Bucket` for a URL, and a `Folder` for a local path."""
    path = os.fspath(where)
    if not path:
        raise ValueError("the directory is an empty string")
    if remote.is_url(path):
        return Bucket(path.rstrip("/"), options)
    return Folder(os.path.abspath(local_path(path)))


def _raise_unless_missing(error: OSError) -> None:
    """Handle an error of `os.walk`, which by default skips a folder that it cannot list."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _link(source: str, target: str) -> bool:
    """Give a file a second name that must be free. Return False if the mount has no hard links."""
    try:
        os.link(source, target)
    except FileExistsError:
        if not os.path.samefile(source, target):  # NFS may repeat a request that had succeeded.
            raise
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EXDEV, errno.EMLINK, errno.EACCES):
            raise
        if os.path.exists(target):
            raise FileExistsError(errno.EEXIST, "it exists", target) from error
        return False
    return True


def _rename(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EXDEV):
            raise
        raise OSError(
            error.errno,
            f"this file system cannot rename a file ({error.strerror}), so a save cannot be "
            "committed. If it is a mounted bucket, give the bucket's URL, such as s3://bucket/run",
        ) from error


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED - {errno.EPERM}:  # Not all mounts can sync a folder.
            raise
    finally:
        os.close(descriptor)


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        try:
            os.mkdir(path)
        except FileExistsError:
            # Another rank has made it. NFS may not show it yet, so only a visible file is an error.
            if os.path.isfile(path):
                raise
        _sync(os.path.dirname(path))
