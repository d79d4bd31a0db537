"""The upstream's first epoch, kept in memory or on disk.

A cache is a set of immutable pieces, each a span of elements with the upstream's state after it.
Whoever needs an element that no piece holds computes it and adds a piece, so nobody waits or locks.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from ..engine import Context, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets
from ..engine.functions.values import is_path
from ..engine.restore.explain import needs_allow
from ..engine.saved import flatten, to_saved, unflatten
from ..engine.stats import counts
from ..errors import CorruptError, UnstorableError, quoted, warn
from ..store import codec, frames, trees, urls
from ..store.storage import Folder, open_store

log = logging.getLogger("iterstate")

_LEAST_ELEMENTS = 64
_MOST_BYTES = 32 << 20
_PIECE_NAME = re.compile(r"(\d+)-(\d+)\.piece")
_REQUIRED = "elements", "after", "last"


class Piece(NamedTuple):
    elements: list[Any]
    after: Any  # The upstream's snapshot or SavedStage after them; None if it could not be stored.
    last: bool
    counts: Any = None  # For each element, those of the mixes upstream after it, if it has any.


Span: TypeAlias = tuple[int, int]  # The positions at which a piece starts and stops.


class Cache(Stage):
    """Its state is its position, and the counts of any mix. `upstream` only says what is cached."""

    one_to_one = True

    def __init__(self, upstream: Node, store: "_Memory | Folder", key: str) -> None:
        self.upstream, self.store, self.key = upstream, store, key
        self.filler: Node | None = None  # A second upstream, which runs where there is no piece.
        self.piece, self.span = Piece([], None, False), (0, 0)  # The one being read or filled.
        self.piece_bytes = self.element_bytes = 0
        self.may_have_counts = counts.may_have_counts(upstream.recipe)
        self.counts: list[Any] = []  # Of the mixes upstream, after the last element that was given.
        self.last: list[Any] = []  # The stored copy of that element.
        self.restored: Any = None  # The stored form of a `_Place`, until an element is given.
        self.is_writable = True

    @functools.cached_property
    def deciding(self) -> str:
        """A digest of the functions that decide the positions in a disk cache, if there are any."""
        recipes = () if isinstance(self.store, _Memory) else _deciding(self.node.recipe.inputs[0])
        found = [one.functions.for_cache() for one in recipes]
        return str(codec.fingerprint(found)) if found else ""

    def identify_functions(self) -> list[Any]:
        recipes = self.node.recipe.inputs[0].walk(every_lane=True)
        return [found for one in recipes if (found := one.functions.for_cache())]

    @functools.cached_property
    def pieces(self) -> "dict[Span, Piece] | _OnDisk":
        recipe, context = self.node.recipe, self.node.context
        opened_as = context.opened_as if recipe.may_be_random else ()
        identity = [context.lane, opened_as, sorted(context.skipped_failures)]
        if isinstance(self.store, _Memory):
            return self.store.setdefault(repr(identity), {})
        # A restore closes the stages that are to run in a worker, so new ones are asked.
        with contextlib.closing(self.node.build(recipe.inputs[0], self.upstream.context)) as fresh:
            found = [(n.recipe.label, n.stage.data_fingerprint()) for n in fresh.walk()]
        found.append(("the input of an interleave", codec.fingerprint(context.opened_for)))
        if not self.key and (unknown := [label for label, value in found if value is None]):
            raise ValueError(
                f"the cache in {quoted(recipe.plan.options['path'])} cannot tell whether the data "
                f"of {unknown[0]}, has changed, so it could give old elements. Give cache() a key, "
                "and change the key whenever the data changes"
            )
        prints = [x for _, x in found[:-1] if x != ()] + [found[-1][1] or context.opened_as]
        outline = to_saved(self.upstream.snapshot()).outline()
        self.functions = self.identify_functions()
        outline += self.functions
        everything = [identity, outline, prints, recipe.has("moves_to_device"), self.key]
        codec.pack(everything, "the settings before the cache")  # It raises if that cannot be done.
        return _OnDisk(self.store, str(codec.fingerprint(everything)))

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while asked := n - len(out):
            at, (start, stop) = self.node.position + len(out), self.span
            if start <= at < stop:
                stored = self.piece.elements[at - start : at - start + asked]
                out += trees.copy_each(stored)
                self.last = stored[-1:]
                self.recall_counts(self.node.position + len(out))
            elif self.piece.last and at >= stop:
                if self.may_have_counts and self.piece.after:  # A filter may have read on.
                    self.counts = counts.saved_form(counts.counts_in(self.piece.after))
                break
            elif self.filler:
                out += self.fill(self.filler, 1 if self.may_have_counts else asked)
            else:
                self.seek(at)
        return out

    def recall_counts(self, position: int) -> None:
        piece, (start, stop) = self.piece, self.span
        if piece.counts:
            self.counts = piece.counts[position - start - 1]
        elif self.may_have_counts and position == stop and piece.after:  # It is an old piece.
            self.counts = counts.saved_form(counts.counts_in(piece.after))

    def seek(self, at: int) -> None:
        """Take the piece that holds `at`, or else run the upstream from the nearest one before."""
        spans = sorted((span for span in list(self.pieces) if span[0] <= at), key=lambda s: s[::-1])
        after = None
        for span in reversed(spans):
            if piece := self.pieces.get(span):
                if span[1] > at or piece.last:
                    self.piece, self.span = piece, span
                    return
                after = piece.after
                break
        self.piece, self.span = Piece([], None, False), (at, at)
        self.filler = filler = self.node.build(self.node.recipe.inputs[0], self.upstream.context)
        if after:
            filler.load(to_saved(after))
        filler.read_selected(at - filler.position)

    def fill(self, filler: Node, n: int) -> Block:
        block = filler.read(n)
        (start, stop), elements = self.span, self.piece.elements
        if block and isinstance(self.pieces, _OnDisk):
            if len(elements) < 8 or stop // 32 != (stop + len(block)) // 32:  # A sample will do.
                self.element_bytes = codec.pack(block[0], "element").size
            self.piece_bytes += self.element_bytes * len(block)
        elements += trees.copy_each(block)
        self.last = elements[-1:] if block else self.last
        self.span = start, stop + len(block)
        last = len(block) < n or self.span[1] == self.node.recipe.length
        marks = self.piece.counts or []
        if self.may_have_counts:
            # Asking a worker process after each element would be slow, so it is asked seldom.
            if last or not self.node.context.run.has_remote_state or not filler.position % 1024:
                self.counts = counts.saved_form(counts.counts_in(filler.snapshot()))
            if block and self.counts:  # Before an interleave opens its first mix, there are none.
                marks += [[]] * (len(elements) - len(marks) - 1) + [self.counts]
        self.piece = Piece(elements, filler.snapshot(), last, marks)
        # Pieces start small, so that an early kill loses little, and grow, so that they are few.
        full = len(elements) >= max(_LEAST_ELEMENTS, start // 2) or self.piece_bytes > _MOST_BYTES
        if last or full:
            self.flush()
            if last or any(low <= self.span[1] < high for low, high in list(self.pieces)):
                self.close()
        return block

    def flush(self) -> None:
        piece, span = self.piece, self.span
        self.piece, self.span, self.piece_bytes = Piece([], None, piece.last), (span[1], span[1]), 0
        if piece.after and len(piece.elements) == span[1] - span[0] and self.may_write():
            self.pieces[span] = piece

    def may_write(self) -> bool:
        """Say whether the functions still have the values that the cache is named after."""
        is_on_disk = isinstance(self.pieces, _OnDisk)
        if self.is_writable and is_on_disk and self.identify_functions() != self.functions:
            log.warning("the cache keeps no more of this pass, as a function's values have changed")
            self.is_writable = False
        return self.is_writable

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        self.upstream.load(saved.inputs[0], rules.for_rereading("the cache"))
        if type(saved.state) is dict and self.deciding:
            self.restored = saved.state
            if rules.past and saved.state["functions"] != self.deciding:
                self.check_past(saved, rules)
        self.counts = saved.role.counts()

    def check_past(self, saved: SavedStage, rules: RestoreRules) -> None:
        """The functions may differ in something idle, such as a run's name, so an element tells."""
        with contextlib.closing(self.node.build(self.node.recipe, self.node.context)) as again:
            block = again.read_selected(saved.position, [saved.position - 1])[0]
        self.last, self.restored = list(block), None
        if [*map(_digest, block)] != [saved.state["last"]]:
            text = f"{rules.name(self.node.recipe)} follows a function that gives other results"
            if "functions" not in rules.allow:
                reason = f"Another element now stands at position {saved.position - 1}"
                raise needs_allow("functions", f"{text}. {reason}")
            rules.outcome.warnings.append(text)

    def save(self) -> Any:
        if self.last and self.deciding:
            return _Place(self.counts, self.deciding, self.last[0])
        return self.restored or self.counts or None

    @classmethod
    def plan(cls, upstream: Recipe, path: str | os.PathLike[str] | None, key: str) -> Plan:
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {key!r}")
        if upstream.endless:
            warn("cache() follows an endless pipeline, so it grows for ever. Cache before repeat")
        options = {"key": key} if path is None else {"path": os.fspath(path), "key": key}
        store = _Memory() if path is None else open_store(path)
        plan = Plan("cache", options=options, arguments=(store, key), varies_by_epoch=False)
        return plan._replace(inline_stage=ReadOnlyCache)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(passes=(0,), is_reread=True)

    def close(self) -> None:
        filler, self.filler = self.filler, None
        if filler:
            try:
                self.flush()
            except UnstorableError as error:
                log.warning("the cache could not keep its last elements: %r", error)
            finally:
                filler.close()


