"""Audits every pipeline that a script reads, on as many ranks as its shards are for."""

import iterstate as its
from iterstate.engine.iterator import Iterator
from iterstate.replay.replan import _planned_again
from iterstate.testing import audit

recipes = {}


def watch():
    start = Iterator.__init__

    def note(self, recipe, *args, **kwargs):
        recipes.setdefault(repr(recipe), recipe)
        start(self, recipe, *args, **kwargs)

    Iterator.__init__ = note


def print_problems():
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
        for problem in report.problems:
            print(f"AUDIT {recipe!r}: {problem}")
