"""Finding a CSV file's delimiter, title, header and unnamed columns."""

import csv
import io

import pytest

import iterstate as its

from ...support import assert_exact, read

TABLE = [{"name": "Ann, B", "n": "1,5"}, {"name": "Bo", "n": "2"}]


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
