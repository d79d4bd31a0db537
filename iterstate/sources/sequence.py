"""Anything with `len` and `[]`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import codec, frameworks, trees
from ..core.draws import Positions
from ..core.node import Node, Recipe
from ..core.stage import Block, Indexed
from . import arrays
from .file import samples
from .listing import Listing


def plan(seq: Any) -> Node:
    if isinstance(seq, Recipe) or not (hasattr(seq, "__len__") and hasattr(seq, "__getitem__")):
        raise TypeError(
            f"from_sequence needs len() and [], which a {type(seq).__name__} does not have. "
            "For a stream, use its.from_iterable"
        )
    if isinstance(seq, Mapping) and seq and 0 not in seq:
        raise TypeError("from_sequence needs positions, not keys. For columns, use its.from_arrays")
    node = Node("from_sequence", Items, data={"length": len(seq)}, payload=seq, indexed=True)
    node.length = len(seq)
    node.probe = lambda: _probe(seq)
    return node


def _probe(seq: Any) -> Any:
    if isinstance(seq, np.ndarray) or frameworks.is_tensor(seq):
        return arrays.probe(seq)
    if not isinstance(seq, list | tuple | range | str | bytes):  # It may be costly to look into.
        return None
    items: list[Any] = list(seq[:: 1 + len(seq) // 4096])
    paths = [item for item in items if isinstance(item, str | os.PathLike) and os.path.isfile(item)]
    listing = Listing(paths, None) if paths else None
    return [codec.fingerprint(items), listing and [listing.sizes, samples(listing, 256)]]


class Items(Indexed):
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
