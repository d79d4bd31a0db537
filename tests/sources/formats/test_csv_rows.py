"""Cutting a CSV file into rows where its quotes are right, wrong or plain characters."""

import csv
import gzip
import io
import re

import pytest

import iterstate as its

from ...support import assert_exact, read
from .text_support import read_under_memory_cap


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("middle", [1, 30_000])
@pytest.mark.parametrize("column", [0, 1])
def test_quotes_that_would_join_rows_ask_for_quoting(put, delimiter, middle, column):
    rows = [["a", '"Go on'], *[["b", "plain"]] * middle, ["c", 'she said"']]
    rows = [row if column else row[::-1] for row in rows]
    path = put("".join(delimiter.join(row) + "\n" for row in rows))
    with pytest.raises(its.DataError, match="line 1: a quote joins.*quoting=False.*quoting=True"):
        read(its.read_csv(path, header=False))
    assert read(its.read_csv(path, header=False, quoting=False)) == rows
    assert read(its.read_csv(path, header=False, on_error="skip")) == rows[1:]
    joined = read(its.read_csv(path, header=False, quoting=True))
    assert joined == list(csv.reader(io.StringIO(path.read_text()), delimiter=delimiter))
    assert len(joined) == 1


@pytest.mark.parametrize(
    ("delimiter", "cell"), [(",", "Hello\nthanks, Al"), ("\t", "two\nlines\there\nor three")]
)
def test_a_quoted_field_may_hold_line_ends_and_delimiters(put, delimiter, cell):
    path = put(f'a{delimiter}b\n1{delimiter}"{cell}"\n')
    assert read(its.read_csv(path)) == [{"a": "1", "b": cell}]


@pytest.mark.parametrize("stray", ['"Fine," she said.', '"Never closed, he said', '"'])
@pytest.mark.parametrize("at", [0, 2, 4])
def test_stray_quotes_are_an_error_unless_quoting_is_off(put, stray, at):
    rows = [{"id": str(i), "text": stray if i == at else f"It is {i}, or so."} for i in range(5)]
    path = put("\ufeffid\ttext\n" + "".join("{id}\t{text}\n".format(**row) for row in rows))
    assert read(its.read_csv(path, quoting=False)) == rows
    assert_exact(lambda: its.read_csv(path, quoting=False))
    for quoting in (None, True):
        with pytest.raises(its.DataError, match=f"line {at + 2}: a quote .*quoting=False"):
            read(its.read_csv(path, quoting=quoting))
    assert read(its.read_csv(path, on_error="skip")) == rows[:at] + rows[at + 1 :]


@pytest.mark.parametrize("first", ['"1,x,y', '1,"x,y', '1,x,"y'])
@pytest.mark.parametrize("last", ["3,a,b", '3,"a",b'])
@pytest.mark.parametrize("limit", [50, 10**6])
@pytest.mark.parametrize("delimiter", ",\t")
def test_skipping_loses_no_row_after_an_open_quote(put, first, last, limit, delimiter, caplog):
    path = put((f"{first}\n" + "2,c,d\n" * 30 + last).replace(",", delimiter))
    pipeline = its.read_csv(path, header=False, on_error="skip", max_record_bytes=limit)
    assert read(pipeline) == [["2", "c", "d"]] * 30 + [["3", "a", "b"]]
    assert "line 1: " in caplog.text
    assert_exact(lambda: pipeline)


def test_a_quoted_row_above_the_limit_is_skipped_whole(put):
    path = put('a,b\n1,"' + "x,y\n" * 50 + '"\n2,z\n')
    pipeline = its.read_csv(path, on_error="skip", max_record_bytes=50)
    assert read(pipeline) == [{"a": "2", "b": "z"}]
    assert_exact(lambda: pipeline)


@pytest.mark.parametrize(
    ("head", "filler", "message"),
    [
        (b'a,b\n1,"', b"some text, and more\n", "line 2: a record is larger.*Is a quote open"),
        (b'a,b\n1,"', b'say ""hello"" again\n', "line 2: a record is larger.*Is a quote open"),
        (b'a,b\n1,"', b"no line end ", "line 2: a record is larger"),
        (b"", b"\n", "blank lines go on"),
        (b"a,b\n1,2\n", b" \r\n", "blank lines go on"),
    ],
)
def test_an_endless_row_or_gap_is_refused_in_little_memory(put, head, filler, message):
    megabyte = gzip.compress(filler * ((1 << 20) // len(filler)))
    path = put(gzip.compress(head) + megabyte * 256, "endless.csv.gz")
    assert re.search(f"endless.csv.gz.*{message}", read_under_memory_cap("read_csv", path))


def test_a_line_end_in_a_middle_field_is_no_stray_quote(put):
    assert read(its.read_csv(put('1\t"a\nb"\t2\n'), header=False)) == [["1", "a\nb", "2"]]


@pytest.mark.parametrize(
    "text", ['text\n"hello\nfine\n5 feet 3"\nok\n', 'a\tb\tc\n1\t0\t"hi\n2\t1\n3\t0\tbye"\n']
)
def test_quotes_that_join_one_column_or_span_a_short_row_ask_for_quoting(put, text):
    with pytest.raises(its.DataError, match="line 2: a quote joins 3 lines.*quoting=False"):
        read(its.read_csv(put(text), delimiter="\t"))
    expected = list(csv.DictReader(io.StringIO(text), delimiter="\t"))
    assert read(its.read_csv(put(text), delimiter="\t", quoting=True)) == expected


def test_a_line_end_in_the_first_field_is_no_stray_quote(put):
    assert read(its.read_csv(put('"a\nb"\t2\n'), header=False)) == [["a\nb", "2"]]
