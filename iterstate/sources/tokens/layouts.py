"""The formats of token files: where their tokens and indexes lie.

Only headers and the ends of indexes are read here, so the work does not grow with a file's size.
"""

import io
import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, quoted
from ..files.file import File
from .finding import suffix_of

_HEAD_BYTES = 4096
_SMALL_FILE_BYTES = 64 << 10
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLMC_MAGICS = {start[:4] for start in _LLMC_DTYPES}
_DATATROVE_METADATA = re.compile(rb".*?(?:\|(\d+))?\r?\n(\d+)\s")


class Column(NamedTuple):
    """An array of integers in an index. `code` is its type, as the struct module names it."""

    offset: int
    code: str
    length: int


class Layout(NamedTuple):
    """`columns` has the ends of datatrove's documents, or the three arrays of a Megatron index."""

    dtype: np.dtype[Any]
    tokens: int
    header_bytes: int = 0
    documents: int | None = None
    columns: tuple[Column, ...] = ()


class Excerpts:
    """A file of which a few small parts are read. A request also fetches what lies around one."""

    def __init__(self, file: File) -> None:
        self.file, self.path, self.size = file, file.path, file.size
        self.compression = file.compression
        self.fetched: dict[int, bytes] = {}

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        if not self.file.remote or size <= 0:
            return self.file.read(offset, size)
        for start, data in self.fetched.items():
            if start <= offset <= start + len(data) - size:
                return data[offset - start : offset - start + size]
        margin = self.size if self.size <= _SMALL_FILE_BYTES else _HEAD_BYTES
        start = max(0, offset - margin)
        data = self.fetched[start] = self.file.read(start, offset + size + margin - start)
        return data[offset - start : offset - start + size]


def layout_of(files: dict[str, Excerpts], dtype: np.dtype[Any] | None, windows: bool) -> Layout:
    """Describe a token file, given with its companions as `find_token_files` names them."""
    file = files[""]
    if ".idx" in files:
        layout = _megatron(file, files[".idx"])
    elif suffix_of(file.path, [".ds"]):
        layout = _datatrove(file, files.get(".ds.index"), files.get(".ds.metadata"), dtype)
    elif not windows:
        raise _no_documents(file, "a Megatron .idx file")
    else:
        layout = _by_content(file, dtype)
    if not windows and layout.documents is None:
        raise _no_documents(file, "its .ds.index file")
    if dtype is not None and dtype != layout.dtype:
        raise _error(file, f"holds {layout.dtype} tokens, but dtype is {dtype}. Leave dtype out")
    return layout


def _megatron(file: Excerpts, index: Excerpts) -> Layout:
    head = index.read(0, _MEGATRON_HEADER.size)
    if not b"MMIDIDX\0\0".startswith(head[:9]):
        raise _error(index, "is not a Megatron index: it does not start with MMIDIDX")
    if len(head) < _MEGATRON_HEADER.size:
        raise _error(index, "is cut short inside its header")
    _, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(head)
    if version != 1 or code not in _MEGATRON_DTYPES:
        found = f"has version {version} and dtype code {code}"
        raise _error(index, f"{found}, but only version 1 and the codes 1 to 8 are known")
    lengths = Column(len(head), "i", sequences)
    pointers = Column(lengths.offset + 4 * sequences, "q", sequences)
    documents = Column(pointers.offset + 8 * sequences, "q", bounds)
    size = documents.offset + 8 * bounds
    if index.size != size + sequences:  # A multimodal index ends with a byte for each sequence.
        _check_size(index, size, "its header")
    if not bounds or (_entry(index, documents, 0), _entry(index, documents, -1)) != (0, sequences):
        raise _error(index, f"is damaged: its documents do not cover its {sequences} sequences")
    dtype, size = np.dtype(_MEGATRON_DTYPES[code]), 0
    if sequences:
        size = _entry(index, pointers, -1) + _entry(index, lengths, -1) * dtype.itemsize
    _check_size(file, size, quoted(index.path))
    return Layout(dtype, _whole_tokens(file, dtype), 0, bounds - 1, (lengths, pointers, documents))


