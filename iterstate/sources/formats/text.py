"""Lines of text, and blocks of whole lines for the other text formats, in any encoding.

Lines are cut before they are decoded, because a saved state holds a byte offset and
`io.TextIOWrapper` cannot tell one.
"""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..files.file import Damage, File
from .reader import Bad, Page, Reader, too_large

_BLOCK_BYTES = 1 << 17


class Cursor(NamedTuple):
    """The start of a line, with what is needed to read on from there. Saved states hold it."""

    offset: int
    line: int
    encoding: str
    newline: str


class Lines(Reader):
    kind, unit = "read_lines", "line"
    skips_blank_lines = False  # If so, a block that is all blank is not even split.

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        if cursor is None:
            cursor = start_of(file, self.config["encoding"], self.limit)
        start = Cursor(*cursor)
        _, line, self.encoding, self.newline = start
        for offset, stored in stored_blocks(file, start, self.limit):
            cursor = offset, line, *start[2:]
            if isinstance(stored, Bad):
                yield Page(cursor, [stored], [line], clean=False)
                line += 1
            elif (block := to_utf8(stored, start)).isspace() and self.skips_blank_lines:
                line += block.count(self.newline.encode())
            else:
                lines = split(block, self.newline)
                yield Page(cursor, lines, range(line, line + len(lines)), stored=stored)
                line += len(lines)

    def locate(self, file: File, page: Page, kept: Sequence[int]) -> tuple[list[int], list[bytes]]:
        cursor, block = Cursor(*page.cursor), page.stored
        starts, stops = spans(block, cursor)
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
            return undecodable(self.encoding)


def check_encoding(encoding: str) -> str:
    """Return the name of a codec that can start at any line, and so expects no byte order mark."""
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        name += "-le" if name in ("utf-16", "utf-32") else ""
        newline = "\n".encode(name)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not a text encoding") from None
    if newline.strip(b"\0") != b"\n" or name.startswith(("iso2022", "utf-7", "hz")):
        raise ValueError(f"encoding={encoding!r} cannot be read line by line. Convert the files")
    return name


def undecodable(encoding: str) -> Bad:
    return Bad(f"the bytes are not {encoding}. Name the file's encoding with encoding=")


def start_of(file: File, encoding: str, limit: int) -> Cursor:
    """Return the cursor of the first line. A byte order mark overrules `encoding`."""
    head = file.stream().read(4)
    detected = json.detect_encoding(head)
    if offset := len("".encode(detected)):  # Empty text encodes to the byte order mark alone.
        # A restore starts after the mark, so the cursor has to name the byte order.
        encoding = check_encoding(detected if head[0] in b"\xef\xff" else f"{detected}-be")
    elif encoding == "utf-8" != detected and head.count(0) in (2, 3):
        # Such bytes are valid UTF-8 too, and would silently give text that is full of NULs.
        raise Damage(f'line 1: this does not look like UTF-8. Try encoding="{detected}"')
    has_cr, size = False, 0
    with contextlib.suppress(Damage):  # The reader raises it later, after the good lines.
        for text in codecs.iterdecode(file.chunks(offset), encoding, "replace"):
            has_cr, size = has_cr or "\r" in text, size + len(text)
            if "\n" in text or (size > limit + 1 and not has_cr):
                return Cursor(offset, 1, encoding, "\n")
    return Cursor(offset, 1, encoding, "\r" if has_cr else "\n")


def stored_blocks(file: File, cursor: Cursor, limit: int) -> Iterator[tuple[int, bytes | Bad]]:
    """Yield blocks of whole lines in the file's encoding, each with its offset.

    A line of more than `limit` bytes is replaced by a `Bad`. That is yielded as soon as the limit
    is passed, so an endless line is never held in memory.
    """
    offset = position = cursor.offset
    newline, cr = cursor.newline.encode(cursor.encoding), "\r".encode(cursor.encoding)
    unfinished, skipping_line = bytearray(), False
    # No piece is larger than the limit, so only a line that spans pieces can be too long.
    for piece in _pieces(file.chunks(offset), min(_BLOCK_BYTES, limit), len(newline)):
        start, position = position, position + len(piece)
        first = _find(piece, newline, last=False)
        if not skipping_line:
            unfinished += piece if first < 0 else piece[:first]
            if skipping_line := len(unfinished) - len(cr) * unfinished.endswith(cr) > limit:
                unfinished.clear()
                yield offset, too_large(limit)
        if first < 0:
            continue
        if skipping_line:
            first += len(newline)
            offset, skipping_line = start + first, False
        end = _find(piece, newline, last=True) + len(newline)
        if data := b"".join([unfinished, memoryview(piece)[first:end]]):
            yield offset, data
        offset, unfinished = start + end, bytearray(piece[end:])
    if unfinished:
        yield offset, bytes(unfinished)


def split(block: bytes, newline: str) -> list[bytes]:
    """Return the lines of a block with their ends. `readlines` is the fastest way to do so."""
    return io.BytesIO(block).readlines() if newline == "\n" else block.splitlines(keepends=True)


def spans(block: bytes, cursor: Cursor) -> tuple[list[int], list[int]]:
    """Return where each line of a stored block starts, and where it stops before its line end."""
    ends = (cursor.newline + "\r").encode(cursor.encoding)
    width = len(ends) // 2
    newline, cr = np.frombuffer(ends, f"u{width}")
    units = np.frombuffer(block, f"u{width}", len(block) // width)
    stops = np.flatnonzero(units == newline)
    starts = np.append(0, stops + 1)
    stops -= (stops > starts[:-1]) & (units[stops - 1] == cr)
    return (starts * width).tolist(), [*(stops * width).tolist(), len(block)]


def _pieces(chunks: Iterator[bytes], size: int, width: int) -> Iterator[bytes]:
    """Cut chunks into pieces of up to `size` bytes, between code units of `width` bytes."""
    size, rest = max(width, size - size % width), b""
    for chunk in chunks:
        chunk = rest + chunk
        end = len(chunk) - len(chunk) % width
        yield from (chunk[at : min(at + size, end)] for at in range(0, end, size))
        rest = chunk[end:]
    yield rest


def _find(data: bytes, newline: bytes, last: bool) -> int:
    """Find the first or last line end, passing over matches that straddle two code units."""
    at = data.rfind(newline) if last else data.find(newline)
    while at > 0 and at % len(newline):
        at = data.rfind(newline, 0, at + len(newline) - 1) if last else data.find(newline, at + 1)
    return at


def to_utf8(data: bytes, cursor: Cursor) -> bytes:
    try:
        return data if cursor.encoding == "utf-8" else data.decode(cursor.encoding).encode()
    except UnicodeDecodeError:
        # The error belongs to one record, which may be skipped. So the lines that hold bad bytes
        # are passed on as invalid UTF-8, and fail when their turn comes.
        replaced, ignored = (
            split(data.decode(cursor.encoding, errors).encode(), cursor.newline)
            for errors in ("replace", "ignore")
        )
        pairs = zip_longest(replaced, ignored, fillvalue=b"")
        return b"".join(a if a == b else a.replace("\ufffd".encode(), b"\xff") for a, b in pairs)
