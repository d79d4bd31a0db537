"""Anything with `len` and `[]`."""

from collections.abc import Mapping
from typing import Any

from ..engine.draws import Positions
from ..engine.recipe import Node, Recipe
from ..engine.stage import Block
from ..store import trees
from .content import content_of
from .held_generators import warn_of_generators
from .sample import Sampled, by_position, is_container, sample_of


def plan(seq: Any) -> Node:
    if isinstance(seq, Recipe) or not (hasattr(seq, "__len__") and hasattr(seq, "__getitem__")):
        raise TypeError(
            f"from_sequence needs len() and [], which a {type(seq).__name__} does not have. "
            "For a stream, use its.from_iterable"
        )
    if isinstance(seq, Mapping) and seq and 0 not in seq:
        raise TypeError("from_sequence needs positions, not keys. For columns, use its.from_arrays")
    rows = by_position(seq)
    if rows is seq and not is_container(seq):
        warn_of_generators(seq, "Draw in random_map, whose generator is seeded for each element")
    data = {"length": len(seq), "_sample": sample_of(seq)}
    node = Node("from_sequence", Items, data=data, payload=rows, indexed=True)
    node.length = len(seq)
    node.probe = lambda: content_of(seq)
    return node


class Items(Sampled):
    def fetch(self, positions: Positions) -> Block:
        seq, indices = self.node.payload, positions.tolist()
        if indices and (bulk := getattr(seq, "__getitems__", None)):
            items = self.call(indices[0], bulk, indices)
            if isinstance(items, Mapping) or len(items) != len(indices):
                raise TypeError("__getitems__ must return a list with one item for each index")
            return trees.copy_each(list(items))
        out = []
        try:
            for index in indices:
                out.append(trees.copy(seq[index]))
        except Exception as error:
            raise self.blame(error, indices[len(out)])
        return out
