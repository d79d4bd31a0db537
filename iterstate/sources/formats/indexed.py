"""A reader with `indexed=True`."""

import os
from bisect import bisect_left, bisect_right
from typing import Any

import xxhash

from ...engine import Change, Plan, RestoreRules, SavedStage
from ...engine.blocks import Block, LazyBlock, Offsets, Positions, between
from ...engine.listing_scope import shared_listings
from ...engine.stats.failures import count_failure
from ...errors import ChangedFileError, DataError, MismatchError, quoted
from ...store import remote, storage
from ...workers.transport.worker import Failed
from ..changes.change import FileChange
from ..changes.inventory import with_inventory
from ..changes.source import FileSource
from ..files.file import spaced
from ..files.paths import SAMPLED_FILES, check_bytes, check_listing
from ..tracers import IndexedTracer
from .indexed_files import IndexedFiles, OpenFile
from .reader import Reader, is_harmless

# Reading in order fetches records ahead, up to this many bytes of the file and this many records.
_LOCAL_BYTES, _REMOTE_BYTES, _MOST_AHEAD = 128 << 10, 4 << 20, 8192


class IndexedReader(FileSource):
    """Its state has the form of `Reader`'s, a file and a count, so each loads the other's."""

    tracer = IndexedTracer

    @classmethod
    def plan(cls, _: None, reader: type[Reader], index_dir: Any, *given: Any, **named: Any) -> Plan:
        index_dir = _check_folder(index_dir)
        plan = reader.plan(None, *given, **named)
        (listing, limit), settings = plan.arguments or (), dict(plan.settings)
        key = reader, listing, limit, index_dir, *settings.items()
        if (shared := shared_listings.get()) is None:
            shared = {}
        if key not in shared:
            files = IndexedFiles(reader, listing, limit, settings, index_dir)
            digests = [header.digest for header in files.headers]
            data = {"records": files.starts[-1], "_digest_of_records": _digest(digests)}
            data["_digest_of_counts"] = _digest(files.starts[:-1])
            data["_file_digests"] = [f"{one:016x}" for one in spaced(digests, SAMPLED_FILES)]
            shared[key] = files, {**plan.data, **data}, digests
        files, data, digests = shared[key]
        if (
            settings["on_error"] == "skip"
        ):  # `Reader` counts the bad records, and an index does not.
            plan = plan._replace(settings=settings | {"indexed": True})
        plan = plan._replace(options={**plan.options, "indexed": True}, arguments=(files,))
        plan = plan._replace(data=data, length=data["records"], indexed=True)
        return with_inventory(plan, listing, files.starts, digests)

    def __init__(self, _: None, files: IndexedFiles) -> None:
        self.files, self.starts, listing = files, files.starts, files.listing
        self.names, self.decode = listing.names, files.reader.decode
        is_known = self.node.context.opened_as and listing.paths == listing.patterns
        self.folder = () if is_known else (listing.folder,)
        # Records that were fetched ahead: their positions, their bytes, and their file's encoding.
        self.ahead, self.stored, self.encoding = range(0), list[bytes](), ""
        self.pool = files.pool()
        self.pool.users.add(id(self))
        if not self.starts[-1] and any(header.skipped for header in files.headers):
            path = quoted(listing.public_paths[0])
            text = f'{path} has no good record. Read it without on_error="skip" to see why'
            is_apart = listing.is_nested and not self.node.context.opened_as  # As in `Reader`.
            count_failure(self.node, Failed(DataError(text)), has_given=is_apart)

    def read_at(self, positions: Positions) -> Block:
        if self.files.reads_ahead:  # A full shuffle takes many elements at once from lazy blocks.
            return LazyBlock(positions.tolist(), self.elements_at)
        return self.elements_at(positions.tolist())

    def elements_at(self, positions: list[int]) -> list[Any]:
        if len(self.names) == 1 and positions:
            stored = self.pool.use(0, OpenFile.fetch, positions)
            return self.decode(stored, self.files.headers[0].encoding)
        starts, by_file = self.starts, dict[int, list[int]]()
        for place, position in enumerate(positions):
            by_file.setdefault(bisect_right(starts, position) - 1, []).append(place)
        out: list[Any] = [None] * len(positions)
        for number, places in by_file.items():
            start, encoding = starts[number], self.files.headers[number].encoding
            stored = self.pool.use(number, OpenFile.fetch, [positions[i] - start for i in places])
            for place, element in zip(places, self.decode(stored, encoding), strict=True):
                out[place] = element
        return out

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
        size = _REMOTE_BYTES if remote.is_url(listing.locations[number]) else _LOCAL_BYTES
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
        return change.name == "indexed" or is_harmless(change, rules)

    def saved_folder(self, state: Any) -> str | None:
        return (*state[0][5:], None)[0]

    def saved_samples(self, saved: SavedStage) -> dict[Any, str]:
        _, name, sample, *_ = saved.state[0]
        return {name: sample} if sample else {}

    def go_on(self, change: FileChange, saved: SavedStage, rules: RestoreRules) -> None:
        passes, name = self.node.context.passes, saved.state[0][1]
        self.node.position = change.new_position(saved.position, passes, name)

    def restore_place(self, saved: SavedStage, rules: RestoreRules) -> None:
        (number, name, sample, _, before, *folder), used = saved.state
        recipe, was_indexed = self.node.recipe, "records" in saved.data
        listing = check_listing(recipe, self.files.listing, saved, (*folder, None)[0], rules)
        if was_indexed:
            self.check_records(saved.data, bool(listing.changes(saved.data)), rules)
        elif skipped := [n for n, header in enumerate(self.files.headers) if header.skipped]:
            raise MismatchError(
                f"{rules.name(recipe)} was saved without indexed=True, and an index leaves out the "
                f"bad records of {quoted(listing.names[skipped[0]])}, so it counts in another way. "
                "Leave indexed out to resume"
            )
        if not number and not sample:  # It had not begun.
            return
        if name is not None and listing.names[number : number + 1] != [name]:
            number = listing.place_of(name)
        if name not in listing.names:
            self.node.position = self.starts[min(number, len(listing.names))]
            return
        header = self.files.headers[number]
        if sample and not was_indexed:
            check_bytes(recipe, [name], [sample], [header.sample], rules)
        self.node.position = self.starts[number] + min(before + used, header.records)

    def check_records(self, saved: dict[str, Any], accepted: bool, rules: RestoreRules) -> None:
        """Compare all records with the saved ones, and report whether those have moved."""
        recipe, report = self.node.recipe, rules.report
        if saved["_digest_of_records"] == recipe.data["_digest_of_records"]:
            return
        if not accepted:
            known = len(report.warnings)
            digests = saved["_file_digests"], recipe.data["_file_digests"]
            check_bytes(recipe, self.names, *digests, rules)
            if len(report.warnings) == known:
                text = f"{rules.name(recipe)} has other data: its files hold other records"
                rules.accept_if_allowed("data", text, ChangedFileError)
        if not self.kept_old_records(saved):  # A mended record cannot be told from a moved one.
            report.shifted_sources += 1
            report.warnings[-1] += ". If records have moved, some may be lost or repeated"

    def kept_old_records(self, saved: dict[str, Any]) -> bool:
        """Whether the old files have the same records, apart from more at the end of the last."""
        last, headers = saved["files"] - 1, self.files.headers
        if last >= len(headers) or _digest(self.starts[: last + 1]) != saved["_digest_of_counts"]:
            return False
        count = saved["records"] - self.starts[last]
        if count > headers[last].records:
            return False
        digests = [header.digest for header in headers[: last + 1]]
        if count < headers[last].records:
            digests[last] = self.pool.use(last, OpenFile.digest_of_first, count)
        return bool(_digest(digests) == saved["_digest_of_records"])

    def close(self) -> None:
        self.ahead, self.stored = range(0), []
        self.pool.leave(id(self))


def _check_folder(index_dir: Any) -> str | None:
    if index_dir is None:
        return None
    if not isinstance(index_dir, str | os.PathLike):
        raise TypeError(f"index_dir must be a path, not {type(index_dir).__name__}")
    if remote.is_url(path := os.fsdecode(index_dir)):
        raise ValueError(f"index_dir must be a folder on a disk: {quoted(remote.redact(path))}")
    return os.path.abspath(os.path.expanduser(storage.local_path(path)))


def _digest(numbers: list[int]) -> Any:
    return xxhash.xxh3_64_digest(repr(numbers).encode())
