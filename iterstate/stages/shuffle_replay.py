"""A shuffle buffer whose state holds no elements: `shuffle(buffer=..., save="replay")`."""

from functools import partial
from typing import Any

import numpy as np

from ..engine import Context, Node, Recipe, RestoreRules, SavedStage, Snapshot, draws
from ..engine.blocks import Block
from ..engine.stats import counts
from .shuffle_buffer import ShuffleBuffer, state_after_draining


class ReplayedBuffer(ShuffleBuffer):
    """Saves the upstream as it stood before the oldest held element, and reads again from there.

    Which elements are held follows from the draws, so the state has no list of them.
    """

    def __init__(self, upstream: Node, *settings: Any) -> None:
        super().__init__(upstream, *settings)
        self.interval = max(self.size // 2, 64)  # The number of inputs between two snapshots.
        self.snapshots: list[tuple[int, Snapshot]] = [(0, upstream.snapshot())]
        self.inputs_in_slots: Any = None  # For each slot, the position of the input in it...
        self.tracked = 0  # ...when this many inputs had arrived.
        self.read_upstream = self.read_taking_snapshots
        self.may_have_counts = counts.may_have_counts(upstream.recipe)

    def read_taking_snapshots(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and not self.upstream.ended:
            count = self.upstream.position
            if count % self.interval == 0 and count > self.snapshots[-1][0]:
                self.snapshots.append((count, self.upstream.snapshot()))
                oldest = self.held_inputs(count).min(initial=count) if count >= self.size else 0
                while len(self.snapshots) > 1 and self.snapshots[1][0] <= oldest:
                    del self.snapshots[0]
            out += self.upstream.read(min(n - len(out), self.interval - count % self.interval))
        return out

    def held_inputs(self, count: int) -> Any:
        """The position of the input in each slot, after `count` have arrived."""
        capacity = self.size - 1
        if self.inputs_in_slots is None:  # It has one more slot, for inputs that pass straight on.
            self.inputs_in_slots = np.arange(min(self.size, count + 1))
        for start in range(max(self.tracked, capacity), count, 1 << 20):
            stop = min(start + (1 << 20), count)
            slots = draws.below(self.key, start - capacity, stop - capacity, self.size)
            np.maximum.at(self.inputs_in_slots, slots, np.arange(start, stop))
        self.tracked = count
        return self.inputs_in_slots[:-1]

    def inputs_held(self, count: int, held: int, position: int) -> Any:
        """As `held_inputs`, where `position` elements have left and only `held` remain."""
        inputs = self.held_inputs(count) if count else np.empty(0, np.int64)
        if drained := len(inputs) - held:
            state = state_after_draining(self.key, inputs.tolist(), position - drained, position)
            return np.array(state["held"], np.int64)
        return inputs

    def save(self) -> Any:
        state = {"read": self.upstream.position, "held": len(self.held)}
        if self.may_have_counts:
            return partial(_with_counts, state, self.upstream.snapshot())
        return state

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        return context._replace(is_reread=True)

    def save_upstream(self) -> list[Snapshot]:
        return [self.snapshots[0][1]]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        self.upstream.load(saved.inputs[0], rules.for_rereading('shuffle(save="replay")'))
        start, count, position = self.upstream.position, saved.state["read"], saved.position
        self.snapshots, self.tracked = [(start, self.upstream.snapshot())], start
        if not count:
            return
        inputs = self.inputs_held(count, saved.state["held"], position)
        order = np.argsort(inputs)
        wanted, found = inputs[order], list[Any]()
        for at in range(start, count, self.interval):
            if at > start:
                self.snapshots.append((at, self.upstream.snapshot()))
            span = min(self.interval, count - at)
            low, high = np.searchsorted(wanted, [at, at + span])
            block, passed = self.upstream.read_selected(span, (wanted[low:high] - at).tolist())
            if passed < span:
                text = f"had read {count} elements, and now there are only {at + passed}"
                text = f"{rules.name(self.node.recipe)} {text}"
                rules.for_rereading("it").accept_if_allowed("data", text)
            found += block
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        self.held = list(map(found.__getitem__, places.tolist()))

    def close(self) -> None:
        del self.read_upstream  # It refers to this stage, which would keep the buffer alive.


def _with_counts(state: dict[str, Any], upstream: Snapshot) -> dict[str, Any]:
    found = counts.saved_form(counts.counts_in(upstream))
    return state | {"counts": found} if found else state
