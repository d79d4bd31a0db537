"""JSON Lines."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from ..core import trees
from ..core.stage import Block
from .file import Damage, File
from .lines import Lines
from .reader import Bad, Page

_SHORT = 1024  # Going through a longer line twice costs more than keeping and copying its value.


class JsonLines(Lines):
    """msgspec parses what it can, and the lines that it refuses go to `json.loads`."""

    kind = "read_jsonl"

    def setup(self) -> None:
        import msgspec

        super().setup()
        self.decode = msgspec.json.Decoder().decode
        self.check = msgspec.json.Decoder(msgspec.Raw).decode
        self.sealed = False

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        pages: Iterator[Page] = filter(
            _has_records, map(_without_blanks, super().scan(file, cursor))
        )
        if cursor is None:
            first = list(islice(pages, 1))
            line = first[0].records[0].strip() if first and first[0].clean else b""
            if line[:1] == b"[" and len(first[0].records) == 1:
                first += islice(pages, 1)
            alone = sum(len(page.records) for page in first) == 1
            if line[:1] == b"[" and (alone or line[-1:] in b"[{,}"):
                raise Damage(
                    f"line {first[0].places[0]}: the file is one JSON array, not JSON Lines with "
                    "one value on each line (`jq -c '.[]'` converts it)"
                )
            pages = chain(first, pages)
        yield from pages

    def parse(self, records: list[Any]) -> list[Any]:
        if not self.sealed:
            return list(map(self.decode, records))
        short = [line for line in records if len(line) < _SHORT]
        b"".join(short).decode()  # The check of the syntax leaves this one out.
        deque(map(self.check, short), 0)
        if len(short) == len(records):
            return short
        return [line if len(line) < _SHORT else self.decode(line) for line in records]

    def seal(self) -> Callable[[Block], Block]:
        """A short line that is valid stands in for its value, which is never bytes."""
        self.sealed = True
        return self.unseal

    def unseal(self, block: Block) -> Block:
        lines = [x for x in block if type(x) is bytes]
        try:
            values: list[Any] = self.decode(b"[%b]" % b",".join(lines))
        except ValueError:
            values = list(map(json.loads, lines))
        if len(values) == len(block):
            return values
        parsed = iter(values)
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


def _has_records(page: Page) -> bool:
    return bool(page.records)


def _without_blanks(page: Page) -> Page:
    lines = page.records
    if not page.clean or not any(map(bytes.isspace, lines)):
        return page
    kept = [i for i, line in enumerate(lines) if line.strip()]
    return Page(page.cursor, [lines[i] for i in kept], [page.places[i] for i in kept])
