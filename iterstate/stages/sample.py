"""Elements of an indexed pipeline, drawn with replacement."""

from .. import args
from ..engine import Change, Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Positions
from ..engine.draws import words
from ..engine.recipe import ENDLESS
from ..errors import MismatchError
from . import indexing
from .sample_weights import Weights, scaled
from .shuffle import Shuffle


class Sample(Shuffle):
    """It reads as a full shuffle does, but output `i` is the input that draw `i` picks.

    No draw depends on another, so after any accepted change it goes on from its position.
    """

    one_to_one = False
    restore_from = Stage.restore_from

    def __init__(self, upstream: Node, seed: int, weights: Weights | None) -> None:
        super().__init__(upstream, seed, True)
        self.weights, self.key = weights, self.node.random_key(seed)
        if weights and upstream.recipe.holes is not None:
            raise MismatchError(
                "files were added or removed, and this pass has to keep its old ones, to which the "
                f"weights of {self.node.recipe.label}, do not belong. Put the files and the "
                "weights back to resume, and make the change where an epoch begins"
            )

    def permuted(self, positions: Positions) -> Positions:
        drawn = words(self.key, positions)
        if self.weights:
            return self.weights.pick(drawn)
        return scaled(drawn, self.upstream.recipe.length)

    def save(self) -> None:
        return None

    @classmethod
    def plan(  # type: ignore[override]
        cls, upstream: Recipe, count: int, weights: Weights | None, seed: int
    ) -> Plan:
        count, seed = args.whole("count", count), args.whole("seed", seed, None)
        _check_input(upstream, count)
        if weights and len(weights) != upstream.length and upstream.holes is None:
            advice = ". Compute them from this very pipeline, as in [weight(x) for x in pipeline]"
            advice = ". Sample before the shard" if upstream.shards else advice
            raise ValueError(
                f"weights needs one number for each of the {upstream.length} elements, but has "
                f"{len(weights)}{advice}"
            )
        if weights and (varying := _varying_order(upstream)):
            raise ValueError(
                f"weights go by position, and {varying.label}, puts other elements there in each "
                "epoch. Remove that stage: a sample comes in a random order anyway"
            )
        settings = {"count": count, "seed": seed, "weights": weights and weights.digest}
        plan = Plan("sample", settings, arguments=(seed, weights), length=count, indexed=True)
        return plan._replace(random=True, varies_by_epoch=True, ignores_values=True, period=ENDLESS)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name == "count":
            return rules.resizing_is_safe
        what = "has other weights" if change.name == "weights" else change
        rules.accept_edit(self.node.recipe, what, effect_on_held="were drawn before that")
        return True

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        """Accept it, as there is no order whose rest could be lost."""


def _check_input(upstream: Recipe, count: int) -> None:
    if not upstream.indexed:
        culprit = indexing.first_unindexed(upstream)
        raise ValueError(
            f"sample fetches elements by position, which {culprit.label}, does not allow. "
            f"To mend that, {indexing.advice(culprit, 'sample')}"
        )
    if upstream.length == ENDLESS:
        raise ValueError("an endless pipeline cannot be sampled. Sample before the repeat")
    if max(upstream.length, count) >= 2**63:
        raise ValueError("sample takes and gives fewer than 2**63 elements")
    if count and not upstream.length:
        raise ValueError(f"sample cannot draw {count} elements, as {upstream.label}, is empty")


def _varying_order(recipe: Recipe) -> Recipe | None:
    """Return a stage upstream that has another order in each epoch, with no cache after it."""
    if recipe.role.resamples or (recipe.role.shuffles and recipe.settings["reshuffle"]):
        return recipe
    inputs = () if recipe.role.caches else recipe.inputs
    return next(filter(None, map(_varying_order, inputs)), None)


class _SampleRole(Role, kinds=["sample"]):
    resamples = is_stateless = reorders = True
