"""JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from ...engine import Plan
from ...engine.unparsed import parse_lines
from ...store import trees
from ..files.file import Damage, File
from .reader import Bad, Page
from .text import Lines

_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*\{.*\}\s*\]", re.DOTALL)
_JSON_NAME = re.compile(r"\.json(\.(gz|zstd?|xz|bz2))?($|\?|::)", re.IGNORECASE)
_DECODER = msgspec.json.Decoder()
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
_SHORT = 1024  # Going through a longer line twice costs more than keeping and copying its value.


class JsonLines(Lines):
    """msgspec parses what it can, and the lines that it refuses go to `json.loads`."""

    kind = "read_jsonl"
    skips_blank_lines = True
    # A shuffle buffer asks for items in place of elements. An item is a short line that is known to
    # be valid, or else the line's value, which is never bytes.
    gives_items = False
    gives_raw = False  # Other elements may be mixed in on the way, so a line is a `msgspec.Raw`.

    @classmethod
    def plan(cls, *arguments: Any, **settings: Any) -> Plan:
        return super().plan(*arguments, **settings)._replace(make_elements=_parse_items)

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        pages = super().scan(file, cursor)
        if not self.builds_index:
            self.gives_raw = self.node.context.takes_unparsed
            self.gives_items = self.gives_raw or self.node.context.wants_items
        if cursor is None:
            pages = chain(_refuse_json_array(pages, file.path), pages)
        tidy = self.page_of_items if self.gives_items else _no_blanks
        yield from (page for page in map(tidy, pages) if page.records)

    def parse(self, records: list[Any]) -> list[Any]:
        return records if self.gives_items else list(map(_DECODER.decode, records))

    @staticmethod
    def decode(stored: list[bytes], encoding: str) -> list[Any]:
        lines = stored if encoding == "utf-8" else Lines.decode(stored, encoding)
        try:
            return list(map(_DECODER.decode, lines))
        except (ValueError, RecursionError):
            return list(map(json.loads, Lines.decode(stored, encoding)))

    def page_of_items(self, page: Page) -> Page:
        """A page of items. If a line is bad, the page is not clean, and so goes to `parse_one`."""
        if not page.clean:
            return page
        lines = page.records
        is_all_short = max(map(len, lines), default=0) < _SHORT
        short = lines if is_all_short else [line for line in lines if len(line) < _SHORT]
        try:
            checked = list(map(_check_syntax, short))
            b"".join(short).decode()  # The check of the syntax leaves this one out.
            items: list[Any] = checked if self.gives_raw else short
            if not is_all_short:
                rest_of_short, decode = iter(items), _DECODER.decode
                items = [next(rest_of_short) if len(x) < _SHORT else decode(x) for x in lines]
            return page._replace(records=items)
        except (ValueError, RecursionError):
            rest = _no_blanks(page)
        return page._replace(clean=False) if rest is page else self.page_of_items(rest)

    def parse_one(self, record: Any) -> Any:
        line = super().parse_one(record)
        try:
            value = line if type(line) is Bad else json.loads(line)
        except json.JSONDecodeError as error:
            return Bad(f"this is not JSON ({error.msg}, column {error.colno})")
        except (ValueError, RecursionError) as error:
            return Bad(f"this JSON cannot be read ({error})")
        is_item = (
            self.gives_items
            and not self.gives_raw
            and type(value) is not Bad
            and len(record) < _SHORT
        )
        return record if is_item else value


def _parse_items(items: list[Any]) -> list[Any]:
    try:
        return parse_lines(items)
    except TypeError:  # Not all are lines.
        parsed = iter(_parse_items([x for x in items if type(x) is bytes]))
        return [next(parsed) if type(x) is bytes else trees.copy(x) for x in items]


def _refuse_json_array(pages: Iterator[Page], path: str) -> list[Page]:
    """Raise if the file is one JSON array, or else return the pages that it took to tell."""
    pages = (page for page in map(_no_blanks, pages) if page.records)
    taken = list(islice(pages, 1))
    first = taken[0].records[0].strip() if taken and taken[0].clean else b""
    unfinished = first.startswith(b"[") and first[-1] in b"[{,}"
    named_as_json = first.startswith(b"[") and _JSON_NAME.search(path)
    if not unfinished and not named_as_json and not _ARRAY_OF_OBJECTS.fullmatch(first):
        return taken
    while sum(len(page.records) for page in taken) < 3 and (page := next(pages, None)):
        taken.append(page)
    following = list(islice(chain.from_iterable(page.records for page in taken), 1, 3))
    # Inside an array, whole values cannot follow each other without a comma, or end the file.
    if not following or (unfinished and not all(map(_is_json, following))):
        problem = "the file is one JSON array, not JSON Lines with one value on each line"
        raise Damage(f"line {taken[0].places[0]}: {problem}. Use read_files(path, json.load)")
    return taken


def _is_json(line: bytes | Bad) -> bool:
    try:
        json.loads(b"" if isinstance(line, Bad) else line)
    except (ValueError, RecursionError):
        return False
    return True


def _no_blanks(page: Page) -> Page:
    lines = page.records
    if not page.clean or not any(map(bytes.isspace, lines)):
        return page
    kept = [i for i, line in enumerate(lines) if line.strip()]
    return page._replace(records=[lines[i] for i in kept], places=[page.places[i] for i in kept])
