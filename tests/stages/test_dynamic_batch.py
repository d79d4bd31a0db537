import contextlib
import itertools
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.engine import Context
from iterstate.replay.tracing import TracingNode
from iterstate.testing import check_resume

from ..support import assert_exact, read, restored, state_after, take
from .helpers import counting


def size_of(pair):
    return pair[1]


def numbered(sizes):
    return its.from_sequence(list(enumerate(sizes)))


def planned(sizes, budget, **options):
    return numbered(sizes).dynamic_batch(size_of, budget, collate=list, **options)


def cost(batch):
    return len(batch) * max(map(size_of, batch))


def ids(batches):
    return sorted(number for batch in batches for number, _ in batch)


def clips(count, seed=0):
    """Seconds from 1 to 10, of which most are long, as in a corpus of read speech."""
    rng = random.Random(seed)
    return [round(rng.triangular(1, 10, 8.5), 2) for _ in range(count)]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([0, 5e-324, 0.1, 0.2, 0.3, 1 / 3, 0.5, 0.7, 1]), max_size=60),
    st.integers(1, 30),
    st.integers(1, 5),
    st.none() | st.integers(1, 6),
)
def test_batches_fit_and_make_whole_runs_of_all_elements(sizes, lookahead, run, max_count):
    options = {"lookahead": lookahead, "multiple_of": run, "max_count": max_count}
    batches = read(planned(sizes, 1.0, drop_remainder=True, **options))
    assert len(batches) % run == 0
    assert all(cost(batch) <= 1 and len(batch) <= (max_count or lookahead) for batch in batches)
    kept = ids(batches)
    assert kept == list(range(len(kept))) and len(sizes) - len(kept) < run
    if len(kept) == len(sizes):
        assert read(planned(sizes, 1.0, **options)) == batches
    else:
        with pytest.raises(ValueError, match=f"whole runs of {run} .* drop_remainder=True"):
            read(planned(sizes, 1.0, **options))


def test_the_budget_holds_as_floats_multiply():
    assert [len(batch) for batch in read(planned([0.1] * 200, 1.0, lookahead=50), 2)] == [10, 10]
    sizes = np.random.default_rng(0).random(200).tolist()
    for size, count in zip(sizes, itertools.cycle(range(2, 12))):
        budget = np.nextafter(size * count, 0)
        assert len(read(planned([size] * 60, budget, lookahead=20), 1)[0]) == count - 1


def test_the_end_is_cut_finer_and_evenly():
    assert [len(batch) for batch in read(planned([1] * 12, 100, multiple_of=4))] == [3] * 4
    for count in range(8, 120):
        batches = read(planned(clips(count), 40, multiple_of=8, lookahead=10))
        assert len(batches) % 8 == 0 and ids(batches) == list(range(count))


def test_a_remainder_is_an_error_or_is_dropped_and_logged(caplog):
    def make(**options):
        return planned([9] * 43, 10, multiple_of=4, lookahead=8, **options)

    iterator, batches = make().iterate(), []
    with pytest.raises(ValueError, match="cannot be cut into whole runs of 4"):
        batches.extend(iterator)
    rest = restored(make(drop_remainder=True), iterator.state_dict())
    assert ids([*batches, *rest]) == list(range(40))
    assert "dynamic_batch, dropped 3" in caplog.text


def test_an_empty_stream_has_no_batches():
    assert read(planned([], 10, multiple_of=8)) == []


@pytest.mark.parametrize("bad", [11, -1, float("nan"), float("inf"), "3"])
def test_a_bad_size_is_an_error_with_its_position(bad):
    with pytest.raises(ValueError, match=r"over the budget of 10|size must return") as caught:
        read(planned([1, 2, 3, bad, 4], 10))
    assert caught.value.__notes__ == ["in stage 2, dynamic_batch, at position 3"]


