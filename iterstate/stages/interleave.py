"""Several pipelines, one for each input element, read in turn."""

import math
from collections.abc import Callable
from typing import Any

from .. import args
from ..engine.listing_scope import call_with, seen_files
from ..engine.recipe import Node, node_of
from ..engine.restore import Rules, Saved
from ..engine.stage import Block, Builtin, Fan
from ..errors import DataError
from ..store import trees

_PATIENCE = 10_000
_INPUTS = -1  # The key of the upstream. The open pipelines have their slots' numbers.


def plan(upstream: Node, fn: Callable[[Any], Any], cycle: int, block: int) -> Node:
    settings = {"cycle": args.whole("cycle", cycle, 1), "block": args.whole("block", block, 1)}
    options = {"fn": args.function("fn", fn)}
    node = Node("interleave", Interleave, (upstream,), settings, options)
    node.period = math.inf
    return node.keeping().random(varies=False)


class Interleave(Fan):
    def setup(self) -> None:
        self.cycle, self.block = self.node.settings["cycle"], self.node.settings["block"]
        self.attach(_INPUTS, self.node.inputs[0], self.context)
        self.slots: dict[int, tuple[int, Any]] = {}  # The input's number and element. Replaced.
        self.turn = self.taken = 0
        self.ended = False

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        empties = 0
        while len(out) < n and (self.slots or not self.ended):
            turn = self.turn
            if turn in self.slots or self.refill(turn):
                asked = min(n - len(out), self.block - self.taken)
                block = self.use(turn).read(asked)
                out += block
                self.taken += asked
                empties = 0 if block else empties + 1
                if empties > _PATIENCE + self.cycle and self.node.endless:
                    raise DataError(
                        f"{self.node.label}, found {_PATIENCE} inputs in a row empty, and its "
                        "upstream has no end. Are the files empty, or is everything filtered out?"
                    )
                if len(block) < asked:
                    self.slots = {slot: held for slot, held in self.slots.items() if slot != turn}
                    self.detach(turn)
                elif self.taken < self.block:
                    continue
            self.turn, self.taken = (turn + 1) % self.cycle, 0
        return out

    def refill(self, slot: int) -> bool:
        if not self.ended:
            upstream = self.use(_INPUTS)
            if block := upstream.read(1):
                self.open(slot, upstream.position - 1, block[0])
            self.ended = not block
        return not self.ended

    def open(self, slot: int, number: int, element: Any) -> Builtin:
        def make() -> Node:
            fn = self.node.options["fn"]
            pipeline = call_with(seen_files, self.context.files, fn, trees.copy(element))
            return node_of(pipeline, "what interleave's fn returns (else use flat_map)")

        place = (*self.context.place, (self.node.draws, tuple(sorted(set(self.node.cuts))), number))
        given = (*self.context.given, element)
        context = self.context.within("interleave")._replace(place=place, given=given)
        self.warn_of_overlaps(opened := self.call(number, make))
        stage = self.attach(slot, opened, context)
        self.slots = {**self.slots, slot: (number, element)}
        return stage

    def warn_of_overlaps(self, opened: Node) -> None:
        node, context = self.node, self.context
        if node.inputs[0].period < self.cycle and any("files" in n.data for n in opened.walk()):
            context.run.warn_once(
                f"{node.label}, follows a repeat of too few files: cycle={self.cycle}, times the "
                "number of shards or lanes, is above their number. So a file is open twice, and "
                "its records come twice close together. Repeat after the interleave, as in "
                "files(...).shuffle().interleave(...).repeat(), or lower cycle"
            )
        sharded = any(count > 1 for _, count in set(opened.cuts) - set(node.cuts))
        if sharded and context.drawn_by and not context.lane:
            context.run.warn_once(
                f"{context.drawn_by}, draws alike on all ranks, because it cannot see the shard "
                f"inside the function of {node.label}. Shard before or after the interleave, or "
                "give each rank another seed"
            )

    def save(self) -> Any:
        return {"turn": self.turn, "taken": self.taken, "slots": self.slots}

    def resume(self, saved: Saved, rules: Rules) -> None:
        upstream, *opened = saved.inputs
        self.use(_INPUTS).load(upstream, rules.above(self.node))
        self.turn, self.taken = saved.state["turn"], saved.state["taken"]
        slots = rules.relocate(saved.state["slots"]).items()
        for (slot, (number, element)), state in zip(slots, opened, strict=True):
            branch = f"input {number} of {self.node.label}"
            try:
                stage = self.open(slot, number, element)
            except FileNotFoundError as error:
                rules.tolerate("data", f"{branch}, was open and is gone: {error}")
            else:
                stage.load(state, rules.within(branch))
