"""CSV files with `dtypes`. The oracle is Python's csv, int and float."""

import csv
import gzip
import io
import os
import random
import re
from unittest import mock

import numpy as np
import pytest

import iterstate as its
from iterstate.sources.formats import text
from iterstate.sources.formats.csv.columns import ColumnRows
from iterstate.sources.formats.csv.values import Parser

from ...support import assert_exact, plain, read, restored, state_after, take

pytest.importorskip("pyarrow")

NEVER_NUMBERS = ["1,5", "1,234", "1.234,5", "1 234", "1\xa0234", "1'234", "1_000", "0x1F", "0XFF"]
NEVER_NUMBERS += ["١٢", "１", "NA", "null", "n/a", "None", "-", ".", "1e", "nan(1)", "5%", "$5"]
NEVER_NUMBERS += ["1\0", "(5)", "5-", "--5", "1d3"]
# For each dtype, texts with their values, and texts that are refused.
CASES = {
    "int8": (
        {"-128": -128, "+7": 7, " 007\t": 7, "\xa05": 5, "3.0": 3, "-4.00": -4, "1e+02": 100},
        ["128", "1.000", "1.5", "1.2E+02", "1e+03", "", "nan"],
    ),
    "int64": ({str(2**63 - 1): 2**63 - 1, "0" * 30 + "1": 1}, [str(2**63), "9" * 5000, " "]),
    "uint64": ({str(2**64 - 1): 2**64 - 1, "-0": 0}, ["-1", str(2**64), "true"]),
    "float16": ({"65519": 65504, "0.1": 0.1}, ["65520"]),
    "float32": (
        {"": np.nan, " ": np.nan, "NaN": np.nan, "-inf": -np.inf, " .5 ": 0.5, "+5.": 5}
        | {"3.4028235e38": 3.4028235e38, "1e-60": 0, "1.00000005960464477539062500001": 1},
        ["3.5e38", "-1e39", "1e400"],
    ),
    "float64": ({"1e39": 1e39, "Infinity": np.inf, "0.234": 0.234, "-0": -0.0}, ["1e400", "1.234"]),
    "bool": ({"1": True, "0": False, "TRUE": True, " fAlse": False}, ["2", "yes", "1.0", ""]),
    "datetime64[D]": (
        {"2024-02-29": "2024-02-29", " 0001-01-01": "0001-01-01", "": "NaT"},
        ["2023-02-29", "01/02/2024", "20240102", "0000-01-01", "2024-01-02 03:04", "2024"],
    ),
}


def row_by_row():
    return mock.patch.object(ColumnRows, "is_plain", return_value=False)


def only_in_columns():
    return mock.patch.object(Parser, "parse", side_effect=AssertionError)


@pytest.mark.parametrize("dtype", CASES)
def test_a_value_is_the_right_one_or_an_error_with_its_place(put, dtype):
    good, bad = CASES[dtype]
    for field in [*good, *bad, *NEVER_NUMBERS]:
        rows = its.read_csv(put(f"a;b\nk;{field}\n"), dtypes={"b": dtype}, delimiter=";")
        if field in good:
            expected = plain([{"a": "k", "b": np.array(good[field], dtype)[()]}])
            assert plain(read(rows)) == expected, field
            with row_by_row():
                assert plain(read(rows)) == expected, field
        else:
            with pytest.raises(its.DataError, match='line 2: column "b"'):
                read(rows)


BAD, AMBIGUOUS = "bad", "ambiguous"


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("fields", "decimal", "values"),
    [
        (["12", "-999.000"], None, [12, AMBIGUOUS]),
        (["7", "2,5", "1.234.567", "1.234"], None, [7, BAD, BAD, AMBIGUOUS]),
        (["0.5", "2,5", "1.234"], None, [0.5, BAD, AMBIGUOUS]),
        (["1.234", " 0.125", "2,500"], None, [1.234, 0.125, BAD]),
        (["1.234", "1234.567"], None, [1.234, 1234.567]),
        (["3"] * 300 + ["0.5", "1.234"], None, [3] * 300 + [0.5, AMBIGUOUS]),
        (["0.5"] + ["3"] * 300 + ["1.234"], None, [0.5] + [3] * 300 + [1.234]),
        (["1.234", "12.000"], ".", [1.234, 12]),
        (["1,234", "-2,5e1", "7"], ",", [1.234, -25, 7]),
        (["1,5", "1.234"], ",", [1.5, BAD]),
        (["1,5", "1.234,5", "1,2,3"], ",", [1.5, BAD, BAD]),
    ],
)
def test_a_point_or_a_comma_never_gives_another_number(
    put, monkeypatch, delimiter, fields, decimal, values
):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 256)
    path = put(f"chapter{delimiter}x\n" + "".join(f'1.5{delimiter}"{x}"\n' for x in fields))
    options = {"dtypes": {"x": float}, "decimal": decimal}
    rows = its.read_csv(path, on_error="skip", **options).map(lambda row: row["x"])
    good = [value for value in values if value not in (BAD, AMBIGUOUS)]
    with restored(rows, state_after(rows, len(good) - 1)) as rest:
        assert [*read(rows, len(good) - 1), next(rest)] == good
        if AMBIGUOUS in values:
            with pytest.raises(its.DataError, match=f"line {len(values) + 1}: .*or thousands"):
                next(rest)
        else:
            assert list(rest) == []
    if BAD in values:
        with pytest.raises(its.DataError, match=f"line {values.index(BAD) + 2}: .*decimal"):
            read(its.read_csv(path, **options))
    elif good == values:
        with only_in_columns():
            assert read(rows) == good


