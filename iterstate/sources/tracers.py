"""Which record of which file a source has given."""

import functools
from bisect import bisect_right
from typing import Any

from ..engine.tracers import Origin, Record, Tracer, WholeFile


class FileTracer(Tracer):
    """For an indexed source of files, whose inventory has the position at which each one starts."""

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.inventory = stage.node.recipe.plan.inventory

    def record_at(self, position: int) -> tuple[int, Record]:
        inventory = self.inventory
        index = bisect_right(inventory.starts, position) - 1
        path = inventory.listing.public_paths[inventory.places[index]]
        return index, Record(path, position - inventory.starts[index])

    def take(self, position: int) -> Origin:
        return self.record_at(position)[1]


class PathTracer(FileTracer):
    def take(self, position: int) -> Origin:
        return WholeFile(*super().take(position))


class ReaderTracer(FileTracer):
    def take(self, position: int) -> Origin:
        reader = self.stage
        return Record(reader.listing.public_paths[reader.index], reader.before + reader.used - 1)

    def _take_at(self, position: int) -> Origin:
        return super().take(position)


class IndexedTracer(FileTracer):
    """An index leaves out bad records. They are counted all the same, as a reader counts them."""

    def take(self, position: int) -> Origin:
        index, record = self.record_at(position)
        files = self.stage.files
        if not files.headers[index].skipped:
            return record
        return functools.partial(_counting_bad_records, files, index, record)


def _counting_bad_records(files: Any, index: int, record: Record) -> Record:
    return record._replace(number=record.number + bisect_right(files.gaps(index), record.number))
