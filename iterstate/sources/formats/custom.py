"""A user's own format, given as a function that parses an open file."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ... import args
from ...engine import Plan
from ...errors import DataError, quoted
from ...store import trees
from ...store.objects import is_a
from ..files import compression
from ..files.file import Damage, File
from .reader import MAX_RECORD_BYTES, Page, Reader


class CustomFormat(Reader):
    """Each page is one record, and its cursor is that record's number in the file."""

    kind, unit = "read_files", "record"

    @classmethod
    def plan(cls, _: None, paths: Any, parse: Any, options: Any) -> Plan:  # type: ignore[override]
        plan = super().plan(None, paths, "raise", MAX_RECORD_BYTES, options)
        return plan._replace(options={**plan.options, "parse": args.function("parse", parse)})

    @staticmethod
    def detect_compression(head: bytes, path: str) -> str | None:
        """What we cannot unpack, such as a zip archive, is left to the parser."""
        return None if (kind := compression.detect(head, path)) in compression.UNSUPPORTED else kind

    def prepare_to_resume(self, file: File, cursor: Any) -> None:
        super().prepare_to_resume(file, 0)  # The parser starts at the beginning again.

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        number = cursor or 0
        try:
            records = self.node.recipe.plan.options["parse"](file.stream())
            if isinstance(records, str | bytes | Mapping) or is_a(records, "pandas", "DataFrame"):
                raise TypeError(
                    f"parse returned a {type(records).__name__}, whose keys or characters would be "
                    "the records. Return the records in it, or [value] for one record a file"
                )
            for record in islice(records, number, None):
                yield Page(number, [trees.copy(record)], [number])
                number += 1
        except Damage as damage:
            raise DataError(f"{quoted(file.path)}, {damage}") from None
        except Exception as error:
            error.add_note(f"while parsing record {number} of {quoted(file.path)}")
            raise self.node.annotate(error, self.node.position)