def test_a_run_that_stopped_at_an_ambiguous_point_goes_on_once_that_is_settled(put):
    path = put("x,n\n" + "2,1\n" * 300 + "1.125,3.000\n")

    def batches(**options):
        rows = its.read_csv(path, dtypes={"x": float, "n": int}, **options)
        return rows.shuffle(buffer=5).batch(10)

    with batches().iterate() as stopped:
        with pytest.raises(its.DataError, match='decimal="."'):
            list(stopped)
        state, position = stopped.state_dict(), stopped.position
    whole = read(batches(decimal="."))
    assert plain(list(restored(batches(decimal="."), state))) == plain(whole[position:])
    assert [sum(batch[key].sum() for batch in whole) for key in "xn"] == [601.125, 303]


def test_a_decimal_point_in_the_floats_does_not_make_a_thousand_one(put):
    with pytest.raises(its.DataError, match='line 2: column "n".*or thousands'):
        read(its.read_csv(put("lat;n\n52.52;1.000\n"), dtypes={"lat": float, "n": int}))


@pytest.mark.parametrize(
    ("field", "dtype", "advice"),
    [
        ("250,000", "int64", "may mark thousands. To convert"),
        ("250,000", "float32", "may mark thousands. Give decimal=.* only if"),
        ("1,250,000", "float32", "of thousands. To convert"),
        ("2,5", "float32", "For a decimal comma"),
    ],
)
def test_a_comma_of_thousands_is_not_called_a_decimal_comma(put, field, dtype, advice):
    with pytest.raises(its.DataError, match=advice):
        read(its.read_csv(put(f'a,price\nx,"{field}"\n'), dtypes={"price": dtype}))


def test_one_column_with_decimal_commas(put):
    rows = its.read_csv(put("x\n1,5\n2,0\n"), dtypes={"x": float}, decimal=",")
    assert read(rows) == [{"x": 1.5}, {"x": 2}]


def random_table(rng):
    """Return a file, and for each row its line and its element, which is None if it is bad."""
    delimiter, end = rng.choice(",;\t"), rng.choice(["\n", "\r\n"])
    quoting, odd = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice([0, 0.02, 0.1])
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerow(["t", "i", "f"])
    for _ in range(rng.randrange(1, 120)):
        row = [rng.choice(["a", "", 'é "b"', "c,d;e"]), rng.randrange(-99, 99), rng.random()]
        if rng.random() < 0.1:
            row[2] = ""
        if rng.random() < odd:
            row[rng.randrange(3)] = rng.choice(["", "0x1", "1,5", " 3", "\ufeff4", "1\n2", "40000"])
        writer.writerow(rng.choice([[], ["", "", ""], row[:2]]) if rng.random() < odd else row)
    reader, rows, line = csv.reader(io.StringIO(out.getvalue(), ""), delimiter=delimiter), [], 1
    for cells in reader:
        if line > 1 and any(cells):
            try:
                t, i, f = cells
                i = np.int16(range(2**16).index(int(i) + 2**15) - 2**15)
                rows.append((line, {"t": t, "i": i, "f": np.float32(float(f or "nan"))}))
            except ValueError:
                rows.append((line, None))
        line = reader.line_num + 1
    return out.getvalue(), delimiter, rows


