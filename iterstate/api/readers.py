"""The functions that start a pipeline from files.

Each reader imports its format when it is called, which keeps `import iterstate` quick.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, TypeAlias, TypeVar

from ..errors import need
from ..sources.files import Files
from ..sources.filesystem.listing import Paths
from ..sources.formats.reader import MAX_RECORD_BYTES
from .pipeline import OnError, Pipeline, build

T = TypeVar("T")
Options: TypeAlias = dict[str, Any] | None


def files(paths: Paths, *, storage_options: Options = None) -> Pipeline[str]:
    """The files that match a path, URL, glob or `{000..127}` range, or a list of them."""
    return build(Files, None, paths, storage_options)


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
    return build(lines.Lines, None, *common, encoding=text.check_encoding(encoding))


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
    return build(jsonl.JsonLines, None, *common, encoding=text.check_encoding(encoding))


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
    return build(csv.Csv, None, *common, **settings, encoding=text.check_encoding(encoding))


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
    return build(parquet.Parquet, None, *common, columns=parquet.check_columns(columns))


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
    return build(tfrecord.TfRecords, None, paths, on_error, max_record_bytes, storage_options)


def read_webdataset(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline[dict[str, Any]]:
    """Each sample of a tar file, as `{"__key__": str, extension: bytes}`."""
    from ..sources.formats import webdataset

    return build(webdataset.WebDataset, None, paths, on_error, max_record_bytes, storage_options)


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

    sizes = {"record_bytes": record_bytes, "header_bytes": header_bytes}
    return build(records.Records, None, paths, on_error, max_record_bytes, storage_options, **sizes)


def read_files(
    paths: Paths, parse: Callable[[BinaryIO], Iterable[T]], *, storage_options: Options = None
) -> Pipeline[T]:
    """The records that `parse(file)` yields for each file."""
    from ..sources.formats import custom

    return build(custom.CustomFormat, None, paths, parse, storage_options)
