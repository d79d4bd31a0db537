"""Finding the indexes of files in `index_dir`, and building those that are missing or stale.

An index's header is an item of the catalog. Few entries are that item's blob, and many have a file
of their own.
"""

import contextlib
import errno
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from ...progress import progress_bar
from ..files.catalog import Inspection
from ..files.file_set import FileSet
from ..files.packs import Item, NewFile
from .index import ENTRY, Descriptor, Header, Index, build, signature_of
from .reader import Reader

_BLOB_BYTES = 256 << 10
# A batch ends at so many files or so much data. A kill loses the batch in hand.
_BATCH_FILES, _BATCH_BYTES = 256, 64 << 20
_MIN_REMOTE_BATCH = 4
_BUILDS_AT_ONCE = 16

# The open packs and index files of this process.
descriptors = weakref.WeakValueDictionary[Any, Descriptor]()
_decode = msgspec.msgpack.Decoder(tuple[str, Header]).decode


def open_index(folder: str, id_: int, item: Item) -> Index | None:
    """Open the index that an item of the catalog stands for, unless it is gone."""
    header = _decode(item.value)[1]
    try:
        if path := _own_file(folder, id_, header):
            file = Descriptor(path)  # It is not shared, as a damaged one is replaced by name.
            descriptors[id(file)] = file
            return Index(file, 0, header)
        if not (shared := descriptors.get(item.path)):
            shared = descriptors[item.path] = Descriptor(item.path)
        return Index(shared, item.offset, header)
    except (FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        if error.errno == errno.ESTALE:
            return None
        raise


def _own_file(folder: str, id_: int, header: Header) -> str | None:
    if header.records * ENTRY.size <= _BLOB_BYTES:
        return None
    return os.path.join(folder, "large", f"{id_:016x}-{header.digest:016x}.index")


class _Stopped(Exception):
    """Ends the work of a thread, after another has failed or Ctrl-C was pressed."""


class Indexing(Inspection[Header]):
    """Gets the headers of some files' indexes. The `damaged` index does not count."""

    patience = math.inf
    pins_local_files = False  # The records' hashes show an edit, and `touch` is then harmless.

    def __init__(
        self,
        files: FileSet,
        folder: str,
        places: Sequence[int],
        reader_at: Callable[[int], Reader],
        damaged: Index | None = None,
    ) -> None:
        super().__init__(files, folder, [(place,) for place in places])
        self.places, self.reader_at, self.damaged = places, reader_at, damaged
        self.sizes = [files.listing.sizes[place] for place in places]
        self.stale_files: dict[int, str | None] = {}
        self.bar: Any = None
        self.turns = threading.Semaphore(_BUILDS_AT_ONCE)

    def recall(self, number: int, item: Item) -> bool:
        tag, header = _decode(item.value)
        path = _own_file(self.folder, self.ids[number], header)
        is_as_it_was = bool(tag) and tag == self.tags[number] and not self.damaged
        if path and _size_of(path) != header.records * ENTRY.size:
            return False
        if not (is_as_it_was or self.holds(number, item)):
            self.stale_files[number] = path
            return False
        self.results[number] = header
        if self.bar is not None:
            self.bar.update(self.sizes[number])
        return True

    def holds(self, number: int, item: Item) -> bool:
        """Compare an index with its file's bytes. If it passes, keep it with the new tag."""
        index = open_index(self.folder, self.ids[number], item)
        if not index or (self.damaged and index.is_at(self.damaged)):
            return False
        with self.files.open(self.places[number]) as file:
            if not index.is_current(file, signature := signature_of(file)):
                return False
        now = self.tags[number], index.header._replace(signature=":".join(signature))
        if now != _decode(item.value):
            self.keep(number, now, index.entries(0, item.size // ENTRY.size))
        return True

    def batches(self) -> Iterator[range]:
        start, total, fewest = 0, 0, _MIN_REMOTE_BATCH if self.is_remote else 1
        for stop, size in enumerate(self.sizes, 1):
            total, count = total + size, stop - start
            is_large = total >= _BATCH_BYTES * fewest and count >= fewest
            if is_large or count == _BATCH_FILES or stop == len(self.sizes):
                yield range(start, stop)
                start, total = stop, 0

    def has_something_to_keep(self, numbers: list[int]) -> bool:
        return True

    def inspect_missing(self) -> None:
        total = sum(size for number, size in enumerate(self.sizes) if number not in self.results)
        with progress_bar("Indexing", total) as self.bar:
            super().inspect_missing()

    def inspect(self, number: int) -> None:
        place, entries, reached = self.places[number], bytearray(), 0
        out: NewFile | None = None

        def write(packed: bytes, offset: int) -> None:
            nonlocal out, reached
            if self.stopped.is_set():
                raise _Stopped
            entries.extend(packed)
            if out or len(entries) > _BLOB_BYTES:
                with self.writing():
                    out = out or stack.enter_context(NewFile(self.folder))
                    out.write(bytes(entries))
                entries.clear()
            self.bar.update(offset - reached)
            reached = offset

        with self.turns, contextlib.ExitStack() as stack:
            write(b"", 0)  # It ends a thread that was stopped while it waited.
            file = stack.enter_context(self.files.open(place))
            header = build(self.reader_at(place), file, write)
            path = _own_file(self.folder, self.ids[number], header)
            if out and path:
                # If the folder was deleted meanwhile, the first read builds the index again.
                with self.writing(), contextlib.suppress(FileNotFoundError):
                    out.publish(path)
        if (stale := self.stale_files.get(number)) and stale != path:
            with contextlib.suppress(OSError):
                os.unlink(stale)
        self.bar.update(self.sizes[number] - reached)
        self.results[number] = header
        self.keep(number, (self.tags[number], header), bytes(entries))


def _size_of(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:
        return None