def _datatrove(
    file: Excerpts, index: Excerpts | None, metadata: Excerpts | None, dtype: np.dtype[Any] | None
) -> Layout:
    counts: list[tuple[int, Excerpts]] = []
    width, ends = None, None
    if metadata:
        found = _DATATROVE_METADATA.match(metadata.read(0, _HEAD_BYTES) + b"\n")
        if not found or found[1] not in (None, b"2", b"4"):
            raise _error(metadata, "is damaged: it lacks the tokens' size (2 or 4) or their count")
        width = int(found[1]) if found[1] else None
        counts.append((int(found[2]), metadata))
    if index:
        if index.size % 8:
            raise _error(index, f"is cut short: {index.size} bytes are no whole entries of 8")
        ends = Column(0, "q", index.size // 8)
        counts.append((_entry(index, ends, -1) if ends.length else 0, index))
    if not counts:
        return _bare(file, dtype)
    if width is None and dtype is not None and not file.size:
        width = dtype.itemsize
    width = width or (4 if file.size > 2 * counts[0][0] else 2)
    for count, source in counts:
        _check_size(file, count * width, f"{quoted(source.path)}, at {width} bytes a token,")
    layout = Layout(np.dtype(f"<u{width}"), file.size // width)
    return layout._replace(documents=ends.length, columns=(ends,)) if ends else layout


def _by_content(file: Excerpts, dtype: np.dtype[Any] | None) -> Layout:
    """The name does not tell the format: some tools write bare tokens to a file called .npy."""
    head = file.read(0, _HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _npy(file, io.BytesIO(head))
    elif head[:8] in _LLMC_DTYPES:
        count = int.from_bytes(head[8:12], "little")
        layout = Layout(np.dtype(_LLMC_DTYPES[head[:8]]), count, _LLMC_HEADER_BYTES)
    elif head[:4] in _LLMC_MAGICS:
        if len(head) < 8:
            raise _error(file, "is cut short inside its llm.c header")
        magic, version = struct.unpack_from("<ii", head)
        found = f"has an llm.c header with the magic number {magic} and version {version}"
        raise _error(file, f"{found}, but only 20240520 with 1 and 20240801 with 7 are known")
    else:
        return _bare(file, dtype)
    _check_size(file, layout.header_bytes + layout.tokens * layout.dtype.itemsize, "its header")
    return layout


def _npy(file: Excerpts, head: io.BytesIO) -> Layout:
    npy: Any = np.lib.format
    try:
        is_first_version = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(head)
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways.
        raise _error(file, f"has a header that is damaged or cut short: {quoted(error)}") from None
    if dtype.kind not in "iu" or by_column:
        found = "is in Fortran order" if by_column else f"holds {quoted(dtype)}"
        raise _error(file, f"{found}, but tokens must be integers in C order")
    return Layout(dtype, math.prod(shape), head.tell())


def _bare(file: Excerpts, dtype: np.dtype[Any] | None) -> Layout:
    if kind := file.compression():
        raise _error(file, f"is compressed with {kind}, so it cannot be read in place. Unpack it")
    if dtype is None:
        raise _error(file, 'has no header or index with its type. Give dtype, such as "uint16"')
    return Layout(dtype, _whole_tokens(file, dtype))


def _whole_tokens(file: Excerpts, dtype: np.dtype[Any]) -> int:
    if file.size % dtype.itemsize:
        found = f"has {file.size} bytes, which are no whole number of {dtype} tokens"
        raise _error(file, f"{found}, so it is cut short, or dtype is wrong")
    return file.size // dtype.itemsize


def _entry(index: Excerpts, column: Column, number: int) -> int:
    size = struct.calcsize(column.code)
    data = index.read(column.offset + number % column.length * size, size)
    return int.from_bytes(data, "little", signed=True)


def _check_size(file: Excerpts, size: int, source: str) -> None:
    if file.size != size:
        cause = "the file is cut short, or " if file.size < size else ""
        found = f"has {file.size} bytes, but {source} calls for {size}"
        raise _error(file, f"{found}, so {cause}the two do not belong together")


def _no_documents(file: Excerpts, index: str) -> DataError:
    return _error(file, f"has no documents without {index} beside it. For windows, give length")


def _error(file: Excerpts, text: str) -> DataError:
    return DataError(f"{quoted(file.path)} {text}")
