"""Lines of text."""

from collections.abc import Iterator
from typing import Any

from ..filesystem.file import File
from . import text
from .reader import Bad, Page, Reader


class Lines(Reader):
    kind, unit = "read_lines", "line"
    skips_blank_lines = False  # If so, a block that is all blank is not even split.

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        if cursor is None:
            cursor = text.start_of(file, self.config["encoding"], self.limit)
        start = text.Cursor(*cursor)
        _, line, self.encoding, self.newline = start
        for offset, block in text.blocks(file, start, self.limit):
            if self.skips_blank_lines and not isinstance(block, Bad) and block.isspace():
                line += block.count(self.newline.encode())
                continue
            lines = [block] if isinstance(block, Bad) else text.split(block, self.newline)
            numbers = range(line, line + len(lines))
            yield Page((offset, line, *start[2:]), lines, numbers, not isinstance(block, Bad))
            line = numbers.stop

    def parse(self, records: list[Any]) -> list[Any]:
        joined = b"".join(records).decode()
        lines = (joined.replace("\r\n", "\n") if "\r" in joined else joined).split(self.newline)
        return lines[: len(records)]

    def parse_one(self, record: Any) -> Any:
        try:
            return Lines.parse(self, [record])[0]
        except UnicodeDecodeError:
            return text.undecodable(self.encoding)
