"""The functions that start a pipeline: sources, readers and combinators.

Each reader imports its format when it is called, which keeps `import iterstate` quick.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, Literal, Protocol, TypeAlias, TypeVar, overload

from ..engine import Stage
from ..engine.recipe import make_recipe, recipe_of
from ..errors import need, quoted
from ..sources.arrays import FromArrays
from ..sources.files import Files
from ..sources.filesystem.listing import Paths
from ..sources.formats.reader import MAX_RECORD_BYTES
from ..sources.iterable import FromIterable
from ..sources.range import Range
from ..sources.sequence import FromSequence
from ..stages.concat import Concat
from ..stages.lanes import Lanes
from ..stages.mix import Mix
from ..stages.zip import Zip
from .pipeline import OnError, Pipeline, checked_stage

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
    return _source(Range, start, stop, step)


def from_arrays(tree: Any) -> Pipeline[Any]:
    """The rows of an array, a memmap or a tensor, or of a tuple or dict of them."""
    return _source(FromArrays, tree)


def from_sequence(seq: Indexable[T]) -> Pipeline[T]:
    """The items of anything with `len` and `[]`. It uses `__getitems__` if there is one."""
    return _source(FromSequence, seq)


def from_iterable(make: Callable[[], Iterable[T]]) -> Pipeline[T]:
    """The items of `make()`. A restore uses its state methods if it has them, else reads again."""
    return _source(FromIterable, make)


def files(paths: Paths, *, storage_options: Options = None) -> Pipeline[str]:
    """The files that match a path, URL, glob or `{000..127}` range, or a list of them."""
    return _source(Files, paths, storage_options)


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
    return _source(lines.Lines, *common, encoding=text.check_encoding(encoding))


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
    return _source(jsonl.JsonLines, *common, encoding=text.check_encoding(encoding))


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
    return _source(csv.Csv, *common, **settings, encoding=text.check_encoding(encoding))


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
    return _source(parquet.Parquet, *common, columns=parquet.check_columns(columns))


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
    return _source(tfrecord.TfRecords, paths, on_error, max_record_bytes, storage_options)


def read_webdataset(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[dict[str, Any]]:
    """Each sample of a tar file, as `{"__key__": str, extension: bytes}`."""
    from ..sources.formats import webdataset

    return _source(webdataset.WebDataset, paths, on_error, max_record_bytes, storage_options)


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
    return _source(
        records.Records, paths, *common, record_bytes=record_bytes, header_bytes=header_bytes
    )


def read_files(
    paths: Paths, parse: Callable[[BinaryIO], Iterable[T]], *, storage_options: Options = None
) -> Pipeline[T]:
    """The records that `parse(file)` yields for each file."""
    from ..sources.formats import custom

    return _source(custom.CustomFormat, paths, parse, storage_options)


@overload
def zip(a: Pipeline[T], b: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(a: Pipeline[T], b: Pipeline[U], c: Pipeline[V], /) -> Pipeline[tuple[T, U, V]]: ...
@overload
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Tuples of one element from each pipeline, up to the end of the shortest."""
    return combine(Zip, pipelines)


def concat(*pipelines: Pipeline[T]) -> Pipeline[T]:
    """One pipeline after another."""
    return combine(Concat, pipelines)


def mix(
    sources: Mapping[str, Pipeline[T]],
    *,
    weights: Mapping[str, float] | None = None,
    seed: int = 0,
    stop: Literal["all", "first"] = "all",
) -> Pipeline[T]:
    """Each element from a source that is drawn by weight, until all have ended, or the first."""
    return _source(Mix, sources, weights, seed, stop)


def lanes(
    make_lane: Callable[[int], Pipeline[T]], count: int, *, rank: int = 0, world_size: int = 1
) -> Pipeline[T]:
    """This rank's part of the round robin over `count` pipelines. The world size may change."""
    return _source(Lanes, make_lane, count, rank, world_size)


def combine(
    stage: type[Stage],
    inputs: Sequence[Pipeline[Any]] | Mapping[str, Pipeline[Any]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Pipeline[Any]:
    """Your own stage over several pipelines, which is made as `stage(inputs, *args, **kwargs)`."""
    if not isinstance(inputs, Sequence | Mapping):
        raise TypeError(f"inputs must be a list or dict of pipelines, not {type(inputs).__name__}")
    if not inputs:
        raise ValueError("there must be at least one pipeline to combine")
    upstream: Any
    if isinstance(inputs, Mapping):
        upstream = {name: recipe_of(one, f"input {quoted(name)}") for name, one in inputs.items()}
    else:
        upstream = [recipe_of(one, f"input {i}") for i, one in enumerate(inputs)]
    return Pipeline(make_recipe(checked_stage(stage), upstream, *args, **kwargs))


def _source(stage: type[Stage], /, *args: Any, **kwargs: Any) -> Pipeline[Any]:
    return Pipeline(make_recipe(stage, None, *args, **kwargs))