class ReadOnlyCache(Cache):
    """Gives an element from the cache where that has it, as the run has done. It stores none."""

    spans: list[Span] | None = None  # Those of the pieces to come, the next one last.

    def read(self, n: int) -> Block:
        out: list[Any] = []
        for at in range(self.node.position, self.node.position + n):
            stored = self.stored_at(at)
            if not (block := self.computed_at(at) if stored is None else stored):
                break
            out += block
        return out

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        length = self.node.recipe.length
        if offsets or length is None:
            return None
        return [], max(0, min(n, length - self.node.position))

    def computed_at(self, at: int) -> Block:
        if not self.filler:
            self.filler = self.node.build(self.node.recipe.inputs[0], self.upstream.context)
        self.filler.read_selected(at - self.filler.position)
        return self.filler.read(1)

    def stored_at(self, at: int) -> list[Any] | None:
        """Return a list of the stored element, an empty one at the end, or None if it is absent."""
        start, stop = self.span
        if at >= stop and not self.piece.last:
            if self.spans is None:
                self.spans = sorted(self.pieces, reverse=True)
            while self.spans and self.spans[-1][0] <= at:
                span = self.spans.pop()
                if span[1] >= at and (piece := self.pieces.get(span)):
                    self.piece, self.span = piece, span
                    return self.stored_at(at)
        if at < stop:
            return trees.copy_each(self.piece.elements[at - start : at - start + 1])
        return [] if self.piece.last else None

    def flush(self) -> None:
        pass


