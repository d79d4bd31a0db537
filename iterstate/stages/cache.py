"""The upstream's first epoch, kept in memory or on disk.

A cache is a set of immutable pieces, each a span of elements with the upstream's state after it.
Whoever needs an element that no piece holds computes it and adds a piece, so nobody waits or locks.
"""

import functools
import logging
import os
import re
from typing import Any, NamedTuple

from ..engine.recipe import Context, Node
from ..engine.restore import Rules, Saved, Snapshot, describe, flatten, unflatten
from ..engine.stage import Block, Builtin, Unary
from ..errors import CorruptError, UnstorableError, quoted, warn
from ..store import codec, frames, trees
from ..store.storage import Folder, open_store

log = logging.getLogger("iterstate")

_LEAST_ELEMENTS = 64
_MOST_BYTES = 32 << 20


def plan(upstream: Node, path: str | os.PathLike[str] | None, key: str) -> Node:
    if not isinstance(key, str):
        raise TypeError(f"key must be a string, not {key!r}")
    if upstream.endless:
        warn("cache() follows an endless pipeline, so it grows for ever. Cache before the repeat")
    options = {"key": key} if path is None else {"path": os.fspath(path), "key": key}
    node = Node("cache", Cache, (upstream,), options=options, length=upstream.length)
    node.payload = {} if path is None else open_store(path)
    node.varies = False
    return node


class Piece(NamedTuple):
    elements: list[Any]
    after: Any  # The upstream's snapshot or Saved after them; None if it could not be stored.
    last: bool


class InMemory:
    def __init__(self) -> None:
        self.pieces: dict[tuple[int, int], Piece] = {}

    def spans(self) -> list[tuple[int, int]]:
        return list(self.pieces)

    def get(self, span: tuple[int, int]) -> Piece | None:
        return self.pieces[span]

    def put(self, span: tuple[int, int], piece: Piece) -> None:
        self.pieces[span] = piece


class OnDisk(InMemory):
    """A cache only saves time, so a piece that cannot be read or written is logged and computed."""

    def __init__(self, store: Folder, name: str) -> None:
        self.store, self.name, self.bad = store, name, set[tuple[int, int]]()

    def file(self, span: tuple[int, int]) -> str:
        return f"{self.name}/{span[0]}-{span[1]}.piece"

    def spans(self) -> list[tuple[int, int]]:
        matches = (
            re.fullmatch(r"(\d+)-(\d+)\.piece", name) for name in self.store.names(self.name)
        )
        return list({(int(match[1]), int(match[2])) for match in matches if match} - self.bad)

    def get(self, span: tuple[int, int]) -> Piece | None:
        try:
            data = self.store.get(self.file(span))
            entries = frames.read([data], len(data))
            elements, after, last = (codec.unpack(entries[name].packed) for name in Piece._fields)
            if len(elements) != span[1] - span[0]:
                raise CorruptError(f"it has {len(elements)} elements")
            return Piece(elements, after and unflatten(after), last)
        except (OSError, CorruptError, KeyError) as error:
            log.warning("the cache does without %r: %r", self.store.locate(self.file(span)), error)
            self.bad.add(span)
            return None

    def put(self, span: tuple[int, int], piece: Piece) -> None:
        try:
            after = codec.pack(flatten(describe(piece.after)))
        except UnstorableError:
            after = codec.pack(None)
        values = codec.pack(piece.elements, "the cache's elements"), after, codec.pack(piece.last)
        entries = {n: frames.Entry("cache", v) for n, v in zip(Piece._fields, values, strict=True)}
        data = b"".join(part for frame in frames.write(entries) for part in frame)
        try:
            self.store.make(self.name)
            self.store.publish(self.file(span), data, via=self.name, replace=True)
        except OSError as error:
            log.warning("the cache could not write %r: %r", self.store.locate(self.name), error)


