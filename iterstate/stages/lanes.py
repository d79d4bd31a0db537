"""A fixed number of pipelines, dealt out to any number of ranks.

Element `k` of lane `i` has the slot `k * count + i` in the global stream. A rank delivers the
elements of its lanes in the order of their slots.
"""

import functools
import heapq
import math
from collections.abc import Callable
from typing import Any

from .. import args
from ..engine.listing_scope import call_with, shared_listings
from ..engine.recipe import Context, Node, Run, node_of
from ..engine.restore import Rules, Saved, one_each
from ..engine.stage import Block, Fan
from ..errors import MismatchError

# Random stages after the lanes are numbered from here: apart from those inside, and alike on all
# ranks, whichever lanes they run.
_DRAWS = 1 << 40


def plan(make_lane: Callable[[int], Any], count: int, rank: int, world_size: int) -> Node:
    args.function("make_lane", make_lane)
    count = args.whole("count", count, 1)
    rank, world_size = args.member("rank", rank, "world_size", world_size)
    if count % world_size:
        raise ValueError(f"world_size={world_size} must divide the count of lanes, {count}")

    listings: dict[Any, Any] = {}

    @functools.cache
    def lane(number: int) -> Node:
        pipeline = call_with(shared_listings, listings, make_lane, number)
        return node_of(pipeline, "what make_lane returns")

    ours = tuple(map(lane, range(rank, count, world_size)))
    settings = {"count": count, "world_size": world_size, "rank": rank}
    node = Node("lanes", Lanes, ours, settings, payload=lane, regroup=_regroup)
    lengths = [upstream.length for upstream in ours]
    node.length = None if None in lengths else sum(lengths)
    node.share = (rank, world_size)
    node.cuts, node.draws = (node.share,), _DRAWS
    node.inputs = ours[:1]  # One stands for all, when the pipeline is shown.
    node.probe, node.period = functools.partial(_probe, ours), math.inf
    return node


def _probe(lanes: tuple[Node, ...]) -> list[Any] | None:
    found = [part.probe() for lane in lanes for part in lane.walk() if part.probe]
    return None if None in found else found


class Lanes(Fan):
    def setup(self) -> None:
        self.count, world_size, rank = self.node.settings.values()
        self.own(list(range(rank, self.count, world_size)))

    def own(self, lanes: list[int]) -> None:
        for lane in list(self.inputs):
            self.detach(lane)
        for lane in lanes:
            context = self.context.within(lane)._replace(lane=(*self.context.lane, lane))
            self.attach(lane, self.node.payload(lane), context)
        self.lanes, self.slots = lanes, lanes[:]

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        slots = self.slots
        while len(out) < n and slots:
            if block := self.use(slots[0] % self.count).read(1):
                out += block
                heapq.heapreplace(slots, slots[0] + self.count)
            else:
                heapq.heappop(slots)
        return out

    def save(self) -> Any:
        return {"names": self.lanes}

    def resume(self, saved: Saved, rules: Rules) -> None:
        if saved.state["names"] != self.lanes:
            self.own(saved.state["names"])
        for lane, state in zip(self.lanes, saved.inputs, strict=True):
            self.use(lane).load(state, rules.within(f"lane {lane}"))
        self.slots = sorted(self.inputs[lane].position * self.count + lane for lane in self.lanes)


def _regroup(node: Node, ranks: list[Saved], rules: Rules) -> Saved | None:
    count, world_size, rank = node.settings.values()
    if ranks[0].settings["world_size"] == world_size:
        return None
    if ranks[0].settings["count"] != count:
        rules.check_setting(node, "count", ranks[0].settings["count"], count)
    ranks = one_each(ranks, "rank", "world_size")
    states = {
        lane: state
        for saved in ranks
        for lane, state in zip(saved.state["names"], saved.inputs, strict=True)
    }
    slots = sorted(state.position * count + lane for lane, state in states.items())
    first = slots[0]
    # There are gaps between the slots only if a lane has ended, or if the ranks stood apart.
    gaps = slots[-1] - first >= count
    if len(states) != count or (gaps and not _has_ended(node, first % count, states, rules)):
        raise MismatchError(
            f"{rules.name(node)} was saved with its ranks at different places. "
            f"Resume with world_size={len(ranks)}"
        )
    lanes = list(range((first + rank) % world_size, count, world_size))
    inputs = [states[lane] for lane in lanes]
    return ranks[0]._replace(settings=node.settings, state={"names": lanes}, inputs=inputs)


def _has_ended(node: Node, lane: int, states: dict[int, Saved], rules: Rules) -> bool:
    context = Context(Run(), {}, frozenset(), (rules.epoch,), lane=(lane,))
    stage = node.payload(lane).build(context)
    try:
        stage.load(states[lane], Rules(rules.allow).within(f"lane {lane}"))
        return not stage.read(1)
    finally:
        stage.shutdown()
        context.run.close()
