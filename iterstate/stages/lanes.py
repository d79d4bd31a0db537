"""A fixed number of pipelines, dealt out to any number of ranks.

Element `k` of lane `i` has the slot `k * count + i` in the global stream. A rank delivers the
elements of its lanes in the order of their slots.
"""

import heapq
from collections.abc import Iterator
from typing import Any

from .. import args
from ..engine import Change, Context, Node, Plan, Recipe, RestoreRules, Role, SavedStage
from ..engine.listing_scope import call_with, shared_listings
from ..engine.node import running
from ..engine.recipe import make_recipe, recipe_of
from ..engine.restore.outcome import Outcome
from ..engine.restore.rules import RankStates
from ..engine.stage import GeneratorStage
from ..errors import MismatchError
from ..workers import MOST_AT_ONCE, count_workers, is_dask_client
from ..workers.hosting import Bundle
from ..workers.transport.worker import Seat
from .hosted import Hosted, Hosting
from .shard import one_per_shard, refuse_other_shard

# Random stages after the lanes are numbered from here. So they differ from those inside, and are
# alike on all ranks, whichever lanes those run.
_BASE = 1 << 40


class LaneRecipes(dict[int, Recipe]):
    """Makes each lane when it is first needed. The lanes share their listings of files."""

    def __init__(self, make_lane: Any, count: int, world_size: int, workers: int, executor: Any):
        self.make_lane, self.listings = make_lane, dict[Any, Any]()
        self.count, self.world_size = count, world_size
        self.workers, self.executor = workers, executor
        # On a cluster any lane may run anywhere. Elsewhere a worker needs only its own.
        self.bundles = [Bundle({}) for _ in range(1 if is_dask_client(executor) else workers)]

    def __missing__(self, lane: int) -> Recipe:
        pipeline = call_with(shared_listings, self.listings, self.make_lane, lane)
        recipe = recipe_of(pipeline, "what make_lane returns")
        if self.workers:
            number = lane // self.world_size
            bundle = self.bundles[number % len(self.bundles)]
            bundle.recipes[lane] = recipe
            hosting = Hosting(self.executor, self.workers, bundle, Seat(lane, self.count), number)
            recipe = make_recipe(Hosted, recipe, hosting)
        return self.setdefault(lane, recipe)


