"""The documents or windows of many token files, as one indexed source."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import args
from ...engine import Plan, SavedStage
from ...engine.blocks import Block, LazyBlock, Positions
from ...engine.stage import IndexedSource
from ...errors import ChangedFileError, DataError, quoted
from ..files.catalog import check_index_dir, kept_samples
from ..files.file_set import OpenFiles
from ..files.listing import Paths, cache_of, once_for_all_lanes, patterns_and_options
from ..files.lookups import Options
from ..files.remote_records import RemoteRecords, element_bytes
from ..files.source import DataCheck, FileSource
from .elements import Elements, Windows
from .token_files import TokenFiles, lengths_of, only_change, summary_of

_MANY = 48  # From so many positions on, NumPy looks them up more quickly than a loop does.
_AVAILABLE_BYTES = 1 << 18  # About so much is copied at once for an iterator that takes blocks.
# An early state of format 2 has no `_tokens`, but only the samples of a few files.
_TOKENS_IN_FORMAT_2: Any = 0, [], []


class Tokens(FileSource, IndexedSource):
    """The position is all of the state."""

    files: TokenFiles

    @classmethod
    def plan(
        cls,
        _: None,
        paths: Paths,
        length: Any,
        stride: Any,
        dtype: Any,
        index_dir: Any,
        options: Options,
    ) -> Plan:
        length = args.whole_or_none("length", length, 1)
        if length is None and stride is not None:
            raise ValueError("stride is the step between windows, so it needs length")
        stride = args.whole_or_none("stride", stride, 1) or length or 1
        dtype = None if dtype is None else _token_dtype(dtype)
        index_dir = check_index_dir(index_dir)
        patterns, options = patterns_and_options(paths, options)

        def read_headers() -> Plan:
            files = TokenFiles(patterns, options, length, stride, dtype, index_dir)
            first, last = files.layouts[0], files.layouts[-1]
            settings = {"length": length, "stride": length and stride, "dtype": str(first.dtype)}
            lengths, summary = lengths_of(last, files.has_windows), summary_of(files.digests)
            samples = kept_samples(files, index_dir)
            data = {"_samples": samples, "_tokens": [len(files.layouts), lengths, summary]}
            size = element_bytes(files, length and length * first.dtype.itemsize)
            plan = Plan("read_tokens", settings, element_bytes=size)
            return files.complete(plan._replace(stage=RemoteTokens if size else None), data=data)

        key = "read_tokens", length, stride, str(dtype), index_dir, cache_of(patterns), *patterns
        return once_for_all_lanes(key, options, read_headers)

    def __init__(self, _: None, files: TokenFiles) -> None:
        super().__init__(files)
        self.starts, length = files.starts, files.length
        self.open_files = OpenFiles(self.open, len(files.places), lambda file: not file.is_ranged)
        can_stack = length and len({layout.dtype for layout in files.layouts}) == 1
        self.stack: Callable[[Positions], Any] | None = self.stack_windows if can_stack else None
        total_bytes = max(1, sum(self.listing.sizes))
        mean_bytes = 4 * length if length else total_bytes // max(1, self.starts[-1]) + 1
        self.block_size = min(256, _AVAILABLE_BYTES // mean_bytes)

    def read_at(self, positions: Positions) -> Block:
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
        return self.files.read_at(positions.tolist(), self.read_from)

    def in_one_open_file(self, positions: Positions) -> tuple[Elements, Positions] | None:
        """Return the open file that has all these positions, and their numbers in it, if any."""
        index = bisect_right(self.starts, int(positions[0])) - 1
        file, (start, stop) = self.open_files.idle.get(index), self.starts[index : index + 2]
        if file and len(self.starts) == 2:
            return file, positions
        if file and start <= positions.min() and positions.max() < stop:
            return file, positions - start
        return None

    def stack_windows(self, positions: Positions) -> Any:
        if (found := self.in_one_open_file(positions)) and isinstance(found[0], Windows):
            return found[0].stack(found[1])
        return np.array(self.elements_at(positions), self.files.layouts[0].dtype)

    def read_from(self, index: int, numbers: list[int]) -> Any:
        if file := self.open_files.idle.get(index):  # The usual case, in the fewest steps.
            return file.read(numbers)
        return self.open_files.use(index, lambda file: file.read(numbers))

    def open(self, index: int) -> Elements:
        """Open a file, and close those that reading in order has left behind."""
        if position := self.node.position:
            idle = self.open_files.idle
            self.open_files.close([one for one in idle if self.starts[one + 1] < position])
        return self.files.open_elements(index, self.node.context.seen_files)

    def data_fingerprint(self) -> Any:
        return kept_samples(self.files, self.files.index_dir, 256)

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        names, is_resized = check.identity.names, check.is_resized()
        count, last_lengths, before = saved.data.get("_tokens", _TOKENS_IN_FORMAT_2)
        now = self.files.summary_up_to(count, last_lengths)
        if check.has_other_order or (is_resized and now != before):
            if saved.position:
                raise ChangedFileError(
                    f"{check.source_name} was part of the way through files that have changed "
                    "other than by growing at the end of the last one, so its place is lost. Put "
                    "the files back to resume, with any new ones last"
                )
            return check.note_shift()
        if saved.data["files"] == len(names) and not is_resized:
            check.compare_samples(names, saved.data["_samples"], self.node.recipe.data["_samples"])
        has_other_tokens = count and now != before
        if has_other_tokens and not check.has_other_contents:
            which = "several of its files"
            if now and (number := only_change(before, now, count)) is not None:
                which = quoted(names[self.files.places[number]])
            check.accept(f"the tokens of {which} have changed")
        if has_other_tokens or check.has_other_contents:
            check.note_shift()
            check.add_to_warning("If tokens have moved, some may be lost or repeated")

    def close(self) -> None:
        self.open_files.close()


class RemoteTokens(Tokens):
    """Where a file is remote, elements are fetched by their ranges."""

    def __init__(self, _: None, files: TokenFiles) -> None:
        super().__init__(None, files)
        self.records = RemoteRecords(files, self.node.context.seen_files, files.spans)
        self.dtypes, self.block_size = [layout.dtype for layout in files.layouts], 0

    # NumPy's own copies let go of the interpreter's lock, and then wait for the fetching threads.

    def elements_at(self, positions: Positions) -> list[Any]:
        found, dtypes = self.records.read(positions), self.dtypes
        return [np.frombuffer(bytearray(data), dtypes[details[0]]) for data, details in found]

    def stack_windows(self, positions: Positions) -> Any:
        joined = bytearray().join([data for data, _ in self.records.read(positions)])
        return np.frombuffer(joined, self.dtypes[0]).reshape(len(positions), -1)

    def expect(self, positions: Positions) -> None:
        self.records.expect(positions)

    def close(self) -> None:
        self.records.close()


def _token_dtype(dtype: Any) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if (found := np.dtype(dtype)).kind in "iuf":
            return found  # type: ignore[no-any-return]
    raise TypeError(f'dtype must be a NumPy type of numbers, such as "uint16", not {dtype!r}')
