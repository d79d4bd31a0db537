import json
import tracemalloc

import numpy as np
import pytest

import iterstate as its

from ..support import assert_exact, plain, read, restored, state_after, take
from .helpers import PROCESSES

SIZES = np.random.default_rng(0).integers(0, 21, 300).tolist()


def lists(row):
    return {key: column.tolist() for key, column in row.items()}


def test_pack_splits_and_pads():
    rows = read(its.from_sequence([b"abc", b"", b"defg"]).pack(5, pad=255))
    assert rows[0]["tokens"].dtype == np.uint8
    assert list(map(lists, rows)) == [
        {"tokens": [*b"abcde"], "segment_ids": [1, 1, 1, 2, 2], "positions": [0, 1, 2, 0, 1]},
        {
            "tokens": [*b"fg\xff\xff\xff"],
            "segment_ids": [1, 1, 0, 0, 0],
            "positions": [0, 1, 0, 0, 0],
        },
    ]
    (row,) = read(its.from_sequence([{"x": [1], "y": [0.5]}]).pack(2, pad={"y": -100}))
    assert (row["x"].tolist(), row["y"].tolist()) == ([1, 0], [0.5, -100])


def test_a_sequence_that_waits_for_the_next_row_survives_a_restore():
    pipeline = its.from_sequence([[3] * 3, [4] * 4, [1]]).pack(5, split=False)
    (row,) = restored(pipeline, state_after(pipeline, 1))
    assert row["tokens"].tolist() == [4, 4, 4, 4, 1]


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([[1] * 9], "9 does not fit in a row of 5"),
        (["text"], "one-dimensional"),
        ([{"x": [1], "y": [1, 2]}], "one length"),
        ([{"x": [1]}, {"y": [1]}], "keys"),
        ([{"positions": [1]}], "pack adds"),
    ],
)
def test_what_cannot_be_packed_is_named(elements, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(its.from_sequence(elements).pack(5, split=False))


# A lookahead, and sequences that are too long.


def sequences(sizes):
    """Sequence `i` consists of the token `i + 1`."""
    return its.range(len(sizes)).map(lambda i: np.full(sizes[i], i + 1))


def contents(rows):
    return [row["tokens"][row["segment_ids"] > 0].tolist() for row in rows]


@pytest.mark.parametrize("lookahead", [1, 2, 7, 1000])
def test_each_sequence_comes_whole_and_once_and_soon(lookahead):
    rows, read_in_row = [], {}
    noted = sequences(SIZES).map(lambda s: [read_in_row.setdefault(t, len(rows)) for t in s])
    pairs = its.zip(sequences(SIZES), noted).map(lambda pair: pair[0])
    for row in pairs.pack(20, split=False, lookahead=lookahead):
        rows.append(row)
    found = []
    for number, row in enumerate(rows):
        for segment in range(1, row["segment_ids"].max() + 1):
            tokens = row["tokens"][row["segment_ids"] == segment].tolist()
            assert row["positions"][row["segment_ids"] == segment].tolist() == [*range(len(tokens))]
            assert number - read_in_row[tokens[0]] <= lookahead
            found.append(tokens)
    assert sorted(found) == [[i + 1] * size for i, size in enumerate(SIZES) if size]


def test_a_lookahead_of_one_keeps_the_order():
    rows = read(sequences(SIZES).pack(20, split=False, lookahead=1))
    assert plain(rows) == plain(read(sequences(SIZES).pack(20, split=False)))


def test_two_that_fill_a_row_are_preferred_to_the_largest():
    rows = contents(sequences([2, 6, 4, 4]).pack(10, split=False, lookahead=4))
    assert rows == [[1] * 2 + [3] * 4 + [4] * 4, [2] * 6]


@pytest.mark.parametrize("lookahead", [None, 3, 100])
@pytest.mark.parametrize("too_long", ["truncate", "skip"])
def test_it_is_exact_at_every_position(lookahead, too_long):
    dicts = sequences(SIZES[:40]).map(lambda s: {"x": s, "y": s / 2})
    assert_exact(lambda: dicts.pack(16, split=False, lookahead=lookahead, too_long=too_long))


@pytest.mark.slow_except("threads")
@pytest.mark.parametrize("speed", [{"workers": 2}, PROCESSES], ids=["threads", "processes"])
def test_a_state_from_workers_that_read_ahead_is_that_of_the_last_row(speed):
    def lane(i):
        return sequences(SIZES[:60]).shard(i, 2).pack(20, split=False, lookahead=5)

    whole = read(its.lanes(lane, 2))
    with iter(its.lanes(lane, 2, **speed)) as rows:
        for position in range(1, len(whole) + 1):
            next(rows)
            rest = list(restored(its.lanes(lane, 2), rows.state_dict()))
            assert plain(rest) == plain(whole[position:])


def test_a_snapshot_does_not_copy_the_window_and_old_sequences_are_freed():
    rows = iter(its.from_sequence([b"abc"]).repeat().pack(9, split=False, lookahead=1000))
    next(rows)
    tracemalloc.start()
    try:
        next(rows)
        assert tracemalloc.get_traced_memory()[1] < 8000  # The size of a list of 1,000.
    finally:
        tracemalloc.stop()
    take(rows, 800)
    assert len(rows._runner.node.stage.window.arrived) <= 2000


@pytest.mark.parametrize("lookahead", [None, 2])
def test_a_long_sequence_is_an_error_or_truncated_or_skipped(lookahead, caplog):
    def packed(too_long):
        return sequences([4, 4, 4, 2, 9, 2]).pack(
            4, split=False, lookahead=lookahead, too_long=too_long
        )

    with pytest.raises(ValueError, match="(?s)9 does not fit in a row of 4.*at position 4"):
        read(packed("raise"))
    assert [5] * 4 in contents(packed("truncate")) and not caplog.text
    assert contents(packed("skip"))[3:] == [[4, 4, 6, 6]]
    assert caplog.text.count("skipped the element at position 4") == 1


@pytest.mark.parametrize("lookahead", [None, 2])
@pytest.mark.parametrize(("too_long", "kept"), [("skip", 0), ("truncate", 4)])
def test_a_run_that_stopped_at_a_long_sequence_goes_on_with_too_long(lookahead, too_long, kept):
    def packed(**options):
        return sequences([3, 3, 3, 9, 2]).pack(4, split=False, lookahead=lookahead, **options)

    rows, seen = iter(packed()), []
    with pytest.raises(ValueError, match="does not fit"):
        seen.extend(rows)
    seen.extend(rows := restored(packed(too_long=too_long), rows.state_dict()))
    assert np.bincount(np.concatenate(contents(seen))).tolist() == [0, 3, 3, 3, kept, 2]
    with pytest.raises(its.MismatchError, match=f"too_long='{too_long}'"):
        restored(packed(), rows.state_dict())


def test_changes_that_would_give_other_rows_are_refused():
    def packed(**options):
        return sequences(SIZES).pack(20, split=False, **options).shard(0, 2)

    for options in ({"lookahead": 3}, {"too_long": "skip"}):
        with pytest.raises(its.MismatchError, match=next(iter(options))):
            restored(packed(**options), state_after(packed(), 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookahead": 5}, "lookahead .* needs split=False"),
        ({"too_long": "skip"}, "too_long .* needs split=False"),
        ({"split": False, "lookahead": 0}, "at least 1"),
        ({"split": False, "too_long": "drop"}, "too_long must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sequences(SIZES).pack(5, **options)


@pytest.fixture(params=["bytes", "words"])
def real_sizes(data, request):
    lines = (data / "jsonl/gsm8k_train.jsonl").read_text().splitlines()
    texts = [row["question"] + row["answer"] for row in map(json.loads, lines)]
    return [len(text.encode() if request.param == "bytes" else text.split()) for text in texts]


def assert_pads_as_little(sizes, their_rows):
    our_rows = len(read(sequences(sizes).pack(2048, split=False, lookahead=1000)))
    ours, theirs = (1 - sum(sizes) / (2048 * rows) for rows in (our_rows, their_rows))
    assert 0 <= ours <= theirs + 0.005


def test_it_pads_as_little_as_best_fit_decreasing(real_sizes):
    free = np.full(len(real_sizes), 2048)
    for size in sorted(real_sizes, reverse=True):
        free[np.where(free >= size, free, 9999).argmin()] -= size
    assert_pads_as_little(real_sizes, (free < 2048).sum())


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.filterwarnings("ignore")
def test_it_pads_as_little_as_trl(real_sizes):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    examples = datasets.Dataset.from_dict({"input_ids": [[1] * size for size in real_sizes]})
    packed = trl.pack_dataset(examples, 2048, "bfd", {"batch_size": None})
    assert_pads_as_little(real_sizes, len(packed))
