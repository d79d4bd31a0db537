"""Finding local files of `against` that look like copies of training files."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

import xxhash

from .numbering import RecordSet

_SAMPLED = 1 << 12  # So many bytes are read at the start, in the middle, and at the end.


def likely_copies(
    ours: Iterable[RecordSet], theirs: Iterable[RecordSet]
) -> Iterator[tuple[RecordSet, RecordSet]]:
    """Yield pairs of files under different paths that have the same size and the same sample."""
    by_size, sample = defaultdict[int, list[RecordSet]](list), functools.cache(_sample)
    for other in theirs:
        if size := _size(other):
            by_size[size].append(other)
    for one in ours if by_size else ():
        for other in by_size.get(size := _size(one), ()):
            if one.path != other.path and sample(one.path, size) == sample(other.path, size):
                yield one, other


def _size(one: RecordSet) -> int:
    return os.path.getsize(one.path) if one.path and os.path.isfile(one.path) else 0


def _sample(path: str, size: int) -> int:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        for start in 0, size // 2, max(0, size - _SAMPLED):
            file.seek(start)
            digest.update(file.read(_SAMPLED))
    return digest.intdigest()
