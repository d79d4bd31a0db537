"""Text files as runs of whole lines in UTF-8, whatever their encoding and line ends."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import NamedTuple

from .file import Damage, File
from .reader import Bad, too_large

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
_RUN_BYTES = 1 << 17

# Bytes that do not decode become 0xFF, which is never valid UTF-8. So the error comes at its line.
codecs.register_error("iterstate.poison", lambda error: ("\udcff", error.end))


class Cursor(NamedTuple):
    offset: int
    line: int
    encoding: str
    newline: str


def check_encoding(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
        name = _WITHOUT_MARK.get(name, name)
        newline = "\n".encode(name)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not a text encoding") from None
    if newline.strip(b"\0") != b"\n" or name.startswith(("iso2022", "utf-7", "hz")):
        raise ValueError(f"encoding={encoding!r} cannot be read line by line. Convert the files")
    return name


def undecodable(encoding: str) -> Bad:
    return Bad(f"the bytes are not {encoding}. Name the file's encoding with encoding=")


def start_of(file: File, encoding: str, limit: int) -> Cursor:
    """Find the encoding, where a byte order mark overrules the argument, and the line end."""
    head, offset = file.stream().read(4), 0
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            encoding, offset = name, len(mark)
            break
    if encoding == "utf-8" and head.count(0) == 2 and b"\0\0" in (head[::2], head[1::2]):
        order = "be" if head[0] == 0 else "le"
        raise Damage(f'line 1: this looks like UTF-16. Give encoding="utf-16-{order}"')
    decoder, has_cr, seen = codecs.getincrementaldecoder(encoding)("ignore"), False, 0
    with contextlib.suppress(Damage):  # It comes again, after the lines before it.
        for chunk in file.chunks(offset):
            text, seen = decoder.decode(chunk), seen + len(chunk)
            has_cr = has_cr or "\r" in text
            if "\n" in text or (seen > limit + 4 and not has_cr):
                return Cursor(offset, 1, encoding, "\n")
    return Cursor(offset, 1, encoding, "\r" if has_cr else "\n")


def runs(file: File, cursor: Cursor, limit: int) -> Iterator[tuple[Cursor, list[bytes] | Bad]]:
    """Lines with their ends, some at a time. A long one comes as Bad, before its end is read."""
    offset, line, encoding, newline = cursor
    end, wide_cr = newline.encode(encoding), "\r".encode(encoding)
    width = len(end)
    step = max(
        width, min(_RUN_BYTES, limit) // width * width
    )  # Only a run's first line can be longer.
    held, refused, odd = bytearray(), 0, b""

    for chunk in file.chunks(offset):
        chunk = odd + chunk if odd else chunk
        whole = len(chunk) - len(chunk) % width
        odd = chunk[whole:]
        for at in range(0, whole, step):
            piece = chunk[at : min(at + step, whole)]
            first = _find(piece, end, last=False)
            tail = piece if first < 0 else piece[:first]
            size = len(held) + len(tail)
            if (
                not refused
                and size > limit
                and size - width * (tail or held).endswith(wide_cr) > limit
            ):
                yield Cursor(offset, line, encoding, newline), too_large(limit)
                refused, held = len(held) + 1, bytearray()  # One more, so that it is never 0.
            if refused:
                refused += len(tail)
                if first < 0:
                    continue
                offset, line, refused = offset + refused - 1 + width, line + 1, 0
                piece = piece[first + width :]
            cut = _find(piece, end, last=True) + width if first >= 0 else 0
            if cut < width:
                held += piece
                continue
            lines = _lines(b"".join([held, memoryview(piece)[:cut]]), encoding, newline)
            yield Cursor(offset, line, encoding, newline), lines
            offset, line = offset + len(held) + cut, line + len(lines)
            held = bytearray(piece[cut:])
    if not refused and (held or odd):
        yield Cursor(offset, line, encoding, newline), _lines(bytes(held + odd), encoding, newline)


def _find(data: bytes, end: bytes, last: bool) -> int:
    """Where a line end is, counting only those that start a character."""
    at = data.rfind(end) if last else data.find(end)
    while at > 0 and at % len(end):
        at = data.rfind(end, 0, at + len(end) - 1) if last else data.find(end, at + 1)
    return at


def _lines(data: bytes, encoding: str, newline: str) -> list[bytes]:
    if encoding != "utf-8":
        data = data.decode(encoding, "iterstate.poison").encode("utf-8", "surrogateescape")
    # readlines is several times as fast as split.
    return io.BytesIO(data).readlines() if newline == "\n" else data.splitlines(keepends=True)