class Cache(Unary):
    """Its state is its position. `upstream` is never read: it only says what is being cached."""

    def upstream_context(self, context: Context) -> Context:
        return context._replace(time=(0,))

    def setup(self) -> None:
        self.origin = self.upstream.snapshot()
        self.filler: Builtin | None = None  # The upstream that runs, where there is no piece.
        self.piece, self.span = Piece([], None, False), (0, 0)  # The one being read or filled.
        self.weight = self.average = 0

    @functools.cached_property
    def shelf(self) -> InMemory:
        node, context, home = self.node, self.context, self.node.payload
        identity = [context.lane, context.place if node.draws else (), sorted(context.excused)]
        if isinstance(home, dict):
            shelf: InMemory = home.setdefault(repr(identity), InMemory())
            return shelf
        probed = [stage for stage in node.walk() if stage.probe]
        probes = [stage.probe() for stage in probed if stage.probe]
        unknown = [
            stage.label for stage, found in zip(probed, probes, strict=True) if found is None
        ]
        unknown += ["the input of an interleave"] * (not codec.fingerprint(context.given))
        if unknown and not node.options["key"]:
            context.run.warn_once(
                f"the cache in {quoted(node.options['path'])} cannot tell whether the data of "
                f"{unknown[0]}, has changed, so it may give old elements. Give cache() a key, and "
                "change the key whenever the data changes"
            )
        probes += [[stage.options["pad"]] for stage in node.walk() if "pad" in stage.options]
        probes += [codec.fingerprint(context.given) or context.place]
        outline = describe(self.origin).outline()
        everything = [identity, outline, probes, node.moved, node.options["key"]]
        codec.pack(everything, "the settings before the cache")
        return OnDisk(home, str(codec.fingerprint(everything)))

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while asked := n - len(out):
            at, (start, stop) = self.position + len(out), self.span
            if start <= at < stop:
                out += trees.copy_each(self.piece.elements[at - start : at - start + asked])
            elif self.piece.last and at >= stop:
                break
            elif self.filler:
                out += self.fill(self.filler, asked)
            else:
                self.seek(at)
        return out

    def seek(self, at: int) -> None:
        """Take the piece that holds `at`, or else run the upstream from the nearest one before."""
        spans = sorted(
            (span for span in self.shelf.spans() if span[0] <= at), key=lambda s: s[::-1]
        )
        after = None
        while spans:
            span = spans.pop()
            if piece := self.shelf.get(span):
                if span[1] > at or piece.last:
                    self.piece, self.span = piece, span
                    return
                after = piece.after
                break
        self.piece, self.span = Piece([], None, False), (at, at)
        self.filler = filler = self.build_upstream(self.context)
        if after:
            filler.load(describe(after), Rules())
        filler.pick(at - filler.position)

    def fill(self, filler: Builtin, n: int) -> Block:
        block = list(filler.read(n))
        (start, stop), elements = self.span, self.piece.elements
        if block and isinstance(self.shelf, OnDisk):
            if len(elements) < 8 or stop // 32 != (stop + len(block)) // 32:  # A sample will do.
                self.average = codec.pack(block[0], "element").size
            self.weight += self.average * len(block)
        elements += trees.copy_each(block)
        self.span = start, stop + len(block)
        last = len(block) < n or self.span[1] == self.node.length
        self.piece = Piece(elements, filler.snapshot(), last)
        # Pieces start small, so that an early kill loses little, and grow, so that they are few.
        if last or len(elements) >= max(_LEAST_ELEMENTS, start // 2) or self.weight > _MOST_BYTES:
            self.flush()
            if last or any(low <= self.span[1] < high for low, high in self.shelf.spans()):
                self.close()
        return block

    def flush(self) -> None:
        piece, span = self.piece, self.span
        self.piece, self.span, self.weight = Piece([], None, piece.last), (span[1], span[1]), 0
        if piece.after and len(piece.elements) == span[1] - span[0]:
            self.shelf.put(span, piece)

    def snapshot(self) -> Snapshot:
        return (self.node, self.position, None, self.origin)

    def resume(self, saved: Saved, rules: Rules) -> None:
        self.upstream.load(saved.inputs[0], rules.reread("the cache"))

    def close(self) -> None:
        filler, self.filler = self.filler, None
        if filler:
            try:
                self.flush()
            except UnstorableError as error:
                log.warning("the cache could not keep its last elements: %r", error)
            finally:
                filler.shutdown()
