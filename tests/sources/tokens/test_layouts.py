"""The formats of token files, and finding the files that go together."""

import gzip

import numpy as np
import pytest

import iterstate as its

from ...support import read
from ...token_files import MEGATRON_CODES, datatrove, documents, llmc, megatron, megatron_index

DOCS = documents(20)
FLAT = [token for doc in DOCS for token in doc]


def lists(pipeline):
    return [element.tolist() for element in read(pipeline)]


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def test_real_files_give_their_known_counts(data):
    docs = read(its.read_tokens(data / "tokens/openwebtext_text_document"))
    assert (len(docs), sum(map(len, docs)), docs[0].dtype) == (1000, 1_361_845, np.uint16)
    assert list(map(len, docs[:3])) == [1411, 918, 1046]
    assert docs[0][:4].tolist() == [32, 2153, 4994, 802]
    bare = data / "tokens/shakespeare_val.bin"
    assert len(its.read_tokens(bare, length=1, dtype="uint16")) == 111_540
    (tokens,) = read(its.read_tokens(bare, length=111_540, dtype="uint16"))
    assert (tokens[:5].tolist(), tokens.max()) == ([12, 0, 0, 19, 30], 64)


@pytest.mark.parametrize("dtype", MEGATRON_CODES)
@pytest.mark.parametrize("sequence", [2, 1000])
def test_a_megatron_pair_gives_whole_documents_of_its_dtype(tmp_path, dtype, sequence):
    docs = [[], *DOCS, [], []]
    pipeline = its.read_tokens(megatron(tmp_path / "a", docs, dtype, sequence))
    assert lists(pipeline) == docs
    assert {doc.dtype for doc in read(pipeline)} == {np.dtype(dtype)}


@pytest.mark.parametrize("dtype", ["u2", "u4"])
def test_a_datatrove_file_needs_only_one_witness_of_its_dtype(tmp_path, dtype):
    path = datatrove(tmp_path / "a.ds", DOCS, dtype)
    assert lists(its.read_tokens(path)) == DOCS
    (tmp_path / "a.ds.metadata").write_text(f"gpt2\n{len(FLAT)}\n77 T")  # As old releases wrote it.
    assert lists(its.read_tokens(path)) == DOCS
    (tmp_path / "a.ds.metadata").unlink()
    assert lists(its.read_tokens(path)) == DOCS
    (tmp_path / "a.ds.index").unlink()
    assert lists(its.read_tokens(path, length=len(FLAT), dtype=dtype)) == [FLAT]
    with pytest.raises(its.DataError, match='a.ds" has no documents without its .ds.index'):
        its.read_tokens(path, dtype=dtype)


