"""The function that starts a pipeline from token files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..sources.files.listing import Paths
from .pipeline import Pipeline, build

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def read_tokens(
    paths: Paths,
    *,
    length: int | None = None,
    stride: int | None = None,
    dtype: DTypeLike | None = None,
    storage_options: dict[str, Any] | None = None,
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
        storage_options: Options for the fsspec file system of a URL, such as keys or an endpoint.

    Returns:
        An indexed pipeline of 1-D arrays of the file's dtype. They are copies, and may be changed.

    Raises:
        TypeError: If `dtype` is not a NumPy type of numbers.
        ValueError: If `length` or `stride` is below 1, or `stride` is given without `length`.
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

    return build(Tokens, None, paths, length, stride, dtype, storage_options)
