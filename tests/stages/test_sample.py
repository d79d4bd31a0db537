import json
import pickle
from bisect import bisect_right
from fractions import Fraction

import numpy as np
import pytest

import iterstate as its
from iterstate.stages.sample_weights import Weights, scaled
from iterstate.testing import check_resume

from ..support import read, restored, state_after
from .helpers import TEN, counting

RISING = list(range(10))


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, np.arange(200) % 7 * np.geomspace(1, 30, 200)])
def test_the_draws_pass_a_chi_squared_test(weights):
    counts = np.bincount(read(its.range(200).sample(200_000, weights=weights)), minlength=200)
    shares = np.ones(200) if weights is None else weights
    assert not counts[shares == 0].any()
    expected = 200_000 * shares[shares > 0] / shares.sum()
    statistic, freedom = ((counts[shares > 0] - expected) ** 2 / expected).sum(), len(expected) - 1
    assert abs(statistic - freedom) < 3.5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "weights",
    [[1e15, 1, 0, 3], [1e308] * 3 + [1e295], [5e-324, 0, 1e-323], [1e9] + [1e-3] * 999, [7]],
)
def test_each_share_is_right_whatever_the_others_are(weights):
    table, total = Weights.of(weights), sum(map(Fraction, weights))
    for tickets, weight in zip(np.diff(table.ends, prepend=0).tolist(), weights, strict=True):
        share = Fraction(weight) / total
        assert abs(Fraction(tickets, table.total) - share) <= 1e-18 + share * 1e-15
        assert bool(tickets) == bool(weight)


def test_a_word_finds_the_owner_of_its_ticket():
    rng = np.random.default_rng(0)
    words = np.append(rng.integers(2**64, size=3000, dtype="u8"), np.array([0, 2**64 - 1], "u8"))
    for size in (1, 10, 2**32 + 1, 2**63 - 1):
        assert scaled(words, size).tolist() == [word * size >> 64 for word in words.tolist()]
    for weights in ([0, 1, 0], rng.random(5000) ** 40, np.r_[[0] * 99, rng.random(900), [0] * 99]):
        table = Weights.of(weights)
        ends = table.ends.tolist()
        owners = [bisect_right(ends, word * table.total >> 64) for word in words.tolist()]
        assert table.pick(words).tolist() == owners
        assert table.pick(words[-9:]).tolist() == owners[-9:]


def test_epochs_and_passes_differ_and_shards_divide_the_same_draws():
    drawn = TEN.sample(30, weights=RISING)
    first = read(drawn)
    assert len(drawn) == 30 and first != list(drawn.iterate(1))
    assert read(drawn.repeat(2))[:30] == first != read(drawn.repeat(2))[30:]
    assert [read(drawn.shard(i, 3)) for i in range(3)] == [first[i::3] for i in range(3)]
    assert sorted(drawn.shuffle()) == sorted(first) and read(drawn.skip(7)) == first[7:]
    assert read(its.lanes(lambda i: drawn.shard(i, 3), 3, workers=2)) == first
    assert read(pickle.loads(pickle.dumps(drawn))) == first
    check_resume(lambda: drawn.batch(4), fresh_process=False)


def test_only_what_is_drawn_is_computed():
    calls = []
    assert read(its.range(10**15).map(counting(calls)).sample(8).shard(1, 2)) == calls


def test_weights_of_any_type_are_copied_and_lanes_share_one_table():
    array = np.array(RISING, "f4")
    drawn = TEN.sample(50, weights=array)
    assert Weights.of(array.copy()) is drawn._recipe.args[1]
    array[:] = array[::-1].copy()
    assert read(drawn) != read(TEN.sample(50, weights=array))
    for same in (RISING, range(10), array[::-1], list(map(Fraction, RISING))):
        assert read(TEN.sample(50, weights=same)) == read(drawn)
    large = its.range(10**5).sample(9, weights=np.arange(10**5))
    assert len(json.dumps(state_after(large, 2))) < 1000


@pytest.mark.slow
def test_weights_may_be_a_tensor():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(10, dtype=torch.bfloat16, requires_grad=True)
    assert read(TEN.sample(50, weights=tensor)) == read(TEN.sample(50, weights=RISING))


@pytest.mark.parametrize(
    ("pipeline", "weights", "text"),
    [
        (TEN, [1] * 9 + [-1], r"weights\[9\] is -1"),
        (TEN, [1, np.nan] * 5, r"weights\[1\] is nan"),
        (TEN, [np.inf] * 10, r"weights\[0\] is inf"),
        (TEN, [0] * 10, "all 0"),
        (TEN, [1] * 9, "each of the 10 elements, but has 9"),
        (TEN, [], "shape"),
        (TEN, np.ones((10, 1)), "shape"),
        (TEN, ["1"] * 10, "of numbers"),
        (TEN, dict.fromkeys(RISING, 1), "not dict"),
        (TEN.shuffle().map(abs), RISING, "weights go by position"),
        (TEN.filter(bool), None, "stage 2, filter"),
        (TEN.repeat(), None, "endless"),
        (TEN.take(0), None, "empty"),
    ],
)
def test_bad_arguments_are_refused_at_once(pipeline, weights, text):
    with pytest.raises((ValueError, TypeError), match=text):
        pipeline.sample(5, weights=weights)


def test_a_zip_of_samples_that_only_look_aligned_is_refused():
    assert all(a == b for a, b in its.zip(TEN.sample(9), TEN.map(abs).sample(9)))
    with pytest.raises(ValueError, match="different orders"):
        its.zip(TEN.sample(9), TEN.random_map(lambda x, _: x).sample(9))


@pytest.mark.parametrize(
    ("changed", "allow"),
    [
        (TEN.sample(20, weights=RISING), "stages"),
        (TEN.sample(20, seed=1), "stages"),
        (its.range(99).sample(20), "data"),
    ],
)
def test_after_an_allowed_change_it_goes_on_from_its_position(changed, allow):
    state = state_after(TEN.sample(20), 5)
    assert list(restored(TEN.sample(30), state)) == read(TEN.sample(30))[5:]
    with pytest.raises(its.MismatchError, match=allow):
        restored(changed, state)
    with pytest.warns(Warning):
        assert list(restored(changed, state, allow={allow})) == read(changed)[5:]


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("is_weighted", [False, True])
def test_added_files_are_drawn_at_once_unless_a_shuffle_has_begun(tmp_path, is_weighted):
    def drawn():
        paths = its.files(tmp_path / "*")
        return paths.sample(40, weights=[1] * len(paths) if is_weighted else None)

    for name in "bcd":
        (tmp_path / name).write_text(name)
    shards = its.merge_states([state_after(drawn().shard(i, 2), 3 + i) for i in (0, 1)])
    before, shuffled = read(drawn().shuffle()), state_after(drawn().shuffle(), 3)
    (tmp_path / "a").write_text("a")
    allow = {"data", "stages"}
    assert list(restored(drawn().shard(0, 2), shards, allow=allow)) == read(drawn())[6::2]
    if is_weighted:
        with pytest.raises(its.MismatchError, match="do not belong"):
            restored(drawn().shuffle(), shuffled, allow=allow)
    else:
        assert list(restored(drawn().shuffle(), shuffled, allow=allow)) == before[3:]
