"""Lines of text."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..files.file import File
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
        for offset, stored in text.stored_blocks(file, start, self.limit):
            cursor = offset, line, *start[2:]
            if isinstance(stored, Bad):
                yield Page(cursor, [stored], [line], clean=False)
                line += 1
            elif (block := text.to_utf8(stored, start)).isspace() and self.skips_blank_lines:
                line += block.count(self.newline.encode())
            else:
                lines = text.split(block, self.newline)
                yield Page(cursor, lines, range(line, line + len(lines)), stored=stored)
                line += len(lines)

    def locate(self, file: File, page: Page, kept: Sequence[int]) -> tuple[list[int], list[bytes]]:
        cursor, block = text.Cursor(*page.cursor), page.stored
        starts, stops = text.spans(block, cursor)
        lines = [page.places[i] - cursor.line for i in kept]
        offsets = [cursor.offset + starts[i] for i in lines]
        return offsets, [block[starts[i] : stops[i]] for i in lines]

    @staticmethod
    def decode(stored: list[bytes], encoding: str) -> list[Any]:
        return [line.decode(encoding) for line in stored]

    def parse(self, records: list[Any]) -> list[Any]:
        joined = b"".join(records).decode()
        lines = (joined.replace("\r\n", "\n") if "\r" in joined else joined).split(self.newline)
        return lines[: len(records)]

    def parse_one(self, record: Any) -> Any:
        try:
            return Lines.parse(self, [record])[0]
        except UnicodeDecodeError:
            return text.undecodable(self.encoding)
