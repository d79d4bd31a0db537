"""Reading Parquet files in order."""

import contextlib
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ....engine import Change, Plan, RestoreRules
from ....engine.blocks import Block, LazyBlock, Offsets, between, detached, join, scaled, shifted
from ....errors import need
from ...files.file import Damage, File
from ...files.file_set import FileSet
from ...files.listing import listed_among
from ...files.source import DataCheck, FilePosition
from ..reader import BaseReader, Page, Reader, too_large
from . import footer
from .numpy_format import NumpyFormat, types_of
from .read_ahead import ChunkReader, expect_early
from .rows import CONVERSION_ERRORS, MANY_ROWS, Rows, Runs, lazy_block, make_one
from .table import NOT_PARQUET, Table, as_damage

_PAGE_ROWS = 1024
_NUMERIC_PAGE_ROWS, _NUMERIC_PAGE_VALUES = 8192, 1 << 17
# All passes over a source share this, so that its first file is looked at only once.
_formats = weakref.WeakKeyDictionary[FileSet, NumpyFormat]()


class BaseParquet(BaseReader):
    """What the two readers of Parquet accept at a restore."""

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name not in ("columns", "format", "fill_null"):
            return super().accept_change(change, rules)
        if change.name == "format":  # A state leaves the default out.
            change = Change("format", change.saved or "python", change.present or "python")
        # Whether a row is bad depends on its columns, so skipping may count in another way.
        skips = self.node.recipe.settings["on_error"] == "skip"
        effects: dict[str, Any] = {"effect_on_held": f"will keep the old {change.name}"}
        effects["other_keys"] = change.name != "fill_null"  # A batch cannot mix two formats either.
        rules.accept_edit(self.node.recipe, change, shifts=skips, other_values=True, **effects)
        return True


