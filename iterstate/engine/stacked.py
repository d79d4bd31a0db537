"""Batches that are cut from columns, as `LazyBlock.stack` gives them, and joining them.

Such a batch is a NumPy array, a list, a `Ragged`, or a dict of such batches.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np


class Ragged(NamedTuple):
    """Arrays that may differ in length, end to end. `batch` stacks them with its `pad`."""

    values: Any
    lengths: Any

    @classmethod
    def cut(cls, values: Any, starts: Any, lengths: Any) -> "Ragged":
        """Copy the parts of `values` that have these starts and lengths."""
        return cls(values.take(cls.indices(starts, lengths), 0), lengths)

    @staticmethod
    def indices(starts: Any, lengths: Any) -> Any:
        """Return the ranges that have these starts and lengths, end to end."""
        indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        indices += np.arange(len(indices))
        return indices


def concatenated(batches: list[Any], order: Any = None) -> Any:
    """Join batches, and take the rows at `order` if it is given. Unlike batches give None."""
    first, kind = batches[0], type(batches[0])
    if len(batches) == 1 and order is None:
        return first
    if any(type(batch) is not kind for batch in batches):
        return None
    if kind is dict and all(batch.keys() == first.keys() for batch in batches):
        out = {key: concatenated([batch[key] for batch in batches], order) for key in first}
        return None if any(column is None for column in out.values()) else out
    if kind is np.ndarray and len({(batch.dtype, batch.shape[1:]) for batch in batches}) == 1:
        array = np.concatenate(batches)
        return array if order is None else array.take(order, 0)
    if kind is list:
        items = list(chain.from_iterable(batches))
        return items if order is None else list(map(items.__getitem__, order.tolist()))
    if kind is Ragged and (values := concatenated([one.values for one in batches])) is not None:
        lengths = np.concatenate([one.lengths for one in batches])
        if order is None:
            return Ragged(values, lengths)
        return Ragged.cut(values, (np.cumsum(lengths) - lengths)[order], lengths[order])
    return None
