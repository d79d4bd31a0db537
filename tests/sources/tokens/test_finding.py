import pytest

import iterstate as its

from ...support import read
from ...token_files import datatrove, megatron


@pytest.fixture
def folder(tmp_path, put, monkeypatch):
    for name in ("README.md", "tokenizer.json", "c.ds.loss", "merged.ds.metadata"):
        put("other", f"set/{name}")
    megatron(tmp_path / "set/a", [[1]]), megatron(tmp_path / "set/b", [[2]])
    datatrove(tmp_path / "set/c.ds", [[3]])
    monkeypatch.chdir(tmp_path)
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        *((f"set/a{suffix}", [1]) for suffix in ("", ".idx", ".bin", ".*")),
        *((pattern, [1, 2]) for pattern in ("set/*.bin", "set/*.idx", "set/{a,b}")),
        *((pattern, [1, 2, 3]) for pattern in ("set", "set/", "set/*", "**")),
        (["set/b", "set/a"], [2, 1]),
        (["set/b.idx", "./set/b.bin", "set/b", "set"], [2, 1, 3]),
    ],
)
def test_each_file_is_read_once_however_it_is_named(folder, paths, expected):
    assert [doc.item() for doc in read(its.read_tokens(paths))] == expected


def test_what_is_missing_is_named(folder):
    (folder / "a.bin").unlink(), (folder / "empty").mkdir()
    for paths, message in [
        ("set", 'a.bin" is missing, though its .idx file is there'),
        ("set/d", 'no file matches "set/d"$'),
        ("set/empty", 'no file matches "set/empty/\\*"$'),
        ("set/R*", "ends in .bin, .ds or .npy"),
    ]:
        with pytest.raises(its.DataError, match=message):
            its.read_tokens(paths)
