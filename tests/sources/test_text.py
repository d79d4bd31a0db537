"""Text, JSON Lines and CSV, as people save them."""

import codecs
import csv
import io
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its
from iterstate.sources import text as text_module

from ..support import assert_exact, plain, read, restored, state_after, take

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


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "_RUN_BYTES", 8)  # So that small files have many boundaries.
        yield tmp_path_factory.mktemp("text") / "data"


@given(
    st.text("ab\n\r\u0a0a\u0100é", max_size=40),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(1, 50),
)
def test_lines_equal_a_plain_split(scratch, text, encoding, limit):
    scratch.write_bytes(text.encode(encoding))
    lines = re.split("\r?\n" if "\n" in text else "\r", text)
    lines = lines if lines[-1] else lines[:-1]
    assert read(its.read_lines(scratch)) == lines
    if "\r" not in text:
        short = [
            line for line in lines if len(line.encode(encoding.replace("16", "16-le"))) <= limit
        ]
        assert read(its.read_lines(scratch, max_record_bytes=limit, on_error="skip")) == short
    assert_exact(lambda: its.read_lines(scratch, max_record_bytes=limit, on_error="skip"))


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        (its.read_lines, '1\n2\n"é"\n4'),
        (its.read_jsonl, '1\n\n"é"\n4'),
        (its.read_csv, "a\n2\né\n4"),
    ],
)
def test_bytes_that_are_not_utf_8(put, reader, text):
    path = put(text.encode("latin-1"), "old.txt")
    with pytest.raises(its.DataError, match=r'old.txt", line 3: .*not utf-8.*encoding='):
        read(reader(path))
    whole = read(reader(path, encoding="cp1252"))
    assert whole == read(reader(put(text)))
    assert read(reader(path, on_error="skip")) == whole[:-2] + whole[-1:]


def test_encodings_that_are_wrong_or_unusable(put):
    with pytest.raises(its.DataError, match='encoding="utf-16-le"'):
        read(its.read_lines(put("ab\n".encode("utf-16-le"))))
    with pytest.raises(its.DataError, match="line 2: the bytes are not utf-16-le"):
        read(its.read_lines(put("a\nb".encode("utf-16")[:-1])))
    for encoding in ("nonsense", "cp037", "hex"):
        with pytest.raises(ValueError, match=encoding):
            its.read_lines(put(""), encoding=encoding)


def test_json_reads_as_json_loads_does(put):
    lines = [
        "NaN",
        "[-Infinity]",
        "1" * 30,
        "-" + "9" * 19,
        '"\\ud800"',
        "1e999",
        "-0",
        "-0.0",
        '{"a":1,"a":2}',
    ]
    assert plain(read(its.read_jsonl(put("\n".join(lines))).batch(9, collate=list))[0]) == plain(
        list(map(json.loads, lines))
    )


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_one_json_array(put, indent):
    path = put(json.dumps([{"a": 1}, {"a": 2}], indent=indent) + "\n")
    with pytest.raises(its.DataError, match="line 1: the file is one JSON array"):
        read(its.read_jsonl(path))
    assert read(its.read_jsonl(path, on_error="skip")) == []


@pytest.mark.parametrize("bad", ['{"a": ', "1 2", "[" * 100_000, "1" * 5000], ids=range(4))
def test_a_bad_json_line_comes_at_its_position(put, bad, caplog):
    path = put(f"1\n\n2\n{bad}\n3\n")
    iterator = iter(its.read_jsonl(path).prefetch(4))
    assert take(iterator, 2) == [1, 2]
    with pytest.raises(its.DataError, match="line 4: this .*JSON"):
        next(iterator)
    iterator.skip(1)
    assert list(iterator) == [3]
    assert assert_exact(lambda: its.read_jsonl(path, on_error="skip")) == 3
    assert "line 4" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_buffer_of_json_lines_gives_their_values_and_keeps_its_own(put, encoding):
    odd = ['"12"', '"[1]"', "NaN", '"\\ud800"', "9" * 30, "null", '{"é": [1]}']
    lines = [*odd, *(json.dumps([["x" * 200 * n]]) for n in range(9))] * 2
    path = put("\n".join(lines).encode(encoding))

    def spoil(value):
        text = repr(value)
        if isinstance(value, list):
            value[0].clear()
        return text

    def make(ahead=0):
        return its.read_jsonl(path).prefetch(ahead).shuffle(buffer=6).map(spoil).prefetch(3)

    whole = read(its.from_sequence(lines).shuffle(buffer=6).map(json.loads).map(repr))
    assert read(make()) == whole
    for at in range(len(lines)):
        assert list(restored(make(at % 2), state_after(make(at % 3), at))) == whole[at:]


def test_a_bad_json_line_is_found_as_it_enters_a_buffer(put):
    path = put("1\n2\n3\n4\n{\n5\n")
    iterator = iter(its.read_jsonl(path).shuffle(buffer=3))
    seen = take(iterator, 2)
    with pytest.raises(its.DataError, match="line 5: this is not JSON"):
        next(iterator)
    assert sorted(read(its.read_jsonl(path, on_error="skip").shuffle(buffer=3))) == [1, 2, 3, 4, 5]
    assert seen == read(its.range(1, 6).shuffle(buffer=3), 2)


