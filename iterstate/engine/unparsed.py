"""JSON that travels from a reader to a shuffle buffer as text, and is parsed as it leaves that.

Text takes less memory than its value, and needs no copy for the sake of older snapshots. A reader
may give a valid record as a `msgspec.Raw` where its context has `takes_unparsed`. No user's
function and no state sees one.
"""

import functools
import json
from typing import Any

from ..store import trees


@functools.cache
def _msgspec() -> tuple[type, Any]:
    """Return `Raw` and a decoder. `import iterstate` need not wait for them."""
    import msgspec

    return msgspec.Raw, msgspec.json.Decoder()


def parse_lines(lines: list[Any]) -> list[Any]:
    """Parse lines that are known to be valid. Those that msgspec refuses go to `json.loads`."""
    try:
        return _msgspec()[1].decode_lines(b"\n".join(lines))  # type: ignore[no-any-return]
    except ValueError:
        return [json.loads(bytes(line)) for line in lines]


def parsed(held: list[Any]) -> list[Any]:
    """Return the elements that these stand for."""
    raw, _ = _msgspec()
    if not (lines := [x for x in held if type(x) is raw]):
        return held
    values = iter(parse_lines(lines))
    return [next(values) if type(x) is raw else x for x in held]


def parsed_or_copied(held: list[Any]) -> list[Any]:
    """Return new objects for the elements that these stand for."""
    raw, _ = _msgspec()
    if raw not in map(type, held):
        return trees.copy_each(held)
    if trees.all_are(raw, held):
        return parse_lines(held)
    return parsed([x if type(x) is raw else trees.copy(x) for x in held])
