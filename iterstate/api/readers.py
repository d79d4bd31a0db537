"""The functions that start a pipeline from files.

Each reader imports its format when it is called, which keeps `import iterstate` quick.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, Literal, TypeAlias, TypeVar

from numpy.typing import DTypeLike, NDArray

from ..errors import need
from ..sources.files.listing import Paths, with_cache
from ..sources.files.lookups import Options
from ..sources.files.paths import Files
from ..sources.formats.reader import MAX_RECORD_BYTES
from .pipeline import OnError, Pipeline, build

T = TypeVar("T")
Folder: TypeAlias = str | os.PathLike[str] | None


def files(
    paths: Paths,
    *,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[str]:
    """Start a pipeline of file names.

    Follow it with `shuffle` and `interleave` to read several files at a time, in a new order in
    each epoch.

    Args:
        paths: A path, a URL, a glob or a brace pattern such as `{000..127}.tar`, or a list of them.
            The files are listed at once, and the matches of each glob are sorted. A wildcard
            matches no hidden file or folder.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
            A reader that is given one of the URLs uses them too. They are never stored.
        cache_dir: A folder in which a reader that is given one of the URLs keeps the bytes that it
            fetches, for later epochs and other processes. It changes no element and no state.
            Local files ignore it.
        cache_limit: The most bytes to keep there. The least recently used go first. By default a
            tenth of the disk is left free.

    Returns:
        An indexed pipeline of paths or URLs, as strings.

    Raises:
        ValueError: If braces stand for more than 1,000,000 names, `cache_dir` is a URL, or
            `cache_limit` is negative or is given without `cache_dir`.
        DataError: If a path or pattern matches no file. It is also a FileNotFoundError.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> for name in ("b.txt", "a.txt"):
        ...     Path(name).touch()
        >>> list(its.files("*.txt"))
        ['a.txt', 'b.txt']
    """
    paths = with_cache(paths, cache_dir, cache_limit)
    return build(Files, None, paths, storage_options)


def read_lines(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    indexed: bool = False,
    index_dir: Folder = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[str]:
    """Read the lines of text files, one file after another.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        encoding: The encoding of the text. A byte order mark overrules it.
        indexed: Whether to keep an index of each file's records, so that `len`, a full `shuffle()`
            and a free `skip` work. A file that has no index yet is read and checked by this call.
        index_dir: The folder for the indexes. By default it is in the user's cache folder.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of strings without their line ends. Blank lines are kept.

    Raises:
        ValueError: If `index_dir` is a URL, or is given without `indexed`.
        OSError: If an index cannot be written.
        DataError: If a path matches no file. While iterating, if a line does not decode, or a file
            has changed.
            With `indexed`, this call raises for a bad record, and for a compressed file.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> _ = Path("a.txt").write_text("one\\ntwo\\n")
        >>> list(its.read_lines("a.txt"))
        ['one', 'two']
    """
    from ..sources.formats import text

    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    return _read(text.Lines, indexed, index_dir, *common, encoding=text.check_encoding(encoding))


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    indexed: bool = False,
    index_dir: Folder = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[Any]:
    """Read JSON Lines files, one after another.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        encoding: The encoding of the text. A byte order mark overrules it.
        indexed: Whether to keep an index of each file's records, so that `len`, a full `shuffle()`
            and a free `skip` work. A file that has no index yet is read and checked by this call.
        index_dir: The folder for the indexes. By default it is in the user's cache folder.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of what `json.loads` gives for each line that is not blank.

    Raises:
        ValueError: If `index_dir` is a URL, or is given without `indexed`.
        OSError: If an index cannot be written.
        DataError: If a path matches no file. While iterating, if a line is not JSON, or a file has
            changed.
            With `indexed`, this call raises for a bad record, and for a compressed file.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> _ = Path("a.jsonl").write_text('{"id": 1}\\n{"id": 2}\\n')
        >>> list(its.read_jsonl("*.jsonl"))
        [{'id': 1}, {'id': 2}]
    """
    from ..sources.formats import jsonl, text

    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    encoding = text.check_encoding(encoding)
    return _read(jsonl.JsonLines, indexed, index_dir, *common, encoding=encoding)


def read_csv(
    paths: Paths,
    *,
    header: bool = True,
    delimiter: str | None = None,
    quoting: bool | None = None,
    dtypes: Mapping[Any, DTypeLike] | None = None,
    fill_null: Any = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8",
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[Any]:
    """Read the rows of CSV or tab-separated files, one file after another.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        header: Whether each file starts with the names of its columns.
        delimiter: The character between fields. By default it is found from each file's first
            lines.
        quoting: False makes `"` a plain character, as in many tab-separated data sets. True reads
            quotes as the CSV standard does. So does None, but a quote that seems to be a plain
            character is then an error.
        dtypes: The NumPy dtypes of some columns, by name, or by number if there is no header:
            integers, floats, "bool" or "datetime64[D]". The other columns stay text.
        fill_null: The value of an empty integer or bool, which is otherwise an error, or a dict of
            values by column. An empty float is NaN unless the dict names it, and a date is NaT.
        decimal: The decimal mark. By default it is a point, but `1.234` could also be 1234, so
            that is an error unless the file's first rows show a decimal point, as in `0.5`.
        encoding: The encoding of the text. A byte order mark overrules it.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of dicts, or of lists if there is no header. The values are strings, or NumPy
        scalars in the columns of `dtypes`.

    Raises:
        ImportError: If `dtypes` is given and the "parquet" extra is not installed.
        ValueError: If `delimiter` is not one character, or is a quote or a line end, if a dtype is
            not supported, or if `fill_null` or `decimal` does not fit `dtypes`.
        DataError: If a path matches no file. While iterating, if a row is ragged or wrongly quoted,
            a value does not fit its dtype, a column of `dtypes` is missing, or a file has changed.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> _ = Path("a.csv").write_text("label,text\\n1,fine\\n")
        >>> list(its.read_csv("a.csv"))
        [{'label': '1', 'text': 'fine'}]
        >>> list(its.read_csv("a.csv", dtypes={"label": "int32"}).batch(8))
        [{'label': array([1], dtype=int32), 'text': ['fine']}]
    """
    from ..sources.formats import text
    from ..sources.formats.csv import reader, typed

    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    settings = reader.check_settings(header, delimiter, quoting)
    settings |= typed.check_settings(dtypes, fill_null, decimal, header)
    stage = typed.TypedCsv if "dtypes" in settings else reader.Csv
    return build(stage, None, *common, **settings, encoding=text.check_encoding(encoding))


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    format: Literal["python", "numpy"] = "python",
    fill_null: float | Mapping[str, float] | None = None,
    indexed: bool = False,
    index_dir: Folder = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[dict[str, Any]]:
    """Read the rows of Parquet files, one file after another.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        columns: The columns to read, or None for all. A name may be a nested field, such as
            "chat.role", or the key of a Hive-style folder, such as "label" for `label=0/`.
        format: "python" gives the values of pyarrow's `to_pylist`. "numpy" gives numbers as NumPy
            scalars of the file's dtype and lists of them as arrays, so that a column has one type
            in every batch. A null among floats is then NaN, and one among integers or booleans
            is an error.
        fill_null: The number that replaces such a null, or a dict of numbers by column, which may
            also name columns of floats. It needs `format="numpy"`.
        indexed: Whether to read the files' footers now, so that `len`, a free `skip`, a full
            `shuffle()`, and a `shuffle` or `shard` with `block="row_group"` work.
        index_dir: The folder that keeps the footers. By default it is in the user's cache folder.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on, but not if `indexed`.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of dicts.

    Raises:
        ImportError: If the "parquet" extra is not installed.
        ValueError: If `columns` is empty or repeats a name, if `index_dir` is a URL or is given
            without `indexed`, or if `indexed` is given with `on_error="skip"`. Also if
            `fill_null` does not fit the columns, as soon as the first footer is read.
        DataError: If a path matches no file. While iterating, if a column is missing, a file is
            damaged, or a file has changed. With `indexed`, this call raises for a missing column, a
            damaged footer and a compressed file. With `format="numpy"`, also for a null that has no
            fill, and for files whose columns differ.

    Example:
        >>> import iterstate as its
        >>> import pyarrow, pyarrow.parquet
        >>> pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2], "y": [3, 4]}), "a.parquet")
        >>> list(its.read_parquet("a.parquet", columns=["x"]))
        [{'x': 1}, {'x': 2}]
        >>> len(its.read_parquet("a.parquet", indexed=True))
        2
        >>> next(iter(its.read_parquet("a.parquet", format="numpy").batch(2)))
        {'x': array([1, 2]), 'y': array([3, 4])}
    """
    from ..sources.formats.parquet import numpy_format, reader, table

    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    settings = {"columns": table.check_columns(columns)}
    settings |= numpy_format.format_settings(format, fill_null)
    if indexed:
        from ..sources.formats.parquet.indexed import IndexedParquet

        return build(IndexedParquet, None, index_dir, *common, **settings)
    return _read(reader.Parquet, False, index_dir, *common, **settings)


def read_tfrecord(
    paths: Paths,
    *,
    indexed: bool = False,
    index_dir: Folder = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[bytes]:
    """Read the records of TFRecord files, without TensorFlow, and verify their checksums.

    If the records are `tf.train.Example` messages, follow it with `map(its.parse_example)`.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        indexed: Whether to keep an index of each file's records, so that `len`, a full `shuffle()`
            and a free `skip` work. A file that has no index yet is read and checked by this call.
        index_dir: The folder for the indexes. By default it is in the user's cache folder.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of the bytes of each record.

    Raises:
        ValueError: If `index_dir` is a URL, or is given without `indexed`.
        OSError: If an index cannot be written.
        ImportError: If the "tfrecord" extra is not installed.
        DataError: If a path matches no file. While iterating, if a checksum is wrong, a file is cut
            short, or a file has changed.
            With `indexed`, this call raises for a bad record, and for a compressed file.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> record = bytes.fromhex("020000000000000078270b34686913d60856")
        >>> _ = Path("a.tfrecord").write_bytes(record)
        >>> list(its.read_tfrecord("a.tfrecord"))
        [b'hi']
    """
    from ..sources.formats import tfrecord

    need("google_crc32c", "tfrecord")
    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    return _read(tfrecord.TfRecords, indexed, index_dir, *common)


def read_webdataset(
    paths: Paths,
    *,
    indexed: bool = False,
    index_dir: Folder = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[dict[str, Any]]:
    """Read the samples of tar files in the WebDataset layout.

    Consecutive members whose file names agree up to the first dot are one sample.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        indexed: Whether to keep an index of each file's records, so that `len`, a full `shuffle()`
            and a free `skip` work. A file that has no index yet is read and checked by this call.
        index_dir: The folder for the indexes. By default it is in the user's cache folder.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of dicts, each with the sample's name as "__key__" and the undecoded bytes of
        each member under its extension, in lower case.

    Raises:
        ValueError: If `index_dir` is a URL, or is given without `indexed`.
        OSError: If an index cannot be written.
        DataError: If a path matches no file. While iterating, if an archive is damaged or holds a
            link, or a file has changed.
            With `indexed`, this call raises for a bad record, and for a compressed file.

    Example:
        >>> import iterstate as its
        >>> import tarfile
        >>> from pathlib import Path
        >>> _ = Path("001.cls").write_text("7")
        >>> with tarfile.open("a.tar", "w") as archive:
        ...     archive.add("001.cls")
        >>> list(its.read_webdataset("a.tar"))
        [{'__key__': '001', 'cls': b'7'}]
    """
    from ..sources.formats import webdataset

    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    return _read(webdataset.WebDataset, indexed, index_dir, *common)


def read_records(
    paths: Paths,
    record_bytes: int,
    *,
    header_bytes: int = 0,
    index_dir: Folder = None,
    on_error: OnError = "raise",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[bytes]:
    """Read binary files whose records all have one size.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        record_bytes: The size of a record.
        header_bytes: The size of a header at the start of each file, which is left out.
        index_dir: The folder that keeps what is learned about the files, so that the next start
            need not open them. By default it is in the user's cache folder.
        on_error: "raise" stops at a bad record. "skip" logs it and goes on.
        max_record_bytes: The size above which a record counts as bad.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of the bytes of each record. It is indexed unless a file is compressed.

    Raises:
        ValueError: If `record_bytes` is below 1 or above `max_record_bytes`, or `index_dir` is a
            URL.
        DataError: If a path matches no file, or a file ends inside a record or has changed.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> _ = Path("a.bin").write_bytes(b"#aabb")
        >>> list(its.read_records("a.bin", 2, header_bytes=1))
        [b'aa', b'bb']
    """
    from ..sources.formats import records

    sizes = {"record_bytes": record_bytes, "header_bytes": header_bytes}
    paths = with_cache(paths, cache_dir, cache_limit)
    common = paths, on_error, max_record_bytes, storage_options
    return build(records.Records, None, index_dir, *common, **sizes)


def read_tokens(
    paths: Paths,
    *,
    length: int | None = None,
    stride: int | None = None,
    dtype: DTypeLike | None = None,
    index_dir: Folder = None,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[NDArray[Any]]:
    """Read tokenized text in place, as documents or as windows of one length.

    Megatron `.idx`/`.bin` pairs and datatrove `.ds` files have documents. With `length`, `.npy`
    files, llm.c shards and bare `.bin` files can be read as well.

    Args:
        paths: The files, as for `files`, or folders of them. A Megatron pair may be named by either
            file or by their prefix. A file that is named twice is read once.
        length: The number of tokens in a window. Windows are whole, and never span two files.
            By default each element is a document.
        stride: The number of tokens from the start of one window to the next. The default is
            `length`.
        dtype: The type of the tokens, such as "uint16", for files that do not state it.
        index_dir: The folder that keeps the files' headers for the next start, and copies of remote
            `.idx` and `.ds.index` files. By default it is in the user's cache folder.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        An indexed pipeline of 1-D arrays of the file's dtype. They are copies, and may be changed.

    Raises:
        TypeError: If `dtype` is not a NumPy type of numbers.
        ValueError: If `length` or `stride` is below 1, `stride` is given without `length`, or
            `index_dir` is a URL.
        DataError: If a path matches no file, a file is cut short or has changed, an index does not
            fit its data, or a file needs `length` or another `dtype`, or no file has `length`
            tokens.

    Example:
        >>> import iterstate as its
        >>> import numpy as np
        >>> np.arange(8, dtype="uint16").tofile("train.bin")
        >>> windows = its.read_tokens("train.bin", length=4, stride=3, dtype="uint16")
        >>> [window.tolist() for window in windows]
        [[0, 1, 2, 3], [3, 4, 5, 6]]
    """
    from ..sources.tokens.source import Tokens

    paths = with_cache(paths, cache_dir, cache_limit)
    return build(Tokens, None, paths, length, stride, dtype, index_dir, storage_options)


def read_files(
    paths: Paths,
    parse: Callable[[BinaryIO], Iterable[T]],
    *,
    storage_options: Options = None,
    cache_dir: Folder = None,
    cache_limit: int | None = None,
) -> Pipeline[T]:
    """Read files in a format of your own, one after another.

    A restore parses the file that was open again from its start, and drops the records that were
    already delivered.

    Args:
        paths: The files, as for `files`. gzip, zstd, xz and bzip2 are unpacked.
        parse: Called as `parse(file)` with a seekable binary file, and returns or yields its
            records.
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.
        cache_dir: A folder in which to keep the bytes of remote files, as for `files`.
        cache_limit: The most bytes to keep there. By default a tenth of the disk is left free.

    Returns:
        A pipeline of the records.

    Raises:
        TypeError: If `parse` is not callable. While iterating, if it returns a dict or a string.
        DataError: If a path matches no file. While iterating, if compressed data is damaged, or a
            file has changed.

    Example:
        >>> import iterstate as its
        >>> from pathlib import Path
        >>> _ = Path("a.txt").write_text("1 2 3")
        >>> list(its.read_files("a.txt", lambda file: map(int, file.read().split())))
        [1, 2, 3]
    """
    from ..sources.formats import custom

    paths = with_cache(paths, cache_dir, cache_limit)
    return build(custom.CustomFormat, None, paths, parse, storage_options)


def _read(
    reader: Any, indexed: bool, index_dir: Folder, *args: Any, **kwargs: Any
) -> Pipeline[Any]:
    if indexed:
        from ..sources.formats.indexed import IndexedReader

        return build(IndexedReader, None, reader, index_dir, *args, **kwargs)
    if index_dir is not None:
        raise ValueError("index_dir has no effect without indexed=True")
    return build(reader, None, *args, **kwargs)
