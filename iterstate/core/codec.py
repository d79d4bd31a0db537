"""Values to msgpack and back, with their types.

A value that msgpack would change or refuse becomes a list whose first item is a tag: an extension
that holds the name of its type. Large arrays stay outside the msgpack, as blobs, uncopied.
"""

import dataclasses
import gc
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np
import xxhash

from . import frameworks, trees
from .errors import CorruptError, Error, MismatchError, UnstorableError, need, quoted

C = TypeVar("C", bound=type)

MAX_DEPTH = 200
_BLOB_BYTES = 1 << 16
_RUN = 1024  # The most items of a list that one call in C may go through, holding the GIL.
_TAG, _BIG_INT = 0, 1
_SMALL = frozenset({type(None), bool, int, float, str})
_SCALARS = _SMALL | {bytes}
_PLAIN = _SCALARS | {list, dict}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_NESTING = frozenset({list, dict, OrderedDict, Counter, *_COLLECTIONS.values()})

_classes: dict[str, type] = {}
_class_names: dict[type, str] = {}


def register_type(cls: C, *, name: str | None = None) -> C:
    """Let a dataclass or named tuple be stored. Also works as a decorator.

    It is stored under `name`, by default the name of the class, so it may move between modules.
    """
    if not isinstance(cls, type) or not (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
        raise TypeError(f"register_type takes a dataclass or a named tuple class, not {cls!r}")
    name = name or cls.__name__
    other = _classes.get(name, cls)
    if (other.__module__, other.__name__) != (cls.__module__, cls.__name__):
        raise ValueError(f"{quoted(name)} already stands for {other!r}. Pass another name=")
    _classes[name], _class_names[cls] = cls, name
    return cls


def registered() -> dict[type, str]:
    return dict(_class_names)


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


def pack(value: Any, root: str = "state", *, copy: bool = False) -> Packed:
    """Encode `value`. Unless `copy` is set, the blobs are views of its arrays."""
    packer = _Packer(copy)
    try:
        lowered = packer.lower(value, 0)
    except UnstorableError as error:
        path = tuple(reversed(packer.trail))
        raise UnstorableError(f"{_place(value, path, root)}: {error}") from None
    head = msgpack.Packer(default=_on_call, unicode_errors="surrogatepass", autoreset=False)
    head.pack(lowered)
    view = head.getbuffer()  # A small one is copied, to free the packer's much larger buffer.
    return Packed(view if len(view) >= _BLOB_BYTES else bytes(view), packer.blobs)


def unpack(packed: Packed, *, place: bool = True, inspect: bool = False) -> Any:
    """Decode a value. `place` returns arrays to their devices; `inspect` needs no framework."""
    try:
        value = msgpack.unpackb(
            packed.head,
            ext_hook=_extension,
            list_hook=_Unpacker(packed.blobs, place, inspect).build,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except (Error, ImportError, MemoryError):
        raise
    except msgpack.StackError:
        raise CorruptError(f"it is nested beyond {MAX_DEPTH} levels") from None
    except Exception as error:
        raise CorruptError(f"it does not decode: {error!r}") from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if _NESTING.isdisjoint(map(type, level)):
            return value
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


def _place(value: Any, path: trees.Path, root: str) -> str:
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
        level = gc.get_referents(*level)
    return False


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
    def __init__(self, copy: bool) -> None:
        self.copy = copy
        self.blobs: list[Any] = []
        self.trail: list[Any] = []  # The keys down to an unstorable value, innermost first.

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            if kind is bytes and len(value) >= 1 << 24:
                return _tagged("bytes", [self.data(np.frombuffer(value, np.uint8))])
            return value
        if kind in _NESTING or kind in _class_names:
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
            about, data = frameworks.tensor_parts(value, self.copy)
            return _tagged("tensor", [about, self.data(data)])
        if frameworks.is_jax(value):
            about, values = frameworks.jax_parts(value)
            # A copy even though it is immutable: donating the array reuses its memory.
            return _tagged("jax", [self.lower(about, 0), *self.array(values, self.copy)])
        if kind is Opaque:  # Only to be weighed.
            return _tagged(value.kind, self.lower(value.parts, depth))
        from . import scalars  # Its modules would add a fifth to the time of `import iterstate`.

        if found := scalars.take_apart(value):
            return _tagged(found[0], self.lower(found[1], 0))
        advice = "Convert it to plain containers, numbers, strings, bytes or arrays"
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            advice = f"Call its.register_type({kind.__name__})"
        elif hasattr(value, "state_dict"):
            advice = "Make it an item of its own"
        raise UnstorableError(f"a {kind.__module__}.{kind.__qualname__} cannot be stored. {advice}")

    def container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is list:
            plain = len(value) > 8 and depth < MAX_DEPTH - 4 and _if_plain(value)
            return plain or self.each(enumerate(value), depth)
        if kind is dict and _SCALARS.issuperset(map(type, value)):
            return dict(zip(value, self.each(value.items(), depth), strict=True))
        if kind in _class_names:
            fields = trees.branches(value) or {}
            parts = self.each(fields.items(), depth)
            return _tagged("class", [_class_names[kind], list(fields), *parts])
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

    def array(self, array: Any, copy: bool) -> list[Any]:
        dtype = array.dtype
        if dtype.hasobject:
            raise UnstorableError(f"an array of dtype {dtype} cannot be stored. Use tolist()")
        offsets = [dtype.fields[name][1] for name in dtype.names or ()]
        if offsets != sorted(offsets):
            raise UnstorableError("an array with reordered fields cannot be stored. Repack it")
        if dtype.type.__module__ == "ml_dtypes":
            name = "ml_dtypes." + dtype.name
        else:
            name = dtype.str if dtype.names is None else self.lower(dtype.descr, 0)
        dense = np.array(array, order="C") if copy else np.ascontiguousarray(array)
        flat = dense.reshape(-1).view(np.uint8) if dense.nbytes else np.empty(0, np.uint8)
        return [name, list(array.shape), self.data(flat)]

    def data(self, flat: Any) -> bytes | int:
        if len(flat) < _BLOB_BYTES:
            return bytes(flat.data)
        self.blobs.append(flat)
        return len(self.blobs) - 1


class _Unpacker:
    def __init__(self, blobs: list[Any], place: bool, inspect: bool) -> None:
        self.blobs, self.place, self.inspect = blobs, place, inspect

    def build(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not _Tag:
            return items
        name, *parts = items
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name in _BUILDERS and not self.inspect:
            return _BUILDERS[name](self, *parts)
        from . import scalars

        if name in scalars.MAKERS and not (self.inspect and name.startswith("pandas")):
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

    def array(self, name: Any, shape: list[int], data: bytes | int) -> Any:
        if isinstance(name, str) and name.startswith("ml_dtypes."):
            need("ml_dtypes", "jax")  # Importing it teaches NumPy the names.
            name = name.removeprefix("ml_dtypes.")
        dtype = np.dtype(name) if isinstance(name, str) else np.lib.format.descr_to_dtype(name)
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


def _instance(_: _Unpacker, name: str, fields: list[str], *values: Any) -> Any:
    cls: Any = _classes.get(name)
    if cls is None:
        raise MismatchError(f"it holds a {quoted(name)}. Give that class to its.register_type")
    record = dataclasses.is_dataclass(cls)
    present = [field.name for field in dataclasses.fields(cls)] if record else list(cls._fields)
    if sorted(present) != sorted(fields):
        raise MismatchError(
            f"{quoted(name)} was saved with the fields {fields} and now has {present}. "
            "Register a class with the saved fields"
        )
    parts = dict(zip(fields, values, strict=True))
    if not record:
        return tuple.__new__(cls, [parts[field] for field in present])
    instance = object.__new__(cls)  # Loading runs no code, and so no __post_init__.
    for field, part in parts.items():
        object.__setattr__(instance, field, part)
    return instance


_BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": _mapping(dict),
    "OrderedDict": _mapping(OrderedDict),
    "Counter": _mapping(Counter),
    "class": _instance,
    "bytes": lambda self, data: self.data(data).tobytes(),
    "array": _Unpacker.array,
    "numpy scalar": lambda self, *parts: self.array(*parts)[()],
    "numpy text": lambda _, text: np.str_(text) if isinstance(text, str) else np.bytes_(text),
    "tensor": lambda self, about, data: frameworks.make_tensor(about, self.data(data), self.place),
    "jax": lambda self, about, *parts: frameworks.make_jax(about, self.array(*parts), self.place),
}
