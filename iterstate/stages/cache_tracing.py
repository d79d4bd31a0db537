"""What runs in place of a cache while elements are followed back to their records."""

from typing import Any

from ..engine.blocks import Block, Offsets
from ..engine.tracers import Origin, Selected, Unknown
from ..store import codec, trees
from .cache import Cache
from .cache_pieces import Span


class _CacheTracer(Selected):
    def take(self, position: int) -> Origin:
        origin, label = super().take(position), self.stage.node.recipe.label
        if self.stage.is_stale:
            return Unknown(f"{label}, holds an element that its upstream does not give")
        return origin


class TracingCache(Cache):
    """A cache has no origins, so this computes each element again. It never stores one.

    Where the cache holds an element, that is the one to give, as the run has done.
    """

    tracer = _CacheTracer
    spans: list[Span] | None = None  # Those of the pieces to come, the next one last.
    is_stale = False  # Whether the last element is not the one that the upstream gives.
    has_failed = False  # Whether the upstream has raised for an element that is stored.

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and (block := self.element_at(self.node.position + len(out))):
            out += block
        return out

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        length = self.node.recipe.length
        if offsets or length is None:
            return None
        return [], max(0, min(n, length - self.node.position))

    def element_at(self, at: int) -> Block:
        if (stored := self.stored_at(at)) is None:
            self.is_stale = False
            return self.computed_at(at)
        if stored and not self.node.is_passing:  # type: ignore[attr-defined]
            self.is_stale = self.has_failed or not self.agrees(at, stored)
        return stored

    def agrees(self, at: int, stored: Block) -> bool:
        try:
            return codec.fingerprint(stored) == codec.fingerprint(self.computed_at(at))
        except Exception:  # The run has not met this error, as it read from the cache.
            self.has_failed = True
            self.close()
            return False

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
