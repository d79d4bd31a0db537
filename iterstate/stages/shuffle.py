"""A full shuffle of an indexed pipeline."""

import numpy as np

from .. import args
from ..engine.draws import Permutation, Positions, make_key
from ..engine.recipe import ENDLESS, Context, Node
from ..engine.restore import Rules, Saved, Snapshot
from ..engine.stage import Block, Indexed, Unary
from ..errors import MismatchError

_WINDOW = 1 << 14


def plan(upstream: Node, seed: int, reshuffle: bool) -> Node:
    if not upstream.indexed:
        culprit = next(node for node in upstream.walk() if not node.indexed)
        raise ValueError(
            f"a full shuffle fetches elements by position, which {culprit.label}, does not allow. "
            "Give a buffer, as in shuffle(buffer=10_000), or shuffle earlier"
        )
    if upstream.length == ENDLESS:
        raise ValueError("an endless pipeline has no full shuffle. Shuffle before the repeat")
    if upstream.length >= 2**63:
        raise ValueError(f"a full shuffle takes fewer than 2**63 elements, not {upstream.length}")
    settings = {"seed": args.whole("seed", seed, None), "reshuffle": bool(reshuffle)}
    node = Node("shuffle", Shuffle, (upstream,), settings, length=upstream.length, indexed=True)
    return node.random(bool(reshuffle))


class Shuffle(Indexed, Unary):
    """The upstream stays at its start, and is only fetched from."""

    def upstream_context(self, context: Context) -> Context:
        return context._replace(aligned=True)

    def setup(self) -> None:
        # One stretch, unless the data grew during this pass: then the new elements follow the old.
        self.ends: tuple[int, ...] = (self.node.length,)
        self.orders: list[Permutation] = []
        self.start, self.stop, self.window = 0, 0, np.empty(0, np.int64)
        self.fetched = 0
        self.source = self.upstream.snapshot()

    def permuted(self, positions: Positions) -> Positions:
        starts = (0, *self.ends[:-1])
        if not self.orders:
            settings = self.node.settings
            key = self.context.key(self.node, settings["seed"], settings["reshuffle"])
            self.orders = [
                Permutation(make_key(key, start), end - start)
                for start, end in zip(starts, self.ends, strict=True)
            ]
        if len(self.orders) == 1:
            return self.orders[0][positions]
        out = np.empty_like(positions)
        for start, order in zip(starts, self.orders, strict=True):
            inside = (positions >= start) & (positions < start + order.length)
            out[inside] = order[positions[inside] - start] + start
        return out

    def cover(self, start: int, stop: int) -> None:
        """Permute a window at a time: for a few positions it costs nearly as much."""
        if start < self.start or stop > self.stop:
            stop = min(max(stop, start + _WINDOW), self.node.length)
            self.start, self.stop, self.window = start, stop, self.permuted(np.arange(start, stop))

    def read(self, n: int) -> Block:
        start = self.position
        stop = start + n
        if start < self.start or stop > self.stop or not n:
            stop = min(stop, self.node.length)
            if start >= stop:
                return []
            self.cover(start, stop)
        block = self.upstream.fetch(self.window[start - self.start : stop - self.start])
        self.position = stop
        return block

    def fetch(self, positions: Positions) -> Block:
        few = positions.tolist() if len(positions) <= 8 else None
        start, last = (min(few), max(few)) if few else (int(positions.min()), int(positions.max()))
        step, self.fetched = start - self.fetched, last
        if start < self.start or last >= self.stop:
            # A window pays only for a reader that moves forward, not for another shuffle.
            if last - start >= _WINDOW or not 0 <= step < _WINDOW // 256:
                return self.upstream.fetch(self.permuted(positions))
            self.cover(start, last + 1)
        return self.upstream.fetch(self.window[positions - self.start])

    def snapshot(self) -> Snapshot:
        return (self.node, self.position, self.ends, self.source)

    def resume(self, saved: Saved, rules: Rules) -> None:
        shifts = rules.findings.shifts
        super().resume(saved, rules)
        self.source = self.upstream.snapshot()
        before, now = saved.state[-1], self.node.length
        # After these stages, new elements at the end of a source are not at the end of the stream.
        mixed = any(n.kind in ("concat", "repeat", "shuffle") for n in self.node.inputs[0].walk())
        shifted = now < before or (now > before and mixed) or rules.findings.shifts > shifts
        if self.position and shifted:
            raise MismatchError(
                f"{rules.name(self.node)} was part of the way through {before} elements, which are "
                f"not the first of its present {now}, so the rest of its order is lost. Put the "
                "data back to resume, with any new data last"
            )
        # Another shard may have begun this pass, so one that has not keeps the old order too.
        if self.position or (self.context.aligned and not shifted):
            self.ends = (*saved.state, now) if now > before else saved.state
