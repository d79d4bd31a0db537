"""The formats of token files: which files go together, and where their tokens and indexes lie.

Only headers and the ends of indexes are read here, so the work does not grow with a file's size.
"""

import contextlib
import io
import math
import os
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, MissingFileError, quoted
from ...store import remote
from ..files.file import File
from ..files.patterns import Options, find

_HEAD_BYTES = 4096
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLMC_MAGICS = {start[:4] for start in _LLMC_DTYPES}
_DATATROVE_METADATA = re.compile(rb".*?(?:\|(\d+))?\r?\n(\d+)\s")

_COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.metadata"), ".npy": ()}
_INDEXES = {".idx": ".bin", ".ds.index": ".ds"}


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


def layout_of(files: dict[str, File], dtype: np.dtype[Any] | None, windows: bool) -> Layout:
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


def _megatron(file: File, index: File) -> Layout:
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
    file: File, index: File | None, metadata: File | None, dtype: np.dtype[Any] | None
) -> Layout:
    counts: list[tuple[int, File]] = []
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


def _by_content(file: File, dtype: np.dtype[Any] | None) -> Layout:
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


def _npy(file: File, head: io.BytesIO) -> Layout:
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


def _bare(file: File, dtype: np.dtype[Any] | None) -> Layout:
    if kind := file.compression():
        raise _error(file, f"is compressed with {kind}, so it cannot be read in place. Unpack it")
    if dtype is None:
        raise _error(file, 'has no header or index with its type. Give dtype, such as "uint16"')
    return Layout(dtype, _whole_tokens(file, dtype))


def _whole_tokens(file: File, dtype: np.dtype[Any]) -> int:
    if file.size % dtype.itemsize:
        found = f"has {file.size} bytes, which are no whole number of {dtype} tokens"
        raise _error(file, f"{found}, so it is cut short, or dtype is wrong")
    return file.size // dtype.itemsize


def _entry(index: File, column: Column, number: int) -> int:
    size = struct.calcsize(column.code)
    data = index.read(column.offset + number % column.length * size, size)
    return int.from_bytes(data, "little", signed=True)


def _check_size(file: File, size: int, source: str) -> None:
    if file.size != size:
        cause = "the file is cut short, or " if file.size < size else ""
        found = f"has {file.size} bytes, but {source} calls for {size}"
        raise _error(file, f"{found}, so {cause}the two do not belong together")


def _no_documents(file: File, index: str) -> DataError:
    return _error(file, f"has no documents without {index} beside it. For windows, give length")


def _error(file: File, text: str) -> DataError:
    return DataError(f"{quoted(file.path)} {text}")


# Finding the token files that some paths name, and their indexes


def find_token_files(patterns: list[str], options: Options) -> list[dict[str, str]]:
    """Return each token file with its companions, by suffix, which is "" for itself."""
    matches = _matches(patterns, options)
    known = {_key(path): path for path in matches}
    tokens: dict[str, str] = {}
    for path in matches:
        if suffix := suffix_of(path, _INDEXES):
            path = _with_suffix(path, suffix, _INDEXES[suffix])
            if _key(path) not in known and not _exists(path, options):
                shown = quoted(remote.printed(path))
                raise MissingFileError(f"{shown} is missing, though its {suffix} file is there")
        tokens.setdefault(_key(path), known.get(_key(path), path))

    def with_companions(path: str) -> dict[str, str]:
        group, own = {"": path}, suffix_of(path, _COMPANIONS)
        for suffix in _COMPANIONS.get(own, ()):
            other = _with_suffix(path, own, suffix)
            if _key(other) in known or _exists(other, options):
                group[suffix] = known.get(_key(other), other)
        return group

    paths = list(tokens.values())
    return remote.look_up_each(with_companions, paths, remote.allows_threads(paths))


def suffix_of(path: str, suffixes: Any) -> str:
    return next(filter(_split_query(path)[0].endswith, suffixes), "")


def _matches(patterns: list[str], options: Options) -> list[str]:
    """Match the patterns as they are, or else as Megatron's prefixes, or else as folders."""
    if len(patterns) > 1:
        # A remote store finds many names with one request, so they are first tried together.
        for suffix in ("", ".idx") if not any(p.endswith("*") for p in patterns) else ():
            with contextlib.suppress(MissingFileError):
                return [match.path for match in find([p + suffix for p in patterns], options)]
        return [path for pattern in patterns for path in _matches([pattern], options)]
    (pattern,), errors = patterns, list[MissingFileError]()
    for attempt in (pattern, pattern + ".idx", pattern.rstrip("/") + "/*")[: 3 if pattern else 1]:
        try:
            paths = [match.path for match in find([attempt], options)]
        except MissingFileError as error:
            # The local folder itself is no match, and its advice does not apply here.
            errors = [error] if attempt == pattern or os.path.isdir(pattern) else errors
            continue
        if attempt.endswith("*"):  # It also matches a tokenizer, a README and the like.
            paths = [path for path in paths if suffix_of(path, [*_COMPANIONS, *_INDEXES])]
        if not paths:
            shown = quoted(remote.printed(attempt))
            raise MissingFileError(f"no file that matches {shown} ends in .bin, .ds or .npy")
        return paths
    raise errors[0]


def _exists(path: str, options: Options) -> bool:
    try:
        return [_key(match.path) for match in find([path], options)] == [_key(path)]
    except MissingFileError:
        return False


def _split_query(path: str) -> tuple[str, str, str]:
    return path.partition("?") if path.startswith(("http://", "https://")) else (path, "", "")


def _with_suffix(path: str, old: str, new: str) -> str:
    name, *query = _split_query(path)
    return name.removesuffix(old) + new + "".join(query)


def _key(path: str) -> str:
    """Return the same text for each way to write a path or to sign a URL."""
    return remote.redact(path) if remote.is_url(path) else os.path.abspath(path)