@pytest.mark.parametrize(
    "options",
    [
        *({"budget": budget} for budget in (0, -1, float("nan"), float("inf"), "8", True)),
        *({name: 0} for name in ("lookahead", "multiple_of", "max_count")),
        {"size": 3},
        {"seed": 0.5},
        {"pad": 0, "collate": list},
    ],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        its.range(3).dynamic_batch(**{"size": float, "budget": 8} | options)


@pytest.mark.parametrize(
    "size",
    [
        lambda n: 100 if n == 7 else 1,
        lambda n: 1 if n == 7 else 30,
        lambda n: 50 if n % 97 == 0 else 0,
        lambda n: 0,
        lambda n: 100 / (n + 1),
        lambda n: 100 - 100 / (n + 1),
    ],
)
@pytest.mark.parametrize("lookahead", [1, 40])
def test_the_wait_and_the_window_are_bounded_on_an_endless_stream(size, lookahead):
    arrived, came = {}, {}
    window = max(lookahead, 4 * 2 * 3 + 1)

    def measure(n):
        arrived[n] = len(batches)
        return size(n)

    stream = its.from_iterable(itertools.count)
    options = {"lookahead": lookahead, "multiple_of": 2, "max_count": 3, "collate": list}
    batches = []
    for batch in itertools.islice(stream.dynamic_batch(measure, 100, **options), 300):
        assert len(arrived) - len(came) <= window
        came |= dict.fromkeys(batch, len(batches))
        batches.append(batch)
    assert max(came.get(n, len(batches)) - arrived[n] for n in arrived) <= 1.5 * window


def test_a_lookahead_that_is_too_small_for_a_run_still_gives_full_batches():
    batches = read(planned([1] * 2000, 10, multiple_of=16, lookahead=10), 64)
    assert {len(batch) for batch in batches} == {10}


def assert_level(sizes, budget):
    plan = numbered(sizes).shuffle().dynamic_batch(size_of, budget, multiple_of=8, collate=list)
    batches = read(plan)
    assert ids(batches) == list(range(len(sizes)))
    costs = np.array(list(map(cost, batches))).reshape(-1, 8)
    assert costs.max() <= budget and costs.mean() > 0.9 * budget
    assert 1 - sum(sizes) / costs.sum() < 0.03
    assert (costs.max(1) / costs.mean(1)).mean() < 1.03
    return costs


@pytest.mark.parametrize("budget", [2048, 8192])
def test_gsm8k_has_little_padding_and_level_ranks(data, budget):
    with open(data / "jsonl" / "gsm8k_train.jsonl", encoding="utf-8") as file:
        texts = [" ".join(json.loads(line).values()) for line in file]
    assert_level([len(re.findall(r"\w+|\S", text)) for text in texts], budget)


def test_no_rank_or_step_always_gets_the_costliest_batch():
    costs = assert_level(clips(12_000), 60)
    assert np.bincount(costs.argmax(1), minlength=8).max() < len(costs) / 4
    assert 0.35 < (np.diff(costs.mean(1)) > 0).mean() < 0.65


def test_the_order_depends_on_the_seed_and_the_epoch():
    one, other = planned(clips(200), 30), planned(clips(200), 30, seed=1)
    assert list(one) == list(one) != list(other)  # A second pass gives no warning.
    assert list(one.iterate(1)) != list(one.iterate(0))


def test_it_pads_and_refuses_to_count_fields():
    rows = its.from_sequence([{"x": [n] * n, "labels": [n] * n} for n in (1, 2)])
    (batch,) = rows.dynamic_batch(lambda row: len(row["x"]), 4, pad=0)
    assert batch["x"].tolist() == [[1, 0], [2, 2]]
    assert batch["labels"].tolist() == [[1, -100], [2, 2]]
    with pytest.raises(ValueError, match="size counts the keys"):
        read(rows.dynamic_batch(len, 4))


@pytest.mark.slow
def test_it_resumes_though_later_stages_change_its_elements():
    def spoil(batch):
        return [row.pop("n") for row in batch]

    def make():
        rows = its.range(50).shuffle().map(lambda n: {"n": n})
        options = {"multiple_of": 2, "lookahead": 5, "collate": list}
        return rows.dynamic_batch(lambda row: row["n"] % 7, 12, **options).map(spoil)

    assert_exact(lambda: make().prefetch(3))
    check_resume(make)


def test_size_is_called_once_also_across_a_restore_and_others_batches_are_not_collated():
    measured, collated = [], []

    def make():
        size, collate = counting(measured), counting(collated)
        batches = its.range(100).dynamic_batch(size, 300, multiple_of=4, collate=collate)
        return batches.shard(1, 4)

    rest = list(restored(make(), state_after(make(), 2), allow={"functions"}))
    assert measured == list(range(100))
    assert collated[2:] == rest


@pytest.mark.parametrize(
    "change",
    [
        {"budget": 20},
        {"budget": 90},
        {"lookahead": 300},
        {"max_count": 2},
        {"multiple_of": 3},
        {"seed": 1},
    ],
)
@pytest.mark.parametrize("cut", [0, 6, 8, 31])
def test_a_change_of_settings_loses_and_repeats_nothing(change, cut):
    before = {"budget": 40, "lookahead": 20, "multiple_of": 4}
    after, old = before | change, planned(clips(200), **before)
    new, state = planned(clips(200), **after), state_after(old, cut)
    with pytest.raises(its.MismatchError, match="stages"):
        restored(new, state)
    with pytest.warns(UserWarning, match=next(iter(change))):
        iterator = restored(new, state, allow={"stages"})
    rest = list(restored(new, iterator.state_dict()))
    assert rest == list(iterator)
    assert ids(read(old, cut) + rest) == list(range(200))
    assert all(cost(b) <= after["budget"] and len(b) <= after.get("max_count", 99) for b in rest)
    assert (len(rest) % 3 if "multiple_of" in change else (cut + len(rest)) % 4) == 0


def test_a_budget_below_a_held_element_is_refused():
    state = state_after(planned([9] * 50, 40), 1)
    with pytest.raises(its.MismatchError, match="holds an element of size 9"):
        restored(planned([9] * 50, 8), state, allow={"stages"})


@pytest.mark.parametrize("names", ["abcd", "ab", "bc"])
def test_files_may_be_added_and_removed(tmp_path, names):
    def make(names):
        lines = its.read_lines([tmp_path / name for name in names])
        return lines.dynamic_batch(len, 12, lookahead=8, multiple_of=2, collate=list)

    for name in "abcd":
        (tmp_path / name).write_text("".join(f"{name}{n}\n" for n in range(60)))
    first = take(iterator := make("abc").iterate(), 3)
    with pytest.warns(UserWarning):
        rest = list(restored(make(names), iterator.state_dict(), allow={"data"}))
    lines = [line for batch in first + rest for line in batch]
    assert len(lines) == len(set(lines)) and len(first + rest) % 2 == 0
    assert {f"{name}{n}" for name in names for n in range(60)} <= set(lines)


@pytest.mark.slow
def test_held_rows_with_other_columns_are_refused_if_they_would_be_stacked(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"a": range(50), "b": range(50)}), tmp_path / "rows.parquet")

    def make(*columns):
        rows = its.read_parquet(tmp_path / "rows.parquet", columns=list(columns))
        return rows.dynamic_batch(lambda row: row["a"] % 3, 4, lookahead=8)

    with pytest.raises(its.MismatchError, match="could not stack them with new ones"):
        restored(make("a", "b"), state_after(make("a"), 1), allow={"stages"})


def test_the_tracer_tells_which_records_were_dropped():
    recipe = planned([9] * 11, 10, multiple_of=4, drop_remainder=True)._recipe
    with contextlib.closing(TracingNode(recipe, Context.at_start(0))) as node:
        assert len(node.read(99)) == 8 and recipe.role.drops_remainder
        assert [record.number for record in node.tracer.dropped()] == [8, 9, 10]