@pytest.mark.parametrize("dtype", ["u2", "u4"])
@pytest.mark.parametrize(("length", "stride"), [(5, None), (5, 4), (3, 10), (77, 1)])
def test_every_format_gives_whole_windows_within_each_file(tmp_path, dtype, length, stride):
    datatrove(tmp_path / "a.ds", DOCS, dtype)
    llmc(tmp_path / "b.bin", FLAT, dtype)
    np.save(tmp_path / "c.npy", np.array(FLAT, dtype).reshape(7, 11))
    np.array(FLAT, dtype).tofile(tmp_path / "d.bin")
    np.array(FLAT, dtype).tofile(tmp_path / "e.npy")
    (tmp_path / "f.bin").touch()
    if dtype == "u2":
        megatron(tmp_path / "g", DOCS)
    one = [FLAT[at : at + length] for at in range(0, len(FLAT) - length + 1, stride or length)]
    pipeline = its.read_tokens(tmp_path, length=length, stride=stride, dtype=dtype)
    assert lists(pipeline) == one * (5 + (dtype == "u2"))
    shuffled = lists(pipeline.shuffle())
    assert [row for batch in lists(pipeline.shuffle().batch(2)) for row in batch] == shuffled
    assert [row for batch in lists(pipeline.batch(4)) for row in batch] == lists(pipeline)


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("a.bin", 2, 'a.bin" has 152 bytes, but .*a.idx" calls for 154, so the file is cut short'),
        ("a.idx", 8, 'a.idx" has 434 bytes, but its header calls for 442'),
        ("a.idx", 430, 'a.idx" is cut short inside its header'),
        ("b.ds", 154, 'b.ds" has 154 bytes, but .*metadata", at 4 bytes a token, calls for 308'),
        ("b.ds.index", 3, 'b.ds.index" is cut short'),
        ("b.ds.index", 8, 'b.ds.index", .* do not belong together'),
        ("b.ds.metadata", 12, 'b.ds.metadata" is damaged'),
        ("c.bin", 2, 'c.bin" has 1176 bytes, but its header calls for 1178'),
        ("d.npy", 8, 'd.npy" has .* cut short'),
        ("d.npy", 700, 'd.npy" has a header that is damaged or cut short'),
    ],
)
def test_a_file_that_is_cut_short_is_named(tmp_path, name, count, message):
    megatron(tmp_path / "a", DOCS), datatrove(tmp_path / "b.ds", DOCS, "u4")
    llmc(tmp_path / "c.bin", FLAT), np.save(tmp_path / "d.npy", np.array(FLAT, "i8"))
    cut(tmp_path / name, count)
    with pytest.raises(its.DataError, match=message):
        its.read_tokens(tmp_path, length=4)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b"TNTIDX\0\0" + bytes(40), "is not a Megatron index"),
        (b"MMIDIDX\0\0\2" + bytes(40), "has version 2"),
        (megatron_index([70, 7], [0]), "its documents do not cover its 2 sequences"),
        (megatron_index([70], [0, 1]), "calls for 140, so the two do not belong together"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(tmp_path, index, message):
    megatron(tmp_path / "a", DOCS)
    (tmp_path / "a.idx").write_bytes(index)
    with pytest.raises(its.DataError, match=f'a.idx" .*{message}'):
        its.read_tokens(tmp_path / "a")


@pytest.mark.parametrize("dtype", [None, "u2"])
def test_an_llmc_header_of_an_unknown_version_is_not_read_as_tokens(put, dtype):
    header = np.array([20240520, 2, 8] + [0] * 253, "<i4").tobytes()
    with pytest.raises(its.DataError, match='a.bin" has an llm.c header .* version 2'):
        its.read_tokens(put(header + bytes(16), "a.bin"), length=4, dtype=dtype)


def test_a_missing_or_wrong_dtype_or_length_is_explained(tmp_path, put):
    bare, pair = put(bytes(6), "bare.bin"), megatron(tmp_path / "a", DOCS)
    np.save(tmp_path / "floats.npy", np.zeros(4))
    for path, options, message in [
        (bare, {"length": 2}, 'bare.bin" has no header .* Give dtype'),
        (bare, {"length": 2, "dtype": "u4"}, 'bare.bin" .* cut short, or dtype is wrong'),
        (bare, {"dtype": "u2"}, 'bare.bin" has no documents .* give length'),
        (pair, {"dtype": "int32"}, 'a.bin" holds uint16 tokens, but dtype is int32'),
        (tmp_path / "floats.npy", {"length": 2}, 'floats.npy" holds "float64"'),
        (put(gzip.compress(bytes(9)), "a.gz"), {"length": 2, "dtype": "u1"}, "gzip.* Unpack it"),
    ]:
        with pytest.raises(its.DataError, match=message):
            its.read_tokens(path, **options)
    for options in ({"dtype": "text"}, {"dtype": object}, {"length": 2.0}):
        with pytest.raises(TypeError, match=f"{next(iter(options))} must be"):
            its.read_tokens(pair, **options)
    for options in ({"stride": 2}, {"length": 0}, {"stride": 0, "length": 2}):
        with pytest.raises(ValueError, match=next(iter(options))):
            its.read_tokens(pair, **options)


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
