"""The end of a Parquet file: its footer, and where that says the column chunks are."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from ....errors import need
from ...files.file import File

GAP_BYTES = 8 << 10  # Column chunks that are this close share a request.
DIGEST_PREFIX = "footer:"  # It tells a `digest` in a state from a `File.sample`.
_TRAILER_BYTES = 8  # The footer's length, and "PAR1".
_SAMPLE_BYTES = 4096
_ROUND_BYTES, _PIECE_BYTES = 32 << 20, 1 << 20


def tail_of(file: File) -> range:
    """Return the last bytes of a file: enough for most footers, and little beside the data."""
    size = min(max(file.size // 64, 16 << 10), 256 << 10)
    return range(max(0, file.size - size), file.size)


def ending_size(file: File, tail: bytes) -> int:
    """Return the size of what `read_ending` gives."""
    size = int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
    is_valid = tail.endswith(b"PAR1") and size <= file.size
    return min(size + _SAMPLE_BYTES, file.size) if is_valid else len(tail)


def read_ending(file: File) -> bytes:
    """Return the footer with a little of the data before it, or if there is none, the tail."""
    span = tail_of(file)
    tail = file.read(span.start, len(span))
    if (missing := ending_size(file, tail) - len(tail)) > 0:
        return file.read(span.start - missing, missing) + tail
    return tail[-missing:]


def digest(ending: bytes) -> str:
    return DIGEST_PREFIX + xxhash.xxh3_64_hexdigest(ending)


def parse(ending: bytes) -> Any:
    """Return pyarrow's `FileMetaData`."""
    source = need("pyarrow", "parquet").BufferReader(ending)
    return need("pyarrow.parquet", "parquet").read_metadata(source)


def leaves_of(metadata: Any, columns: list[str] | None) -> list[int]:
    """Return the numbers of the stored columns that hold these fields."""
    numbers, schema = range(metadata.num_columns), metadata.schema
    if columns is None:
        return list(numbers)
    prefixes = tuple(f"{name}." for name in columns)
    return [number for number in numbers if f"{schema.column(number).path}.".startswith(prefixes)]


def chunks_of(metadata: Any, group: int, leaves: list[int]) -> list[range]:
    """Return the bytes that some columns take in a row group."""
    info, chunks = metadata.row_group(group), []
    for chunk in map(info.column, leaves if info.num_rows else ()):
        start = min(chunk.dictionary_page_offset or 1 << 63, chunk.data_page_offset)
        chunks.append(range(start, start + chunk.total_compressed_size))
    return chunks


def in_rounds(chunks: list[range]) -> Iterator[list[range]]:
    """Yield the bytes of column chunks in the order in which they are decoded.

    The columns of a row group are read side by side. So if they are large, each round has the next
    part of every one.
    """
    count = -(-sum(map(len, chunks)) // _ROUND_BYTES)
    rounds = defaultdict[int, list[range]](list)
    for chunk in filter(None, chunks):
        step = max(-(-len(chunk) // count), _PIECE_BYTES)
        for at in range(0, len(chunk), step):
            rounds[at * count // len(chunk)].append(chunk[at : at + step])
    yield from map(rounds.__getitem__, sorted(rounds))


def clipped(chunks: Iterable[range], end: int) -> list[range]:
    """Return the parts of chunks that lie before `end`. A damaged footer may name any bytes."""
    return [range(one.start, min(one.stop, end)) for one in chunks if 0 <= one.start < end]
