"""A local copy of the remote index of a token file.

Each page is followed by a hash that is seeded with its number and with the original's version. So
a copy that is damaged, or is of another version, is noticed at the page that is read.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import xxhash

from ..files.catalog import folder_for, ids_of, is_settled, writing
from ..files.file import File, RawStream
from ..files.file_set import FileSet
from ..files.packs import NewFile, locked
from .spans import PAGE_BYTES, ReadPages

T = TypeVar("T")

_STORED_BYTES = PAGE_BYTES + 8
_COPIED_BYTES = 256 * PAGE_BYTES
_PATIENCE = 600  # How many seconds to wait for a copy that another process is making.


class _BadPage(Exception):
    """The copy has to be made again."""


class _NotWritten(Exception):
    """The default folder cannot take a copy."""


class IndexCopy:
    """The index at one place of a listing. Any thread may use it, and it holds nothing open."""

    def __init__(self, files: FileSet, place: int, index_dir: str | None) -> None:
        self.files, self.place, self.index_dir = files, place, index_dir
        self.folder = folder_for(index_dir, ("copies of token indexes",))
        (id_,), self.stamp = ids_of(files.listing, [[place]]), files.inspected[place]
        self.path = os.path.join(self.folder, f"{id_:016x}.copy")
        self.seed = xxhash.xxh3_64_intdigest(ascii((id_, *map(str, self.stamp))).encode()) >> 1
        self.can_copy = True

    def use(self, function: Callable[[ReadPages], T]) -> T:
        """Call `function` with the pages of the copy, or of the original if there can be none."""
        if self.can_copy and is_settled(self.stamp.version):
            with contextlib.suppress(_BadPage):
                return self.use_copy(function)
            try:
                with contextlib.ExitStack() as stack:
                    with self.writing():
                        stack.enter_context(locked(f"{self.path}.lock", _PATIENCE))
                    with contextlib.suppress(_BadPage):  # Another thread or rank may have made it.
                        return self.use_copy(function)
                    self.make()
                    return self.use_copy(function)
            except (_BadPage, _NotWritten):
                self.can_copy = False
        with self.files.open(self.place) as file:
            return function(lambda pages: pages_of(file, pages))

    def use_copy(self, function: Callable[[ReadPages], T]) -> T:
        def read_page(number: int) -> bytes:
            stored = os.pread(file.fileno(), _STORED_BYTES, number * _STORED_BYTES)
            if self.with_hash(page := stored[:PAGE_BYTES], number) != stored:
                raise _BadPage
            return page

        try:
            with io.FileIO(self.path) as file:
                return function(lambda pages: b"".join(map(read_page, pages)))
        except OSError:
            raise _BadPage from None

    def with_hash(self, page: bytes, number: int) -> bytes:
        return page + xxhash.xxh3_64_digest(page, self.seed + number)

    def make(self) -> None:
        with self.files.open(self.place) as file, contextlib.ExitStack() as stack:
            with self.writing():
                out = stack.enter_context(NewFile(self.folder))
            stream = io.BufferedReader(RawStream(file, unpack=False))
            for start in range(0, file.size, _COPIED_BYTES):
                data = stream.read(_COPIED_BYTES)
                with self.writing():
                    for at in range(0, len(data), PAGE_BYTES):
                        page = data[at : at + PAGE_BYTES].ljust(PAGE_BYTES, b"\0")
                        out.write(self.with_hash(page, (start + at) // PAGE_BYTES))
            with self.writing():
                out.publish(self.path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with writing(self.folder):
                yield
        except OSError:
            if self.index_dir is None:
                raise _NotWritten from None
            raise


def pages_of(file: File, pages: list[int]) -> bytes:
    """Read pages from an index itself."""
    offsets = [page * PAGE_BYTES for page in pages]
    found = file.read_ranges(offsets, [min(PAGE_BYTES, file.size - at) for at in offsets])
    return b"".join(page.ljust(PAGE_BYTES, b"\0") for page in found)
