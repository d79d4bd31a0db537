"""A weighted random choice among named pipelines, for each element."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from operator import length_hint
from typing import Any

import numpy as np

from .. import args
from ..engine import Change, Context, Node, RestoreRules, Role, SavedStage, Snapshot
from ..engine.draws import uniform
from ..engine.recipe import Plan, Recipe, recipe_of
from ..engine.stage import GeneratorStage
from ..engine.stats.counts import position_of
from ..errors import quoted
from .mix_weights import empty_source, extent, is_repeated, own_starts, to_schedule, to_shares
from .split_checks import Cuts

# The count of random stages is rounded up to a multiple of this at a mix. So the stages after it
# keep their numbers, and with those their draws, when sources come and go.
_RANDOM_STEP = 1 << 20
_DRAWS_AT_ONCE = 512


class Mix(GeneratorStage):
    """Draw number `i` picks, by their weights, the source that is read for the `i`-th time.

    How many elements each source has given is the position in that source's state.
    """

    def __init__(self, upstream: dict[str, Node], is_weighted: bool) -> None:
        self.upstream, self.names, settings = upstream, list(upstream), self.node.recipe.settings
        self.weights, self.stop = settings["weights"], settings["stop"]
        self.is_weighted = is_weighted  # Whether the user has asked for any shares.
        self.sources = {name: node.read_each() for name, node in upstream.items()}
        self.key, self.drawn = self.node.random_key(settings["seed"]), 0
        self.unused: Iterator[int] = iter(())  # The last draws of `drawn`, which are yet to come.
        self.dropped: dict[str, SavedStage] = {}  # Their states are kept in case they return.
        self.schedule = settings.get("schedule", [])
        self.reached = 0  # How many entries of the schedule have taken over.
        # By how much a source's position exceeds the count of its elements, as it does after the
        # removal of a filter or batch at its end.
        self.offsets: dict[str, int] = {}
        self.set_ended([])

    def generate(self) -> Iterator[Any]:
        """Give elements by the present weights, until their sources end."""
        return chain.from_iterable(self.runs())

    def runs(self) -> Iterator[Iterator[Any]]:
        """Yield the elements of some draws at a time. Such a run stops at a source's end."""
        while live := self.live:
            sources, (*edges, total) = [self.sources[name] for name in live], self.edges
            start = self.count_drawn()
            fractions = uniform(self.key, start, start + _DRAWS_AT_ONCE)
            chosen = np.searchsorted(edges, fractions * total, side="right").tolist()
            self.drawn, self.unused = start + len(chosen), iter(chosen)
            yield map(next, map(sources.__getitem__, self.unused))
            if self.upstream[last := live[chosen[self.count_drawn() - start - 1]]].ended:
                self.end_source(last)

    def count_drawn(self) -> int:
        return self.drawn - length_hint(self.unused)

    def save(self) -> Any:
        state = {"drawn": self.count_drawn(), "ended": self.ended, "names": self.names}
        return state | {"offsets": self.offsets} if self.offsets else state

    def set_ended(self, ended: list[str]) -> None:
        for name in filter(self.weights.get, ended):
            source = self.upstream[name]
            if not source.position and is_repeated(source.recipe):
                source.meter.stats.raise_if_all_failed(source.meter.path)
                raise empty_source(name)
        self.ended = ended
        self.live = [name for name, weight in self.weights.items() if weight and name not in ended]
        if self.stop == "first" and any(map(self.weights.get, ended)):
            self.live = []
        self.edges = list(accumulate(self.weights[name] for name in self.live))

    def end_source(self, name: str) -> None:
        self.set_ended([*self.ended, name])
        if self.live and self.is_weighted:
            self.node.context.run.warn_once(
                f"source {quoted(name)} of {self.node.recipe.label}, has run dry, so the rest of "
                "this pass is drawn from the others and does not follow the weights. To keep to "
                "them, repeat() the sources"
            )

    @classmethod
    def plan(cls, _: None, sources: Any, weights: Any, seed: int, stop: str, schedule: Any) -> Plan:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError('sources must be a dict of pipelines by name, as in {"web": pipeline}')
        if not sources:
            raise ValueError("mix needs at least one source")
        names = sorted(sources)  # So that the order of the dict decides nothing.
        inputs = {name: recipe_of(sources[name], f"source {quoted(name)}") for name in names}
        shares = to_shares(names, dict.fromkeys(names, 1) if weights is None else weights)
        schedule = [] if schedule is None else to_schedule(names, schedule)
        seed, stop = args.whole("seed", seed, None), args.choice("stop", stop, "all", "first")
        length, endless = extent(inputs, [shares, *(entry[1] for entry in schedule)], stop)
        base = (max(r.random_index for r in inputs.values()) // _RANDOM_STEP + 1) * _RANDOM_STEP
        settings: dict[str, Any] = {"weights": shares, "seed": seed, "stop": stop}
        settings |= {"schedule": schedule} if schedule else {}
        is_weighted = weights is not None or bool(schedule)
        stage = ScheduledMix if schedule else Mix
        plan = Plan("mix", settings, {"_cuts": Cuts()}, arguments=(is_weighted,), upstream=inputs)
        plan = plan._replace(stage=stage, random=True, adopts_input=True, passes_holes=True)
        return plan._replace(length=length, endless=endless, random_base=base, varies_by_epoch=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: str) -> Context:
        return context.within(key)

    def save_upstream(self) -> list[Snapshot]:
        sources = [node.cached_snapshot or node.snapshot() for node in self.node.inputs]
        return [*sources, *self.dropped.values()]

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        name = rules.name(self.node.recipe)
        if change.name == "weights":
            rules.accept_if_allowed("mix", f"{name} {change}")
        elif change.name == "size":
            units = ["elements", "their size, counted from here on"]
            units = ["a size", "elements"] if change.saved else units
            rules.accept_if_allowed("mix", f"{name} weighed {units[0]} and now weighs {units[1]}")
        return change.name in ("weights", "size", "schedule")  # See `compare_schedule`.

    def state_when_added(self, position: int, key: str, rules: RestoreRules) -> Any:
        rules.require("mix", f"{rules.name(self.node.recipe)} was added")
        return self.save() | {"names": [key]}

    def compare_schedule(self, saved: SavedStage, rules: RestoreRules) -> None:
        """Accept a change to the entries that have not yet decided an element."""
        before, self.reached = saved.settings.get("schedule", []), saved.state.get("reached", 0)
        if before == self.schedule:
            return
        given = saved.state.get("given", saved.position)
        old, new = (
            entries[: max(self.reached, bisect_left(own_starts(entries, self.node.context), given))]
            for entries in (before, self.schedule)
        )
        text = f"{rules.name(self.node.recipe)} {Change('schedule', before, self.schedule)}"
        if rules.reread_by:  # The stream went further than this state, and how far is not known.
            rules.accept_if_allowed("mix", text)
        elif old != new:
            rules.accept_if_allowed("mix", f"{text}, and it has passed an entry that differs")
            self.reached = 0

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        self.compare_schedule(saved, rules)
        if saved.settings.get("size") != self.node.recipe.settings.get("size"):
            self.reached = 0  # The schedule has another unit.
        offsets = dict(saved.state.get("offsets", {}))
        for name, state in zip(saved.state["names"], saved.inputs, strict=True):
            if name in self.upstream:
                self.upstream[name].load(state, rules.within(f"source {quoted(name)}"))
                offsets[name] = offsets.get(name, 0) + self.upstream[name].position - state.position
            else:
                self.dropped[name] = state
        self.offsets = {name: offset for name, offset in sorted(offsets.items()) if offset}
        self.drawn, self.names = saved.state["drawn"], [*self.upstream, *self.dropped]
        self.set_ended(saved.state["ended"])


class ScheduledMix(Mix):
    """Changes its weights as it goes. Until it does, its draws are those of a plain mix."""

    def __init__(self, upstream: dict[str, Node], is_weighted: bool) -> None:
        super().__init__(upstream, is_weighted)
        self.starts = own_starts(self.schedule, self.node.context)
        self.all_weights = [self.weights, *(shares for _, shares in self.schedule)]
        self.until: float = 0  # The count at which `follow_schedule` has to be called again.

    def follow_schedule(self, given: float) -> None:
        """Take up the weights that hold after `given`, or later ones if those sources ended."""
        self.reached = max(self.reached, bisect_right(self.starts, given))
        for index in range(self.reached, len(self.all_weights)):
            self.weights = self.all_weights[index]
            self.set_ended(self.ended)
            if self.live:
                self.reached = index
            if self.live or self.stop == "first":
                break
        pending = self.reached < len(self.starts)
        self.until = self.starts[self.reached] if pending else math.inf
        if pending and not self.live:
            self.node.context.run.warn_once(
                f"{self.node.recipe.label}, ended before its schedule's entry for "
                f"{self.schedule[self.reached][0]}. Each epoch, and each pass of a repeat, counts "
                "from 0. To count on, repeat the sources and not the mix"
            )

    def generate(self) -> Iterator[Any]:
        given = self.node.position
        while True:
            self.follow_schedule(given)
            if not self.live:
                return
            for element in super().generate():
                given += 1
                yield element
                if given >= self.until:
                    break

    def save(self) -> Any:
        return super().save() | {"reached": self.reached}

    def data_fingerprint(self) -> Any:
        return self.starts  # They depend on the count of lanes.


class _MixRole(Role, kinds=["mix"]):
    mixes = True

    @property
    def input_names(self) -> list[Any]:
        return list(self.state["names"])

    def has_finished(self, index: int) -> bool:
        return self.state["names"][index] in self.state["ended"]

    def counts(self) -> list[Any]:
        offsets, sources = self.state.get("offsets", {}), dict[str, dict[str, Any]]()
        for name, snapshot in zip(self.state["names"], self.inputs, strict=True):
            sources[name] = {"elements": position_of(snapshot) - offsets.get(name, 0)}
            if "sizes" in self.state:
                sources[name]["size"] = self.state["sizes"].get(name, 0)
        return [[[], sources]]
