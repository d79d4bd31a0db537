"""Batches of like-sized elements within a budget, in runs of like cost.

The stage works in rounds. It tops up a window, cuts about half of that into whole runs, and gives
those. The other half is held back, so there is enough to cut finer when the stream ends.
dynamic_batch_cuts.py has the arithmetic.
"""

import logging
import math
import numbers
from collections.abc import Callable
from itertools import chain
from typing import Any

from .. import args
from ..engine import Change, Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block, Offsets
from ..engine.restore.rules import RankStates
from ..errors import MismatchError
from ..store import trees
from . import dynamic_batch_cuts as cuts
from .collate import Collator, collate_options
from .dynamic_batch_cuts import FULL, Entry, Group
from .measure import Measure

log = logging.getLogger("iterstate")

_RUNS_HELD = 4  # With fewer, large batches would have too little to choose from.
_CUTTING = ("budget", "lookahead", "multiple_of", "max_count", "seed")


class DynamicBatch(Stage):
    """A round replaces `waiting` and `planned`, and nothing else changes them.

    So a snapshot is those two lists, and the count of the planned batches that have been given.
    """

    def __init__(self, upstream: Node, size: Callable[[Any], float]) -> None:
        self.upstream, self.size = upstream, Measure("size", size)
        self.elements, self.collator = upstream.read_each(), Collator(self.node)
        settings = self.node.recipe.plan.settings
        self.budget, self.lookahead = float(settings["budget"]), settings["lookahead"]
        self.multiple_of, self.drop_remainder = settings["multiple_of"], settings["drop_remainder"]
        self.max_count = min(settings["max_count"] or self.lookahead, FULL)
        self.least_load = _RUNS_HELD * self.multiple_of * FULL
        self.key = self.node.random_key(settings["seed"])
        self.waiting: list[Entry] = []  # The oldest first.
        self.planned: list[Group] = []
        self.given = 0
        self.owed = 0  # How many batches complete a run whose rest a restore has taken apart.
        self.arrivals = 0  # How many entries it has numbered, those of a restored state first.
        self.dropped: list[Entry] = []  # What `drop_remainder` has left out.

    def read(self, n: int) -> Block:
        return self.read_selected(n, range(n))[0]

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        out, wanted, start = list[Any](), iter(offsets), self.node.position
        offset = next(wanted, None)
        for passed in range(n):
            if self.given == len(self.planned) and not self.plan_round(start + passed):
                return out, passed
            self.given += 1
            if passed == offset:
                block = trees.copy_each([entry.element for entry in self.last_given()])
                out.append(self.node.call(start + passed, self.collator.collate, block))
                offset = next(wanted, None)
        return out, n

    def last_given(self) -> list[Entry]:
        """Return the entries of the latest batch, in the order of its rows."""
        return sorted(self.planned[self.given - 1], key=cuts.by_age)

    def plan_round(self, position: int) -> bool:
        """Plan the batches from `position` on, and return whether there are any."""
        window, run = self.waiting[:], self.multiple_of
        if filled := self.top_up(window):
            count = self.owed + (filled // 2 - self.owed) // run * run
            groups, self.waiting = cuts.around_oldest(window, count)
        else:
            groups, self.waiting = self.last_batches(window), []
        self.planned, self.given, self.owed = cuts.in_runs(groups, run, self.key, position), 0, 0
        return bool(groups)

    def top_up(self, window: list[Entry]) -> int:
        """Read until there are `lookahead` elements, and enough for `_RUNS_HELD` runs.

        Returns:
            How many batches they would fill with no padding, or 0 if the stream has ended.
        """
        load, needed = sum(FULL // entry.capacity for entry in window), self.least_load
        if len(window) >= self.lookahead and load >= needed:
            return load // FULL
        for element in self.elements:
            try:
                entry = self.entry(element, self.checked_size(element))
            except Exception as error:
                raise self.node.annotate(error, self.upstream.position - 1)
            window.append(entry)
            load += FULL // entry.capacity
            if len(window) >= self.lookahead and load >= needed:
                return load // FULL
        return 0

    def checked_size(self, element: Any) -> float:
        if (size := self.size(element)) > self.budget:
            raise ValueError(
                f"an element of size {size} is over the budget of {self.budget:g}. Raise the "
                "budget, or shorten or filter out such elements before dynamic_batch"
            )
        return float(size)

    def entry(self, element: Any, size: float) -> Entry:
        self.arrivals += 1
        return Entry(
            size, self.arrivals - 1, cuts.capacity(size, self.budget, self.max_count), element
        )

    def last_batches(self, window: list[Entry]) -> list[Group]:
        """Cut all that is left at the end of the stream into whole runs."""
        if not window:
            return []
        fewest, run = cuts.fewest_batches(window, self.budget), self.multiple_of
        count = fewest + (self.owed - fewest) % run
        if count > len(window):
            text = (
                f"the last {len(window)} elements cannot be cut into whole runs of {run} batches, "
                f"as they need at least {fewest} batches and no batch may be empty"
            )
            if not self.drop_remainder:
                raise ValueError(
                    f"{text}. Set drop_remainder=True to leave out fewer than {run} elements, or "
                    "repeat() the data before dynamic_batch. If few elements fit in a batch, raise "
                    "the budget"
                )
            count = max(0, count - run)
            window, self.dropped = window[:count], window[count:]
            self.node.meter.row.skipped += len(self.dropped)
            log.warning("%s, dropped %d: %s", self.node.recipe.label, len(self.dropped), text)
        return cuts.evenly(window, count, self.budget)

    def save(self) -> Any:
        waiting, planned, given, owed = self.waiting, self.planned, self.given, self.owed

        def state() -> Any:
            held = sorted(chain(waiting, *planned[given:]), key=cuts.by_age)
            places = {entry.number: place for place, entry in enumerate(held)}
            return {
                "held": [entry.element for entry in held],
                "sizes": [entry.size for entry in held],
                "batches": [[places[entry.number] for entry in one] for one in planned[given:]],
                "owed": owed,
            }

        return state

    def restore(self, state: Any) -> None:
        held = list(map(self.entry, state["held"], state["sizes"]))
        self.planned = [[held[place] for place in places] for places in state["batches"]]
        planned = set(chain(*state["batches"]))
        self.waiting = [entry for place, entry in enumerate(held) if place not in planned]
        self.owed = state["owed"]

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        recipe, before = self.node.recipe, saved.settings
        if (largest := max(saved.state["sizes"], default=0)) > self.budget:
            raise MismatchError(
                f"{rules.name(recipe)} holds an element of size {largest:g}, which is over its new "
                f"budget of {self.budget:g}. Set a budget of at least that size to resume"
            )
        if any(before[name] != recipe.settings[name] for name in _CUTTING):
            owed = _left_of_run(saved.state, before) * (before["multiple_of"] == self.multiple_of)
            saved = saved._replace(state=saved.state | {"batches": [], "owed": owed})
        super().restore_from(saved, rules)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name in _CUTTING:
            rules.accept_edit(self.node.recipe, change, shifts=True)
            return True
        # A stream that raised at its end has given nothing that `drop_remainder` would not.
        return change.name == "drop_remainder" and (change.present or not rules.reread_by)

    def count_held(self, edit: Edit) -> int:
        return len(self.waiting) + sum(map(len, self.planned[self.given :]))

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        if edit.other_keys and (edit.held or saved.state["held"]) and not self.collator.function:
            raise MismatchError(
                f"{edit.text}. The elements that are held have the old keys or types, so "
                f"{rules.name(self.node.recipe)} could not stack them with new ones. Put it back "
                "to resume, or give that stage a collate that takes both"
            )

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        before = [one.role.share for one in ranks[0].walk() if one.role.is_shard]
        now = [one.role.share for one in recipe.walk() if one.role.is_shard]
        if any(old and new and old[1] != new[1] for old, new in zip(before, now, strict=False)):
            raise MismatchError(
                f"{rules.name(recipe)} comes after the shard, so each rank holds elements of its "
                "own, and the world size cannot change. Resume with as many ranks as before. In a "
                "new run, write dynamic_batch(..., multiple_of=8).shard(rank, world_size)"
            )
        return None

    @classmethod
    def plan(cls, _: Recipe, size: Any, budget: Any, pad: Any, collate: Any, **given: Any) -> Plan:
        if collate is not None and pad is not None:
            raise ValueError("pad has no effect with your own collate. Give one of them")
        options = {"size": args.function("size", size), **collate_options(pad, collate)}
        settings = {
            "budget": _budget(budget),
            "lookahead": args.whole("lookahead", given["lookahead"], 1),
            "multiple_of": args.whole("multiple_of", given["multiple_of"], 1),
            "max_count": args.whole_or_none("max_count", given["max_count"], 1),
            "drop_remainder": bool(given["drop_remainder"]),
            "seed": args.whole("seed", given["seed"], None),
        }
        plan = Plan("dynamic_batch", settings, options, arguments=(size,), keeps_elements=True)
        return plan._replace(random=True, varies_by_epoch=True)

    def data_fingerprint(self) -> Any:
        return self.collator.fingerprint


class _DynamicBatchRole(Role, kinds=["dynamic_batch"]):
    keeps_all = gives_batches = selects_by_value = True

    @property
    def run_length(self) -> int:
        return int(self.settings["multiple_of"])

    def state_for_ranks(self, count: int) -> Any:
        if _left_of_run(self.state, self.settings) % count and not self.run_length % count:
            return self.state | {"batches": [], "owed": 0}
        return self.state

    def summary(self) -> dict[str, Any]:
        return {"held": len(self.state["held"])}


def _left_of_run(state: Any, settings: Any) -> int:
    """Return how many batches are still to come of a run that has begun."""
    return int(state["owed"] or len(state["batches"]) % settings["multiple_of"])


def _budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget must be a number, not {budget!r}")
    if not 0 < (number := float(budget)) < math.inf:
        raise ValueError(f"budget must be finite and above 0, not {budget!r}")
    return int(number) if number.is_integer() and number < 2**53 else number  # 2.0 fits a saved 2.
