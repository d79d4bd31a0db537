"""Several elements, or none, for each one."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from .. import args
from ..engine import Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Stage
from ..engine.blocks import Block
from ..engine.listing_scope import call_with, seen_files
from ..errors import MismatchError, UnstorableError
from ..store import trees
from .collate import unstack


class FlatMap(Stage):
    """The state holds the element that is being expanded. A restore expands it again."""

    def __init__(self, upstream: Node, fn: Callable[[Any], Iterable[Any]]) -> None:
        self.upstream, self.fn = upstream, fn
        if seen := self.node.context.seen_files:  # A reader in `fn` then knows what `files` listed.
            self.fn = partial(call_with, seen_files, seen, fn)
        self.held: list[Any] = []  # That element, if there is one.
        self.used = 0  # How many of its outputs have been given.
        self.outputs: Iterator[Any] | None = None

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n:
            if not self.held:
                self.held, self.used = self.upstream.read(1)[:], 0
                if not self.held:
                    break
            out += self.node.call(self.upstream.position - 1, self.expand, n - len(out))
            if len(out) < n:
                self.held, self.outputs = [], None
        return out

    def expand(self, n: int) -> list[Any]:
        if self.outputs is None:
            if self.used and any(isinstance(leaf, Iterator) for _, leaf in trees.leaves(self.held)):
                raise UnstorableError(
                    "the element that was being expanded holds an iterator, which cannot be read "
                    "again. Make the iterator inside flat_map's function"
                )
            self.outputs = iter(self.fn(trees.copy(self.held[0])))
            found = sum(1 for _ in islice(self.outputs, self.used))
            if found < self.used:
                raise MismatchError(
                    f"{self.node.recipe.label}, had given {self.used} outputs for one element, and "
                    f"its function now gives {found}. The function must be deterministic"
                )
        block = [trees.copy(output) for output in islice(self.outputs, n)]
        self.used += len(block)
        return block

    def save(self) -> Any:
        return {"held": self.held, "used": self.used}

    @classmethod
    def plan(cls, upstream: Recipe, fn: Callable[[Any], Iterable[Any]]) -> Plan:
        return Plan("flat_map", options={"fn": args.function("fn", fn)}, keeps_elements=True)

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        is_removed = rules.load_upstream(self.upstream, saved.inputs[0], self.node.recipe)
        state = trees.copy(rules.relocate(saved.state))
        self.held, self.used = state["held"], state["used"]
        if self.held and is_removed(saved.state["held"][0]):
            self.held = []

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        edit.reshapes = False  # The function decides the shape from here on.

    def count_held(self, edit: Edit) -> int:
        return len(self.held)


class Unbatch(FlatMap):
    @classmethod
    def plan(cls, upstream: Recipe, *_: Any) -> Plan:
        return Plan("unbatch", arguments=(unstack,), keeps_elements=True)


class _FlatMapRole(Role, kinds=["flat_map"]):
    expands = selects_by_value = may_read_files = True
    gives_batches = False


class _UnbatchRole(Role, kinds=["unbatch"]):
    keeps_all, gives_batches = True, False
