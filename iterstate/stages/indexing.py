"""What the stages that fetch by position tell a user whose pipeline does not allow that."""

from ..engine import Recipe


def first_unindexed(upstream: Recipe) -> Recipe:
    return next(recipe for recipe in upstream.walk() if not recipe.indexed)


def advice(culprit: Recipe, verb: str) -> str:
    """Say how to `verb` a pipeline all the same, in words that can end a sentence."""
    if culprit.inputs:
        return f"{verb} before that stage"
    if culprit.plan.inventory:
        return "give the reader indexed=True, if it has that"
    return "use a source that is indexed"
