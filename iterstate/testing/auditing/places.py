"""The stages of the audited pipeline, each with what its copies on all ranks have seen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ...engine.recipe import Recipe
from ...engine.stats.counts import OPENED
from ...errors import quoted


class Worker(NamedTuple):
    """A rank, or one of its lanes."""

    rank: int
    lanes: tuple[int, ...] = ()

    def __str__(self) -> str:
        if not self.lanes:
            return f"rank {self.rank}"
        return f"lane {self.lanes[-1]}" + f" of rank {self.rank}" * bool(self.rank)


class Place:
    """One stage. All ranks, lanes, passes and inputs of an interleave share it."""

    def __init__(self, recipe: Recipe, reader: Place | None = None, key: Any = None) -> None:
        self.recipe, self.role, self.reader, self.key = recipe, recipe.role, reader, key
        self.inputs: dict[tuple[Any, str], Place] = {}
        self.branch: str = reader.branch if reader else ""
        # Its elements only say what an interleave opens, so they are not counted as records.
        self.is_opener: bool = bool(reader and reader.is_opener)
        self.route: tuple[Any, ...] = reader.route if reader else ()  # The keys that lead to it.
        if reader and key is not None:
            self.route = (*self.route, key)
        if reader and reader.role.opens_pipelines:
            self.is_opener |= key is None
            self.branch = self.branch if key is None else f" inside the interleave{self.branch}"
        elif reader and key is not None:
            name = f"source {quoted(key)}" if isinstance(key, str) else f"input {key}"
            self.branch = f" of {name}{self.branch}"
        self.label = recipe.label + self.branch

        self.shares: dict[Worker, tuple[int, int]] = {}  # Of a shard, the index and the count.
        self.seeds: dict[Hashable, tuple[Worker, int]] = {}  # Before a shard, by the data.
        self.other_seeds: list[tuple[Worker, int]] = []  # Two that should have been equal.
        # Of a shard, what decides the elements of its input, with a label for each part of that.
        self.streams: dict[Worker, tuple[tuple[str, Hashable], ...]] = {}
        self.draws: dict[Worker, Hashable] = {}  # Of a sample, all that decides what it draws.
        self.choices: set[Hashable] = set()  # The arguments by which it leaves elements out.
        self.is_abandoned = False  # Whether its reader has come to an end before it did.
        self.opens_files_twice = False
        self.is_stuck = False  # Whether it is an interleave that can never open its other inputs.
        self.functions: set[Hashable] = set()  # One entry if all copies provably have the same.

    def input(self, recipe: Recipe, key: Any) -> Place:
        key = None if self.role.has_lanes else key
        if (key, recipe.label) not in self.inputs:
            self.inputs[key, recipe.label] = Place(recipe, self, key)
        return self.inputs[key, recipe.label]

    def walk(self) -> Iterator[Place]:
        """Yield the places upstream, the sources first, and then this one."""
        for place in self.inputs.values():
            yield from place.walk()
        yield self

    def downstream(self) -> list[Place]:
        """Return this place and those that its elements go through."""
        return [self, *self.reader.downstream()] if self.reader else [self]

    def deciding(self) -> list[Place]:
        """Return the places that bear on which of this source's records come, in order."""
        found = []
        for place in self.downstream():
            found.append(place)
            if place.key is OPENED and place.reader:
                openers = [one for one in place.reader.inputs.values() if one.key is None]
                found += [one for opener in openers for one in opener.walk()]
        return found

    @property
    def is_opened(self) -> bool:
        """Whether it is in a pipeline that an interleave opens."""
        return OPENED in self.route

    @property
    def selects(self) -> bool:
        """Whether it leaves out some elements on purpose."""
        return self.role.cuts or self.role.splits or self.role.only_drops or self.role.resamples

    @property
    def divides(self) -> bool:
        """Whether it is a shard that leaves some elements to others."""
        return any(count > 1 for _, count in self.shares.values())

    @property
    def divides_by_hand(self) -> bool:
        """Whether it takes the place of a shard, by leaving out other elements on each rank."""
        around = [*self.walk(), *self.downstream()]
        return len(self.choices) > 1 and not any(place.divides for place in around)

    def rank_dependence(self) -> str | None:
        """Name the stage that gives a shard other elements on each rank, if parts go unread so."""
        takers = defaultdict[Any, list[tuple[int, int]]](list)
        for worker, stream in self.streams.items():
            takers[stream].append(self.shares[worker])
        if len(takers) < 2 or all(len(set(shares)) >= shares[0][1] for shares in takers.values()):
            return None
        first, second, *_ = takers
        return next((a[0] for a, b in zip(first, second, strict=False) if a != b), "its input")
