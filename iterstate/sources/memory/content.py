"""A digest of all the data in an object, so that a disk cache is never used for other data."""

import mmap
import os
import pickle
import types
from typing import Any

import numpy as np
import xxhash

from ...store import codec, frameworks
from ...store.objects import attributes, is_a
from ..files.file_set import FileSet
from ..files.listing import Listing
from .sample import is_container

_CHUNK_BYTES = 64 << 20
_MAX_PATHS = 4096
_TABLE_LIBRARIES = ("pandas", "pyarrow", "datasets.arrow_dataset")


def content_of(data: Any) -> str | None:
    """Return a digest of `data` and of the files that it names, or None if it cannot be hashed.

    Equal data that was built in another way may get another digest, which only costs a cache miss.
    """
    holds_its_items = is_container(data) or type(data).__module__.startswith(_TABLE_LIBRARIES)
    if not holds_its_items and not attributes(data):  # Its data is somewhere else.
        return None
    hasher = _Hasher()
    try:
        if type(data) in (list, tuple):
            hasher.dump_items(data)
        else:
            hasher.dump(data)
    except Exception:  # Pickling runs other people's code, which may refuse with any error.
        return None
    strings = list(hasher.strings)
    paths = list(filter(os.path.isfile, strings[:: 1 + len(strings) // _MAX_PATHS]))
    named = FileSet(Listing(paths, None)) if paths else None
    files = named and [named.listing.sizes, named.samples(256)]
    return codec.fingerprint([hasher.digest.hexdigest(), files])


class _Hasher(pickle.Pickler):
    """Pickles into a hash, with substitutes for what pickles differently in each process."""

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()
        self.strings: dict[str, None] = {}  # The strings that may be paths, in the order found.
        super().__init__(types.SimpleNamespace(write=self.digest.update), protocol=4)

    def dump_items(self, items: Any) -> None:
        """Hash a list in parts. The codec is faster than pickle, so it is tried first."""
        for start in range(0, len(items), _MAX_PATHS):
            part = list(items[start : start + _MAX_PATHS])
            self.dump(codec.fingerprint(part) or part)
        self.dump(items[:: 1 + len(items) // _MAX_PATHS])  # This collects the paths among them.

    def persistent_id(self, value: Any) -> Any:
        """Return what is pickled in place of `value`, or None to pickle it as usual."""
        kind = type(value)
        if kind in (int, float, list, tuple, dict):
            return None
        if isinstance(value, str | os.PathLike):
            if len(text := os.fsdecode(value)) < 1024:
                self.strings[text] = None
            return None
        if isinstance(value, type):  # pickle would refuse a class defined inside a function.
            return f"{value.__module__}.{value.__qualname__}"
        if kind is set or kind is frozenset:
            return kind.__name__, sorted(value, key=repr)
        if kind is np.ndarray or kind is np.memmap:
            return str(value.dtype), value.shape, _array_content(value)
        if frameworks.is_plain_tensor(value):
            description, data = frameworks.tensor_parts(value, False)
            return description[:2], xxhash.xxh3_128_digest(data)
        if is_a(value, "datasets", "Dataset"):
            return "Dataset", value._fingerprint
        if is_a(value, "pandas", "DataFrame"):
            return list(value.items())
        if is_a(value, "pandas", "Series"):
            plain = isinstance(value.dtype, np.dtype)
            return str(value.dtype), value.index, value.to_numpy() if plain else value.tolist()
        is_data_set = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
        names_a_place = is_data_set and any(map(_is_folder_or_url, attributes(value).values()))
        if names_a_place or is_a(value, "datasets", "IterableDataset"):
            raise pickle.PicklingError("it reads data that it does not hold")
        return None


def _is_folder_or_url(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and ("://" in str(value) or os.path.isdir(value))


def _array_content(array: Any) -> Any:
    """Return a stand-in for an array's values. Of a large mapped file, only some rows are read."""
    if array.dtype.hasobject or array.dtype.kind == "U":
        return array.tolist()
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    stamp, digest = None, xxhash.xxh3_128()
    mapped = isinstance(owner.base, mmap.mmap) and getattr(owner, "mode", "c") != "c"
    if mapped and array.nbytes > _CHUNK_BYTES:  # Reading all of the file could take hours.
        start = array.ctypes.data - owner.ctypes.data + owner.offset
        stamp = os.stat(owner.filename).st_mtime_ns, start, array.strides
        array = array[:: 1 + array.nbytes // _CHUNK_BYTES]
    array = np.atleast_1d(array)
    step = max(1, len(array) * _CHUNK_BYTES // max(array.nbytes, 1))
    for row in range(0, len(array), step):
        digest.update(array[row : row + step].tobytes())
    return digest.digest(), stamp
