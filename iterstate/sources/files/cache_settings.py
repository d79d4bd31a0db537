"""Where the bytes of remote files are kept, and how many of them."""

import os
from typing import Any, NamedTuple

from ... import args
from ...errors import quoted
from ...store import remote, storage


class CacheSettings(NamedTuple):
    folder: str
    limit: int | None  # None leaves a tenth of the disk free.


def check_cache(cache_dir: Any, cache_limit: Any) -> CacheSettings | None:
    if type(cache_limit) is float and cache_limit.is_integer():  # Such as 50e9.
        cache_limit = int(cache_limit)
    if isinstance(cache_limit, str):
        raise TypeError(f"cache_limit must be a number of bytes, such as 50e9, not {cache_limit!r}")
    limit = args.whole_or_none("cache_limit", cache_limit)
    if cache_dir is None:
        if limit is not None:
            raise ValueError("cache_limit has no effect without cache_dir")
        return None
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be a path, not {type(cache_dir).__name__}")
    if remote.is_url(path := os.fsdecode(cache_dir)) or not path or "\0" in path:
        raise ValueError(f"cache_dir must be a folder on a disk: {quoted(remote.redact(path))}")
    return CacheSettings(os.path.abspath(storage.local_path(path)), limit)
