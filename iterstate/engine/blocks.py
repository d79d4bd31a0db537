"""Rows of arrays that have not been gathered yet, so that `batch` can do it in one step."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..store import trees
from .draws import Positions


class Rows(Sequence[Any]):
    def __init__(self, tree: Any, positions: Positions) -> None:
        self.tree, self.positions = tree, positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Rows(self.tree, self.positions[index])
        return _row(self.tree, int(self.positions[index]))

    def __iter__(self) -> Iterator[Any]:
        return iter([_row(self.tree, position) for position in self.positions.tolist()])

    def stacked(self) -> Any:
        return _gather(self.tree, self.positions)


def _row(tree: Any, position: int) -> Any:
    if type(tree) is np.ndarray:
        return trees.copy(tree[position])
    return trees.map_leaves(lambda array: trees.copy(array[position]), tree)


def _gather(tree: Any, positions: Positions) -> Any:
    if type(tree) is np.ndarray:
        # On an array that is not contiguous, `take` would first copy all of it.
        if tree.flags.c_contiguous:
            return tree.take(positions, 0)
        return np.ascontiguousarray(tree[positions])
    if type(tree) is dict:
        return {key: _gather(part, positions) for key, part in tree.items()}
    parts = trees.branches(tree)
    if parts is None:
        return tree[positions.tolist()].contiguous()
    return trees.rebuild(tree, _gather(parts, positions))
