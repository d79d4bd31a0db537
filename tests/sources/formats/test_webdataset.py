"""WebDataset's tar files."""

import tarfile

import pytest

import iterstate as its

from ... import formats
from ...support import read

SAMPLES = [{"__key__": f"d.ir/{'long' * 30 * i}é", "a.b": b"x" * 600, "c": b""} for i in range(3)]


@pytest.mark.parametrize("style", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_joined_archives_are_read(put, style):
    path = put(formats.webdataset(SAMPLES, style=style) * 2)
    assert read(its.read_webdataset(path)) == SAMPLES * 2


def test_members_that_hold_no_data_are_passed_over_or_refused(put):
    members = [
        ("d.x", None),
        ("README", b"r"),
        ("1.JPG", b"j"),
        ("._1.jpg", b"mac"),
        ("1.cls", b"c"),
        ("__meta__/a.b", b""),
        ("__2.a", b""),
    ]
    assert read(its.read_webdataset(put(formats.tar(members)))) == [
        {"__key__": "1", "jpg": b"j", "cls": b"c"},
        {"__key__": "__2", "a": b""},
    ]
    for member, message in [(("1.a", b"y"), "twice"), (("1.b", "1.a"), "link")]:
        path = put(formats.tar([("1.a", b"x"), member, ("1.c", b""), ("2.a", b"z")]))
        with pytest.raises(its.DataError, match=message):
            read(its.read_webdataset(path))
        assert read(its.read_webdataset(path, on_error="skip")) == [{"__key__": "2", "a": b"z"}]


def test_a_tar_that_is_cut_between_members_is_an_error(put):
    with pytest.raises(its.DataError, match="offset 1024: the file is cut short"):
        read(its.read_webdataset(put(formats.tar([("1.a", b"x"), ("2.a", b"y")])[:1024])))


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"indexed": True}])
def test_a_sample_whose_members_are_apart_is_an_error(put, options):
    path = put(formats.tar([(name, b"x") for name in ("1.jpg", "2.jpg", "1.cls", "2.cls")]))
    with pytest.raises(its.DataError, match=r'offset 2048: the members of "1" .*--sort=name'):
        read(its.read_webdataset(path, **options))
