"""A shuffle through a sliding buffer.

Each output is drawn from `buffer` candidates: those that are held, and one that has just arrived
and takes the slot of the one that leaves. When the upstream ends, the held ones are drawn in turn.
"""

from functools import partial
from typing import Any

import numpy as np

from ..core import args, draws, trees
from ..core.node import Node
from ..core.restore import Rules, Saved, Snapshot
from ..core.stage import CHUNK, Block, Unary


def plan(upstream: Node, buffer: int, seed: int, reshuffle: bool, save: str) -> Node:
    settings = {
        "buffer": args.whole("buffer", buffer, 1),
        "seed": args.whole("seed", seed, None),
        "reshuffle": bool(reshuffle),
        "save": args.choice("save", save, "contents", "replay"),
    }
    stage = Contents if save == "contents" else Replay
    node = Node("shuffle", stage, (upstream,), settings, length=upstream.length)
    return (node.keeping() if save == "contents" else node).random(bool(reshuffle))


def _swap(held: list[Any], arrivals: Block, slots: list[int]) -> list[Any]:
    out, size = [], len(held)
    for element, slot in zip(arrivals, slots, strict=True):
        if slot < size:
            out.append(held[slot])
            held[slot] = element
        else:
            out.append(element)
    return out


def _drain(held: list[Any], fractions: list[float]) -> list[Any]:
    out = []
    for fraction in fractions:
        slot = int(fraction * len(held))
        out.append(held[slot])
        held[slot] = held[-1]
        held.pop()
    return out


class Sliding(Unary):
    """The order. Draw number `i` decides output number `i`."""

    def setup(self) -> None:
        settings = self.node.settings
        self.size = settings["buffer"]
        self.key = self.context.key(self.node, settings["seed"], settings["reshuffle"])
        self.slots, self.fractions = draws.Draws(self.key, self.size), draws.Draws(self.key)
        self.held: list[Any] = []
        self.ended = False

    def pull(self, n: int) -> Block:
        block = self.upstream.read(n)
        self.ended = len(block) < n
        return block

    def fill(self) -> None:
        while not self.ended and (room := self.size - 1 - len(self.held)):
            self.held += self.pull(min(room, CHUNK))

    def produce(self, n: int) -> Block:
        if not self.ended and len(self.held) < self.size - 1:
            self.fill()
        out: list[Any] = []
        while len(out) < n and not self.ended:
            arrivals = self.pull(n - len(out))
            slots = self.slots.take(self.position + len(out), len(arrivals))
            out += _swap(self.held, arrivals, slots)
            self.arrived(arrivals)
        if len(out) < n:
            count = min(n - len(out), len(self.held))
            out += _drain(self.held, self.fractions.take(self.position + len(out), count))
        return out

    def arrived(self, arrivals: Block) -> None:
        pass


class Contents(Sliding):
    """Stores the held elements.

    A snapshot is a frozen copy of the buffer from some time ago, an append-only list of what has
    arrived since, and two counts. So it costs the same at any size.
    """

    def setup(self) -> None:
        super().setup()
        self.rebase(0)

    def rebase(self, position: int) -> None:
        self.base, self.since, self.arrivals = self.held[:], position, list[Any]()

    def fill(self) -> None:
        super().fill()
        self.rebase(self.position)

    def pull(self, n: int) -> Block:
        block = super().pull(n)
        return block if type(block) is list else list(block)

    def arrived(self, arrivals: Block) -> None:
        self.arrivals += arrivals
        if len(self.arrivals) > max(self.size // 8, 16):
            self.rebase(self.since + len(self.arrivals))

    def read(self, n: int) -> Block:
        block: Any = self.produce(n)
        self.position += len(block)
        return trees.copy_each(block)  # Older snapshots still hold the originals.

    def save(self) -> Any:
        log = self.since, self.arrivals, len(self.arrivals), self.position
        return partial(_contents, self.key, self.size, self.base, *log)

    def restore(self, state: Any) -> None:
        self.held = list(state["held"])
        self.rebase(self.position)


def _contents(
    key: draws.Key, size: int, base: list[Any], since: int, arrivals: list[Any], count: int, to: int
) -> Any:
    held = base[:]
    if count:
        _swap(held, arrivals[:count], draws.below(key, since, since + count, size).tolist())
    if since + count < to:
        _drain(held, draws.uniform(key, since + count, to).tolist())
    return {"held": held}


class Replay(Sliding):
    """Stores the upstream as it stood before the oldest held element, and re-reads from there.

    Which elements are held follows from the draws, so the state has no list of them.
    """

    def setup(self) -> None:
        super().setup()
        self.stride = max(self.size // 2, 64)
        self.marks: list[tuple[int, Snapshot]] = [(0, self.upstream.snapshot())]
        self.owners: Any = None  # For each slot, the number of the input in it...
        self.known = 0  # ...when this many inputs had arrived.

    def pull(self, n: int) -> Block:
        count = self.upstream.position
        if count % self.stride == 0 and count > self.marks[-1][0]:
            self.marks.append((count, self.upstream.snapshot()))
            if count >= self.size:
                oldest = self.track(count).min(initial=count)
                while len(self.marks) > 1 and self.marks[1][0] <= oldest:
                    del self.marks[0]
        return super().pull(min(n, self.stride - count % self.stride))

    def track(self, count: int) -> Any:
        """Bring `owners` up to `count` inputs."""
        room = self.size - 1
        if self.owners is None:
            self.owners = np.arange(min(self.size, count + 1))  # The last slot holds nothing.
        for start in range(max(self.known, room), count, 1 << 20):
            stop = min(start + (1 << 20), count)
            slots = draws.below(self.key, start - room, stop - room, self.size)
            np.maximum.at(self.owners, slots, np.arange(start, stop))
        self.known = count
        return self.owners[:-1]

    def snapshot(self) -> Snapshot:
        state = {"read": self.upstream.position, "held": len(self.held)}
        return (self.node, self.position, state, self.marks[0][1])

    def resume(self, saved: Saved, rules: Rules) -> None:
        self.upstream.load(saved.inputs[0], rules.reread('shuffle(save="replay")'))
        start, count = self.upstream.position, saved.state["read"]
        self.marks, self.known = [(start, self.upstream.snapshot())], start
        if not count:
            return
        owners = self.track(count)
        if drained := len(owners) - saved.state["held"]:
            left = owners.tolist()
            _drain(left, draws.uniform(self.key, self.position - drained, self.position).tolist())
            owners = np.array(left, np.int64)
        order = np.argsort(owners)
        wanted, found = owners[order], list[Any]()
        for at in range(start, count, self.stride):
            if at > start:
                self.marks.append((at, self.upstream.snapshot()))
            span = min(self.stride, count - at)
            low, high = np.searchsorted(wanted, [at, at + span])
            block, passed = self.upstream.pick(span, (wanted[low:high] - at).tolist())
            if passed < span:
                text = f"had read {count} elements, and now there are only {at + passed}"
                rules.reread("it").tolerate("data", f"{rules.name(self.node)} {text}")
            found += block
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        self.held = list(map(found.__getitem__, ranks.tolist()))
