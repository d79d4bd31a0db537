"""The documents or windows of many token files, as one indexed source."""

import contextlib
import operator
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ... import args
from ...engine import Plan, RestoreRules, SavedStage
from ...engine.blocks import Block, LazyBlock, Positions
from ...engine.listing_scope import shared_listings
from ...engine.stage import IndexedSource
from ...errors import ChangedFileError, DataError, quoted
from ...store import remote
from ..changes.inventory import with_inventory
from ..changes.source import FileSource
from ..files.file import File, samples
from ..files.listing import Listing, Paths, listed_among, patterns_and_options, working_folder
from ..files.paths import SAMPLED_FILES, check_bytes, check_listing
from ..files.patterns import Options
from .elements import DatatroveDocuments, Elements, MegatronDocuments, Windows, view_of
from .layouts import Column, Layout, find_token_files, for_each, layout_of

_OPEN_REMOTE_FILES = 16
_MANY = 48  # From so many positions on, NumPy looks them up more quickly than a loop does.
_AVAILABLE_BYTES = 1 << 18  # About so much is copied at once for an iterator that takes blocks.
_SAMPLE_BYTES = 2048  # The first sample then lies in the bytes that were fetched for the header.
_PRIME = 2**61 - 1


class Corpus(NamedTuple):
    """Token files as they were when the pipeline was built. Nothing in it is open."""

    listing: Listing  # Each token file is followed by its companions, the index first.
    places: list[int]  # Where each token file is in the listing.
    layouts: list[Layout]
    digests: list[int]  # Of a small sample of each token file.
    samples: list[str]  # The digests of larger samples of a few files.


def _survey(paths: Paths, dtype: Any, windows: bool, options: Options) -> Corpus:
    """Find the files and read their headers. The lanes of one `lanes` do that only once."""
    (patterns, options), shared = patterns_and_options(paths, options), shared_listings.get()
    key = "read_tokens", working_folder(), str(dtype), windows, *patterns
    earlier: list[Corpus] = [] if shared is None else shared.setdefault(key, [])
    for corpus in earlier:
        if corpus.listing.options == options:
            return corpus
    groups = find_token_files(patterns, options)
    listing = Listing([path for group in groups for path in group.values()], options)
    places = [0, *accumulate(map(len, groups))][:-1]

    def describe(number: int) -> tuple[Layout, int]:
        with contextlib.ExitStack() as stack:
            files = {
                suffix: stack.enter_context(contextlib.closing(File(listing, place, {})))
                for suffix, place in zip(groups[number], count(places[number]))
            }
            layout = layout_of(files, dtype, windows)
            return layout, digest_of(list(files.values()), layout, lengths_of(layout, windows))

    described = for_each(describe, range(len(groups)), listing.locations)
    layouts, digests = map(list[Any], zip(*described, strict=True))
    earlier.append(Corpus(listing, places, layouts, digests, samples(listing, SAMPLED_FILES)))
    return earlier[-1]


def _token_dtype(dtype: Any) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if (found := np.dtype(dtype)).kind in "iuf":
            return found  # type: ignore[no-any-return]
    raise TypeError(f'dtype must be a NumPy type of numbers, such as "uint16", not {dtype!r}')


def _refuse_short_files(corpus: Corpus, length: int) -> None:
    """Raise, unless a stage opened these files and may have longer ones to open."""
    pairs = zip(corpus.places, corpus.layouts, strict=True)
    listing, (place, layout) = corpus.listing, max(pairs, key=lambda pair: pair[1].tokens)
    if listing.is_nested:
        size = layout.header_bytes + length * layout.dtype.itemsize
        listed = listed_among(listing.paths[:1])
        if not listed or max(listed[0][1].sizes) >= size:
            return
    raise DataError(
        f"length={length} is more than any file has: {quoted(listing.public_paths[place])} has "
        f"{layout.tokens} tokens, and a window never spans files. Lower length, or use pack"
    )


