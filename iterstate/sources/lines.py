"""Lines of text."""

from collections.abc import Iterator
from typing import Any

from . import text
from .file import File
from .reader import Bad, Page, Reader


class Lines(Reader):
    kind, unit = "read_lines", "line"

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        if cursor is None:
            cursor = text.start_of(file, self.node.settings["encoding"], self.limit)
        self.encoding, self.newline = cursor[2:]
        for start, data in text.runs(file, text.Cursor(*cursor), self.limit):
            lines = [data] if isinstance(data, Bad) else data
            numbers = range(start.line, start.line + len(lines))
            yield Page(tuple(start), lines, numbers, not isinstance(data, Bad))

    def parse(self, records: list[Any]) -> list[Any]:
        joined = b"".join(records).decode()
        lines = (joined.replace("\r\n", "\n") if "\r" in joined else joined).split(self.newline)
        return lines[: len(records)]

    def parse_one(self, record: Any) -> Any:
        try:
            return Lines.parse(self, [record])[0]
        except UnicodeDecodeError:
            return text.undecodable(self.encoding)
