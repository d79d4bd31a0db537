"""Paths, globs and brace patterns on a local disk."""

import errno
import os

import pytest

import iterstate as its
from iterstate.store.storage import Folder

from ...support import read
from ..sample_files import failing


@pytest.mark.parametrize("number", [errno.EACCES, errno.EMFILE, errno.EIO])
def test_a_folder_that_cannot_be_listed_is_an_error(put, tmp_path, number):
    def in_b(path):
        return str(path).endswith("/b")

    put("1", "top/a/1"), put("2", "top/b/2")
    with failing("listdir", number, in_b), failing("scandir", number, in_b):
        for pattern in ("top/*/*", "top/**", "top/b/*"):
            with pytest.raises(OSError, match=os.strerror(number)):
                its.files(tmp_path / pattern)
        with pytest.raises(OSError, match=os.strerror(number)):
            Folder(str(tmp_path)).sizes("top")


def test_braces_expand_as_in_the_shell(put, tmp_path):
    paths = [str(put("", f"{folder}/{number}.tar")) for folder in "ba" for number in (0, 1)]
    assert read(its.files(tmp_path / "{b,a}/{0..1}.tar")) == paths


def test_patterns_are_expanded_and_bad_ones_are_named(put, tmp_path):
    paths = [str(put("", f"s-{i:03}.txt")) for i in (8, 9, 10)]
    assert (
        read(its.files(tmp_path / "s-{008..010}.txt")) == read(its.files(tmp_path / "*")) == paths
    )
    assert read(its.files([paths[2], f"file://{tmp_path}/s-00?.txt"])) == [paths[2], *paths[:2]]
    for bad, message in [
        ("s-{008..011}.txt", "s-011"),
        ("*.gz", "no file matches"),
        ("", "it is a folder"),
    ]:
        with pytest.raises(its.DataError, match=message):
            its.files(tmp_path / bad)
    for bad in ([], 5, [None], tmp_path / "{2..1}"):
        with pytest.raises((TypeError, ValueError), match="paths|must rise"):
            its.files(bad)
    (tmp_path / "link\x1b").symlink_to("nothing")
    with pytest.raises(its.DataError, match=r'link\\u001b" is a link to nothing'):
        its.files(tmp_path / "*")
