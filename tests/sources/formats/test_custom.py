"""`read_files`, which reads a user's own format through a function that parses an open file."""

import gzip
import io
import json
import lzma
import os
import zipfile

import numpy as np
import pytest

import iterstate as its

from ...support import read, restored, state_after, take

packings = pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])


def words(file):
    for line in file:
        yield from line.decode().split()


@packings
def test_the_parser_gets_the_unpacked_content_of_each_file(put, pack):
    paths = [put(pack(text), f"{i}") for i, text in enumerate([b"a b\nc", b"", b"d\n"])]
    assert read(its.read_files(paths, words)) == list("abcd")
    assert read(its.read_files(paths, lambda file: [file.name])) == list(map(str, paths))


@pytest.mark.slow_except("bytes")
@packings
def test_numpy_and_zipfile_can_seek_in_the_file(put, pack):
    def members(file):
        with zipfile.ZipFile(file) as archive:
            yield from map(archive.read, reversed(archive.namelist()))

    rows, saved, zipped = np.random.default_rng(0).random((5, 20_000)), io.BytesIO(), io.BytesIO()
    np.save(saved, rows)
    assert np.array_equal(read(its.read_files(put(pack(saved.getvalue())), np.load)), rows)
    with zipfile.ZipFile(zipped, "w") as archive:
        for i, row in enumerate(rows):
            archive.writestr(str(i), row.tobytes())
    expected = [row.tobytes() for row in rows[::-1]]
    assert read(its.read_files(put(pack(zipped.getvalue()), "rows.npz"), members)) == expected


def test_a_zip_archive_is_given_to_the_parser_as_it_is(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("member", "text")
    names = its.read_files(tmp_path / "a.zip", lambda file: zipfile.ZipFile(file).namelist())
    assert read(names) == ["member"]


@packings
def test_each_kind_of_seek_lands_where_it_does_in_memory(put, pack):
    def visit(file):
        for move in [(200_000, 0), (-7, 1), (-5, 2), (3, 0), (150_000, 1), (9, 2)]:
            yield file.seek(*move), file.read(8), file.tell()

    content = np.random.default_rng(0).bytes(400_000)
    assert read(its.read_files(put(pack(content)), visit)) == list(visit(io.BytesIO(content)))


def test_a_parsers_error_keeps_its_type_and_names_the_file_and_record(put):
    iterator = iter(its.read_files(put("1\n2\noops\n", "bad"), lambda file: map(json.loads, file)))
    assert take(iterator, 2) == [1, 2]
    with pytest.raises(json.JSONDecodeError) as caught:
        next(iterator)
    assert caught.value.__notes__[0].startswith("while parsing record 2 of")
    assert caught.value.__notes__[0].endswith('bad"')


def test_a_compressed_file_that_is_cut_short_is_an_error_after_its_whole_records(put):
    lines = [b"%d\n" % i for i in range(5000)]
    path, found = put(gzip.compress(b"".join(lines))[:-2000], "cut.gz"), []
    with pytest.raises(its.DataError, match='cut.gz", offset .* cut short'):
        found.extend(its.read_files(path, iter))
    assert found and found == lines[: len(found)]


def test_a_file_that_has_changed_is_refused_at_a_restore(put):
    state = state_after(its.read_files(put("a b c"), words), 1)
    with pytest.raises(its.MismatchError, match='the bytes of "data"'):
        restored(its.read_files(put("a c b"), words), state)
    with pytest.warns(UserWarning, match="other data"):
        rest = restored(its.read_files(put("a c b"), words), state, allow={"data"})
    assert list(rest) == ["c", "b"]


def test_a_file_that_changes_while_it_is_read_is_an_error(put):
    path = put("word\n" * 100_000)
    iterator = iter(its.read_files(path, words))
    next(iterator)
    os.truncate(path, 300_000)
    with pytest.raises(its.DataError, match="went from 500000 to 300000 bytes"):
        list(iterator)


@packings
def test_a_restore_at_any_position_parses_no_file_that_was_finished(put, pack):
    def parse(file):
        parsed.append(os.path.basename(file.name))
        return words(file)

    paths = [put(pack(f"{name}1 {name}2 {name}3".encode()), name) for name in "abc"]
    whole, parsed = [name + digit for name in "abc" for digit in "123"], []
    for position in range(10):
        state = state_after(its.read_files(paths, parse), position)
        parsed.clear()
        assert list(restored(its.read_files(paths, parse), state)) == whole[position:]
        assert parsed == list("abc")[max(position - 1, 0) // 3 :]


@pytest.mark.parametrize("parse", [json.load, lambda file: file.read()])
def test_a_parser_that_returns_one_dict_or_text_is_refused(put, parse):
    with pytest.raises(TypeError, match="keys or characters would be the records"):
        read(its.read_files(put('{"data": [1, 2]}'), parse))