class Lanes(GeneratorStage):
    def __init__(self, upstream: dict[int, Node], recipes: LaneRecipes) -> None:
        self.upstream, self.recipes, self.count = upstream, recipes, recipes.count
        self.lanes = list(upstream)
        self.slots = list(upstream)  # A heap of the next slot of each lane that has not ended.
        # By how much a lane's position exceeds the count of its elements, as it does after the
        # removal of a filter or batch at its end.
        self.offsets: dict[int, int] = {}

    def generate(self) -> Iterator[Any]:
        for node in self.upstream.values():  # Lanes in workers fill their buffers side by side.
            if self.recipes.workers and isinstance(node.stage, Hosted):
                node.stage.start()
        slots, count = self.slots, self.count
        elements = {lane: node.read_each() for lane, node in self.upstream.items()}
        while slots:
            for element in elements[slots[0] % count]:
                heapq.heapreplace(slots, slots[0] + count)
                yield element
                break
            else:
                heapq.heappop(slots)

    def save(self) -> Any:
        return _state(self.lanes, self.offsets)

    @classmethod
    def plan(
        cls,
        _: None,
        make_lane: Any,
        count: int,
        rank: int,
        world_size: int,
        workers: int,
        executor: Any,
    ) -> Plan:
        make_lane, count = args.function("make_lane", make_lane), args.whole("count", count, 1)
        rank, world_size = args.member("rank", rank, "world_size", world_size)
        if count % world_size:
            raise ValueError(f"world_size={world_size} must divide the count of lanes, {count}")
        if count // world_size > MOST_AT_ONCE:
            raise ValueError(
                f"count={count} gives each rank {count // world_size:,} lanes, and the limit is "
                f"{MOST_AT_ONCE:,}. Each lane is a whole pipeline with its own buffers. "
                "The largest number of ranks that you expect, times the workers of each, is enough"
            )
        workers = min(count_workers(workers, executor, count), count // world_size)
        recipes = LaneRecipes(make_lane, count, world_size, workers, executor)
        ours = {lane: recipes[lane] for lane in range(rank, count, world_size)}
        lengths = [recipe.length for recipe in ours.values()]
        length = None if None in lengths else sum(lengths)
        settings = {"count": count, "world_size": world_size, "rank": rank}
        plan = Plan("lanes", settings, arguments=(recipes,), upstream=ours, length=length)
        return plan._replace(shard=(rank, world_size), random_base=_BASE)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: int) -> Context:
        counts = (*context.lane_counts, recipe.settings["count"])
        return context.within(key)._replace(lane=(*context.lane, key), lane_counts=counts)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        refuse_other_shard(rules.name(self.node.recipe), change, "rank", "world_size")
        return False

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        node = self.node
        if saved.state["names"] != self.lanes:  # A new world size has given this rank other lanes.
            for lane in self.lanes:
                node.close_input(self.upstream.pop(lane))
            self.lanes = saved.state["names"]
            for lane in self.lanes:
                context = self.input_context(node.recipe, node.context, lane)
                self.upstream[lane] = node.open_input(self.recipes[lane], context)
        counts = _counts(saved)
        for lane, state in zip(self.lanes, saved.inputs, strict=True):
            self.upstream[lane].load(state, rules.within(f"lane {lane}", "the lanes"))
            if offset := self.upstream[lane].position - counts[lane]:
                self.offsets[lane] = offset
        self.slots = sorted(counts[lane] * self.count + lane for lane in self.lanes)

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        count, world_size, rank = recipe.settings.values()
        if ranks[0].settings["world_size"] == world_size:
            return None
        if ranks[0].settings["count"] != count:
            raise rules.refusal(recipe, Change("count", ranks[0].settings["count"], count))
        ranks = one_per_shard(ranks, "rank", "world_size")
        states, counts = dict[int, SavedStage](), dict[int, int]()
        for saved in ranks:
            states.update(zip(saved.state["names"], saved.inputs, strict=True))
            counts.update(_counts(saved))
        slots = sorted(given * count + lane for lane, given in counts.items())
        # There are gaps between the slots if a lane has ended, or if one rank was ahead.
        gaps = len(ranks) > 1 and slots[-1] - slots[0] >= count
        lane = slots[0] % count  # The one that is furthest behind.
        if len(states) != count or (gaps and not _has_ended(recipe, lane, states[lane], rules)):
            raise MismatchError(
                f"{rules.name(recipe)} was saved with its ranks at different places, as after a "
                f"skip on only some of them. Resume with world_size={len(ranks)}"
            )
        lanes = list(range((slots[0] + rank) % world_size, count, world_size))
        inputs = [states[lane] for lane in lanes]
        state = _state(lanes, {lane: states[lane].position - counts[lane] for lane in lanes})
        return ranks[0]._replace(settings=recipe.settings, state=state, inputs=inputs)


class _LanesRole(Role, kinds=["lanes"]):
    has_lanes = True

    @property
    def input_names(self) -> list[Any]:
        return list(self.state["names"])


def _state(lanes: list[int], offsets: dict[int, int]) -> dict[str, Any]:
    return {"names": lanes, "offsets": offsets} if offsets else {"names": lanes}


def _counts(saved: SavedStage) -> dict[int, int]:
    """Return how many elements each lane of a saved state has given."""
    lanes = zip(saved.state["names"], saved.inputs, strict=True)
    offsets = saved.state.get("offsets", {})
    return {lane: state.position - offsets.get(lane, 0) for lane, state in lanes}


def _has_ended(recipe: Recipe, lane: int, saved: SavedStage, rules: RestoreRules) -> bool:
    history = dict(rules.past.history) if rules.past else {}
    context = Lanes.input_context(recipe, Context.at_start(rules.epoch, history=history), lane)
    recipes: LaneRecipes = recipe.args[0]
    with running(recipes[lane].inputs[0] if recipes.workers else recipes[lane], context) as node:
        node.load(saved, rules._replace(outcome=Outcome()).within(f"lane {lane}", "the lanes"))
        return not node.read(1)