def batched(rows, size):
    parts = [rows[at : at + size] for at in range(0, len(rows), size)]
    finish = {"t": list, "i": np.array, "f": np.array}
    return [{key: f([row[key] for row in part]) for key, f in finish.items()} for part in parts]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_columns_give_the_elements_errors_and_restores_of_single_rows(put, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(text, "_BLOCK_BYTES", rng.choice([8, 64, 1 << 17]))
    content, delimiter, rows = random_table(rng)
    path, size, shards = put(content), rng.choice([3, 16, 50]), rng.choice([1, 2, 7])
    options = {"dtypes": {"i": "int16", "f": "float32"}, "delimiter": delimiter, "quoting": True}
    good = [row for _, row in rows if row]
    bad = [(at, line) for at, (line, row) in enumerate(rows) if not row]
    if bad:
        at, line = bad[0]
        strict = its.read_csv(path, **options)
        for pipeline, first in (
            (strict, good[:at]),
            (strict.batch(size), batched(good, size)[: at // size]),
        ):
            with pipeline.iterate() as iterator:
                assert plain(take(iterator, len(first))) == plain(first)
                for _ in range(2):
                    with pytest.raises(its.DataError, match=f"line {line}: "):
                        next(iterator)
    source = its.read_csv([path, path], on_error="skip" if bad else "raise", **options)
    assert plain(read(source)) == plain(good * 2)
    batches = source.repeat(2).skip(1).shard(0, shards).batch(size)
    expected = batched((good * 4)[1::shards], size)
    assert plain(read(batches)) == plain(expected)
    at = rng.randint(0, len(expected))
    with row_by_row():
        other = state_after(batches, at)
    for state in state_after(batches, at), other:
        with restored(batches, state) as iterator:
            assert plain(list(iterator)) == plain(expected[at:])


CLEAN = 'name,n,x\n"A, ""b""",1,0.5\né,-2,\nc,3,1e3\n'
TYPES = {"n": "int32", "x": "float64"}
ROWS = [('A, "b"', 1, 0.5), ("é", -2, np.nan), ("c", 3, 1000)]
ROWS = [{"name": name, "n": np.int32(n), "x": np.float64(x)} for name, n, x in ROWS]
SEMICOLONS = CLEAN.replace(",", ";").replace("A;", "A,")
TWINS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip members": gzip.compress(CLEAN.encode()[:15]) + gzip.compress(CLEAN.encode()[15:]),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep": "sep=|\n" + SEMICOLONS.replace(";", "|"),
    "empty rows": CLEAN.replace("\né", "\n\n,,\n ,,\né"),
    "only a row of commas": CLEAN + ",,\n",
    "spaces": CLEAN.replace("name,n,", " name , n,"),
    "title": "Sales in May\n\n" + CLEAN,
    "unused columns": CLEAN.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("twin", TWINS)
def test_files_as_people_save_them(put, twin):
    paths = [put(TWINS[twin], "a [é].CSV"), put("", "b"), put(TWINS[twin], "c")]
    assert plain(read(its.read_csv(paths, dtypes=TYPES))) == plain(ROWS * 2)
    assert_exact(lambda: its.read_csv(paths, dtypes=TYPES))


@pytest.mark.parametrize(
    "line", [b'"a"b,1,2', b'"a,1,2', b"a,1,2\rb,1,2", b"\xff,1,2", b"\xed\xa0\x80,1,2", b'a,"1"2,3']
)
def test_rows_that_only_pyarrow_would_take_are_errors(put, line):
    rows = its.read_csv(put(b"name,n,x\na,1,2\n" + line + b"\n"), dtypes=TYPES, delimiter=",")
    assert len(read(rows, 1)) == 1
    with pytest.raises(its.DataError, match="line 3: "):
        read(rows)


def test_the_rows_before_the_cut_in_a_file_come_before_its_error(put):
    content = "a,b\n" + "".join(f"{n},{n * n}\n" for n in range(30_000))
    path, counts = put(gzip.compress(content.encode(), 1)[:-100]), []
    for dtypes in None, {"a": int}:
        with its.read_csv(path, dtypes=dtypes).iterate() as iterator:
            with pytest.raises(its.DataError, match="offset"):
                list(iterator)
            counts.append(iterator.position)
    assert counts[0] == counts[1] > 0


def test_a_file_that_shrinks_beyond_what_was_read_ahead_is_an_error(put):
    path = put("n,t\n" + f"1,{'a' * 999}\n" * 4000)
    with its.read_csv(path, dtypes={"n": int}, on_error="skip").batch(100).iterate() as iterator:
        next(iterator)
        os.truncate(path, 2_000_000)
        with pytest.raises(its.DataError):
            list(iterator)


def test_a_long_page_resumes_anywhere(put):
    path = put("n\n" + "".join(f"{n}\n" for n in range(1500)))
    rows = its.read_csv(path, dtypes={"n": "int16"})
    assert [row["n"] for row in rows] == list(range(1500))
    assert_exact(lambda: rows, every=257, window=600)


def test_plain_files_stay_in_columns_across_files_and_passes(put):
    paths = [put(CLEAN, "a"), put("x,name,n\r\n7,z,\r\n\r\n", "b")]
    rows = its.read_csv(paths, dtypes=TYPES, fill_null={"n": 9, "x": -1}).repeat()
    with only_in_columns():
        [batch] = read(rows.batch(32), 1)
    assert plain(batch["n"]) == plain(np.array([1, -2, 3, 9] * 8, "int32"))
    assert batch["x"].tolist() == [0.5, -1, 1000, 7] * 8
    assert batch["x"].flags.writeable


@pytest.mark.parametrize("dtypes", [{0: "u1", 1: "u1"}, {0: "u1", 1: "f4"}, {1: "u1"}])
def test_without_a_header_columns_go_by_number(put, dtypes):
    rows = its.read_csv(put("1,2\n3,\n" * 9), header=False, dtypes=dtypes, fill_null={1: 4})
    assert [int(row[1]) for row in rows] == [2, 4] * 9
    assert plain(read(rows.repeat(2).batch(32))) == plain(read(rows.repeat(2).map(list).batch(32)))
    assert_exact(lambda: rows)


def test_dates_and_bools_can_be_batched_and_held(put):
    path = put("d,b\n" + "2024-01-02,true\n,0\n" * 9)
    rows = its.read_csv(path, dtypes={"d": "M8[D]", "b": bool})
    assert plain(read(rows.batch(16))) == plain(read(rows.map(dict).batch(16)))
    assert_exact(lambda: rows.shuffle(buffer=4), every=5)


def test_a_missing_column_is_an_error_that_lists_the_columns(put):
    with pytest.raises(its.DataError, match=re.escape("['y'], but the columns are ['name', 'n',")):
        read(its.read_csv(put(CLEAN), dtypes={"y": str}, on_error="skip"))
    with pytest.raises(its.DataError, match=r"\[2\], but the columns are 0 to 1"):
        read(its.read_csv(put("1,2\n"), header=False, dtypes={2: int}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": "float32"}, "dict by column"),
        ({"dtypes": {"n": "complex64"}}, "must be one of"),
        ({"dtypes": {"n": None}}, "must be one of"),
        ({"dtypes": {0: int}}, "names in the header"),
        ({"dtypes": {"n": int}, "header": False}, "numbers from 0"),
        ({"fill_null": 0}, "Name the columns in dtypes"),
        ({"dtypes": {"n": "uint8"}, "fill_null": -1}, "does not fit"),
        ({"dtypes": {"n": int}, "fill_null": {"x": 0}}, "fill_null names"),
        ({"decimal": ","}, "no effect on text"),
        ({"dtypes": {"n": float}, "decimal": ";"}, "decimal must be"),
    ],
)
def test_wrong_arguments_are_refused_at_once(put, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        its.read_csv(put(CLEAN), **options)


@pytest.mark.parametrize("before", [{}, {"dtypes": {"n": "int8"}, "fill_null": 0}])
def test_a_restore_may_add_change_or_remove_dtypes(put, before):
    path = put(CLEAN)
    old, new = its.read_csv(path, **before), its.read_csv(path, dtypes=TYPES)
    for saved, present in (old, new), (new, old):
        with pytest.raises(its.MismatchError, match="dtypes"):
            restored(present, state_after(saved, 1))
        with pytest.warns(UserWarning, match="dtypes|fill_null"):
            iterator = restored(present, state_after(saved, 1), allow={"stages"})
        with iterator:
            assert plain(list(iterator)) == plain(read(present)[1:])
    state = state_after(old.shuffle(buffer=2).batch(1), 1)
    with pytest.raises(its.MismatchError, match="held"):
        restored(new.shuffle(buffer=2).batch(1), state, allow={"stages"})


def test_real_files(data):
    path = data / "csv/optdigits_test.csv"
    rows = its.read_csv(path, header=False, dtypes=dict.fromkeys(range(65), "uint8"))
    with only_in_columns():
        found = np.concatenate(read(rows.batch(500)))
    assert plain(found) == plain(np.loadtxt(path, "uint8", delimiter=","))
