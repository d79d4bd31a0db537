"""The functions that start a pipeline: sources, readers and combinators.

Each reader imports its format when it is called, which keeps `import iterstate` quick.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

from ..engine.recipe import Node, node_of
from ..errors import need
from ..sources import arrays, iterable, sequence
from ..sources import files as file_source
from ..sources import range as range_source
from ..sources.filesystem.listing import Paths
from ..sources.formats.reader import MAX_RECORD_BYTES
from ..stages import concat as concat_stage
from ..stages import lanes as lanes_stage
from ..stages import mix as mix_stage
from ..stages import zip as zip_stage
from .pipeline import OnError, Pipeline

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
Item = TypeVar("Item", covariant=True)
Options: TypeAlias = dict[str, Any] | None


class Indexable(Protocol[Item]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


def range(start: int, stop: int | None = None, step: int = 1) -> Pipeline[int]:
    """Python ints, as the built-in `range` gives them."""
    return Pipeline(range_source.plan(start, stop, step))


def from_arrays(tree: Any) -> Pipeline[Any]:
    """The rows of an array, a memmap or a tensor, or of a tuple or dict of them."""
    return Pipeline(arrays.plan(tree))


def from_sequence(seq: Indexable[T]) -> Pipeline[T]:
    """The items of anything with `len` and `[]`. It uses `__getitems__` if there is one."""
    return Pipeline(sequence.plan(seq))


def from_iterable(make: Callable[[], Iterable[T]]) -> Pipeline[T]:
    """The items of `make()`. A restore uses its state methods if it has them, else reads again."""
    return Pipeline(iterable.plan(make))


def files(paths: Paths, *, storage_options: Options = None) -> Pipeline[str]:
    """The files that match a path, URL, glob or `{000..127}` range, or a list of them."""
    return Pipeline(file_source.plan(paths, storage_options))


def read_lines(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[str]:
    """Each line, without its line end."""
    from ..sources.formats import lines, text

    common = paths, on_error, max_record_bytes, storage_options
    return Pipeline(lines.Lines.plan(*common, encoding=text.check_encoding(encoding)))


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[Any]:
    """What `json.loads` gives for each line that is not blank."""
    from ..sources.formats import jsonl, text

    common = paths, on_error, max_record_bytes, storage_options
    return Pipeline(jsonl.JsonLines.plan(*common, encoding=text.check_encoding(encoding)))


def read_csv(
    paths: Paths,
    *,
    header: bool = True,
    delimiter: str | None = None,
    quoting: bool | None = None,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[Any]:
    """Each row as a dict of strings, or as a list of them if there is no header.

    Without `delimiter`, it is found from the first lines of each file. `quoting=False` makes `"` a
    plain character, as in many tab-separated data sets, and `True` insists on CSV's quotes. If it
    is left out, quotes are CSV's, and one that seems to be a plain character is a `DataError`.
    """
    from ..sources.formats import csv, text

    common = paths, on_error, max_record_bytes, storage_options
    settings = csv.check_settings(header, delimiter, quoting)
    return Pipeline(csv.Csv.plan(*common, **settings, encoding=text.check_encoding(encoding)))


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[dict[str, Any]]:
    """Each row as a dict, as pyarrow's `to_pylist` gives it."""
    from ..sources.formats import parquet

    common = paths, on_error, max_record_bytes, storage_options
    return Pipeline(parquet.Parquet.plan(*common, columns=parquet.check_columns(columns)))


def read_tfrecord(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[bytes]:
    """The bytes of each record, with its checksums verified."""
    from ..sources.formats import tfrecord

    need("google_crc32c", "tfrecord")
    return Pipeline(tfrecord.TfRecords.plan(paths, on_error, max_record_bytes, storage_options))


def read_webdataset(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[dict[str, Any]]:
    """Each sample of a tar file, as `{"__key__": str, extension: bytes}`."""
    from ..sources.formats import webdataset

    return Pipeline(webdataset.WebDataset.plan(paths, on_error, max_record_bytes, storage_options))


def read_records(
    paths: Paths,
    record_bytes: int,
    *,
    header_bytes: int = 0,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[bytes]:
    """Records of one size, after a header in each file. Indexed, unless a file is compressed."""
    from ..sources.formats import records

    common = on_error, max_record_bytes, storage_options
    return Pipeline(records.plan(paths, record_bytes, header_bytes, *common))


@overload
def zip(a: Pipeline[T], b: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(a: Pipeline[T], b: Pipeline[U], c: Pipeline[V], /) -> Pipeline[tuple[T, U, V]]: ...
@overload
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Tuples of one element from each pipeline, up to the end of the shortest."""
    return Pipeline(zip_stage.plan(_nodes("zip", pipelines)))


def concat(*pipelines: Pipeline[T]) -> Pipeline[T]:
    """One pipeline after another."""
    return Pipeline(concat_stage.plan(_nodes("concat", pipelines)))


def mix(
    sources: Mapping[str, Pipeline[T]],
    *,
    weights: Mapping[str, float] | None = None,
    seed: int = 0,
    stop: Literal["all", "first"] = "all",
) -> Pipeline[T]:
    """Each element from a source that is drawn by weight, until all have ended, or the first."""
    return Pipeline(mix_stage.plan(sources, weights, seed, stop))


def lanes(
    make_lane: Callable[[int], Pipeline[T]], count: int, *, rank: int = 0, world_size: int = 1
) -> Pipeline[T]:
    """This rank's part of the round robin over `count` pipelines. The world size may change."""
    return Pipeline(lanes_stage.plan(make_lane, count, rank, world_size))


def _nodes(name: str, pipelines: tuple[Pipeline[Any], ...]) -> tuple[Node, ...]:
    if not pipelines:
        raise ValueError(f"{name} needs at least one pipeline")
    return tuple(node_of(pipeline, f"each argument of {name}") for pipeline in pipelines)
