"""Lines of text, and what the text readers share: encodings, line ends and limits."""

import codecs
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its

from ...support import assert_exact, read, unless_all_is_bad
from .text_support import in_tiny_blocks

ODD = "é\u2028\x85\f\u0a0a\u0100ઊ"
SAMPLES = [
    (its.read_lines, f"a\n\n{ODD}\nz\n", ["a", "", ODD, "z"]),
    (its.read_jsonl, '{"a": "é\u2028"}\n\n \t\n[1]\n', [{"a": "é\u2028"}, [1]]),
    (its.read_csv, f"a,b\n{ODD},1\n\n2,3\n", [{"a": ODD, "b": "1"}, {"a": "2", "b": "3"}]),
]
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last end": lambda text: text[:-1].encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(("reader", "text", "expected"), SAMPLES, ids=range(3))
def test_each_way_of_saving_gives_the_same_records(put, reader, text, expected, saving):
    path = put(SAVINGS[saving](text))
    assert read(reader(path)) == expected
    assert_exact(lambda: reader(path))


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        (its.read_lines, '1\n2\n"é"\n4'),
        (its.read_jsonl, '1\n\n"é"\n4'),
        (its.read_csv, "a\n2\né\n4"),
    ],
)
def test_bytes_that_are_not_utf_8_are_an_error(put, reader, text):
    path = put(text.encode("latin-1"), "old.txt")
    with pytest.raises(its.DataError, match=r'old.txt", line 3: .*not utf-8.*encoding='):
        read(reader(path))
    whole = read(reader(path, encoding="cp1252"))
    assert whole == read(reader(put(text)))
    assert read(reader(path, on_error="skip")) == whole[:-2] + whole[-1:]


def test_a_wrong_or_unusable_encoding_is_an_error(put):
    with pytest.raises(its.DataError, match='encoding="utf-16-le"'):
        read(its.read_lines(put("ab\n".encode("utf-16-le"))))
    with pytest.raises(its.DataError, match="line 2: the bytes are not utf-16-le"):
        read(its.read_lines(put("a\nb".encode("utf-16")[:-1])))
    for encoding in ("nonsense", "cp037", "hex"):
        with pytest.raises(ValueError, match=encoding):
            its.read_lines(put(""), encoding=encoding)


@pytest.mark.slow
@given(
    st.lists(
        st.sampled_from([*(bytes([b]) for b in b'a1,;"\n\n\r\0\xff[]{} '), b"\xff\xfe", b"sep="]),
        max_size=30,
    ),
    st.sampled_from(
        [
            its.read_lines,
            its.read_jsonl,
            its.read_csv,
            lambda p, **o: its.read_csv(p, header=False, **o),
        ]
    ),
    st.sampled_from([3, 1000]),
)
def test_mangled_text_is_an_error_or_resumes_exactly(pieces, reader, limit):
    with in_tiny_blocks(b"".join(pieces)) as path:
        strict = []
        try:
            strict.extend(reader(path, max_record_bytes=limit))
        except its.DataError as error:
            assert re.search(r'data", line \d', str(error))
        with unless_all_is_bad(strict):
            assert (
                read(reader(path, max_record_bytes=limit, on_error="skip"), len(strict)) == strict
            )
            assert_exact(lambda: reader(path, max_record_bytes=limit, on_error="skip"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_overrules_the_argument(put, encoding):
    path = put("\ufeffé\nb\n".encode(encoding))
    assert read(its.read_lines(path, encoding="cp1252")) == ["é", "b"]
    assert_exact(lambda: its.read_lines(path))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_wide_encoding_without_a_mark_has_to_be_named(put, encoding):
    path = put("ab\nc".encode(encoding))
    with pytest.raises(its.DataError, match=f'encoding="{encoding}"'):
        read(its.read_lines(path))
    assert read(its.read_lines(path, encoding=encoding)) == ["ab", "c"]


def test_only_the_line_with_bad_bytes_is_skipped(put):
    path = put("\ufffd\na\ud800b\nc\n".encode("utf-16", "surrogatepass"))
    assert read(its.read_lines(path, on_error="skip")) == ["\ufffd", "c"]


@given(
    st.text("ab\n\r\u0a0a\u0100é", max_size=40),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(1, 50),
)
def test_lines_equal_a_plain_split(text, encoding, limit):
    with in_tiny_blocks(text.encode(encoding)) as path:
        lines = re.split("\r?\n" if "\n" in text else "\r", text)
        lines = lines if lines[-1] else lines[:-1]
        assert read(its.read_lines(path)) == lines
        if "\r" not in text:
            short = [
                line for line in lines if len(line.encode(encoding.replace("16", "16-le"))) <= limit
            ]
            with unless_all_is_bad(short):
                assert read(its.read_lines(path, max_record_bytes=limit, on_error="skip")) == short
        with unless_all_is_bad([line for line in lines if len(line) * 4 + 2 <= limit]):
            assert_exact(lambda: its.read_lines(path, max_record_bytes=limit, on_error="skip"))


def test_blank_lines_are_records(put):
    assert read(its.read_lines(put("\n \n\r\n"))) == ["", " ", ""]
