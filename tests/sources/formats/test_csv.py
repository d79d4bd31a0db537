"""CSV files as a whole: their arguments and their errors."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its

from ...support import assert_exact, read, restored, state_after
from .text_support import in_tiny_blocks

cells = st.text('ab ,"\n\ré', max_size=5)


def test_a_file_may_have_one_column_no_header_or_no_rows(put):
    assert read(its.read_csv(put('a\n""\nx; y\nz\n'))) == [{"a": ""}, {"a": "x; y"}, {"a": "z"}]
    assert read(its.read_csv(put("1,5;2\n"), header=False, delimiter=";")) == [["1,5", "2"]]
    assert read(its.read_csv(put('"a;b","c"\n'), header=False)) == [["a;b", "c"]]
    assert read(its.read_csv(put(",a\n0,x\n1,y\n"))) == [{"": "0", "a": "x"}, {"": "1", "a": "y"}]
    assert read(its.read_csv(put("a,b\n"))) == read(its.read_csv(put("\n\n"))) == []
    assert read(its.read_csv(put("a,b\n1," + "x" * 200_000))) == [{"a": "1", "b": "x" * 200_000}]
    for options in ({"delimiter": "::"}, {"header": 0}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            its.read_csv(put(""), **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b, a\n1,2,3\n", 'line 1: the header has the name "a" 2 times'),
        ('a,b\n"1\n1",2\n3\n', "line 4: the row has 1 fields, but the header has 2"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: the row has 3 fields"),
        ('a,b\n1,2\n3,"4\n5,6\n', "line 3: a quote is opened and never closed"),
        ('a,b\n1,"2\n3,"4"\n', "line 2: a quote is not closed"),
        ('a,"b\n1,2\n', "line 1: in the header, a quote"),
        ("a,b\n1\r1,2\n", "line 2: this is not CSV"),
        ("a,b;c\n1,2;3\n", "delimiter may be any of"),
        (b"\xe9,b\n1,2\n", "line 1: the bytes are not"),
        ('a,b\n1,"' + "x\n" * 9999, "line 2: .*max_record_bytes=999. Is a quote open"),
    ],
    ids=range(10),
)
def test_a_malformed_file_is_an_error_that_names_the_line(put, text, message):
    with pytest.raises(its.DataError, match=message):
        read(its.read_csv(put(text), max_record_bytes=999))


@given(st.lists(st.tuples(cells, cells), max_size=8), st.sampled_from(["\n", "\r\n"]))
def test_csv_reads_what_the_standard_library_writes(rows, end):
    text = io.StringIO()
    csv.writer(text, lineterminator=end, quoting=csv.QUOTE_ALL).writerows([("a", "b"), *rows])
    with in_tiny_blocks(text.getvalue().encode()) as path:
        expected = [{"a": a, "b": b} for a, b in rows if (a + b).strip()]
        assert read(its.read_csv(path)) == expected
        assert_exact(lambda: its.read_csv(path))


def test_a_state_does_not_fit_another_quoting(put):
    path = put('a,b\n"1",2\n"3",4\n')
    with pytest.raises(its.MismatchError, match="quoting"):
        restored(its.read_csv(path, quoting=False), state_after(its.read_csv(path), 1))
    with pytest.raises(TypeError, match="quoting must be"):
        its.read_csv(path, quoting=csv.QUOTE_NONE)
