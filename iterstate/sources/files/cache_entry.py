"""The cached pages of one version of one remote file.

Each 8 MiB of the file is a sparse file in the cache, a segment, which is evicted as a whole. It has
the pages at their own offsets, and then a checksum for each. A page is there if its checksum is
right. As all writers of a page write the same bytes, neither reading nor writing needs a lock.
"""

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from .cache_folder import PAGE_BYTES, CacheFolder

SEGMENT_PAGES = 2048

Pages = dict[int, memoryview]


class CacheEntry:
    def __init__(self, folder: CacheFolder, identity: object, size: int) -> None:
        self.folder, self.size = folder, size
        self.key = hashlib.sha256(ascii([identity, size]).encode()).hexdigest()[:32]
        # A page's number plus this is its number among all files, for its lock and its checksum.
        self.base = (1 << 61) + int(self.key[:15], 16)

    def segments(self, pages: range) -> Iterator[tuple[str, range, int, int]]:
        """Yield each segment's name, its part of `pages`, and the offsets of data and checksums."""
        for number in range(pages.start // SEGMENT_PAGES, (pages.stop - 1) // SEGMENT_PAGES + 1):
            first = number * SEGMENT_PAGES
            part = range(max(pages.start, first), min(pages.stop, first + SEGMENT_PAGES))
            length = min(SEGMENT_PAGES * PAGE_BYTES, self.size - first * PAGE_BYTES)
            skipped = part.start - first
            yield f"{self.key}-{number}", part, skipped * PAGE_BYTES, length + 8 * skipped

    def bytes_in(self, pages: range) -> int:
        return min(pages.stop * PAGE_BYTES, self.size) - pages.start * PAGE_BYTES

    def load(self, pages: range) -> Pages:
        """Return those of the pages that are there and intact, and mark them as used."""
        found, base = Pages(), self.base
        for name, part, data_at, sums_at in self.segments(pages):
            with contextlib.suppress(OSError), self.folder.open(name, os.O_RDONLY) as descriptor:
                table = os.pread(descriptor, 8 * len(part), sums_at)
                if any(sums := struct.unpack_from(f"<{len(table) // 8}Q", table)):
                    data = os.pread(descriptor, self.bytes_in(part), data_at)
                    for (number, page), checksum in zip(split(part, data), sums, strict=False):
                        if checksum and checksum == xxh3_64_intdigest(page, base + number):
                            found[number] = page
                    os.utime(descriptor)
        return found

    def store(self, pages: range, data: bytes) -> None:
        """Keep the pages if that is possible."""
        rest, base = memoryview(data), self.base
        with self.folder.pausing_on_error():
            for name, part, data_at, sums_at in self.segments(pages):
                piece, rest = rest[: len(part) * PAGE_BYTES], rest[len(part) * PAGE_BYTES :]
                sums = [xxh3_64_intdigest(page, base + at) for at, page in split(part, piece)]
                with self.folder.writing(name, len(piece)) as descriptor:
                    _write(descriptor, piece, data_at)
                    _write(descriptor, memoryview(struct.pack(f"<{len(sums)}Q", *sums)), sums_at)

    @contextlib.contextmanager
    def claim(self, pages: range) -> Iterator[range]:
        """Wait until nobody else is fetching these pages, and yield those that are now ours.

        Neighbouring reads share the page at their edge. So that they run side by side, the first
        and the last page may be left out. If the wait runs out, all are ours without a lock.
        """
        locks = range(self.base + pages.start, self.base + pages.stop)
        choices = [locks, locks[1:], locks[:-1], locks[1:-1]] if len(pages) > 2 else [locks]
        with self.folder.lock(*choices) as held:
            yield range(held.start - self.base, held.stop - self.base) if held else pages


def split(pages: range, data: bytes | memoryview) -> Iterator[tuple[int, memoryview]]:
    view, starts = memoryview(data), range(0, len(data), PAGE_BYTES)
    return zip(pages, [view[start : start + PAGE_BYTES] for start in starts], strict=False)


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
