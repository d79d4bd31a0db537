"""A reader with `indexed=True`: the stage that fetches records by number."""

from bisect import bisect_left, bisect_right
from typing import Any

import xxhash

from ...engine import Change, Plan, RestoreRules, SavedStage
from ...engine.blocks import Block, LazyBlock, Offsets, Positions, between
from ...engine.stage import IndexedSource
from ...errors import DataError, MismatchError, quoted
from ..files.catalog import check_index_dir
from ..files.file_set import spaced
from ..files.listing import once_for_all_lanes
from ..files.remote_records import RemoteRecords, element_bytes
from ..files.source import DataCheck
from .index import Index
from .indexed_files import IndexedFiles, OpenFile
from .reader import BaseReader, Reader

# Reading in order fetches records ahead, up to this many bytes of the file and this many records.
_BYTES_AHEAD, _MOST_AHEAD = 128 << 10, 8192


class IndexedReader(BaseReader):
    """Reads the records of any format that has `locate` and `decode` by their numbers."""

    files: IndexedFiles

    @classmethod
    def plan(cls, _: None, reader: type[Reader], index_dir: Any, *given: Any, **named: Any) -> Plan:
        index_dir = check_index_dir(index_dir)
        plan = reader.plan(None, *given, **named)
        (unindexed, limit), settings = plan.arguments or (), plan.settings
        plan = plan._replace(options={**plan.options, "indexed": True})
        if settings["on_error"] == "skip":  # `Reader` counts bad records, and an index does not.
            plan = plan._replace(settings={**settings, "indexed": True})

        def with_indexes() -> Plan:
            files = IndexedFiles(reader, unindexed.listing, limit, dict(settings), index_dir)
            data = {"records": files.starts[-1], "_digest_of_records": _digest(files.digests)}
            data["_digest_of_counts"] = _digest(files.starts[:-1])
            data["_file_digests"] = [f"{one:016x}" for one in spaced(files.digests)]
            size = element_bytes(files)
            more = plan._replace(stage=RemoteIndexedReader if size else None, element_bytes=size)
            return files.complete(more, data=data)

        key = reader, unindexed.listing, limit, index_dir, *settings.items()
        return once_for_all_lanes(key, None, with_indexes)

    def __init__(self, _: None, files: IndexedFiles) -> None:
        super().__init__(files)
        self.starts, self.names, self.decode = files.starts, self.listing.names, files.reader.decode
        self.folder = self.folder_to_save()
        # Records that were fetched ahead: their positions, their bytes, and their file's encoding.
        self.ahead, self.stored, self.encoding = range(0), list[bytes](), ""
        self.pool = files.pool()
        self.pool.users.add(id(self))
        if not self.starts[-1] and any(header.skipped for header in files.headers):
            path = quoted(self.listing.public_paths[0])
            text = f'{path} has no good record. Read it without on_error="skip" to see why'
            self.count_skipped(DataError(text), has_given=False)

    def read_at(self, positions: Positions) -> Block:
        if self.files.reads_ahead:  # A full shuffle takes many elements at once from lazy blocks.
            return LazyBlock(positions.tolist(), self.elements_at)
        return self.elements_at(positions.tolist())

    def elements_at(self, positions: list[int]) -> list[Any]:
        return self.files.read_at(positions, self.read_from)

    def read_from(self, index: int, numbers: list[int]) -> list[Any]:
        stored = self.pool.use(index, OpenFile.fetch, numbers)
        return self.decode(stored, self.files.headers[index].encoding)

    def read(self, n: int) -> Block:
        return self.in_order(range(at := self.node.position, min(at + n, self.starts[-1])))

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        at = self.node.position
        passed = max(0, min(n, self.starts[-1] - at))
        wanted = between(offsets, 0, passed)
        if isinstance(wanted, range):
            return self.in_order(range(at + wanted.start, at + wanted.stop, wanted.step)), passed
        return self.elements_at([at + offset for offset in wanted]), passed

    def read_available(self) -> LazyBlock | None:
        at = self.node.position
        if self.ahead.step != 1 or at not in self.ahead:
            return None
        block = self.in_order(range(at, self.ahead.stop))
        return LazyBlock(block, list, save_after=lambda count: (self.state_at(at + count),))

    def in_order(self, positions: range) -> list[Any]:
        out: list[Any] = []
        while positions:
            if positions.step != self.ahead.step or positions.start not in self.ahead:
                self.fetch_ahead(positions.start, positions.step)
            first = self.ahead.index(positions.start)
            stored = self.stored[first : first + len(positions)]
            out += self.decode(stored, self.encoding)
            positions = positions[len(stored) :]
        return out

    def fetch_ahead(self, position: int, step: int) -> None:
        """Fetch the record at `position`, and those that follow it at every `step` in its file."""
        number, listing = bisect_right(self.starts, position) - 1, self.files.listing
        header, first = self.files.headers[number], position - self.starts[number]
        size = _BYTES_AHEAD
        stop = min(header.records, first + 1 + header.records * size // listing.sizes[number])
        stored = self.pool.use(number, OpenFile.fetch, range(first, stop, step)[:_MOST_AHEAD], size)
        self.ahead = range(position, position + len(stored) * step, step)
        self.stored, self.encoding = stored, header.encoding

    def state_at(self, position: int) -> Any:
        number = max(0, bisect_left(self.starts, position) - 1)  # The file of the last record.
        sample = self.files.headers[number].sample if position else ""
        place = number, self.names[number], sample, None, 0, *self.folder
        return place, position - self.starts[number]

    def save(self) -> Any:
        return self.state_at(self.node.position)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        # If such a change gives other records, `restore_from` finds that.
        return change.name == "indexed" or super().accept_change(change, rules)

    def compare_contents(self, saved: SavedStage, check: DataCheck) -> None:
        if "records" in saved.data:  # It was saved with an index.
            return self.compare_records(saved.data, check)
        if skipped := [n for n, header in enumerate(self.files.headers) if header.skipped]:
            raise MismatchError(
                f"{check.source_name} was saved without indexed=True, and an index leaves out the "
                f"bad records of {quoted(check.identity.names[skipped[0]])}, so it counts in "
                "another way. Leave indexed out to resume"
            )
        at = self.position_in(saved.state)
        index, is_there = check.identity.find(at.file, at.name)
        if at.sample and is_there:
            check.compare_samples([at.name], [at.sample], [self.files.headers[index].sample])

    def compare_records(self, saved: dict[str, Any], check: DataCheck) -> None:
        """Compare all records with the saved ones, and report whether those have moved."""
        data = self.node.recipe.data
        if saved["_digest_of_records"] == data["_digest_of_records"]:
            return
        if not check.has_other_listing:
            check.compare_samples(self.names, saved["_file_digests"], data["_file_digests"])
            if not check.has_other_contents:
                check.accept("its files hold other records")
        if not self.kept_old_records(saved):  # A mended record cannot be told from a moved one.
            check.note_shift()
            check.add_to_warning("If records have moved, some may be lost or repeated")

    def kept_old_records(self, saved: dict[str, Any]) -> bool:
        """Whether the old files have the same records, apart from more at the end of the last."""
        last, headers = saved["files"] - 1, self.files.headers
        if last >= len(headers) or _digest(self.starts[: last + 1]) != saved["_digest_of_counts"]:
            return False
        count = saved["records"] - self.starts[last]
        if count > headers[last].records:
            return False
        digests = self.files.digests[: last + 1]
        if count < headers[last].records:
            digests[last] = self.pool.use(last, OpenFile.checked, Index.digest_of_first, count)
        return bool(_digest(digests) == saved["_digest_of_records"])

    def close(self) -> None:
        self.ahead, self.stored = range(0), []
        self.pool.leave(id(self))


class RemoteIndexedReader(IndexedReader, IndexedSource):
    """Where a file is remote, all records are read by position, and so are fetched ahead."""

    read, read_selected = IndexedSource.read, IndexedSource.read_selected

    def __init__(self, _: None, files: IndexedFiles) -> None:
        super().__init__(None, files)
        self.records = RemoteRecords(files, self.pool.seen, lambda *part: files.entries(*part).T)

    def read_at(self, positions: Positions) -> Block:
        out, headers = list[Any](), self.files.headers
        for view, (index, number, _, _, expected) in self.records.read(positions):
            if xxhash.xxh3_64_intdigest(data := bytes(view), number) == expected % 2**64:
                out += self.decode([data], headers[index].encoding)
            else:  # This builds the index again, or finds that the file has changed.
                out += self.read_from(index, [number])
        return out

    def expect(self, positions: Positions) -> None:
        self.records.expect(positions)

    def close(self) -> None:
        self.records.close()
        super().close()


def _digest(numbers: list[int]) -> Any:
    return xxhash.xxh3_64_digest(repr(numbers).encode())
