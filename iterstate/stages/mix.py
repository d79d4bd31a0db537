"""A weighted random choice among named pipelines, for each element."""

import math
import numbers
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from .. import args
from ..engine.draws import Draws
from ..engine.recipe import Node, node_of
from ..engine.restore import Rules, Saved, Snapshot
from ..engine.stage import Block, Fan
from ..errors import quoted

_DRAWS = 1 << 20


def plan(sources: Any, weights: Mapping[str, float] | None, seed: int, stop: str) -> Node:
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError('sources must be a dict of pipelines by name, as in {"web": pipeline}')
    if not sources:
        raise ValueError("mix needs at least one source")
    names = sorted(sources)  # So that the order of the dict decides nothing.
    inputs = tuple(node_of(sources[name], f"source {quoted(name)}") for name in names)
    shares = _shares(names, dict.fromkeys(names, 1) if weights is None else weights)
    settings = {"weights": shares, "seed": args.whole("seed", seed, None)}
    node = Node("mix", Mix, inputs, settings | {"stop": args.choice("stop", stop, "all", "first")})
    used = [upstream for upstream, name in zip(inputs, names, strict=True) if shares[name]]
    lengths = [upstream.length for upstream in used]
    if None not in lengths and (stop == "all" or min(lengths) == math.inf):
        node.length = sum(lengths)
    node.endless = (any if stop == "all" else all)(upstream.endless for upstream in used)
    # Later random stages keep their numbers, and so their draws, when sources come and go.
    node.draws += _DRAWS - node.draws % _DRAWS
    return node.random()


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


class Mix(Fan):
    def setup(self) -> None:
        self.weights = self.node.settings["weights"]
        for name, upstream in zip(self.weights, self.node.inputs, strict=True):
            self.attach(name, upstream, self.context.within(name))
        self.draws = Draws(self.context.key(self.node, self.node.settings["seed"]))
        self.drawn = 0
        self.parked: dict[str, Saved] = {}  # Dropped sources, kept for their return.
        self.set_ended([])

    def set_ended(self, ended: list[str]) -> None:
        self.ended = ended
        self.live = [name for name, weight in self.weights.items() if weight and name not in ended]
        if self.node.settings["stop"] == "first" and any(map(self.weights.get, ended)):
            self.live = []
        self.edges = list(accumulate(self.weights[name] for name in self.live))

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and self.live:
            for fraction in self.draws.take(self.drawn, n - len(out)):
                edges = self.edges
                name = self.live[bisect_right(edges, fraction * edges[-1], hi=len(edges) - 1)]
                self.drawn += 1
                if not (block := self.use(name).read(1)):
                    self.set_ended([*self.ended, name])
                    break
                out += block
        return out

    def save(self) -> Any:
        return {"drawn": self.drawn, "ended": self.ended, "names": [*self.inputs, *self.parked]}

    def snapshot(self) -> Snapshot:
        return (*super().snapshot(), *self.parked.values())

    def resume(self, saved: Saved, rules: Rules) -> None:
        for name, state in zip(saved.state["names"], saved.inputs, strict=True):
            if name in self.inputs:
                self.use(name).load(state, rules.within(f"source {quoted(name)}"))
            else:
                self.parked[name] = state
        self.drawn = saved.state["drawn"]
        self.set_ended(saved.state["ended"])