class _OnDisk:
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


class _Memory(dict[str, dict[Span, Piece]]):
    """The pieces of a cache without a path, for each lane. Pickling leaves them behind."""

    def __reduce__(self) -> Any:
        return _Memory, ()


class _Place(NamedTuple):
    """The state of a disk cache after a function that decides which elements come."""

    counts: list[Any]
    functions: str  # A digest of those functions.
    last: Any  # The last element that was given.

    def __call__(self) -> dict[str, Any]:
        return {"counts": self.counts, "functions": self.functions, "last": _digest(self.last)}


def _digest(element: Any) -> str:
    """Paths are left out, as data may move and each run may have its own folder."""
    return str(codec.fingerprint([x for _, x in trees.leaves(element) if not is_path(x)]))


def _deciding(recipe: Recipe, is_looked_at: bool = False) -> Iterator[Recipe]:
    """Yield the stages whose functions bear on the positions of the elements."""
    is_looked_at |= recipe.looks_at_values
    for upstream in recipe.inputs:
        yield from _deciding(upstream, is_looked_at)
    if is_looked_at and recipe.functions.given:
        yield recipe


class _CacheRole(Role, kinds=["cache"]):
    caches = keeps_all = may_read_files = True

    def counts(self) -> list[Any]:
        if isinstance(self.state, _Place):
            return self.state.counts
        return (self.state["counts"] if type(self.state) is dict else self.state) or []
