"""Helpers for the tests of the text readers."""

import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from iterstate.sources.formats import text

from ...support import python


@contextlib.contextmanager
def in_tiny_blocks(content):
    """Yield the path of a file, which is read a few bytes at a time to give many boundaries."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(text, "_BLOCK_BYTES", 8):
        path = Path(folder, "data")
        path.write_bytes(content)
        yield path


def read_under_memory_cap(reader, path):
    """Return the DataError of a process that may grow by 3 times its 16 MiB limit on records."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on the address space")
    code = """
        import resource
        pipeline = getattr(its, sys.argv[1])(sys.argv[2], max_record_bytes=16 << 20)
        pages = int(open("/proc/self/statm").read().split()[0])
        cap = pages * resource.getpagesize() + (48 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            list(pipeline)
        except its.DataError as error:
            print(error)
    """
    return python(code, reader, path)
