"""Audits every pipeline that a script reads or names, on as many ranks as its shards are for."""

import hypothesis

import iterstate as its
from iterstate.engine.iterator import Iterator
from iterstate.replay.replan import _planned_again
from iterstate.testing import audit
from iterstate.testing.recorder import _Recorded

recipes = {}


def watch():
    start = Iterator.__init__

    def note(self, recipe, *args, **kwargs):
        # check_resume wraps pipelines in a stage of its own, and Hypothesis makes faulty ones too.
        is_wrapped = any(one.stage is _Recorded for one in recipe.walk())
        if not is_wrapped and not hypothesis.currently_in_test_context():
            recipes.setdefault(repr(recipe), recipe)
        start(self, recipe, *args, **kwargs)

    Iterator.__init__ = note


def print_problems(names):
    """Audit the pipelines that were read, and the others that the script's globals name."""
    named = [one._recipe for one in names.values() if isinstance(one, its.Pipeline)]
    inputs = {
        id(part) for one in [*named, *recipes.values()] for part in one.walk() if part is not one
    }
    recipes.update({repr(one): one for one in named if id(one) not in inputs})
    for recipe in list(recipes.values()):

        def make(rank, world_size, recipe=recipe):
            shards = {
                shard: (rank, world_size) for shard in recipe.shards if shard[1] == world_size
            }
            return its.Pipeline(_planned_again(recipe, shards))

        try:
            report = audit(make, world_size=max([1, *(n for _, n in recipe.shards)]), steps=50)
        except Exception as error:
            print("FAILED", type(error).__name__)
            continue
        if any(report.steps):
            print(f"AUDITED {recipe!r}")
        for problem in report.problems:
            print(f"PROBLEM {recipe!r}: {problem}")
