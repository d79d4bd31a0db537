"""A shuffle through a sliding buffer.

Each output is drawn from `buffer` candidates: those that are held, and one that has just arrived
and takes the slot of the one that leaves. When the upstream ends, the held ones are drawn in turn.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from .. import args
from ..engine import draws
from ..engine.recipe import Node
from ..engine.restore import Rules, Saved, Snapshot
from ..engine.stage import CHUNK, Block, Unary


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


def _swap(held: list[Any], arrivals: Block, slots: Sequence[int], out: list[Any]) -> list[Any]:
    size = len(held)
    if size > 1000 and len(slots) > 8:
        try:  # noqa: SIM105 - suppress() would cost what this gains
            itemgetter(*slots)(held)  # Only for speed: in so tight a loop, cache misses overlap.
        except IndexError:
            pass
    for element, slot in zip(arrivals, slots, strict=True):
        if slot < size:
            out.append(held[slot])
            held[slot] = element
        else:
            out.append(element)
    return out


def _drain(held: list[Any], fractions: Sequence[float]) -> list[Any]:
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

    def swap(self, arrivals: Block, slots: Sequence[int]) -> list[Any]:
        return _swap(self.held, arrivals, slots, [])

    def drain(self, start: int, count: int) -> list[Any]:
        return _drain(self.held, self.fractions.take(start, count))

    def produce(self, n: int) -> Block:
        if not self.ended and len(self.held) < self.size - 1:
            self.fill()
        out: list[Any] = []
        while len(out) < n and not self.ended:
            arrivals = self.pull(n - len(out))
            out += self.swap(arrivals, self.slots.take(self.position + len(out), len(arrivals)))
        if len(out) < n and self.held:
            out += self.drain(self.position + len(out), min(n - len(out), len(self.held)))
        return out


class Contents(Sliding):
    """Stores the held elements.

    A snapshot is the live buffer and the open end of a log, to which later reads chain what they
    take out. Putting those back gives the buffer as it was. So a snapshot costs the same at any
    size, and an element is freed as soon as no snapshot is older than its leaving.
    """

    def setup(self) -> None:
        super().setup()
        self.copies = self.upstream.seal()
        self.draining: tuple[list[Any], int] | None = None  # The buffer when that began, and when.
        self.cut()

    def cut(self) -> None:
        """Leave the buffer and the log to the snapshots so far, which then grow no further."""
        self.held, self.logged = self.held[:], 0
        self.log = _Log((self.held,))

    def fill(self) -> None:
        self.cut()
        super().fill()

    def swap(self, arrivals: Block, slots: Sequence[int]) -> list[Any]:
        if self.logged > self.size:
            self.cut()
        log, self.log = self.log, _Log((self.held,))
        log += (self.log, slots)  # Before the buffer changes: another thread may read both.
        self.logged += len(arrivals)
        return _swap(self.held, arrivals, slots, log)[3:]

    def drain(self, start: int, count: int) -> list[Any]:
        if self.draining is None:
            self.draining = self.held, start
            self.cut()
        return super().drain(start, count)

    def read(self, n: int) -> Block:
        block = self.produce(n)
        self.position += len(block)
        return self.copies(block)  # Older snapshots still hold the originals.

    def save(self) -> Any:
        if self.draining:
            return partial(_drained, self.key, *self.draining, self.position)
        return self.log

    def restore(self, state: Any) -> None:
        self.held = state["held"]
        self.cut()


class _Log(list[Any]):
    """`[buffer]`, to which the next read adds a new log, its slots, and then what it takes out.

    It is its own snapshot, so that a read leaves one object for the garbage collector to track.
    """

    __slots__ = ()

    def __call__(self) -> Any:
        """The state from when this was the open end."""
        log, held, blocks = self, self[0][:], []
        while len(log) > 1:
            _, log, slots, *out = log
            blocks.append((out, slots))
        for out, slots in reversed(blocks):
            taken = out[::-1]  # The last block may still be growing.
            _swap(held, taken, slots[: len(taken)][::-1], [])
        return {"held": held}


def _drained(key: draws.Key, full: list[Any], since: int, position: int) -> Any:
    held = full[:]
    _drain(held, draws.uniform(key, since, position).tolist())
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
