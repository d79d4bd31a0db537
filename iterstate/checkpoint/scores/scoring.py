"""Giving scores, as `Saver.score` does, and what a save and a restore do about them.

A score beats pruning without a lock. Pruning writes a mark and then looks for scores. An evaluator
writes a score and then looks for a mark. So at least one sees the other: the checkpoint is spared,
or the evaluator warns.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import quoted, warn
from ..coordinator import Coordinator
from ..folder.catalog import Catalog, storage_errors
from ..folder.export import exported
from ..folder.manifest import Manifest
from ..items.collection import Items
from ..listener import Listener, Phase, Restored, SaveRequest
from ..ranks import Ranks
from .files import DEFAULT_BEST_IS, Rule, Scores, mark_name

log = logging.getLogger("iterstate")

_BETWEEN_STEPS = ("loop", "on_epoch_end")


class Scoring(Listener):
    """What one saver knows of scores.

    Attributes:
        loaded: The digests of the steps that were restored since the last save.
        present: The step of this folder whose state the items hold.
        scored: The present step, if this saver has scored it.
        places: Where the data stood at the last save, and `saved_at` when that was.
        warnings: The coordinator's list, by which those from a commit reach the caller's thread.
    """

    def __init__(self, rule: Rule, coordinator: Coordinator) -> None:
        self.rule, self.store, self.items = rule, coordinator.store, coordinator.items
        self.loaded: dict[int, str] = {}
        self.present: int | None = None
        self.scored: int | None = None
        self.places, self.saved_at, self.has_saved = dict[str, tuple[int, int]](), math.inf, False
        self.warnings, self.has_warned_of = coordinator.warnings, set[str]()
        # These pass from one event of a commit to the next.
        self.listed: Scores | None = None
        self.replaced: str | None = None  # The digest of the checkpoint that it replaces.

    def score(
        self, coordinator: Coordinator, save: Callable[..., None], value: Any, step: int | None
    ) -> None:
        """Score a step, and `save` it if it is the present one and has no checkpoint."""
        own, ranks, phase = coordinator.step, coordinator.ranks, coordinator.phase
        # A saver that has done nothing stands at step 0, and may be an evaluator of that step.
        is_present = step is None or step == own > 0 or step == self.present == own
        if step is None and self.present == own:
            self.check_unmoved(coordinator)
        step = own if step is None else step
        number = agree_on_score(ranks, step, value)
        if is_present and self.present != step:
            return save(step, score=number)
        self.warnings += ranks.run_on_rank_zero("score", lambda: self.give(step, number, phase))
        if is_present:
            self.scored = coordinator.step_to_save_again = step
        coordinator.give_warnings()

    def check_unmoved(self, coordinator: Coordinator) -> None:
        """Raise if a script that has no `loop` has trained on since the save that it scores.

        Where no optimizer tells, data that has moved only warns, as the script may have evaluated
        on it.
        """
        step, ranks = coordinator.step, coordinator.ranks
        has_trained = coordinator.optimizers.have_stepped_after(self.saved_at)
        advice = f"Call save(step, score=...) instead, or say score(..., step={step})"
        if any(ranks.gather("score is late", bool(has_trained) and not coordinator.in_step)):
            raise ValueError(
                f"the score would go to checkpoint {step}, but an optimizer has stepped since "
                f"that was saved. {advice}"
            )
        places = _places(self.items)
        has_moved = self.places and all(places[name] != at for name, at in self.places.items())
        if has_moved and has_trained is None:
            self.warn_once(
                "moved",
                f"the score goes to checkpoint {step}, but the data has moved on since that was "
                f"saved. {advice}",
            )

    def give(self, step: int, value: float, phase: Phase) -> list[str]:
        """Score a checkpoint that has been saved, and return any warnings."""
        store = self.store
        known = self.loaded.get(step, None if self.has_saved else exported.get((store.root, step)))
        where = f"checkpoint {step} of {quoted(store.root)}"
        advice = "Give the trainer a larger keep=, so that checkpoints last until they are scored"
        with storage_errors(store, f"score step {step}"):
            scores = Scores(catalog := Catalog(store))
            digest = found = catalog.digest(step)
            is_ahead = step > max(catalog.steps, default=-1) and not catalog.has_set_aside(step)
            if not found and not known and is_ahead:
                raise ValueError(f"there is no {where} to score. Call save({step}) first")
            if digest and known in (None, digest):
                scores.write(step, digest, value)
                # The order matters: a mark is removed only after the manifest, if that goes too.
                scores = scores.listed_again()
                found = scores.catalog.digest(step)
        if not found:
            return [f"{where} is already pruned, set aside or damaged, and has no score. {advice}"]
        if found != (known or digest):
            return [f"{where} was saved again since it was read, so the score does not count"]
        if step in scores.marked:
            return [f"{where} is being pruned, and the score may come too late. {advice}"]
        own = self.rule
        is_kept = any(r.keep and r.best_is == own.best_is for r in scores.rules)
        if own.keep and not is_kept and phase not in _BETWEEN_STEPS:
            return [f"{where} is scored, but may be pruned: the trainer's saver lacks {own}"]
        return []

    def best(self) -> int | None:
        with storage_errors(self.store, "read the scores"):
            scores = Scores(Catalog(self.store))
            while True:
                recorded = {rule.best_is for rule in scores.rules}
                follows_folder = self.rule.best_is is DEFAULT_BEST_IS and len(recorded) == 1
                best = scores.best(Rule(1, recorded.pop() if follows_folder else self.rule.best_is))
                # A running job may have changed the scores while the manifests were read.
                earlier, scores = scores, scores.listed_again()
                if earlier.by_step == scores.by_step:
                    return best[0] if best else None

    def steps_to_resume(self, catalog: Catalog, steps: list[int], is_partial: bool) -> list[int]:
        """Leave out the newest checkpoints if `score` saved them in the middle of a step.

        The loop saves again when that step is over. A run that went on from the first of the two
        would miss the rest of the step.
        """
        steps, scored = list(steps), Scores(catalog).by_step
        while steps and steps[-1] in scored and _is_mid_step(catalog, steps[-1]):
            if len(steps) == 1 and is_partial:  # An evaluator has nothing better.
                break
            step = steps.pop()
            log.warning(
                "checkpoint %d is passed over, as score() saved it in the middle of training. To "
                "load it all the same, call restore(%d)",
                *(step, step),
            )
        return steps

    def after_load(self, restored: Restored) -> None:
        self.present, self.scored, self.places, self.saved_at = None, None, {}, math.inf
        if not restored.is_branch:
            self.present = restored.manifest.step
            self.loaded[self.present] = restored.manifest.digest

    def before_publishing(
        self, request: SaveRequest, catalog: Catalog, manifest: Manifest, replaces: bool
    ) -> None:
        """Write the rule and the score first, so that no kill leaves a checkpoint without them."""
        step, value, scores = request.step, request.score, self.scores_in(catalog)
        self.replaced = catalog.digest(step) if replaces else None
        if not self.has_saved:
            self.record_rule(scores)
        keeps_score = request.phase in _BETWEEN_STEPS and self.scored == step
        if value is None and keeps_score and (earlier := scores.of(step)):
            value = None if earlier.digest == manifest.digest else earlier.value
        if value is not None:
            scores.write(step, manifest.digest, value)

    def after_publishing(self, step: int) -> None:
        self.present, self.has_saved = step, True
        self.loaded.clear()

    @contextlib.contextmanager
    def pruning(
        self, catalog: Catalog, manifest: Manifest, steps: list[int]
    ) -> Iterator[list[int]]:
        """Mark the steps that no rule keeps, and yield those that still none does after that."""
        scores = self.scores_in(catalog)
        self.drop_replaced_scores(scores, manifest)
        marked, unprotected = set(scores.marked), []
        if any(rule.keep for rule in scores.rules):
            steps = steps and scores.without_best(steps)
            marked.update(steps)
            for step in steps:
                self.store.put(mark_name(step), [])
            steps = steps and scores.listed_again().without_best(steps)
        elif "pruned" not in self.has_warned_of:
            unprotected = scores.best(Rule(1, self.rule.best_is))
        yield steps
        # Remove the marks, and the scores of checkpoints that are gone.
        for step in marked:
            self.store.remove(mark_name(step))
        for step in scores.by_step.keys() - catalog.manifests.difference(steps):
            if step <= manifest.step and not catalog.has_set_aside(step):
                for score in scores.by_step[step]:
                    self.store.remove(score.name)
        for step in set(unprotected).intersection(steps):
            self.warn_once(
                "pruned",
                f"checkpoint {step} of {quoted(self.store.root)} had the best score, and was "
                "pruned. To keep the best, give the saver keep_best=",
            )

    def after_save(self, request: SaveRequest) -> None:
        self.places, self.saved_at = _places(self.items) if self.rule.keep else {}, time.monotonic()
        if request.score is not None:
            self.scored = request.step

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self.has_warned_of:
            self.has_warned_of.add(topic)
            self.warnings.append(text)

    def scores_in(self, catalog: Catalog) -> Scores:
        """Return the scores in a commit's listing, each worked out from those in the one before."""
        if self.listed is None or self.listed.catalog is not catalog:
            self.listed = Scores(catalog, self.listed)
        return self.listed

    def record_rule(self, scores: Scores) -> None:
        """Record this saver's rule. One that it forgets or reverses stays in force beside it."""
        own, rules = self.rule, scores.rules
        if own != Rule() and own not in rules:
            scores.catalog.touch(own.name)
        for rule in sorted(rules - {own}):
            if rule.keep and not (own.keep and own.best_is == rule.best_is):
                self.warnings.append(
                    f"{quoted(self.store.root)} was saved with {rule}, and this saver has "
                    f"{own}. The best checkpoints by the earlier rule are still kept. To let them "
                    f"go, delete the file {rule.name} in that folder"
                )
            elif own != Rule():
                self.store.remove(rule.name)

    def drop_replaced_scores(self, scores: Scores, manifest: Manifest) -> None:
        """Drop the scores of the replaced contents, and warn if that leaves the step with none."""
        step, replaced = manifest.step, self.replaced
        if replaced == manifest.digest or not scores.latest(step, replaced):
            return
        if not scores.latest(step, manifest.digest):
            self.warnings.append(
                f"step {step} was saved again with other contents, so it has lost its score and "
                "may be pruned. Score it again"
            )
        for score in scores.by_step[step]:
            if score.digest == replaced:
                self.store.remove(score.name)


def _is_mid_step(catalog: Catalog, step: int) -> bool:
    with storage_errors(catalog.store, f"read step {step}"):
        manifest = catalog.manifest(step)
    return bool(manifest and manifest.journal.get("unfinished"))


def _places(items: Items) -> dict[str, tuple[int, int]]:
    """Return the epoch and the position of each iterator and loader."""
    names = [name for name in items if items.kind(name) in ("Iterator", "Loader")]
    return {name: (getattr(items[name], "epoch", 0), items[name].position) for name in names}


def agree_on_score(ranks: Ranks, step: int, value: Any) -> float:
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
