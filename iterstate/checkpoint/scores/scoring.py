"""Giving scores, as `Saver.score` does, and what a save does about them.

`Catalog.prune` has the other half of the protocol with which a score beats pruning without a lock.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import quoted, warn
from ...store.storage import Folder
from ..folder.catalog import Catalog, storage_errors
from ..folder.manifest import Manifest
from ..items.collection import kind_of
from ..ranks import Ranks
from .files import DEFAULT_BEST_IS, Rule

# The digest of each checkpoint that `load` has read in this process, by its folder and step.
exported: dict[tuple[str, int], str] = {}


@dataclass
class Scoring:
    """What one saver knows of scores."""

    rule: Rule = field(default_factory=Rule)
    loaded: dict[int, str] = field(default_factory=dict)  # The digests of the restored steps.
    present: int | None = None  # The step of this folder whose state the items hold.
    scored: int | None = None  # The present step, if this saver has scored it.
    is_unfinished: bool = False  # The step may have gone on since it was scored and saved.
    in_loop: bool = False  # The loop is running its own code or `on_epoch_end`, and not a step.
    in_step: bool = False  # The program is in a step of the loop, or in its `on_epoch_end`.
    has_saved: bool = False
    places: dict[str, tuple[int, int]] = field(default_factory=dict)  # At the last save.
    saved_at: float = math.inf  # The time of the last save, if no restore has followed it.
    has_warned_of: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)  # From a commit, for the caller's thread.

    def note_restore(self, manifest: Manifest, is_own: bool) -> None:
        self.present, self.scored = manifest.step if is_own else None, None
        self.places, self.saved_at = {}, math.inf
        if is_own:
            self.loaded[manifest.step] = manifest.digest

    def note_commit(self, step: int) -> None:
        self.present, self.has_saved = step, True
        self.loaded.clear()

    def note_save(self, items: Mapping[str, Any]) -> None:
        self.is_unfinished, self.places = False, _places(items) if self.rule.keep else {}
        self.saved_at = time.monotonic()

    def note_score(self, step: int) -> None:
        """Take note that the present step has a score."""
        self.scored, self.is_unfinished = step, True

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self.has_warned_of:
            self.has_warned_of.add(topic)
            self.warnings.append(text)

    def check_unmoved(
        self, step: int, items: Mapping[str, Any], ranks: Ranks, has_trained: bool | None
    ) -> None:
        """Raise if a script that has no `loop` has trained on since the save that it scores.

        `has_trained` is None where no optimizer tells. Data that has moved then only warns, as
        the script may have evaluated on it.
        """
        advice = f"Call save(step, score=...) instead, or say score(..., step={step})"
        if any(ranks.gather("score is late", bool(has_trained) and not self.in_step)):
            raise ValueError(
                f"the score would go to checkpoint {step}, but an optimizer has stepped since "
                f"that was saved. {advice}"
            )
        places = _places(items)
        has_moved = self.places and all(places[name] != at for name, at in self.places.items())
        if has_moved and has_trained is None:
            self.warn_once(
                "moved",
                f"the score goes to checkpoint {step}, but the data has moved on since that was "
                f"saved. {advice}",
            )

    def note_pruned(self, catalog: Catalog, best: list[int], pruned: list[int]) -> None:
        if best and best[0] in pruned:
            self.warn_once(
                "pruned",
                f"checkpoint {best[0]} of {quoted(catalog.store.root)} had the best score, and "
                "was pruned. To keep the best, give the saver keep_best=",
            )

    def unprotected_best(self, catalog: Catalog) -> list[int]:
        """Return the best step, in a list, if no rule keeps it and nobody has been warned yet."""
        is_safe = "pruned" in self.has_warned_of or any(r.keep for r in catalog.scores.rules)
        return [] if is_safe else catalog.best(Rule(1, self.rule.best_is))

    def warn(self) -> None:
        while self.warnings:
            warn(self.warnings.pop(0))

    def before_commit(
        self, catalog: Catalog, manifest: Manifest, value: float | None, keeps_score: bool
    ) -> None:
        """Write the rule and the score first, so that no kill leaves a checkpoint without them."""
        if not self.has_saved:
            self.record_rule(catalog)
        if value is None and keeps_score and (earlier := catalog.score_of(manifest.step)):
            value = None if earlier.digest == manifest.digest else earlier.value
        if value is not None:
            catalog.touch(catalog.scores.following(manifest.step, manifest.digest, value).name)

    def record_rule(self, catalog: Catalog) -> None:
        """Record this saver's rule. One that it forgets or reverses stays in force beside it."""
        own, rules = self.rule, catalog.scores.rules
        if own != Rule() and own not in rules:
            catalog.touch(own.name)
        for rule in sorted(rules - {own}):
            if rule.keep and not (own.keep and own.best_is == rule.best_is):
                self.warnings.append(
                    f"{quoted(catalog.store.root)} was saved with {rule}, and this saver has "
                    f"{own}. The best checkpoints by the earlier rule are still kept. To let them "
                    f"go, delete the file {rule.name} in that folder"
                )
            elif own != Rule():
                catalog.store.remove(rule.name)

    def after_replacing(self, catalog: Catalog, manifest: Manifest, replaced: str) -> None:
        """Drop the scores of the digest `replaced`, and warn if that leaves the step with none."""
        step, scores = manifest.step, catalog.scores
        if replaced == manifest.digest or not scores.latest(step, replaced):
            return
        if not scores.latest(step, manifest.digest):
            self.warnings.append(
                f"step {step} was saved again with other contents, so it has lost its score and "
                "may be pruned. Score it again"
            )
        for score in scores.by_step[step]:
            if score.digest == replaced:
                catalog.store.remove(score.name)

    def give(self, store: Folder, step: int, value: float) -> list[str]:
        """Score a checkpoint that has been saved, and return any warnings."""
        known = self.loaded.get(step, None if self.has_saved else exported.get((store.root, step)))
        where = f"checkpoint {step} of {quoted(store.root)}"
        advice = "Give the trainer a larger keep=, so that checkpoints last until they are scored"
        with storage_errors(store, f"score step {step}"):
            catalog = Catalog(store)
            digest = found = catalog.digest(step)
            is_ahead = step > max(catalog.steps, default=-1) and not catalog.has_set_aside(step)
            if not found and not known and is_ahead:
                raise ValueError(f"there is no {where} to score. Call save({step}) first")
            if digest and known in (None, digest):
                catalog.touch(catalog.scores.following(step, digest, value).name)
                # The order matters: a mark is removed only after the manifest, if that goes too.
                catalog = Catalog(store, catalog)
                found = catalog.digest(step)
        if not found:
            return [f"{where} is already pruned, set aside or damaged, and has no score. {advice}"]
        if found != (known or digest):
            return [f"{where} was saved again since it was read, so the score does not count"]
        if step in catalog.marked:
            return [f"{where} is being pruned, and the score may come too late. {advice}"]
        own = self.rule
        is_kept = any(r.keep and r.best_is == own.best_is for r in catalog.scores.rules)
        if own.keep and not is_kept and not self.in_loop:
            return [f"{where} is scored, but may be pruned: the trainer's saver lacks {own}"]
        return []

    def best(self, store: Folder) -> int | None:
        with storage_errors(store, "read the scores"):
            catalog = Catalog(store)
            while True:
                recorded = {rule.best_is for rule in catalog.scores.rules}
                follows_folder = self.rule.best_is is DEFAULT_BEST_IS and len(recorded) == 1
                best = catalog.best(
                    Rule(1, recorded.pop() if follows_folder else self.rule.best_is)
                )
                # A running job may have changed the scores while the manifests were read.
                scores, catalog = catalog.scores, Catalog(store, catalog)
                if scores.by_step == catalog.scores.by_step:
                    return best[0] if best else None


def _places(items: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the epoch and the position of each iterator and loader."""
    found = {name: item for name, item in items.items() if kind_of(item) in ("Iterator", "Loader")}
    return {name: (getattr(item, "epoch", 0), item.position) for name, item in found.items()}


def agree_on_value(ranks: Ranks, step: int, value: Any) -> float:
    """Return rank 0's score as a float. All ranks raise if one has given something else."""
    values: list[float] = ranks.run_on_all(f"score(step={step})", lambda: _as_float(value))
    first = values[0]
    if others := [x for x in values if not math.isclose(x, first) and repr(x) != repr(first)]:
        warn(
            f"the ranks give step {step} different scores, such as {first} and {others[0]}. Rank "
            "0's counts. Average the score over the ranks first"
        )
    return first


def _as_float(value: Any) -> float:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(f"a score must be one number, not a {type(value).__name__}{shape}")
    return float(value)
