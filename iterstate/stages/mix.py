"""A weighted random choice among named pipelines, for each element."""

import math
import numbers
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from .. import args
from ..engine import Change, Context, Node, Plan, Recipe, RestoreRules, SavedStage, Snapshot, Stage
from ..engine.blocks import Block
from ..engine.draws import Draws
from ..engine.recipe import ENDLESS, recipe_of
from ..errors import quoted

# The count of random stages is rounded up to a multiple of this at a mix. So the stages after it
# keep their numbers, and with those their draws, when sources come and go.
_RANDOM_STEP = 1 << 20


class Mix(Stage):
    @classmethod
    def plan(cls, _: None, sources: Any, weights: Any, seed: int, stop: str) -> Plan:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError('sources must be a dict of pipelines by name, as in {"web": pipeline}')
        if not sources:
            raise ValueError("mix needs at least one source")
        names = sorted(sources)  # So that the order of the dict decides nothing.
        inputs = {name: recipe_of(sources[name], f"source {quoted(name)}") for name in names}
        shares = _shares(names, dict.fromkeys(names, 1) if weights is None else weights)
        seed, stop = args.whole("seed", seed, None), args.choice("stop", stop, "all", "first")
        used = [inputs[name] for name in names if shares[name]]
        lengths = [recipe.length for recipe in used]
        known = None not in lengths and (stop == "all" or min(lengths) == ENDLESS)
        length = sum(lengths) if known else None
        endless = (any if stop == "all" else all)(recipe.endless for recipe in used)
        base = (max(r.random_index for r in inputs.values()) // _RANDOM_STEP + 1) * _RANDOM_STEP
        settings = {"weights": shares, "seed": seed, "stop": stop}
        plan = Plan("mix", settings, arguments=(shares, seed, stop), upstream=inputs, random=True)
        return plan._replace(length=length, endless=endless, random_base=base, varies_by_epoch=True)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: str) -> Context:
        return context.within(key)

    def __init__(self, upstream: dict[str, Node], weights: Any, seed: int, stop: str) -> None:
        self.upstream, self.weights, self.stop, self.names = upstream, weights, stop, list(upstream)
        self.draws, self.drawn = Draws(self.node.random_key(seed)), 0
        self.dropped: dict[str, SavedStage] = {}  # Their states are kept in case they return.
        self.set_ended([])

    def set_ended(self, ended: list[str]) -> None:
        self.ended = ended
        self.live = [name for name, weight in self.weights.items() if weight and name not in ended]
        if self.stop == "first" and any(map(self.weights.get, ended)):
            self.live = []
        self.edges = list(accumulate(self.weights[name] for name in self.live))

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and self.live:
            for fraction in self.draws.take(self.drawn, n - len(out)):
                edges = self.edges
                name = self.live[bisect_right(edges, fraction * edges[-1], 0, len(edges) - 1)]
                self.drawn += 1
                if not (block := self.upstream[name].read(1)):
                    self.set_ended([*self.ended, name])
                    break
                out += block
        return out

    def save(self) -> Any:
        return {"drawn": self.drawn, "ended": self.ended, "names": self.names}

    def save_upstream(self) -> list[Snapshot]:
        return [
            *[n.cached_snapshot or n.snapshot() for n in self.node.inputs],
            *self.dropped.values(),
        ]

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name == "weights":
            rules.accept_if_allowed("mix", f"{rules.name(self.node.recipe)} {change}")
        return change.name == "weights"

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        for name, state in zip(saved.state["names"], saved.inputs, strict=True):
            if name in self.upstream:
                self.upstream[name].load(state, rules.within(f"source {quoted(name)}"))
            else:
                self.dropped[name] = state
        self.drawn, self.names = saved.state["drawn"], [*self.upstream, *self.dropped]
        self.set_ended(saved.state["ended"])


def _shares(names: list[str], weights: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise TypeError("weights must be a dict by the names of the sources")
    if set(weights) != set(names):
        raise ValueError(f"weights has the names {list(weights)}, but the sources are {names}")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {quoted(name)} must be 0 or more, not {weight!r}")
    total = math.fsum(weights.values())
    if not total:
        raise ValueError("at least one weight must be above 0")
    # Rounded, so that 7 to 3 and 0.7 to 0.3 are the same mix.
    return {name: float(f"{float(weights[name]) / total:.12g}") for name in names}