class Parquet(BaseParquet, Reader):
    """The cursor is a row group, and a row from its start. A page's records index `rows`."""

    kind, unit = "read_parquet", "row"
    rows: Rows
    runs: Runs
    step = 1  # A shard downstream wants only every so many rows.

    @classmethod
    def plan(cls, *arguments: Any, **settings: Any) -> Plan:
        plan = super().plan(*arguments, **settings)
        listing = plan.inventory.listing
        if not listed_among(listing.patterns):  # Otherwise `files` has others to give.
            listing.require_data(listing.outside_table)
        return plan

    def is_bookkeeping(self) -> bool:
        return self.listing.paths[self.index] in self.listing.outside_table

    def prepare(self, file: File, cursor: Any = None) -> None:
        expect_early(file, self.config["columns"], cursor)

    def prepare_to_resume(self, file: File, cursor: Any) -> None:
        """Do nothing, as `prepare` has used the cursor."""

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        if not file.size:
            return
        with contextlib.ExitStack() as stack:
            table, chunks = self.open_table(file, self.index, stack)
            if "format" in self.config and table.metadata.num_rows:
                self.use_numpy(table)
            yield from self.pages_of(table, chunks if file.remote else None, *(cursor or (0, 0)))

    def open_table(
        self, file: File, place: int, stack: contextlib.ExitStack
    ) -> tuple[Table, ChunkReader | None]:
        columns = self.config["columns"]
        with as_damage("offset 0"):
            if file.compression():
                chunks, source, metadata = None, stack.enter_context(_unpacked(file)), None
            else:
                chunks = ChunkReader(file, columns)
                source, metadata = chunks.source, chunks.metadata
            return Table(source, metadata, columns, self.listing, place), chunks

    def use_numpy(self, table: Table) -> None:
        """Compare the present file's types with those of the first, which a restore has skipped."""
        listing = self.listing
        numpy = _formats.setdefault(self.files, NumpyFormat(listing, self.config.get("fill_null")))
        for place in range(self.index):
            if numpy.first:
                break
            if listing.sizes[place] and listing.paths[place] not in listing.outside_table:
                with contextlib.suppress(Damage), contextlib.ExitStack() as stack:
                    file = stack.enter_context(self.files.open(place))
                    if (earlier := self.open_table(file, place, stack)[0]).metadata.num_rows:
                        numpy.check_types(place, types_of(earlier))
        with as_damage("offset 0"):
            types = types_of(table)
        numpy.check_types(self.index, types)
        numpy.apply_to(table)

    def page_rows(self, table: Table) -> int:
        """Plain numbers get longer pages, as they take little memory and little time for each."""
        if "format" not in self.config or not table.metadata.num_rows:
            return _PAGE_ROWS
        if not all(map(need("pyarrow", "parquet").types.is_primitive, table.schema.types)):
            return _PAGE_ROWS
        rows = _NUMERIC_PAGE_VALUES // max(1, len(table.schema))
        return max(_PAGE_ROWS, min(rows, _NUMERIC_PAGE_ROWS))

    def pages_of(
        self, table: Table, chunks: ChunkReader | None, first: int, skipped: int
    ) -> Iterator[Page]:
        metadata, page_rows = table.metadata, self.page_rows(table)
        row = sum(metadata.row_group(group).num_rows for group in range(first))
        for group in range(first, metadata.num_row_groups):
            count, at = metadata.row_group(group).num_rows, 0
            if 0 < count <= skipped:
                row, skipped = row + count, skipped - count
                continue
            with as_damage(f"row {row}"):
                whole = bool(chunks and chunks.move_to(group))
            for rows in table.decode(group, row, page_rows, whole):
                start, at = max(at, skipped), at + len(rows)
                if start < at:
                    clean, passed = rows.fits(self.limit), len(rows) - (at - start)
                    self.rows = rows.with_batch(rows.batch.slice(passed)) if passed else rows
                    self.runs = Runs(self.rows, _PAGE_ROWS)
                    yield Page(
                        (group, start), range(at - start), range(row + start, row + at), clean
                    )
            row, skipped = row + count, max(0, skipped - count)

    def read(self, n: int) -> Block:
        if n >= MANY_ROWS and LazyBlock in self.node.block_types:
            return self.in_columns(n, range(n))[0]
        start = self.used
        ahead = self.runs.ahead if start + n <= self.clean_records else range(0)
        if start in ahead and ahead.step == 1:
            self.used += n  # The rows are made already, as they are for most small reads.
            return self.runs.made[start - ahead.start : self.used - ahead.start]
        return super().read(n)

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        self.step = offsets.step if isinstance(offsets, range) else 1
        if len(offsets) >= MANY_ROWS and LazyBlock in self.node.block_types:
            return self.in_columns(n, offsets)
        return super().read_selected(n, offsets)

    def in_columns(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        """Pass `n` rows, and return those at `offsets` for `batch` to stack, a page at a time."""
        blocks, passed = list[Block](), 0
        while passed < n and self.advance_to_record():
            count = min(n - passed, len(self.records) - self.used)
            wanted = shifted(offsets, passed, passed + count)
            if self.clean_records and self.rows.can_be_stacked:
                block: Block = lazy_block(self.rows, scaled(wanted, 1, self.used))
                self.used += count
            elif found := super().read_selected(count, wanted):
                block = found[0]
            else:  # Bad rows are skipped, so only making the rows tells which ones count.
                count = len(made := super().read(count))
                block = [made[offset] for offset in between(wanted, 0, count)]
            passed += count
            blocks.append(block := detached(block) if passed < n else block)
        return join(blocks), passed

    def parse(self, records: Sequence[int]) -> list[Any]:
        try:
            return self.runs.get(records, self.step)
        except CONVERSION_ERRORS as error:
            self.set_page(self.page._replace(clean=False))  # From here on, go row by row.
            raise ValueError from error

    def parse_one(self, record: int) -> Any:
        if self.rows.batch.slice(record, 1).nbytes > self.limit:
            return too_large(self.limit)
        return make_one(self.rows, record, self.listing.public_paths[self.index])

    def seek(self, index: int, at: FilePosition | None, check: DataCheck) -> None:
        if not at or not at.sample.startswith(footer.DIGEST_PREFIX):
            return super().seek(index, at, check)
        # The indexed reader has saved a count of rows, and the digest of the footer.
        self.go_to(index, (0, at.used), at.used)
        check.compare_samples(
            [at.name], [at.sample], [footer.digest(footer.read_ending(self.open()))]
        )
        if check.has_other_contents:
            check.add_to_warning(
                f"Reading goes on after its first {at.used} rows, so rows are lost or repeated if "
                "you removed or added any among those"
            )
            self.go_to(index, None, 0, at.used)
            self.open()


@contextlib.contextmanager
def _unpacked(file: File) -> Iterator[Any]:
    """Yield a temporary copy of a compressed file, as Parquet is read from its end."""
    if file.stream().read(4) not in (b"PAR1", b"PARE"):  # Do not fill the disk to find that out.
        raise Damage(f"offset 0: {NOT_PARQUET} (it does not start as one)")
    with tempfile.TemporaryFile() as copy:
        copy.writelines(file.chunks())
        yield copy