GOOD_LINES = [b"1", b"23", b"", b" \t", b" " * 1100, b"NaN", b'["\xc3\xa9"]', b"[%1100d]" % 7]
BAD_LINES = [b"[1,", b"2]", b"1 2", b'"\xff"', b"[" + b"1," * 600]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_many_pages_of_lines_go_through_a_buffer_as_their_values_do(put, monkeypatch, on_error):
    monkeypatch.setattr(text_module, "_RUN_BYTES", 8)

    def outcome(pipeline):
        seen = []
        try:
            seen.extend(map(repr, pipeline))
        except its.DataError as error:
            seen.append(str(error))
        return seen

    rng = random.Random(0)
    for _ in range(60):
        lines = [b"0", *rng.choices(GOOD_LINES * 6 + BAD_LINES, k=20)]
        path = put(rng.choice([b"\n", b"\r\n", b"\r"]).join(lines))
        reader = its.read_jsonl(path, on_error=on_error)
        parsed = reader.map(lambda value: value)
        assert outcome(reader.shuffle(buffer=4)) == outcome(parsed.shuffle(buffer=4))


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
def test_csv_layouts(put, text):
    path = put(text)
    assert read(its.read_csv(path)) == TABLE
    assert_exact(lambda: its.read_csv(path))


def test_csv_with_one_column_no_header_or_nothing(put):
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
def test_csv_errors(put, text, message):
    with pytest.raises(its.DataError, match=message):
        read(its.read_csv(put(text), max_record_bytes=999))


cells = st.text('ab ,"\n\ré', max_size=5)


@given(st.lists(st.tuples(cells, cells), max_size=8), st.sampled_from(["\n", "\r\n"]))
def test_csv_reads_what_the_standard_library_writes(scratch, rows, end):
    text = io.StringIO()
    csv.writer(text, lineterminator=end, quoting=csv.QUOTE_ALL).writerows([("a", "b"), *rows])
    scratch.write_bytes(text.getvalue().encode())
    expected = [{"a": a, "b": b} for a, b in rows if (a + b).strip()]
    assert read(its.read_csv(scratch)) == expected
    assert_exact(lambda: its.read_csv(scratch))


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
def test_mangled_text_is_an_error_or_resumes_exactly(scratch, pieces, reader, limit):
    scratch.write_bytes(b"".join(pieces))
    strict = []
    try:
        strict.extend(reader(scratch, max_record_bytes=limit))
    except its.DataError as error:
        assert re.search(r'data", line \d', str(error))
    assert read(reader(scratch, max_record_bytes=limit, on_error="skip"))[: len(strict)] == strict
    assert_exact(lambda: reader(scratch, max_record_bytes=limit, on_error="skip"))


@given(st.randoms(use_true_random=True))
def test_a_buffer_takes_just_the_json_lines_that_a_plain_read_takes(scratch, rng):
    whole = '{"a": [1, -2.5e+3, true, null], "b\\u00e9\\n": {"c": "\\ud83d\\ude00 é"}}'.encode()
    lines = [bytearray(whole) for _ in range(40)]
    for line in lines:
        at = rng.randrange(len(line))
        line[at : at + rng.randint(0, 1)] = [rng.choice(b'{}[]",:\\u09e+-. \t\0\x1f\xc3\xff')]
    scratch.write_bytes(b"\n".join([b"0", *lines]))
    values = its.read_jsonl(scratch, on_error="skip")
    assert plain(read(values.shuffle(buffer=1))) == plain(read(values))


def test_one_column_with_delimiters_in_it_is_no_title(put):
    assert read(its.read_csv(put("tags\na|b\nc|d\ne|f\n"))) == [
        {"tags": f"{a}|{b}"} for a, b in ("ab", "cd", "ef")
    ]
    with pytest.raises(its.DataError, match="line 2: the row has 2 fields"):
        read(its.read_csv(put("review\ngood, cheap\nbad, slow\n")))
    assert read(its.read_csv(put("a,b,\n1,2,\n"))) == [{"a": "1", "b": "2"}]


def test_skipping_says_how_far_an_open_quote_reached(put, caplog):
    assert read(its.read_csv(put('a,b\n1,"x\n' + "2,y\n" * 50), on_error="skip")) == []
    assert "runs to line 52" in caplog.text


@pytest.mark.parametrize("value", [1, [], {}, {"deep": [1]}])
def test_json_that_leaves_a_buffer_may_be_changed_in_place(tmp_path, value):
    def spoil(row):
        seen = json.dumps(row)
        if isinstance(row["v"], list):
            row["v"].append(0)
        elif isinstance(row["v"], dict):
            row["v"]["new"] = 0
        row.clear()
        return seen

    rows = [{"i": i, "v": value if i % 5 == 0 else None} for i in range(200)]
    (tmp_path / "a").write_text("\n".join(map(json.dumps, rows)))
    pipeline = its.read_jsonl(tmp_path / "a").shuffle(buffer=30).map(spoil).batch(8).prefetch(4)
    assert assert_exact(lambda: pipeline) == 25
