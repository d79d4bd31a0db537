"""Turning the tagged lists that `codec.py` writes back into values."""

import dataclasses
import functools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import MismatchError, need, quoted
from . import classes, frameworks

TAG_CODE, BIG_INT_CODE = 0, 1  # The two msgpack extensions.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
CONTAINERS = frozenset({list, defaultdict, deque, *_COLLECTIONS.values(), *_MAPPINGS.values()})
# The factories that a stored defaultdict may have.
FACTORIES = {kind.__name__: kind for kind in (CONTAINERS | SCALARS) - {type(None)}}


@dataclasses.dataclass(eq=False)
class Opaque:
    """A placeholder for an array or a user's class, in a state that is only being inspected."""

    kind: str
    parts: list[Any]


class _Tag(str):
    __slots__ = ()


class Decoder:
    """The hooks for `msgpack.unpackb`. `codec.unpack` explains `place` and `inspect`."""

    def __init__(self, blobs: list[Any], place: Callable[[Any], Any], inspect: bool) -> None:
        self.blobs, self.place, self.inspect = blobs, place, inspect
        self.in_framework = False  # While set, an error does not mean that the bytes are bad.
        self.enums: dict[tuple[str, str], Any] = {}

    @staticmethod
    def extension(code: int, data: bytes) -> Any:
        if code not in (TAG_CODE, BIG_INT_CODE):
            raise ValueError(f"unknown extension {code}")
        return _Tag(data.decode()) if code == TAG_CODE else int.from_bytes(data, signed=True)

    def build(self, items: list[Any]) -> Any:
        """Return the value that a tagged list stands for. Any other list is returned as it is."""
        if not items or type(items[0]) is not _Tag:
            return items
        name, *parts = items
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name in _MAPPINGS and not self.inspect:
            return _make_mapping(_MAPPINGS[name], *parts)
        if name in _BUILDERS and not self.inspect:
            return _BUILDERS[name](self, *parts)
        from . import scalars

        if name in scalars.MAKERS and not (self.inspect and scalars.needs_library(name, parts)):
            return scalars.MAKERS[name](*parts)
        if not self.inspect:
            raise ValueError(f"unknown tag {name!r}")
        with_data = [parts] if name in ("array", "tensor", "jax", "bytes", "arrow") else []
        for part in parts[1:] if name == "sparse tensor" else with_data:
            part[-1] = part[-1] if isinstance(part[-1], bytes) else self.blobs[part[-1]]
        return Opaque(str(name), parts)

    def data(self, data: bytes | int) -> Any:
        if isinstance(data, int):
            return self.blobs[data]
        return np.frombuffer(bytearray(data), np.uint8)

    def member(self, module: str, cls: str, name: str | None, value: Any) -> Any:
        if (module, cls) not in self.enums:
            self.enums[module, cls] = classes.find_enum(module, cls)
        return classes.make_member(self.enums[module, cls], name, value)

    def tensor(self, description: list[Any], data: bytes | int) -> Any:
        return self.make_array(frameworks.make_tensor, *self.tensor_parts(description, data))

    def sparse_tensor(self, description: list[Any], *parts: Any) -> Any:
        dense = [self.tensor_parts(*part) for part in parts]
        return self.make_array(frameworks.make_sparse, description, dense)

    def tensor_parts(self, description: list[Any], data: bytes | int) -> tuple[list[Any], Any]:
        flat, (name, shape, *_) = self.data(data), description
        if len(flat) != frameworks.torch_dtype(name).itemsize * math.prod(shape):
            raise ValueError(f"{len(flat)} bytes are no tensor of {name} and shape {shape}")
        return description, flat

    def make_array(self, make: Callable[..., Any], description: list[Any], data: Any) -> Any:
        self.in_framework = True
        array = self.place(functools.partial(make, description, data))
        self.in_framework = False
        return array

    def dtype(self, name: Any) -> Any:
        if isinstance(name, str) and name.startswith("ml_dtypes."):
            types, name = need("ml_dtypes", "jax"), name.removeprefix("ml_dtypes.")
            if not hasattr(types, name):
                raise MismatchError(f"it holds the dtype {quoted(name)}. Upgrade ml_dtypes")
        return np.dtype(name) if isinstance(name, str) else np.lib.format.descr_to_dtype(name)

    def array(self, name: Any, shape: list[int], data: bytes | int) -> Any:
        dtype = self.dtype(name)
        flat = self.data(data)
        if dtype.hasobject or len(flat) != dtype.itemsize * np.prod(shape, dtype=object):
            raise ValueError(f"{len(flat)} bytes are no array of {dtype} and shape {shape}")
        return np.ndarray(shape, dtype, flat)


def _make_mapping(kind: type, versions: Any, *keys_then_values: Any) -> Any:
    half = len(keys_then_values) // 2
    mapping = kind(dict(zip(keys_then_values[:half], keys_then_values[half:], strict=True)))
    if versions is not None:
        mapping._metadata = versions
    return mapping


_BUILDERS: dict[str, Callable[..., Any]] = {
    "defaultdict": lambda _, factory, parts: defaultdict(factory and FACTORIES[factory], parts),
    "deque": lambda _, maxlen, *parts: deque(parts, maxlen),
    "class": lambda _, *parts: classes.make_instance(*parts),
    "enum": Decoder.member,
    "numpy dtype": Decoder.dtype,
    "bytes": lambda self, data: self.data(data).tobytes(),
    "array": Decoder.array,
    "numpy scalar": lambda self, *parts: self.array(*parts)[()],
    "numpy text": lambda _, text: np.str_(text) if isinstance(text, str) else np.bytes_(text),
    "tensor": Decoder.tensor,
    "sparse tensor": Decoder.sparse_tensor,
    "arrow": lambda self, kind, data: frameworks.make_arrow(kind, self.data(data)),
    "jax": lambda self, description, *parts: self.make_array(
        frameworks.make_jax, description, self.array(*parts)
    ),
}
