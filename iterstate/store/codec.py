"""Encoding values as msgpack, and decoding them with their types intact.

A value that msgpack would change or refuse becomes a list whose first item is a tag, which is a
msgpack extension that holds the name of its type. `decoder.py` turns such lists back into values.
Large arrays stay outside the msgpack, as separate buffers called blobs, so they need no copy.
"""

import dataclasses
import enum
import gc
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from operator import call
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from ..errors import CorruptError, Error, UnstorableError
from . import classes, frameworks, trees, urls
from .buffers import SMALLEST_BYTES, Buffers
from .decoder import BIG_INT_CODE, CONTAINERS, FACTORIES, SCALARS, TAG_CODE, Decoder, Opaque

MAX_DEPTH = 200
_BLOB_BYTES = 1 << 16
_CHUNK_ITEMS = 1024  # Long lists are handled in chunks, so no C call holds the GIL for long.
_REPLAY_ADVICE = 'give shuffle save="replay", which stores no elements'
_GENERATORS = ("Generator", "Random", "RandomState")
_NEVER_BLOBS = SCALARS - {bytes}
_PLAIN = SCALARS | {list, dict}


class Packed(NamedTuple):
    """An encoded value: its msgpack bytes, and the blobs that those refer to by index."""

    head: Any
    blobs: list[Any]

    @property
    def size(self) -> int:
        return len(self.head) + sum(map(len, self.blobs))


def pack(
    value: Any,
    root: str = "state",
    *,
    copy: bool = False,
    known: Any = None,
    buffers: Buffers | None = None,
) -> Packed:
    """Encode `value`, or raise an UnstorableError that gives the bad part's path from `root`.

    Unless `copy` is set, the blobs are views of the value's arrays. Calls that share one `known`
    dict return the same blob object for arrays that are the same view of the same memory.
    Copies go into `buffers`, if given. So do tensors on a GPU, which are copied in any case.
    """
    return _pack(_Encoder(copy, known, buffers), value, root)


def _pack(encoder: "_Encoder", value: Any, root: str) -> Packed:
    try:
        encoded = encoder.encode(value, 0)
    except UnstorableError as error:
        path = tuple(reversed(encoder.error_path))
        place = _describe_location(value, path, root)
        buffered = ", shuffle, " in place and _REPLAY_ADVICE not in str(error)
        raise UnstorableError(f"{place}: {error}{f', or {_REPLAY_ADVICE}' * buffered}") from None
    head = msgpack.Packer(default=_msgpack_default, unicode_errors="surrogatepass", autoreset=False)
    head.pack(encoded)
    view = head.getbuffer()  # A small one is copied, to free the encoder's much larger buffer.
    return Packed(view if len(view) >= _BLOB_BYTES else bytes(view), encoder.blobs)


def in_tuple(first: Packed, *rest: Any) -> Packed:
    """Encode the tuple `(first, *rest)`, where `first` is packed and `rest` has no arrays."""
    count = 1 + len(rest)
    start = msgpack.packb(_tagged("tuple", [None] * count))[:-count]
    return Packed(b"".join([start, first.head, *(pack(part).head for part in rest)]), first.blobs)


def unpack(packed: Packed, *, place: Callable[[Any], Any] = call, inspect: bool = False) -> Any:
    """Decode a value. Only bad bytes raise CorruptError; a full device raises its own error.

    `place` chooses the device of each tensor and JAX array. It is called with a function that makes
    the array, whose optional argument is the `place` of `frameworks.make_tensor`. With `inspect`,
    arrays and users' classes come back as `Opaque`, so no framework or user code is needed.
    """
    decoder = Decoder(packed.blobs, place, inspect)
    options = {"ext_hook": Decoder.extension, "list_hook": decoder.build, "strict_map_key": False}
    try:
        value = msgpack.unpackb(packed.head, unicode_errors="surrogatepass", **options)
    except msgpack.StackError:
        raise CorruptError(f"it is nested beyond {MAX_DEPTH} levels") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        if decoder.in_framework or isinstance(error, Error):
            raise
        raise CorruptError(f"it does not decode: {error!r}") from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if CONTAINERS.isdisjoint(map(type, level)):
            return value
        # None of these dicts belongs to an instance, so the copies in `_contents` are not needed.
        level = gc.get_referents(*[part for part in level if type(part) in CONTAINERS])
    raise CorruptError(f"it is nested beyond {MAX_DEPTH} levels")


