"""The token files of a source: their layouts and digests, and where their elements lie."""

import contextlib
import operator
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import xxhash

from ...errors import DataError, quoted
from ...store import remote
from ..files.file import File
from ..files.file_set import FileSet
from ..files.listing import Listing, cache_of, listed_among
from ..files.patterns import Options
from .elements import DatatroveDocuments, Elements, MegatronDocuments, View, Windows
from .layouts import Column, Layout, find_token_files, layout_of

_SAMPLE_BYTES = 2048  # The first sample then lies in the bytes that were fetched for the header.
_PRIME = 2**61 - 1


class TokenFiles(FileSet):
    """Token files as they were when the pipeline was built. Making one reads their headers.

    In the listing, each token file is followed by its companions, the index first.
    """

    starts: list[int]
    digests: list[int]  # Of a small sample of each token file.

    def __init__(
        self, patterns: list[str], options: Options, length: int | None, stride: int, dtype: Any
    ) -> None:
        groups = find_token_files(patterns, options)
        super().__init__(
            Listing(
                [path for group in groups for path in group.values()], options, cache_of(patterns)
            )
        )
        self.places = [0, *accumulate(map(len, groups))][:-1]
        self.length, self.stride, self.has_windows = length, stride, length is not None

        def describe(index: int) -> tuple[Layout, int]:
            with self.opened(index, len(groups[index])) as files:
                by_suffix = dict(zip(groups[index], files, strict=True))
                layout = layout_of(by_suffix, dtype, self.has_windows)
                return layout, digest_of(files, layout, lengths_of(layout, self.has_windows))

        on_threads = remote.allows_threads(self.listing.locations)
        described = remote.look_up_each(describe, range(len(groups)), on_threads)
        self.layouts, self.digests = map(list[Any], zip(*described, strict=True))
        counts = [
            max(0, (layout.tokens - length) // stride + 1) if length else layout.documents or 0
            for layout in self.layouts
        ]
        self.starts = [0, *accumulate(counts)]
        if length and not self.starts[-1]:
            self.refuse_short_files(length)

    def refuse_short_files(self, length: int) -> None:
        """Raise, unless a stage opened these files and may have longer ones to open."""
        pairs = zip(self.places, self.layouts, strict=True)
        listing, (place, layout) = self.listing, max(pairs, key=lambda pair: pair[1].tokens)
        if listing.is_nested:
            size = layout.header_bytes + length * layout.dtype.itemsize
            listed = listed_among(listing.paths[:1])
            if not listed or max(listed[0][1].sizes) >= size:
                return
        raise DataError(
            f"length={length} is more than any file has: {quoted(listing.public_paths[place])} has "
            f"{layout.tokens} tokens, and a window never spans files. Lower length, or use pack"
        )

    @contextlib.contextmanager
    def opened(self, index: int, count: int) -> Iterator[list[File]]:
        """Open a token file and its first companions, `count` files in all."""
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.open(self.places[index] + n)) for n in range(count)]

    def open_elements(self, index: int, seen: dict[str, Any]) -> Elements:
        place, layout = self.places[index], self.layouts[index]
        views = [View(self.open(place, seen))]
        if self.length:
            return Windows(views, layout, self.length, self.stride)
        try:
            views.append(View(self.open(place + 1, seen)))
        except BaseException:
            views[0].file.close()
            raise
        kind = DatatroveDocuments if len(layout.columns) == 1 else MegatronDocuments
        return kind(views, layout)

    def summary_up_to(self, count: int, lengths: list[int]) -> list[int] | None:
        """Summarize the first token files, with the last cut to `lengths`, if they are so long."""
        if not 0 < count <= len(self.layouts):
            return None
        last = count - 1
        present = lengths_of(self.layouts[last], self.has_windows)
        if len(present) != len(lengths) or any(map(operator.lt, present, lengths)):
            return None
        if present == lengths:
            return summary_of(self.digests[:count])
        with self.opened(last, 1 if self.has_windows else 2) as files:
            return summary_of([*self.digests[:last], digest_of(files, self.layouts[last], lengths)])


# Samples of every token file, and a summary of them that has one size for any number of files


def lengths_of(layout: Layout, windows: bool) -> list[int]:
    """Return the lengths of the arrays that are sampled: the tokens, and some of the index."""
    return [layout.tokens, *(column.length for column in _columns(layout) if not windows)]


def digest_of(files: Sequence[File], layout: Layout, lengths: list[int]) -> int:
    """Return a digest of both ends of the tokens, and of the end of the index.

    The arrays are taken to end at `lengths`, and headers are left out. So a file that has grown
    at its end still gives its old digest for its old lengths.
    """
    digest = xxhash.xxh3_64(f"{layout.dtype.str} {lengths}".encode())
    size = lengths[0] * layout.dtype.itemsize
    digest.update(files[0].read(layout.header_bytes, min(size, _SAMPLE_BYTES)))
    digest.update(_end(files[0], layout.header_bytes, size))
    for column, length in zip(_columns(layout), lengths[1:], strict=False):
        digest.update(_end(files[1], column.offset, length * struct.calcsize(column.code)))
    return digest.intdigest()


def summary_of(digests: Sequence[int]) -> list[int]:
    """Return the sum of the digests, and their sum when each is multiplied by its file's number."""
    weighted = sum(number * digest for number, digest in enumerate(digests))
    return [sum(digests) % _PRIME, weighted % _PRIME]


def only_change(before: Sequence[int], now: Sequence[int], files: int) -> int | None:
    """Return the number of the file in which two summaries differ, if it is just one."""
    plain, weighted = now[0] - before[0], now[1] - before[1]
    return next((n for n in range(files) if (n * plain - weighted) % _PRIME == 0), None)


def _columns(layout: Layout) -> tuple[Column, ...]:
    return layout.columns[::2]  # Megatron's pointers are left out, as they follow from its lengths.


def _end(file: File, offset: int, size: int) -> bytes:
    return file.read(offset + max(0, size - _SAMPLE_BYTES), min(size, _SAMPLE_BYTES))
