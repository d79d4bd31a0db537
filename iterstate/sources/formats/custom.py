"""A user's own format, given as a function that parses an open file."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ... import args
from ...engine import Plan
from ...errors import DataError, quoted
from ...store import trees
from ..filesystem.file import Damage, File
from .reader import MAX_RECORD_BYTES, Page, Reader


class CustomFormat(Reader):
    """Each page is one record, and its cursor is that record's number in the file."""

    kind, unit = "read_files", "record"

    @classmethod
    def plan(cls, _: None, paths: Any, parse: Any, storage_options: Any) -> Plan:  # type: ignore[override]
        plan = super().plan(None, paths, "raise", MAX_RECORD_BYTES, storage_options)
        return plan._replace(options={**plan.options, "parse": args.function("parse", parse)})

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        number = cursor or 0
        try:
            records = self.node.recipe.plan.options["parse"](io.BufferedReader(_Unpacked(file)))
            for record in islice(records, number, None):
                yield Page(number, [trees.copy(record)], [number])
                number += 1
        except Damage as damage:
            raise DataError(f"{quoted(file.path)}, {damage}") from None
        except Exception as error:
            error.add_note(f"while parsing record {number} of {quoted(file.path)}")
            raise self.node.annotate(error, self.node.position)


class _Unpacked(io.RawIOBase):
    """The content of a file. A seek in a compressed one unpacks it again from its start."""

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.path
        self.offset, self.stream = 0, file.stream()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.stream.readinto1(buffer)
        self.offset += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            file = self.file
            offset += sum(map(len, file.chunks())) if file.compression() else file.size
        elif whence == io.SEEK_CUR:
            offset += self.offset
        if offset != self.offset:
            self.offset, self.stream = max(offset, 0), self.file.stream(max(offset, 0))
        return self.offset
