"""The token files of a source: their layouts and digests, and where their elements lie."""

import contextlib
import functools
import operator
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from ...engine.blocks import Positions
from ...errors import DataError, quoted
from ...store import remote
from ..files.catalog import inspect_each
from ..files.file import File
from ..files.file_set import FileSet
from ..files.listing import Listing, cache_of, listed_among
from ..files.lookups import Options
from .elements import DatatroveDocuments, Elements, MegatronDocuments, View, Windows
from .finding import find_token_files
from .index_copy import IndexCopy, pages_of
from .layouts import Column, Excerpts, Layout, layout_of
from .spans import document_spans

_SAMPLE_BYTES = 2048  # Each sample then lies in bytes that were fetched for the layout.
_PRIME = 2**61 - 1


class TokenFiles(FileSet):
    """Token files as they were when the pipeline was built. Making one reads their headers.

    In the listing, each token file is followed by its companions, the index first.
    """

    starts: list[int]
    digests: list[int]  # Of a small sample of each token file.

    def __init__(
        self,
        patterns: list[str],
        options: Options,
        length: int | None,
        stride: int,
        dtype: Any,
        index_dir: str | None,
    ) -> None:
        groups = find_token_files(patterns, options)
        matches = [match for group in groups for match in group.values()]
        paths = [match.path for match in matches]
        super().__init__(Listing(paths, options, cache_of(patterns), matches))
        self.places = [0, *accumulate(map(len, groups))][:-1]
        self.length, self.stride, self.has_windows = length, stride, length is not None
        self.index_dir, self.copies = index_dir, dict[int, IndexCopy]()
        index_at = {place: index for index, place in enumerate(self.places)}

        def describe(place: int) -> tuple[Any, ...]:
            group = groups[index := index_at[place]]
            with self.opened(index, len(group)) as opened:
                files = list(map(Excerpts, opened))
                layout = layout_of(dict(zip(group, files, strict=True)), dtype, self.has_windows)
                digest = digest_of(files, layout, lengths_of(layout, self.has_windows))
                return layout.dtype.str, *layout[1:], digest

        def companions(place: int) -> range:
            return range(place + 1, place + len(groups[index_at[place]]))

        key = "read_tokens", None if dtype is None else dtype.str, self.has_windows
        described = inspect_each(self, index_dir, key, describe, self.places, companions)
        self.digests = [row[-1] for row in described]
        self.layouts = [
            Layout(np.dtype(kind), tokens, header, documents, tuple(map(Column._make, columns)))
            for kind, tokens, header, documents, columns, _ in described
        ]
        counts = [
            max(0, (layout.tokens - length) // stride + 1) if length else layout.documents or 0
            for layout in self.layouts
        ]
        self.starts = [0, *accumulate(counts)]
        if length and not self.starts[-1]:
            self.refuse_short_files(length)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"copies": {}}  # Another process may have another default folder.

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

    def spans(self, index: int, numbers: Positions) -> tuple[Positions, Positions]:
        """Return the offsets and sizes in bytes of some windows or documents of a token file.

        Any thread may call this. The first call for a remote file's documents copies its index.
        """
        place, layout = self.places[index], self.layouts[index]
        numbers = np.asarray(numbers, np.int64)
        if self.length or not len(numbers):
            width = layout.dtype.itemsize
            offsets = layout.header_bytes + numbers * (self.stride * width)
            return offsets, np.full(len(numbers), (self.length or 0) * width, np.int64)
        if remote.is_url(self.listing.locations[place + 1]):
            if not (copy := self.copies.get(index)):
                copy = self.copies[index] = IndexCopy(self, place + 1, self.index_dir)
            found = copy.use(lambda pages: document_spans(pages, layout, numbers))
        else:
            with self.open(place + 1) as file:
                found = document_spans(functools.partial(pages_of, file), layout, numbers)
        offsets, sizes, is_sound = found
        if not is_sound.all():
            data, its_index = map(quoted, self.listing.public_paths[place : place + 2])
            entry = f"its entry for document {numbers[is_sound.argmin()]}"
            raise DataError(f"{its_index} is damaged: {entry} does not fit {data}")
        return offsets, sizes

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
        with self.opened(last, 1 if self.has_windows else 2) as opened:
            files = list(map(Excerpts, opened))
            return summary_of([*self.digests[:last], digest_of(files, self.layouts[last], lengths)])


# Samples of every token file, and a summary of them that has one size for any number of files


def lengths_of(layout: Layout, windows: bool) -> list[int]:
    """Return the lengths of the arrays that are sampled: the tokens, and some of the index."""
    return [layout.tokens, *(column.length for column in _columns(layout) if not windows)]


def digest_of(files: Sequence[Excerpts], layout: Layout, lengths: list[int]) -> int:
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


def _end(file: Excerpts, offset: int, size: int) -> bytes:
    return file.read(offset + max(0, size - _SAMPLE_BYTES), min(size, _SAMPLE_BYTES))