def fingerprint(value: Any) -> str | None:
    """Return a short digest of a value, or None if it cannot be stored.

    It is also None for Arrow's values and sparse tensors, as equal ones may differ in their bytes.
    """
    encoder = _Encoder(copy=False, known=None)
    try:
        packed = _pack(encoder, value, "state")
    except UnstorableError:
        return None
    if not encoder.is_comparable:
        return None
    digest = xxhash.xxh3_64(packed.head)
    for blob in packed.blobs:
        digest.update(blob)
    return digest.hexdigest()


def digest(value: Any) -> str:
    """Return a digest of any element, equal for equal values of equal types, in any process."""
    return fingerprint(_canonical(value, 0)) or ""


def _canonical(value: Any, depth: int) -> Any:
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str, bytes) or depth > 50:
        return value if depth <= 50 else kind
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [kind, _canonical(value.tolist(), depth + 1)]
    if isinstance(value, set | frozenset):
        return [kind, sorted(map(digest, value))]
    if (parts := trees.branches(value)) is not None:
        rows = [[repr(key), _canonical(part, depth + 1)] for key, part in parts.items()]
        return [kind, sorted(rows, key=lambda row: row[0]) if hasattr(value, "keys") else rows]
    if (stored := fingerprint(value)) is not None:
        return [kind, stored]
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # Images, tables.
        return [kind, _canonical(np.asarray(value), depth + 1)]
    if isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
        return [kind, _canonical(vars(value), depth + 1)]
    return [kind, re.sub(r"0x[0-9a-f]+", "", repr(value))]


def _describe_location(value: Any, path: trees.Path, root: str) -> str:
    """Describe where a part of `value` is. In a pipeline's state, name the stage that has it."""
    for depth, key in enumerate(path):
        in_stage = path[depth - 2 : depth - 1] == ("stages",) and isinstance(value, dict)
        if in_stage and "kind" in value:
            stage = f"{root}, in stage {path[depth - 1] + 1}, {value['kind']}, {key}"
            return trees.spell(path[depth + 1 : depth + 13], stage)
        value = (trees.branches(value) or {}).get(key)
    return trees.spell(path[:12], root)


@dataclasses.dataclass
class _GilBreak:
    """Wraps an item of a long list so that msgpack calls Python, which lets other threads run."""

    value: Any


def _msgpack_default(asked: int | _GilBreak) -> Any:
    """Convert what msgpack cannot pack itself: a `_GilBreak`, or an integer beyond 64 bits."""
    value = asked.value if isinstance(asked, _GilBreak) else asked
    if type(value) is not int or -(1 << 63) <= value < 1 << 64:
        return value
    size = value.bit_length() // 8 + 1
    return msgpack.ExtType(BIG_INT_CODE, value.to_bytes(size, "big", signed=True))


def _tagged(name: str, parts: Iterable[Any]) -> list[Any]:
    return [msgpack.ExtType(TAG_CODE, name.encode()), *parts]


def is_plain(level: list[Any]) -> bool:
    """Return whether a list is shallow and holds only types that msgpack preserves."""
    for _ in range(4):
        kinds = set(map(type, level))
        if kinds <= SCALARS or not kinds <= _PLAIN:
            return kinds <= SCALARS
        level = _contents(level)
    return False


def _contents(level: list[Any]) -> list[Any]:
    """Return everything that the lists and dicts in `level` hold. String keys may be left out."""
    if sys.version_info >= (3, 13):
        # From 3.13, get_referents may find nothing in `vars(instance)`, but works on a copy.
        level = [part.copy() if type(part) is dict else part for part in level]
    return gc.get_referents(*level)


