"""Audits every pipeline that a script reads, on as many ranks as its shards are for."""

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


def print_problems():
    print("AUDITED", len(recipes))
    for recipe in list(recipes.values()):

        def make(rank, world_size, recipe=recipe):
            shards = {
                shard: (rank, world_size) for shard in recipe.shards if shard[1] == world_size
            }
            return its.Pipeline(_planned_again(recipe, shards))

        try:
            report = audit(make, world_size=max([1, *(n for _, n in recipe.shards)]), steps=50)
        except (OSError, its.DataError):  # The script has removed or changed its files since.
            continue
        except ZeroDivisionError:  # One page has a pipeline that fails on purpose.
            continue
        for problem in report.problems:
            print(f"PROBLEM {recipe!r}: {problem}")
