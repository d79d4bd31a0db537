"""Reading byte ranges from a disk and from servers, with faults and with few requests."""

import errno

import iterstate as its
from iterstate.store.storage import Folder

from ...support import read
from ..sample_files import failing


def test_a_stale_nfs_handle_is_opened_again(put, tmp_path):
    path, faults = put("1\n2\n"), iter([True, False, True])
    with failing("pread", errno.ESTALE, lambda *args: next(faults, False)):
        assert read(its.read_lines(path)) == ["1", "2"]
    faults = iter([True])
    with failing("listdir", errno.ESTALE, lambda *args: next(faults, False)):
        assert Folder(str(tmp_path)).names() == ["data"]