def _if_plain(value: list[Any]) -> list[Any] | None:
    """Return a list that msgpack can take as it is, or None if some item needs encoding."""
    if len(value) <= _CHUNK_ITEMS:
        return value if is_plain(value) else None
    encoded = []
    for start in range(0, len(value), _CHUNK_ITEMS):
        if not is_plain(run := value[start : start + _CHUNK_ITEMS]):
            return None
        run[0] = _GilBreak(run[0])
        encoded += run
    return encoded


class _Encoder:
    """Rewrites a value into types that msgpack preserves, and collects its blobs."""

    def __init__(
        self, copy: bool, known: dict[Any, Any] | None, buffers: Buffers | None = None
    ) -> None:
        self.copy, self.known, self.buffers = copy, known, buffers
        self.blobs: list[Any] = []
        self.is_comparable = True
        self.error_path: list[Any] = []  # The keys down to an unstorable value, innermost first.

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS:
            if kind is bytes and len(value) >= 1 << 24:
                return _tagged("bytes", [self.data(np.frombuffer(value, np.uint8))])
            return value
        if kind in CONTAINERS or (kind in classes.names and not isinstance(value, enum.Enum)):
            if depth >= MAX_DEPTH:
                raise UnstorableError(f"it holds itself, or is nested beyond {MAX_DEPTH} levels")
            return self.container(value, depth + 1)
        if kind is np.ndarray or kind is np.memmap:
            return _tagged("array", self.array(value))
        if kind is urls.UrlWithOptions:
            return str(value)
        if kind is np.str_ or kind is np.bytes_:
            return _tagged("numpy text", [value[:]])
        if isinstance(value, np.generic):
            return _tagged("numpy scalar", self.array(np.asarray(value)))
        if frameworks.is_tensor(value):
            if not frameworks.is_sparse(value):
                return _tagged("tensor", self.tensor(value))
            self.is_comparable = False
            description, parts = frameworks.sparse_parts(value)
            return _tagged("sparse tensor", [description, *map(self.tensor, parts)])
        if frameworks.is_jax(value):
            description, values = frameworks.jax_parts(value)
            # A JAX array is immutable, but is still copied, because donating it reuses its memory.
            return _tagged("jax", [self.encode(description, 0), *self.array(values)])
        if isinstance(value, enum.Enum):
            return _tagged("enum", classes.enum_parts(value))
        if isinstance(value, np.dtype):
            return _tagged("numpy dtype", [self.dtype(value)])
        if kind is Opaque:  # `iterstate show` encodes states again to measure their size.
            return _tagged(value.kind, self.encode(value.parts, depth))
        from . import scalars  # Its modules would add a fifth to the time of `import iterstate`.

        if found := scalars.take_apart(value):
            return _tagged(found[0], self.encode(found[1], 0))
        if name := frameworks.arrow_kind(value):
            self.is_comparable = False
            return _tagged("arrow", [name, self.data(frameworks.arrow_bytes(name, value))])
        advice = "Convert it to plain containers, numbers, strings, bytes or arrays"
        is_keras = any(str(base.__module__).startswith("keras.") for base in kind.__mro__)
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            advice = f"Call its.register_type({kind.__name__})"
        elif hasattr(value, "state_dict") or is_keras or kind.__name__ in _GENERATORS:
            advice = "Make it an item of its own"
        elif callable(value):
            advice = "Code is never stored. Keep it apart from the state"
        elif kind.__module__.startswith("PIL."):
            advice = "Decode images after the buffer, convert them with np.asarray"
            advice += f", or {_REPLAY_ADVICE}"
        raise UnstorableError(f"a {kind.__module__}.{kind.__qualname__} cannot be stored. {advice}")

    def container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is list:
            plain = len(value) > 8 and depth < MAX_DEPTH - 4 and _if_plain(value)
            return plain or self.encode_all(enumerate(value), depth)
        if kind is dict and SCALARS.issuperset(map(type, value)):
            return dict(zip(value, self.encode_all(value.items(), depth), strict=True))
        if kind in classes.names:
            fields = trees.branches(value) or {}
            parts = self.encode_all(fields.items(), depth)
            return _tagged("class", [classes.names[kind], list(fields), *parts])
        if kind is deque:
            return _tagged("deque", [value.maxlen, *self.encode_all(enumerate(value), depth)])
        if kind is defaultdict:
            factory = value.default_factory
            if factory is not None and factory not in FACTORIES.values():
                raise UnstorableError(
                    f"a defaultdict of {factory!r} cannot be stored, as code never is. Use a "
                    "factory such as list or int, or a plain dict"
                )
            contents = self.container(dict(value), depth)
            return _tagged("defaultdict", [factory and factory.__name__, contents])
        if not isinstance(value, dict):
            members = value if kind is tuple else sorted(value, key=repr)
            return _tagged(kind.__name__, self.encode_all(enumerate(members), depth))
        # torch keeps the versions of a module's layers in an attribute of its state dict.
        versions = self.encode(getattr(value, "_metadata", None), depth)
        keys = self.encode_all(enumerate(value), depth)
        return _tagged(kind.__name__, [versions, *keys, *self.encode_all(value.items(), depth)])

    def encode_all(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        encoded = []
        for key, part in pairs:
            try:
                encoded.append(part if type(part) in _NEVER_BLOBS else self.encode(part, depth))
            except UnstorableError:
                self.error_path.append(key)
                raise
        return encoded

    def dtype(self, dtype: Any) -> Any:
        if dtype.isbuiltin == 1 and dtype.kind in "biufc":
            return dtype.str
        offsets = [dtype.fields[name][1] for name in dtype.names or ()]
        if offsets != sorted(offsets):
            raise UnstorableError("a dtype with reordered fields cannot be stored. Repack it")
        if dtype.type.__module__ == "ml_dtypes":
            return "ml_dtypes." + dtype.name
        if dtype.subdtype or dtype.kind == "T":  # Their `str` does not describe them.
            raise UnstorableError(f"the dtype {dtype} cannot be stored. Convert it to a string")
        return dtype.str if dtype.names is None else self.encode(dtype.descr, 0)

    def tensor(self, tensor: Any) -> list[Any]:
        def flatten() -> Any:
            if (
                self.buffers
                and tensor.nbytes >= SMALLEST_BYTES
                and (self.copy or not tensor.is_cpu)
            ):
                return frameworks.tensor_bytes(self.buffers.copy_tensor(tensor), copy=False)
            return frameworks.tensor_bytes(tensor, self.copy)

        return [frameworks.describe_tensor(tensor), self.data(self.shared_bytes(tensor, flatten))]

    def array(self, array: Any) -> list[Any]:
        if array.dtype.hasobject:
            raise UnstorableError(f"an array of dtype {array.dtype} cannot be stored. Use tolist()")

        def flatten() -> Any:
            if self.buffers and self.copy and array.nbytes >= SMALLEST_BYTES:
                return self.buffers.copy_array(array)
            dense = np.array(array, order="C") if self.copy else np.ascontiguousarray(array)
            return dense.reshape(-1).view(np.uint8) if dense.nbytes else np.empty(0, np.uint8)

        dtype, shape = self.dtype(array.dtype), list(array.shape)
        if array.nbytes < _BLOB_BYTES and type(array) is np.ndarray and array.dtype.kind in "biufc":
            return [dtype, shape, array.tobytes()]
        return [dtype, shape, self.data(self.shared_bytes(array, flatten))]

    def shared_bytes(self, array: Any, flatten: Callable[[], Any]) -> Any:
        """Return an array's bytes, as one shared object for all identical views of a memory."""
        if self.known is None or array.nbytes < _BLOB_BYTES:
            return flatten()
        lazy = frameworks.is_tensor(array) and (array.is_conj(), array.is_neg())
        key = frameworks.memory_of(array), tuple(array.shape), str(array.dtype), lazy
        if key not in self.known:
            self.known[key] = flatten(), array  # Keeping the array keeps its address from reuse.
        return self.known[key][0]

    def data(self, flat: Any) -> bytes | int:
        """Return small data as inline bytes. Add large data to the blobs, and return its index."""
        if len(flat) < _BLOB_BYTES:
            return bytes(flat.data)
        self.blobs.append(flat)
        return len(self.blobs) - 1
