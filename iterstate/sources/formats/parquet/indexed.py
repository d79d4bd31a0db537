"""`read_parquet(indexed=True)`: any row by its position, from what the footers say."""

from bisect import bisect_left
from typing import Any

import numpy as np
import xxhash

from ....engine import Plan, SavedStage
from ....engine.blocks import Block, LazyBlock, Positions
from ....engine.stage import IndexedSource
from ....errors import DataError
from ...files.catalog import check_index_dir
from ...files.expected import ExpectedReads
from ...files.file_set import spaced
from ...files.listing import once_for_all_lanes
from ...files.prefetcher import Prefetcher
from ...files.source import DataCheck
from .file_set import ParquetFiles
from .groups import Group, Groups
from .held import run_length
from .reader import BaseParquet, Parquet
from .rows import Gathered, RowSource, lazy_block

_GROUP_BYTES = 1 << 20  # In order, smaller row groups are read several at a time.
_SMALL_ROW = 16 << 10  # The mean size up to which a shuffle may make a thousand rows at once.


class IndexedParquet(BaseParquet, IndexedSource):
    """Its state is that of `Parquet` without a cursor, and with a digest of the file's footer."""

    files: ParquetFiles

    @classmethod
    def plan(cls, _: None, index_dir: Any, *given: Any, **settings: Any) -> Plan:
        index_dir = check_index_dir(index_dir)
        plan = Parquet.plan(None, *given, **settings)
        if plan.settings["on_error"] == "skip":
            raise ValueError(
                'read_parquet cannot have on_error="skip" with indexed=True: the footers count all '
                "rows, and do not tell which are bad. Leave out one of the two"
            )
        unindexed, limit = plan.arguments or ()

        def with_footers() -> Plan:
            files = ParquetFiles(unindexed.listing, settings, index_dir)
            data = {"records": files.starts[-1], "_digest_of_footers": _digest(files.digests)}
            data["_file_digests"] = [f"{one:016x}" for one in spaced(files.digests)]
            options = {**plan.options, "indexed": True}
            indexed = plan._replace(options=options, element_bytes=files.row_bytes)
            return files.complete(indexed, limit, data=data)

        key = cls, unindexed.listing, limit, index_dir, repr(settings)
        return once_for_all_lanes(key, None, with_footers)

    def __init__(self, _: None, files: ParquetFiles, limit: int) -> None:
        super().__init__(files)
        self.folder, prefetcher = self.folder_to_save(), Prefetcher()
        groups = Groups(files, limit, self.node.context.seen_files, prefetcher)
        self.expected = ExpectedReads(prefetcher, groups.make)
        self.run_length = run_length(files)

    def expect(self, positions: Positions) -> None:
        self.expected.add(positions)

    def group_end(self, start: int, size: int) -> int:
        edges = self.files.row_groups
        reach = min(start + min(size, _GROUP_BYTES // self.files.row_bytes), edges.length)
        return int(edges.starts(max(edges.numbers(start) + 1, edges.numbers(reach))))

    def read_at(self, positions: Positions) -> Block:
        if not len(positions):
            return []
        if len(found := self.expected.find(positions)) == 1:
            ((group, indices, _),) = found
            rows: RowSource = group.rows
            items = range(indices.start, indices.stop) if type(indices) is slice else indices
        else:
            rows, items = _across(found, len(positions)), range(len(positions))
        if self.files.row_bytes > _SMALL_ROW:
            return rows.make(items)
        return lazy_block(rows, items)

    def read_available(self) -> LazyBlock | None:
        """The next rows of the group that is being read."""
        at, end = self.node.position, self.forecast.group_end if self.forecast else 0
        if (count := min(self.run_length, end - at)) <= 0:
            return None
        try:
            rows = list(self.read(count))
        except (DataError, OSError):  # `read` raises it again, at the row that it belongs to.
            self.run_length = 0
            return None
        return LazyBlock(rows, list, save_after=lambda count: (self.state_at(at + count),))

    def state_at(self, position: int) -> Any:
        starts = self.files.starts
        place = max(0, bisect_left(starts, position) - 1)  # The file of the last row.
        digest = self.files.summaries[place].digest if position else ""
        file = place, self.listing.names[place], digest, None, 0, *self.folder
        return file, position - starts[place]

    def save(self) -> Any:
        return self.state_at(self.node.position)

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        return {}  # The digests of the footers tell whether files have moved.

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        if "records" not in saved.data:  # It was saved without indexed=True.
            at = self.position_in(saved.state)
            place, is_there = check.identity.find(at.file, at.name)
            if at.sample and is_there:
                check.compare_samples([at.name], [at.sample], [self.files.sample(place)])
            return
        if saved.data["_digest_of_footers"] == _digest(self.files.digests[: saved.data["files"]]):
            return  # Any other files are new, and come last.
        if not check.has_other_listing:
            now = self.node.recipe.data["_file_digests"]
            check.compare_samples(self.listing.names, saved.data["_file_digests"], now)
            if not check.has_other_contents:
                check.accept("its files hold other rows")
        check.note_shift()
        check.add_to_warning("If rows have moved, some may be lost or repeated")

    def close(self) -> None:
        self.expected.close()


def _across(found: list[tuple[Group, Any, Any]], count: int) -> Gathered:
    """Return the rows of a read that lies in several groups, as `ExpectedReads.find` gave them."""
    order, sources, start = np.empty(count, np.int64), list[RowSource](), 0
    for group, indices, slots in found:
        if type(indices) is slice and indices.stop == len(group.positions):
            sources.append(group.last_rows(indices.start))  # Two windows are never held at once.
            indices = np.arange(len(slots))
        else:
            sources.append(group.rows)
            indices = np.arange(indices.start, indices.stop) if type(indices) is slice else indices
        order[slots], start = indices + start, start + len(sources[-1])
    return Gathered(sources, order)


def _digest(numbers: list[int]) -> Any:
    return xxhash.xxh3_64_digest(repr(numbers).encode())
