"""TFRecord files, and the tf.train.Example messages in them."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ...errors import DataError, need
from ..files import compression
from ..files.file import Damage, File
from .reader import Bad, Page, Reader, discard, paged, too_large

_HEAD = struct.Struct("<QI")  # The length, and its checksum. The data and theirs follow.
_FRAME = _HEAD.size + 4
_SMALL = 8192  # Records up to this size are checked many at a time.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {name: "Bytes" field {name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED}}
message_type {name: "Floats" field {name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED}}
message_type {name: "Ints" field {name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED}}
message_type {name: "Feature" oneof_decl {name: "kind"}
    field {name: "bytes_list" number: 1 type_name: ".Bytes" oneof_index: 0}
    field {name: "float_list" number: 2 type_name: ".Floats" oneof_index: 0}
    field {name: "int64_list" number: 3 type_name: ".Ints" oneof_index: 0}}
message_type {name: "Entry"
    field {name: "key" number: 1 type: TYPE_STRING}
    field {name: "value" number: 2 type_name: ".Feature"}}
message_type {name: "Features"
    field {name: "feature" number: 1 type_name: ".Entry" label: LABEL_REPEATED}}
message_type {name: "Example"
    field {name: "features" number: 1 type_name: ".Features"}
    field {name: "feature_lists" number: 2 type: TYPE_BYTES}}
"""


class TfRecords(Reader):
    kind = "read_tfrecord"

    @staticmethod
    def detect_compression(head: bytes, path: str) -> str | None:
        """A plain file shows itself by its first checksum. TensorFlow also writes bare zlib."""
        if _checksum(head[:8]).to_bytes(4, "little") == head[8:12]:
            return None
        is_zlib = len(head) > 1 and compression.inflates(head[:2])
        return compression.detect(head, path) or ("zlib" if is_zlib else None)

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        return paged(chain.from_iterable(self.framed(file, cursor or 0)))

    def locate(self, file: File, page: Page, kept: Sequence[int]) -> tuple[list[int], list[bytes]]:
        return [page.places[i] + _HEAD.size for i in kept], [page.records[i] for i in kept]

    def framed(self, file: File, offset: int) -> Iterator[Iterable[tuple[int, Any]]]:
        """Yield runs of records with their offsets: those in the stream's buffer, and then one."""
        read = (stream := file.stream(offset)).read
        sizes: dict[bytes, int] = {}  # For the headers of small records that were found right.
        while head := read(_HEAD.size):
            whole = len(head) == _HEAD.size
            size, expected = _HEAD.unpack(head) if whole else (0, 0)
            if whole and _checksum(head[:8]) != expected:
                raise Damage(f"offset {offset}: a length fails its checksum, or it is no TFRecord")
            if size > self.limit:
                yield [(offset, too_large(self.limit))]
                whole = discard(stream, size + 4)
            else:
                data, tail = read(size), read(4)
                if whole := len(tail) == 4:
                    right = _checksum(data) == int.from_bytes(tail, "little")
                    yield [(offset, data if right else Bad("the record fails its checksum"))]
            if not whole:
                raise Damage(f"offset {offset}: the file is cut short in this record")
            offset += size + _FRAME
            if size < _SMALL:
                ends, records = _good_records(stream.peek(), sizes, min(self.limit, _SMALL))
                yield zip([offset, *(ends + offset).tolist()], records, strict=False)
                offset += len(read(ends[-1] if records else 0))


def _good_records(data: bytes, sizes: dict[bytes, int], limit: int) -> tuple[Any, list[bytes]]:
    """Return the ends and the contents of the first records, up to one that is bad or not whole."""
    records, at, last = list[bytes](), 0, len(data) - _FRAME
    while at <= last:
        if (size := sizes.get(head := data[at : at + 12])) is None:
            size, expected = _HEAD.unpack(head)
            if size > limit or _checksum(head[:8]) != expected:
                break
            sizes[head] = size
        if at + size > last:
            break
        records.append(data[at + 12 : (at := at + size + _FRAME) - 4])
    ends = (np.fromiter(map(len, records), np.int64) + _FRAME).cumsum()
    stored = np.frombuffer(data, np.uint8)[ends[:, None] + np.arange(-4, 0)].view("<u4")[:, 0]
    found = _masked(np.fromiter(map(_crc32c(), records), np.int64))
    count = np.append(found == stored, False).argmin()
    return ends[:count], records[:count]


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    return need("google_crc32c", "tfrecord").value  # type: ignore[no-any-return]


def _masked(crc: Any) -> Any:
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF


def _checksum(data: bytes) -> int:
    return int(_masked(_crc32c()(data)))


def parse_example(data: bytes) -> dict[str, Any]:
    """Decode a `tf.train.Example`, without TensorFlow.

    Args:
        data: The bytes of one record, as `read_tfrecord` gives them.

    Returns:
        The features by name, each as an int64 array, a float32 array or a list of bytes.

    Raises:
        TypeError: If `data` is not bytes.
        DataError: If it is not a `tf.train.Example`.
        ImportError: If the "tfrecord" extra is not installed.

    Example:
        >>> import iterstate as its
        >>> its.parse_example(bytes.fromhex("0a0c0a0a0a017812051a030a0107"))
        {'x': array([7])}
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"parse_example takes the bytes of one record, not {type(data).__name__}")
    example_type, decode_error = _protobuf()
    try:
        example = example_type.FromString(bytes(data))
    except decode_error as error:
        raise DataError(f"this record is not a tf.train.Example: {error}") from None
    if example.feature_lists:
        raise DataError("this record is a tf.train.SequenceExample, not a tf.train.Example")
    parsed: dict[str, Any] = {}
    for entry in example.features.feature:
        kind = entry.value.WhichOneof("kind")
        values = getattr(entry.value, kind or "bytes_list").value
        dtype = {"int64_list": np.int64, "float_list": np.float32}.get(kind)
        parsed[entry.key] = list(values) if dtype is None else np.array(values, dtype)
    return dict(sorted(parsed.items()))


@functools.cache
def _protobuf() -> tuple[Any, Any]:
    """The message class, which is kept in a pool apart from TensorFlow's."""
    names = "descriptor_pb2", "message_factory", "text_format", "message"
    descriptors, factory, text, message = (need(f"google.protobuf.{n}", "tfrecord") for n in names)
    file = text.Parse(_SCHEMA, descriptors.FileDescriptorProto())
    return factory.GetMessages([file])["Example"], message.DecodeError
