"""Values to msgpack and back, with their types.

A value that msgpack would change or refuse becomes a list whose first item is a tag: an extension
that holds the name of its type. Large arrays stay outside the msgpack, as blobs, uncopied.
"""

import dataclasses
import enum
import functools
import gc
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from ..errors import CorruptError, Error, MismatchError, UnstorableError, need, quoted
from . import classes, frameworks, trees
from .classes import register_type as register_type
from .classes import registered as registered

MAX_DEPTH = 200
_BLOB_BYTES = 1 << 16
_RUN = 1024  # The most items of a list that one call in C may go through, holding the GIL.
_TAG, _BIG_INT = 0, 1
_REPLAY = 'give shuffle save="replay", which stores no elements'
_SMALL = frozenset({type(None), bool, int, float, str})
_SCALARS = _SMALL | {bytes}
_PLAIN = _SCALARS | {list, dict}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_NESTING = frozenset({list, dict, OrderedDict, Counter, defaultdict, deque, *_COLLECTIONS.values()})
_FACTORIES = {kind.__name__: kind for kind in (_NESTING | _SCALARS) - {type(None)}}


class Packed(NamedTuple):
    head: Any
    blobs: list[Any]

    @property
    def size(self) -> int:
        return len(self.head) + sum(map(len, self.blobs))


@dataclasses.dataclass(eq=False)
class Opaque:
    """What stands for an array or a user's class when a state is only inspected."""

    kind: str
    parts: list[Any]


def pack(
    value: Any, root: str = "state", *, copy: bool = False, known: dict[Any, Any] | None = None
) -> Packed:
    """Encode `value`. Unless `copy` is set, the blobs are views of its arrays.

    With `known`, an array whose memory an earlier blob holds gets that same blob object.
    """
    packer = _Packer(copy, known)
    try:
        lowered = packer.lower(value, 0)
    except UnstorableError as error:
        path = tuple(reversed(packer.trail))
        place = _locate(value, path, root)
        buffered = ", shuffle, " in place and _REPLAY not in str(error)
        raise UnstorableError(f"{place}: {error}{f', or {_REPLAY}' * buffered}") from None
    head = msgpack.Packer(default=_on_call, unicode_errors="surrogatepass", autoreset=False)
    head.pack(lowered)
    view = head.getbuffer()  # A small one is copied, to free the packer's much larger buffer.
    return Packed(view if len(view) >= _BLOB_BYTES else bytes(view), packer.blobs)


def pair(packed: Packed, second: Any) -> Packed:
    """The encoding of a tuple of an encoded value and `second`, which holds no arrays."""
    start = msgpack.packb(_tagged("tuple", [None, None]))[:-2]
    return Packed(b"".join([start, packed.head, pack(second).head]), packed.blobs)