class Tokens(FileSource, IndexedSource):
    """The position is all of the state."""

    @classmethod
    def plan(
        cls, _: None, paths: Paths, length: Any, stride: Any, dtype: Any, options: Options
    ) -> Plan:
        length = args.whole_or_none("length", length, 1)
        if length is None and stride is not None:
            raise ValueError("stride is the step between windows, so it needs length")
        stride = args.whole_or_none("stride", stride, 1) or length or 1
        dtype = None if dtype is None else _token_dtype(dtype)
        corpus = _survey(paths, dtype, length is not None, options)
        listing, layouts = corpus.listing, corpus.layouts
        counts = [
            max(0, (layout.tokens - length) // stride + 1) if length else layout.documents or 0
            for layout in layouts
        ]
        starts = [0, *accumulate(counts)]
        if length and not starts[-1]:
            _refuse_short_files(corpus, length)
        settings = {"length": length, "stride": length and stride, "dtype": str(layouts[0].dtype)}
        data = {**listing.identity, "_samples": corpus.samples}
        last_lengths = lengths_of(layouts[-1], length is not None)
        data["_tokens"] = [len(layouts), last_lengths, summary_of(corpus.digests)]
        plan = Plan("read_tokens", settings, {"paths": listing.shown}, data)
        arguments = corpus, starts, length, stride
        plan = plan._replace(arguments=arguments, length=starts[-1], indexed=True)
        return with_inventory(plan, listing, starts, corpus.digests, corpus.places)

    def __init__(
        self, _: None, corpus: Corpus, starts: list[int], length: int | None, stride: int
    ) -> None:
        self.corpus, self.length, self.stride = corpus, length, stride
        self.starts = starts  # The position of each file's first element.
        self.open_files: dict[int, Elements] = {}
        self.is_local = not any(map(remote.is_url, corpus.listing.locations))
        can_stack = length and len({layout.dtype for layout in corpus.layouts}) == 1
        self.stack: Callable[[Positions], Any] | None = self.stack_windows if can_stack else None
        total_bytes = max(1, sum(corpus.listing.sizes))
        element_bytes = 4 * length if length else total_bytes // max(1, starts[-1]) + 1
        self.block_size = min(256, _AVAILABLE_BYTES // element_bytes) if self.is_local else 0

    def read_at(self, positions: Positions) -> Block:
        if not self.is_local:
            return self.elements_at(positions)
        return LazyBlock(positions, self.elements_at, self.stack)

    def read_available(self) -> LazyBlock | None:
        start = self.node.position
        stop = min(start + self.block_size, self.starts[-1])
        if start >= stop:
            return None
        try:
            block = self.elements_at(np.arange(start, stop))
        except (DataError, OSError):  # `read` raises it again, at the element that it belongs to.
            self.block_size = 0
            return None
        return LazyBlock(block, list, save_after=lambda _: (None,))

    def elements_at(self, positions: Positions) -> list[Any]:
        if len(positions) >= _MANY and (found := self.in_one_open_file(positions)):
            return found[0].read_many(found[1])
        wanted, starts = positions.tolist(), self.starts
        if len(starts) == 2:
            return self.read_from(0, wanted)
        places_by_file = defaultdict[int, list[int]](list)
        for place, position in enumerate(wanted):
            places_by_file[bisect_right(starts, position) - 1].append(place)
        for index, places in places_by_file.items():
            numbers = [wanted[place] - starts[index] for place in places]
            for place, element in zip(places, self.read_from(index, numbers), strict=True):
                wanted[place] = element
        return wanted  # type: ignore[no-any-return]

    def in_one_open_file(self, positions: Positions) -> tuple[Elements, Positions] | None:
        """Return the open file that has all these positions, and their numbers in it, if any."""
        index = bisect_right(self.starts, int(positions[0])) - 1
        file, (start, stop) = self.open_files.get(index), self.starts[index : index + 2]
        if file and len(self.starts) == 2:
            return file, positions
        if file and start <= positions.min() and positions.max() < stop:
            return file, positions - start
        return None

    def stack_windows(self, positions: Positions) -> Any:
        if (found := self.in_one_open_file(positions)) and isinstance(found[0], Windows):
            return found[0].stack(found[1])
        return np.array(self.elements_at(positions), self.corpus.layouts[0].dtype)

    def read_from(self, index: int, numbers: list[int]) -> list[Any]:
        if file := self.open_files.get(index):
            return file.read(numbers)
        self.make_room()
        file = self.open(index)
        if file.is_ranged and not file.views[0].file.remote:
            with contextlib.closing(file):
                return file.read(numbers)
        self.open_files[index] = file
        return file.read(numbers)

    def make_room(self) -> None:
        """Close the files that reading in order has left behind, and remote ones beyond a limit."""
        if position := self.node.position:
            for index in [index for index in self.open_files if self.starts[index + 1] < position]:
                self.open_files.pop(index).close()
        if not self.is_local and len(self.open_files) >= _OPEN_REMOTE_FILES:
            self.open_files.pop(next(iter(self.open_files))).close()

    def open(self, index: int) -> Elements:
        corpus, seen = self.corpus, self.node.context.seen_files
        place, layout = corpus.places[index], corpus.layouts[index]
        views = [view_of(File(corpus.listing, place, seen))]
        if self.length:
            return Windows(views, layout, self.length, self.stride)
        try:
            views.append(view_of(File(corpus.listing, place + 1, seen)))
        except BaseException:
            views[0].file.close()
            raise
        return (DatatroveDocuments if len(layout.columns) == 1 else MegatronDocuments)(
            views, layout
        )

    def data_fingerprint(self) -> Any:
        return samples(self.corpus.listing, 256)

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        recipe, report, files = self.node.recipe, rules.report, saved.data["files"]
        shifts = report.shifted_sources
        listing = check_listing(recipe, self.corpus.listing, saved, None, rules)
        resized = sum(listing.sizes[:files]) != saved.data["bytes"]
        # A state without `_tokens` has only the samples of a few files.
        count, last_lengths, before = saved.data.get("_tokens", (0, [], []))
        now = self.summary_up_to(count, last_lengths) if count else None
        is_intact = now == before
        if report.shifted_sources > shifts or (resized and not is_intact):
            if saved.position:
                raise ChangedFileError(
                    f"{rules.name(recipe)} was part of the way through files that have changed "
                    "other than by growing at the end of the last one, so its place is lost. Put "
                    "the files back to resume, with any new ones last"
                )
            report.shifted_sources += 1
            return
        known = len(report.warnings)
        if files == len(listing.names) and not resized:
            check_bytes(recipe, listing.names, saved.data["_samples"], self.corpus.samples, rules)
        if count and not is_intact and len(report.warnings) == known:
            which = "several of its files"
            if now and (number := only_change(before, now, count)) is not None:
                which = quoted(listing.names[self.corpus.places[number]])
            text = f"{rules.name(recipe)} has other data: the tokens of {which} have changed"
            rules.accept_if_allowed("data", text, ChangedFileError)
        if len(report.warnings) > known:
            report.shifted_sources += 1
            report.warnings[-1] += ". If tokens have moved, some may be lost or repeated"

    def summary_up_to(self, files: int, lengths: list[int]) -> list[int] | None:
        """Summarize the first token files, with the last cut to `lengths`, if they are so long."""
        corpus, last = self.corpus, files - 1
        if files > len(corpus.layouts):
            return None
        layout, place = corpus.layouts[last], corpus.places[last]
        present = lengths_of(layout, self.length is not None)
        if len(present) != len(lengths) or any(map(operator.lt, present, lengths)):
            return None
        if present == lengths:
            return summary_of(corpus.digests[:files])
        with contextlib.ExitStack() as stack:
            opened = [
                stack.enter_context(contextlib.closing(File(corpus.listing, at, {})))
                for at in range(place, place + (1 if self.length else 2))
            ]
            return summary_of([*corpus.digests[:last], digest_of(opened, layout, lengths)])

    def close(self) -> None:
        while self.open_files:
            self.open_files.popitem()[1].close()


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
