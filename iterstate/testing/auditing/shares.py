"""Each source's share of what a mix has delivered, beside its weight."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .numbering import Numbering
from .places import Place

# A source is starved if it has less than this much of its weight, beyond what chance can do.
_STARVED, _DEVIATIONS = 0.8, 5


class Share(NamedTuple):
    share: float | None
    weight: float


class Mixed:
    """What all copies of one mix have given. Amounts are sizes if it has `size`, else elements."""

    def __init__(self) -> None:
        self.elements = Counter[str]()
        self.amounts, self.due = defaultdict[str, float](float), defaultdict[str, float](float)
        self.dry: set[str] = set()  # The sources that ended while the mix went on.
        self.is_weighted = False
        # Whether its weights have changed, and a later stage still held elements when the run
        # stopped. What was delivered is then not what the mean weights stand for.
        self.lags = False

    def add(self, stage: Any) -> None:
        """Count a copy of the mix that has been read for the last time."""
        counts = {name: node.position for name, node in stage.upstream.items()}
        amounts = getattr(stage, "sizes", counts)
        self.elements.update(counts)
        self.is_weighted |= stage.is_weighted
        self.dry.update(stage.ended[: None if stage.live else -1])
        for name, amount in amounts.items():
            self.amounts[name] += amount
        total = sum(amounts.values())
        starts = [min(start, total) for start in [0, *getattr(stage, "starts", ()), total]]
        for index, weights in enumerate(getattr(stage, "all_weights", [stage.weights])):
            for name, weight in weights.items():
                self.due[name] += weight * (starts[index + 1] - starts[index])

    def shares(self, delivered: Mapping[str, int]) -> dict[str, Share]:
        """Return the shares, given how many elements of each source have reached the end."""
        amounts = {name: delivered[name] * self.mean_size(name) for name in self.elements}
        total, due = sum(amounts.values()), sum(self.due.values()) or 1
        return {
            n: Share(x / total if total else None, self.due[n] / due) for n, x in amounts.items()
        }

    def mean_size(self, name: str) -> float:
        return self.amounts[name] / (self.elements[name] or 1)

    def starved(self, delivered: Mapping[str, int]) -> list[str]:
        delivered = self.elements if self.lags else delivered
        found, largest = [], max(map(self.mean_size, self.elements))
        draws = sum(delivered[name] * self.mean_size(name) for name in delivered) / (largest or 1)
        for name, (share, weight) in self.shares(delivered).items():
            if share is not None and share < _STARVED * weight:
                chance = _DEVIATIONS * math.sqrt(weight * (1 - weight) / draws)
                is_asked_for = self.is_weighted or name not in self.dry or not self.elements[name]
                found += [name] * (weight - share > chance and is_asked_for)
        return found


class Mixes(dict[Place, Mixed]):
    def __init__(self, numbering: Numbering) -> None:
        self.numbering = numbering

    def __missing__(self, place: Place) -> Mixed:
        return self.setdefault(place, Mixed())

    def tag(self, place: Place, name: str) -> int:
        """Return the id that goes with each element of a source."""
        return self.numbering.tag((place, name))

    def delivered(self, place: Place, tag_counts: Mapping[int, int]) -> dict[str, int]:
        return {name: tag_counts.get(self.tag(place, name), 0) for name in self[place].elements}

    def name(self, place: Place, name: str) -> str:
        """Return a source's name in the report, with the keys that lead to it if others need it."""
        if len(self) == 1:
            return name
        return "/".join([*(str(key) for key in place.route if isinstance(key, str | int)), name])