def unpack(
    packed: Packed, *, place: Callable[[Any], Any] = lambda make: make(), inspect: bool = False
) -> Any:
    """Decode a value. With `inspect`, that needs no framework and none of the user's classes.

    For each tensor and JAX array, `place` gets the function that makes it, which takes the `place`
    of `frameworks.make_tensor`. Only bad bytes are a CorruptError: not a device that is full, say.
    """
    unpacker = _Unpacker(packed.blobs, place, inspect)
    try:
        value = msgpack.unpackb(
            packed.head,
            ext_hook=_extension,
            list_hook=unpacker.build,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except msgpack.StackError:
        raise CorruptError(f"it is nested beyond {MAX_DEPTH} levels") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        if unpacker.placing or isinstance(error, Error):
            raise
        raise CorruptError(f"it does not decode: {error!r}") from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if _NESTING.isdisjoint(map(type, level)):
            return value
        # These were all just made, so none is the dict of an instance: see `_contents`.
        level = gc.get_referents(*[part for part in level if type(part) in _NESTING])
    raise CorruptError(f"it is nested beyond {MAX_DEPTH} levels")


def fingerprint(value: Any) -> str | None:
    """A short digest of a value, or None if it cannot be stored."""
    try:
        packed = pack(value)
    except UnstorableError:
        return None
    digest = xxhash.xxh3_64(packed.head)
    for blob in packed.blobs:
        digest.update(blob)
    return digest.hexdigest()


def _locate(value: Any, path: trees.Path, root: str) -> str:
    """Where a part of `value` sits. In a pipeline's state, that is counted from its stage."""
    start = 0
    for depth, key in enumerate(path):
        staged = path[depth - 2 : depth - 1] == ("stages",) and isinstance(value, dict)
        if staged and "kind" in value:
            root, start = (
                f"{root}, in stage {path[depth - 1] + 1}, {value['kind']}, {key}",
                depth + 1,
            )
            break
        parts = trees.branches(value) or {}
        value = parts.get(key)
    return trees.spell(path[start : start + 12], root)


@dataclasses.dataclass
class _Pause:
    """Makes msgpack call Python in the middle of a long list, which lets other threads run."""

    value: Any


def _on_call(asked: int | _Pause) -> Any:
    value = asked.value if isinstance(asked, _Pause) else asked
    if type(value) is not int or -(1 << 63) <= value < 1 << 64:
        return value
    size = value.bit_length() // 8 + 1
    return msgpack.ExtType(_BIG_INT, value.to_bytes(size, "big", signed=True))


class _Tag(str):
    __slots__ = ()


def _extension(code: int, data: bytes) -> Any:
    if code not in (_TAG, _BIG_INT):
        raise ValueError(f"unknown extension {code}")
    return _Tag(data.decode()) if code == _TAG else int.from_bytes(data, "big", signed=True)


def _tagged(name: str, parts: Iterable[Any]) -> list[Any]:
    return [msgpack.ExtType(_TAG, name.encode()), *parts]


def _is_plain(level: list[Any]) -> bool:
    """Whether a list is shallow and holds only what msgpack keeps. Each level is one pass in C."""
    for _ in range(4):
        kinds = set(map(type, level))
        if kinds <= _SCALARS or not kinds <= _PLAIN:
            return kinds <= _SCALARS
        level = _contents(level)
    return False


def _contents(level: list[Any]) -> list[Any]:
    """All that the lists and dicts in `level` hold, but perhaps for keys that are strings."""
    if sys.version_info >= (3, 13):
        # There the collector may see nothing in `vars(instance)`, but it does in a copy of it.
        level = [part.copy() if type(part) is dict else part for part in level]
    return gc.get_referents(*level)


def _if_plain(value: list[Any]) -> list[Any] | None:
    """A list for msgpack, if none of its items needs lowering."""
    if len(value) <= _RUN:
        return value if _is_plain(value) else None
    lowered = []
    for start in range(0, len(value), _RUN):
        if not _is_plain(run := value[start : start + _RUN]):
            return None
        run[0] = _Pause(run[0])
        lowered += run
    return lowered


class _Packer:
    def __init__(self, copy: bool, known: dict[Any, Any] | None) -> None:
        self.copy, self.known = copy, known
        self.blobs: list[Any] = []
        self.trail: list[Any] = []  # The keys down to an unstorable value, innermost first.

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            if kind is bytes and len(value) >= 1 << 24:
                return _tagged("bytes", [self.data(np.frombuffer(value, np.uint8))])
            return value
        if kind in _NESTING or (kind in classes.names and not isinstance(value, enum.Enum)):
            if depth >= MAX_DEPTH:
                raise UnstorableError(f"it holds itself, or is nested beyond {MAX_DEPTH} levels")
            return self.container(value, depth + 1)
        if kind is np.ndarray or kind is np.memmap:
            return _tagged("array", self.array(value, self.copy))
        if kind is np.str_ or kind is np.bytes_:
            return _tagged("numpy text", [value[:]])
        if isinstance(value, np.generic):
            return _tagged("numpy scalar", self.array(np.asarray(value), self.copy))
        if frameworks.is_tensor(value):
            description = frameworks.describe_tensor(value)
            data = self.once(value, lambda: frameworks.tensor_bytes(value, self.copy))
            return _tagged("tensor", [description, self.data(data)])
        if frameworks.is_jax(value):
            description, values = frameworks.jax_parts(value)
            # A copy even though it is immutable: donating the array reuses its memory.
            return _tagged("jax", [self.lower(description, 0), *self.array(values, self.copy)])
        if isinstance(value, enum.Enum):
            return _tagged("enum", classes.enum_parts(value))
        if isinstance(value, np.dtype):
            return _tagged("numpy dtype", [self.dtype(value)])
        if kind is Opaque:  # Only to be weighed.
            return _tagged(value.kind, self.lower(value.parts, depth))
        from . import scalars  # Its modules would add a fifth to the time of `import iterstate`.

        if found := scalars.take_apart(value):
            return _tagged(found[0], self.lower(found[1], 0))
        advice = "Convert it to plain containers, numbers, strings, bytes or arrays"
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            advice = f"Call its.register_type({kind.__name__})"
        elif hasattr(value, "state_dict") or frameworks.is_torch_generator(value):
            advice = "Make it an item of its own"
        elif kind.__module__.startswith("PIL."):
            advice = f"Decode images after the buffer, convert them with np.asarray, or {_REPLAY}"
        raise UnstorableError(f"a {kind.__module__}.{kind.__qualname__} cannot be stored. {advice}")

    def container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is list:
            plain = len(value) > 8 and depth < MAX_DEPTH - 4 and _if_plain(value)
            return plain or self.each(enumerate(value), depth)
        if kind is dict and _SCALARS.issuperset(map(type, value)):
            return dict(zip(value, self.each(value.items(), depth), strict=True))
        if kind in classes.names:
            fields = trees.branches(value) or {}
            parts = self.each(fields.items(), depth)
            return _tagged("class", [classes.names[kind], list(fields), *parts])
        if kind is deque:
            return _tagged("deque", [value.maxlen, *self.each(enumerate(value), depth)])
        if kind is defaultdict:
            factory = value.default_factory
            if factory is not None and factory not in _FACTORIES.values():
                raise UnstorableError(
                    f"a defaultdict of {factory!r} cannot be stored, as code never is. Use a "
                    "factory such as list or int, or a plain dict"
                )
            return _tagged(
                "defaultdict", [factory and factory.__name__, self.container(dict(value), depth)]
            )
        if not isinstance(value, dict):
            members = value if kind is tuple else sorted(value, key=repr)
            return _tagged(kind.__name__, self.each(enumerate(members), depth))
        # torch keeps the versions of a module's layers in an attribute of its state dict.
        versions = self.lower(getattr(value, "_metadata", None), depth)
        keys, parts = self.each(enumerate(value), depth), self.each(value.items(), depth)
        return _tagged(kind.__name__, [versions, *keys, *parts])

    def each(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        lowered = []
        for key, part in pairs:
            try:
                lowered.append(part if type(part) in _SMALL else self.lower(part, depth))
            except UnstorableError:
                self.trail.append(key)
                raise
        return lowered

    def dtype(self, dtype: Any) -> Any:
        offsets = [dtype.fields[name][1] for name in dtype.names or ()]
        if offsets != sorted(offsets):
            raise UnstorableError("a dtype with reordered fields cannot be stored. Repack it")
        if dtype.type.__module__ == "ml_dtypes":
            return "ml_dtypes." + dtype.name
        if dtype.subdtype or dtype.kind == "T":  # Their `str` does not describe them.
            raise UnstorableError(f"the dtype {dtype} cannot be stored. Convert it to a string")
        return dtype.str if dtype.names is None else self.lower(dtype.descr, 0)

    def array(self, array: Any, copy: bool) -> list[Any]:
        if array.dtype.hasobject:
            raise UnstorableError(f"an array of dtype {array.dtype} cannot be stored. Use tolist()")

        def flatten() -> Any:
            dense = np.array(array, order="C") if copy else np.ascontiguousarray(array)
            return dense.reshape(-1).view(np.uint8) if dense.nbytes else np.empty(0, np.uint8)

        return [self.dtype(array.dtype), list(array.shape), self.data(self.once(array, flatten))]

    def once(self, array: Any, flatten: Callable[[], Any]) -> Any:
        """An array's bytes: the same object for all arrays that are one view of one memory."""
        if self.known is None or array.nbytes < _BLOB_BYTES:
            return flatten()
        lazy = frameworks.is_tensor(array) and (array.is_conj(), array.is_neg())
        key = frameworks.memory_of(array), tuple(array.shape), str(array.dtype), lazy
        if key not in self.known:
            self.known[key] = flatten(), array  # Keeping the array keeps its address from reuse.
        return self.known[key][0]

    def data(self, flat: Any) -> bytes | int:
        if len(flat) < _BLOB_BYTES:
            return bytes(flat.data)
        self.blobs.append(flat)
        return len(self.blobs) - 1


class _Unpacker:
    def __init__(self, blobs: list[Any], place: Callable[[Any], Any], inspect: bool) -> None:
        self.blobs, self.place, self.inspect = blobs, place, inspect
        self.placing = False  # An error comes from a framework or device, and not from the bytes.
        self.enums: dict[tuple[str, str], Any] = {}

    def build(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not _Tag:
            return items
        name, *parts = items
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name in _BUILDERS and not self.inspect:
            return _BUILDERS[name](self, *parts)
        from . import scalars

        if name in scalars.MAKERS and not (self.inspect and scalars.needs_library(name, parts)):
            return scalars.MAKERS[name](*parts)
        if not self.inspect:
            raise ValueError(f"unknown tag {name!r}")
        if name in ("array", "tensor", "jax", "bytes"):
            parts[-1] = parts[-1] if isinstance(parts[-1], bytes) else self.blobs[parts[-1]]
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
        flat, (name, shape, *_) = self.data(data), description
        if len(flat) != frameworks.torch_dtype(name).itemsize * math.prod(shape):
            raise ValueError(f"{len(flat)} bytes are no tensor of {name} and shape {shape}")
        return self.placed(frameworks.make_tensor, description, flat)

    def placed(self, make: Callable[..., Any], description: list[Any], data: Any) -> Any:
        self.placing = True
        array = self.place(functools.partial(make, description, data))
        self.placing = False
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


def _mapping(kind: type) -> Callable[..., Any]:
    def build(_: _Unpacker, versions: Any, *parts: Any) -> Any:
        half = len(parts) // 2
        mapping = kind(dict(zip(parts[:half], parts[half:], strict=True)))
        if versions is not None:
            mapping._metadata = versions
        return mapping

    return build


_BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": _mapping(dict),
    "OrderedDict": _mapping(OrderedDict),
    "Counter": _mapping(Counter),
    "defaultdict": lambda _, factory, parts: defaultdict(factory and _FACTORIES[factory], parts),
    "deque": lambda _, maxlen, *parts: deque(parts, maxlen),
    "class": lambda _, *parts: classes.make_instance(*parts),
    "enum": _Unpacker.member,
    "numpy dtype": _Unpacker.dtype,
    "bytes": lambda self, data: self.data(data).tobytes(),
    "array": _Unpacker.array,
    "numpy scalar": lambda self, *parts: self.array(*parts)[()],
    "numpy text": lambda _, text: np.str_(text) if isinstance(text, str) else np.bytes_(text),
    "tensor": _Unpacker.tensor,
    "jax": lambda self, description, *parts: self.placed(
        frameworks.make_jax, description, self.array(*parts)
    ),
}
