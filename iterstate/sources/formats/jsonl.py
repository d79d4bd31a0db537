"""JSON Lines."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from ...engine.stage import Block
from ...store import trees
from ..filesystem.file import Damage, File
from .lines import Lines
from .reader import Bad, Page

_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*\{.*\}\s*\]", re.DOTALL)
_SHORT = 1024  # Going through a longer line twice costs more than keeping and copying its value.


class JsonLines(Lines):
    """msgspec parses what it can, and the lines that it refuses go to `json.loads`."""

    kind = "read_jsonl"
    skips_blank_lines = True

    def setup(self) -> None:
        import msgspec

        super().setup()
        self.decoder = msgspec.json.Decoder()
        self.check = msgspec.json.Decoder(msgspec.Raw).decode
        self.sealed = False

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        pages = super().scan(file, cursor)
        if cursor is None:
            pages = chain(_refuse_json_array(pages), pages)
        yield from filter(_has_records, map(self.seal_page if self.sealed else _no_blanks, pages))

    def parse(self, records: list[Any]) -> list[Any]:
        return records if self.sealed else list(map(self.decoder.decode, records))

    def seal(self) -> Callable[[Block], Block]:
        """A short line that is valid stands in for its value, which is never bytes."""
        self.sealed = True
        return self.unseal

    def seal_page(self, page: Page) -> Page:
        """A page of elements; or else of lines, which is not clean and so goes to `parse_one`."""
        if not page.clean:
            return page
        lines = page.records
        short = [line for line in lines if len(line) < _SHORT]
        try:
            deque(map(self.check, short), 0)
            b"".join(short).decode()  # The check of the syntax leaves this one out.
            if len(short) == len(lines):
                return page
            decode = self.decoder.decode
            return page._replace(records=[x if len(x) < _SHORT else decode(x) for x in lines])
        except (ValueError, RecursionError):
            rest = _no_blanks(page)
        return page._replace(clean=False) if rest is page else self.seal_page(rest)

    def unseal(self, block: Block) -> Block:
        try:
            return self.decoder.decode_lines(b"\n".join(block))
        except ValueError:
            return list(map(json.loads, block))
        except TypeError:  # Not all are stand-ins.
            parsed = iter(self.unseal([x for x in block if type(x) is bytes]))
            return [next(parsed) if type(x) is bytes else trees.copy(x) for x in block]

    def parse_one(self, record: Any) -> Any:
        line = super().parse_one(record)
        try:
            value = line if type(line) is Bad else json.loads(line)
        except json.JSONDecodeError as error:
            return Bad(f"this is not JSON ({error.msg}, column {error.colno})")
        except (ValueError, RecursionError) as error:
            return Bad(f"this JSON cannot be read ({error})")
        stands_in = self.sealed and type(value) is not Bad and len(record) < _SHORT
        return record if stands_in else value


def _refuse_json_array(pages: Iterator[Page]) -> list[Page]:
    """Raise if the file is one JSON array, or else return the pages that it took to tell."""
    pages = filter(_has_records, map(_no_blanks, pages))
    taken = list(islice(pages, 1))
    first = taken[0].records[0].strip() if taken and taken[0].clean else b""
    unfinished = first.startswith(b"[") and first[-1] in b"[{,}"
    if not unfinished and not _ARRAY_OF_OBJECTS.fullmatch(first):
        return taken
    while sum(len(page.records) for page in taken) < 3 and (page := next(pages, None)):
        taken.append(page)
    following = list(islice(chain.from_iterable(page.records for page in taken), 1, 3))
    # Inside an array, whole values cannot follow each other without a comma, or end the file.
    if not following or (unfinished and not all(map(_is_json, following))):
        raise Damage(
            f"line {taken[0].places[0]}: the file is one JSON array, not JSON Lines with "
            "one value on each line (`jq -c '.[]'` converts it)"
        )
    return taken


def _is_json(line: bytes | Bad) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        if not isinstance(line, Bad):
            json.loads(line)
            return True
    return False


def _has_records(page: Page) -> bool:
    return bool(page.records)


def _no_blanks(page: Page) -> Page:
    lines = page.records
    if not page.clean or not any(map(bytes.isspace, lines)):
        return page
    kept = [i for i, line in enumerate(lines) if line.strip()]
    return Page(page.cursor, [lines[i] for i in kept], [page.places[i] for i in kept])
