"""CSV files: their arguments, their quotes, and finding their delimiter, title and header."""

import csv
import gzip
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its

from ...support import assert_exact, read, restored, state_after
from .text_support import in_tiny_blocks, read_under_memory_cap

cells = st.text('ab ,"\n\ré', max_size=5)
TABLE = [{"name": "Ann, B", "n": "1,5"}, {"name": "Bo", "n": "2"}]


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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "text",
    [
        'name,n\n"Ann, B","1,5"\nBo,2\n',
        "name;n\nAnn, B;1,5\nBo;2\n",
        "name\tn\nAnn, B\t1,5\nBo\t2\n",
        "name|n\nAnn, B|1,5\nBo|2\n",
        "sep=^\nname^n\nAnn, B^1,5\nBo^2\n",
        "\n name ; n \n;\nAnn, B;1,5\n\n  \nBo;2\n;\n",
        "Report\nname;n\nAnn, B;1,5\nBo;2\n",
        "Report, 2024;\n;\nname;n\nAnn, B;1,5\nBo;2\n",
        'Sales,2024,draft\n\nname,n\n"Ann, B","1,5"\nBo,2\n',
        "name;n;;\nAnn, B;1,5;;\nBo;2;;\n",
    ],
)
def test_each_delimiter_title_and_padding_gives_the_same_table(put, text):
    path = put(text)
    assert read(its.read_csv(path)) == TABLE
    assert_exact(lambda: its.read_csv(path))


def test_one_column_with_delimiters_in_it_is_no_title(put):
    assert read(its.read_csv(put("tags\na|b\nc|d\ne|f\n"))) == [
        {"tags": f"{a}|{b}"} for a, b in ("ab", "cd", "ef")
    ]
    with pytest.raises(its.DataError, match="line 2: the row has 2 fields"):
        read(its.read_csv(put("review\ngood, cheap\nbad, slow\n")))
    assert read(its.read_csv(put("a,b,\n1,2,\n"))) == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    "text",
    [
        "Text\nhi; you\nok; fine\nno; way\n",
        "Review Text\nhi, you\nok, fine\nno, way\n",
        "Text\n\nhi; you\n\nok; fine\n\nno; way\n",
        "text\nhello\nhi; you\nok; fine\nno; way\n",
        "Genres\nAction|Drama\nComedy|Horror\n",
        "Movie genres\nAction|Drama\nComedy|Horror\nWar\nMusic|Noir\n",
        "Address\nMain St; Boston\n12 Elm St; Salem\n5 Oak St; Troy\n",
    ],
)
def test_one_column_that_could_be_a_title_and_a_table_asks_for_the_delimiter(put, text):
    path = put(text)
    with pytest.raises(its.DataError, match="line 1: .*one column.*delimiter="):
        read(its.read_csv(path))
    name, *lines = filter(None, text.split("\n"))
    assert read(its.read_csv(path, delimiter="\t")) == [{name: line} for line in lines]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Report\nname,city\nAnn,Paris\n", {}),
        ("Sales report\nname;city\nAnn;Paris\n", {}),
        ("Report\n\nname;city\nAnn;Paris\n", {}),
        ("Report;\n;\nname;city\nAnn;Paris\n", {}),
        ("Report\nname\tcity\nAnn\tParis\n", {}),
        ("Report\nname;city\nAnn;Paris\n", {"delimiter": ";"}),
    ],
)
def test_a_title_above_a_table_of_words_is_skipped(put, text, options):
    assert read(its.read_csv(put(text), **options)) == [{"name": "Ann", "city": "Paris"}]


@pytest.mark.parametrize("before", [1, 500])
def test_unnamed_columns_that_a_few_rows_use_get_names(put, before):
    path = put("v1,v2,,,\nham,a,b,,\n" + "ham,c,,,\n" * before + "spam,d,e,f,\n")
    names = ["v1", "v2", "Unnamed: 2", "Unnamed: 3", "Unnamed: 4"]
    assert (
        read(its.read_csv(path)) == list(csv.DictReader(io.StringIO(path.read_text()), names))[1:]
    )
    assert_exact(lambda: its.read_csv(path), every=100)


def test_an_unnamed_column_that_is_first_used_late_is_in_those_rows_alone(put):
    rows = read(its.read_csv(put("a,b,,\n" + "1,2,,\n" * 10_000 + "3,4,,5\n6,7,,\n")))
    assert rows[-2:] == [
        {"a": "3", "b": "4", "Unnamed: 2": "", "Unnamed: 3": "5"},
        {"a": "6", "b": "7"},
    ]


def test_a_header_that_names_few_of_the_full_columns_is_refused(put):
    with pytest.raises(its.DataError, match='line 1: the header has the name "" 2 times'):
        read(its.read_csv(put("Sales,2024,,\n" + "a,b,c,d\n" * 3)))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text",
    [
        "Text,\nhello,x\nworld,y\nagain,z\n",
        "Text,\nhello,\nworld,y\nagain,z\n",
        "Id,\n1st,$1\nb,$2\n",
    ],
)
def test_a_header_with_an_unnamed_column_is_never_taken_for_a_title(put, text, delimiter):
    path, rows = put(text.replace(",", delimiter)), list(csv.DictReader(io.StringIO(text)))
    for options in {"delimiter": delimiter, "quoting": True}, {"delimiter": delimiter}:
        assert read(its.read_csv(path, **options)) == rows
    with pytest.raises(its.DataError, match="line 1: .*unnamed columns, or a title.*delimiter="):
        read(its.read_csv(path))


def test_a_title_that_a_spreadsheet_padded_is_skipped_where_it_cannot_be_the_header(put):
    assert read(its.read_csv(put("Sales,\nname,n\nAnn,1\n"))) == [{"name": "Ann", "n": "1"}]
    assert read(its.read_csv(put("Sales,,\na,b,c\nx,y,z\n"))) == [{"a": "x", "b": "y", "c": "z"}]
    rows = its.read_csv(put("Text,\nhello,x\nworld,1\n"), delimiter=",", quoting=True)
    assert read(rows) == [{"Text": "hello", "": "x"}, {"Text": "world", "": "1"}]
