"""Checks of one stage: every other way to read it must agree with reading one at a time."""

import contextlib
from collections.abc import Callable
from itertools import islice, zip_longest
from typing import Any, TypeAlias

import numpy as np

from ..api.pipeline import Pipeline
from ..engine import Context, Node, Recipe, SavedStage
from ..engine.context import Run
from ..engine.node import running
from ..engine.saved import to_saved
from .recorder import END, Results, digests_of, first_failure, is_users

Step: TypeAlias = Callable[[Node, int], Results]  # It moves a stage on by about n elements.


class HookCheck:
    """Runs one stage, with its upstream, in the context that it had in the whole pipeline."""

    def __init__(self, name: str, recipe: Recipe, context: Context, limit: int) -> None:
        self.name, self.recipe, self.context, self.limit = name, recipe, context, limit
        self.expected: list[str] = []  # The digest of each element, then END if the end came.
        with contextlib.suppress(Exception):  # The pipeline may stop before a failing element.
            self.expected = self.read_singly(recipe, limit)
        self.count = len(self.expected) - (END in self.expected)

    def run(self) -> None:
        """Raise AssertionError, with the names of the stage and the hook, if one is wrong."""
        recipe = self.recipe
        if not self.expected or first_failure(self.in_steps(self.read, 1), self.expected):
            return  # The hooks are not to blame. The checks of the whole pipeline find what is.
        if recipe.stage.one_to_one and isinstance(recipe.upstream, Recipe):
            cut = Pipeline[Any](recipe.upstream).take(self.limit)._recipe
            on_cut = recipe._replace(upstream=cut, inputs=(cut,))
            read, given = (len(self.read_singly(r, self.limit + 2)) - 1 for r in (cut, on_cut))
            self.report("one_to_one", given != read and f"gives {given} elements for {read}")
        if recipe.length is not None:
            wrong = self.count != min(recipe.length, self.limit)
            self.report("length", wrong and f"gives {self.count} elements, not {recipe.length}")
        allows_resharding = recipe.plan.allows_resharding and is_users(recipe)
        for hook, step, applies in [
            ("read(n), where read(a) then read(b) must equal read(a + b)", self.read, True),
            ("read_selected", self.read_selected, recipe.stage._implements("read_selected")),
            ("read_at", self.read_at, recipe.indexed),
            ("read_available", self.read_available, recipe.stage._implements("read_available")),
            (
                "read_each",
                self.read_each,
                recipe.stage._implements("read_each") and is_users(recipe),
            ),
            ("allows_resharding", self.read_without_state, allows_resharding),
        ]:
            for size in (2, 7, self.limit) if applies else ():
                self.report(hook, first_failure(self.in_steps(step, size), self.expected))

    def report(self, hook: str, failure: object) -> None:
        if failure:
            raise AssertionError(f"{self.name}, has a wrong {hook}: the stage {failure}")

    def running(self, recipe: Recipe) -> contextlib.AbstractContextManager[Node]:
        return running(recipe, self.context._replace(run=Run()))

    def read_singly(self, recipe: Recipe, limit: int) -> list[str]:
        with self.running(recipe) as node:
            return [x for _ in range(limit) if not node.ended for x in digests_of(node.read(1), 1)]

    def in_steps(self, step: Step, size: int) -> Results:
        with self.running(self.recipe) as node:
            while not node.ended and (n := min(size, self.limit - node.position)) > 0:
                yield from step(node, n)
                if size > 1 or not node.ended:  # An early end is the fault of a short read(n).
                    yield from self.after_restore(to_saved(node.snapshot()))

    def after_restore(self, saved: SavedStage) -> Results:
        with self.running(self.recipe) as node:
            node.load(saved)
            for _ in range(min(2, len(self.expected) - node.position)):
                yield from self.read(node, 1)

    def read(self, node: Node, n: int) -> Results:
        return enumerate(start=node.position, iterable=digests_of(node.read(n), n))

    def read_selected(self, node: Node, n: int) -> Results:
        start, offsets = node.position, range(node.position % 3, n, 3)
        block, passed = node.read_selected(n, offsets)
        positions = [start + offset for offset in offsets if offset < passed]
        yield from zip_longest(positions, digests_of(block), fillvalue=start)
        yield from [(start + passed, END)] * (passed < n)

    def read_at(self, node: Node, n: int) -> Results:
        if ahead := [*range(node.position, min(node.position + n, self.count))]:
            positions = [*ahead[::-1], ahead[-1]]  # They descend, and one comes twice.
            block = node.read_at(np.array(positions, np.int64))
            yield from zip_longest(positions, digests_of(block), fillvalue=ahead[0])
        yield from self.read(node, n)

    def read_available(self, node: Node, n: int) -> Results:
        yield from self.read(node, n)
        start = node.position
        if node.has_available and (block := node.read_available()) is not None:
            for count, found in enumerate(digests_of(block)[: len(self.expected) - start], 1):
                yield start + count - 1, found
                yield from self.after_restore(to_saved(block.save_after(count)))

    def read_each(self, node: Node, n: int) -> Results:
        """Read all in one step, as no other read may follow, and restore after every `n`."""
        for element in islice(node.read_each(), self.limit):
            yield node.position - 1, digests_of([element])[0]
            if node.position % n == 0:
                yield from self.after_restore(to_saved(node.snapshot()))
        yield from [(node.position, END)] * node.ended

    def read_without_state(self, node: Node, n: int) -> Results:
        with self.running(self.recipe) as new:
            initial = to_saved(new.snapshot()).state
        yield from self.read(node, n)
        yield from self.after_restore(to_saved(node.snapshot())._replace(state=initial))
