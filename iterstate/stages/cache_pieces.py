"""The pieces of a cache, and how they are kept on disk."""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from ..engine.saved import flatten, to_saved, unflatten
from ..errors import CorruptError, UnstorableError
from ..store import codec, frames, urls
from ..store.storage import Folder

log = logging.getLogger("iterstate")

_PIECE_NAME = re.compile(r"(\d+)-(\d+)\.piece")
_REQUIRED = "elements", "after", "last"


class Piece(NamedTuple):
    elements: list[Any]
    after: Any  # The upstream's snapshot or SavedStage after them; None if it could not be stored.
    last: bool
    counts: Any = None  # For each element, those of the mixes upstream after it, if it has any.


Span: TypeAlias = tuple[int, int]  # The positions at which a piece starts and stops.


class OnDisk:
    """Pieces by their span, as in a dict. A cache only saves time, so a piece that cannot be read
    or written is logged, and computed instead."""

    def __init__(self, store: Folder, name: str) -> None:
        self.store, self.name, self.bad = store, name, set[Span]()

    def file(self, span: Span) -> str:
        return f"{self.name}/{span[0]}-{span[1]}.piece"

    def __iter__(self) -> Iterator[Span]:
        matches = map(_PIECE_NAME.fullmatch, self.store.names(self.name))
        return iter({(int(match[1]), int(match[2])) for match in matches if match} - self.bad)

    def get(self, span: Span) -> Piece | None:
        try:
            data = self.store.get(self.file(span))
            entries = frames.read([data], len(data))
            elements, after, last = (codec.unpack(entries[name].packed) for name in _REQUIRED)
            if len(elements) != span[1] - span[0]:
                raise CorruptError(f"it has {len(elements)} elements")
            counts = codec.unpack(entries["counts"].packed) if "counts" in entries else None
            return Piece(elements, after and unflatten(after), last, counts)
        except (OSError, CorruptError, KeyError) as error:
            log.warning("the cache does without %r: %r", self.store.locate(self.file(span)), error)
            self.bad.add(span)
            return None

    def __setitem__(self, span: Span, piece: Piece) -> None:
        if urls.has_signature(piece.elements):
            log.warning("the cache in %r keeps no signed URLs", self.store.locate(self.name))
            return
        try:
            after = codec.pack(flatten(to_saved(piece.after)))
        except UnstorableError:
            after = codec.pack(None)
        values = codec.pack(piece.elements, "the cache's elements"), after, codec.pack(piece.last)
        entries = {n: frames.Entry("cache", v) for n, v in zip(_REQUIRED, values, strict=True)}
        if piece.counts:
            entries["counts"] = frames.Entry("cache", codec.pack(piece.counts))
        data = b"".join(part for frame in frames.write(entries) for part in frame)
        try:
            self.store.make(self.name)
            self.store.publish(self.file(span), data, via=self.name, replace=True)
        except OSError as error:
            log.warning("the cache could not write %r: %r", self.store.locate(self.name), error)
