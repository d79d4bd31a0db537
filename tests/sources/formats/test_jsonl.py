"""JSON Lines."""

import gzip
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iterstate as its
from iterstate.sources.formats import text as text_module

from ...support import assert_exact, plain, read, restored, state_after, take
from .text_support import in_tiny_blocks, read_under_memory_cap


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
def test_a_file_that_is_one_json_array_is_an_error(put, indent):
    path = put(json.dumps([{"a": 1}, {"a": 2}], indent=indent) + "\n")
    with pytest.raises(its.DataError, match="line 1: the file is one JSON array"):
        read(its.read_jsonl(path))
    with pytest.raises(its.DataError, match="line 1: the file is one JSON array"):
        read(its.read_jsonl(path, on_error="skip"))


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
    monkeypatch.setattr(text_module, "_BLOCK_BYTES", 8)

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


@pytest.mark.slow
@given(st.randoms(use_true_random=True))
def test_a_buffer_takes_just_the_json_lines_that_a_plain_read_takes(rng):
    whole = '{"a": [1, -2.5e+3, true, null], "b\\u00e9\\n": {"c": "\\ud83d\\ude00 é"}}'.encode()
    lines = [bytearray(whole) for _ in range(40)]
    for line in lines:
        at = rng.randrange(len(line))
        line[at : at + rng.randint(0, 1)] = [rng.choice(b'{}[]",:\\u09e+-. \t\0\x1f\xc3\xff')]
    with in_tiny_blocks(b"\n".join([b"0", *lines])) as path:
        values = its.read_jsonl(path, on_error="skip")
        assert plain(read(values.shuffle(buffer=1))) == plain(read(values))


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


@pytest.mark.parametrize("line", ["[5,6]", "[]", '["a"]', "[[1], [2]]", '[{"a": 1}, 2]'])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_the_only_record_may_be_an_array(put, line, on_error):
    path = put(f"\n{line}\n")
    assert read(its.read_jsonl(path, on_error=on_error)) == [json.loads(line)]
    assert_exact(lambda: its.read_jsonl(path, on_error=on_error))


def test_several_arrays_of_objects_are_records(put):
    assert read(its.read_jsonl(put('[{"a": 1}]\n[{}]'))) == [[{"a": 1}], [{}]]


def test_a_first_array_that_is_cut_short_is_one_bad_record(put):
    path = put("[1,\n[2]\n[3]\n")
    with pytest.raises(its.DataError, match="line 1: this is not JSON"):
        read(its.read_jsonl(path))
    assert read(its.read_jsonl(path, on_error="skip")) == [[2], [3]]
    with pytest.raises(its.DataError, match="one JSON array"):
        read(its.read_jsonl(put("[1,\n[2]\n]\n")))


def test_many_blank_lines_take_no_memory_and_are_counted(put):
    path = put(gzip.compress(b"\n" * (1 << 20)) * 64 + gzip.compress(b"{"))
    assert f"line {(64 << 20) + 1}: this is not JSON" in read_under_memory_cap("read_jsonl", path)


@pytest.mark.parametrize("indent", [None, 4])
@pytest.mark.parametrize(
    "records", [[{"instruction": "a"}, {"instruction": "b"}], ["a"], [[1]], []]
)
def test_the_error_for_a_json_file_of_one_array_names_a_way_to_read_it(put, records, indent):
    path = put(json.dumps(records, indent=indent), "alpaca.json")
    with pytest.raises(its.DataError, match=r"read_files\(path, json\.load\)"):
        read(its.read_jsonl(path))
    assert read(its.read_files(path, json.load)) == records


def test_lines_of_arrays_are_records_whatever_the_name(put):
    assert read(its.read_jsonl(put("[1]\n[2]\n", "tokens.json"))) == [[1], [2]]
