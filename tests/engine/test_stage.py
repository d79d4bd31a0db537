from itertools import accumulate

import numpy as np
import pytest

import iterstate as its
from iterstate.testing import check_resume

from ..stages.helpers import TEN
from ..support import (
    assert_exact,
    read,
    restored,
    state_after,
)


class Numbered(its.Stage):
    closed = 0

    def __init__(self, upstream, start):
        super().__init__(upstream)
        self.start, self.count = start, 0

    def read(self, n):
        block = list(enumerate(self.upstream.read(n), self.start + self.count))
        self.count += len(block)
        return block

    def save(self):
        count = self.count
        return lambda: count

    def restore(self, state):
        self.count = state

    def settings(self):
        return {"start": self.start, "array": np.array([np.nan, 1])}

    def close(self):
        Numbered.closed += 1


def test_a_users_stage_resumes_is_closed_and_has_its_settings_compared():
    closed = Numbered.closed
    assert read(TEN.apply(Numbered, start=5)) == list(enumerate(range(10), 5))
    assert Numbered.closed == closed + 1
    assert_exact(lambda: TEN.apply(Numbered, 5).prefetch(2))
    with pytest.raises(its.MismatchError, match="stage 2, Numbered, was saved with start=5"):
        restored(TEN.apply(Numbered, 6), state_after(TEN.apply(Numbered, 5), 1))


@pytest.mark.parametrize("name", ["on_error", "max_record_bytes", "weights", "size"])
def test_every_setting_of_a_users_stage_is_compared(name):
    def make(value):
        methods = {
            "read": lambda self, n: self.upstream.read(n),
            "settings": lambda _: {name: value},
        }
        return TEN.apply(type("mix", (its.Stage,), methods))

    with pytest.raises(its.MismatchError, match=f"{name}='raise' and now has {name}='skip'"):
        restored(make("skip"), state_after(make("raise"), 1), allow={"mix"})


class Negate(its.Stage):
    one_to_one = True

    def read(self, n):
        return [-x for x in self.upstream.read(n)]


class IndexedNegate(Negate):
    def read_at(self, positions):
        return [-x for x in self.upstream.read_at(positions)]


def test_len_passes_through_a_one_to_one_stage_and_through_no_other():
    assert len(TEN.apply(Negate).batch(4)) == 3
    with pytest.raises(TypeError, match="endless"):
        len(TEN.repeat().apply(Negate))
    for pipeline in (TEN.filter(bool).apply(Negate), TEN.apply(Numbered, 0)):
        with pytest.raises(TypeError, match="unknown length"):
            len(pipeline)


def test_a_full_shuffle_can_follow_a_one_to_one_stage_that_has_read_at():
    assert read(TEN.apply(IndexedNegate).shuffle()) == [-x for x in read(TEN.shuffle())]
    with pytest.raises((TypeError, ValueError), match="stage 2, Negate"):
        TEN.apply(Negate).shuffle()


class Noise(its.Stage):
    """Replaces each element with a list of the draws for it so far."""

    def __init__(self, upstream, seed=0):
        self.upstream, self.seed, self.count = upstream, seed, 0

    def read(self, n):
        return [self.draw(x if isinstance(x, list) else []) for x in self.upstream.read(n)]

    def draw(self, earlier):
        self.count += 1
        return [*earlier, self.rng(self.count, seed=self.seed).random()]

    def save(self):
        return self.count

    def restore(self, state):
        self.count = state


class OtherNoise(Noise):
    pass


NOISE = TEN.apply(Noise)
INDEPENDENT = {
    "two stages of one class": [NOISE.apply(Noise)],
    "two stages of two classes": [NOISE.apply(OtherNoise).apply(Noise)],
    "around a built-in random stage": [NOISE.shuffle(buffer=3).apply(Noise)],
    "beside random_map": [NOISE.random_map(lambda x, rng: [*x, rng.random()]).apply(Noise)],
    "before and after lanes": [its.lanes(lambda _: NOISE, 2).apply(Noise)],
    "seeds": [NOISE, TEN.apply(Noise, seed=1)],
    "passes": [NOISE.repeat(3).repeat(2)],
    "inputs of interleave": [its.range(3).interleave(lambda _: NOISE, cycle=2).apply(Noise)],
    "lanes": [its.lanes(lambda _: NOISE, 4, rank=rank, world_size=2) for rank in range(2)],
    "shards": [TEN.shard(index, 2).apply(Noise) for index in range(2)],
    "shards in lanes": [its.lanes(lambda lane: TEN.shard(lane, 2).apply(Noise), 2)],
}


@pytest.mark.parametrize("between", INDEPENDENT)
def test_rng_never_repeats_a_draw_within_an_epoch_or_in_the_next(between):
    pipelines = INDEPENDENT[between]
    draws = [x for p in pipelines for epoch in range(2) for row in p.iterate(epoch) for x in row]
    assert len(set(draws)) == len(draws) >= 20
    assert_exact(lambda: pipelines[0])


def test_rng_draws_alike_upstream_of_a_shard():
    whole = read(NOISE)
    assert [read(NOISE.shard(index, 3)) for index in range(3)] == [whole[i::3] for i in range(3)]
    assert read(its.lanes(lambda lane: NOISE.shard(lane, 2), 2)) == whole


def test_rng_is_unchanged_by_prefetch_and_workers():
    fast = TEN.prefetch(2).apply(Noise).prefetch(3).map(list, workers=2).apply(Noise).prefetch(1)
    assert read(fast) == read(NOISE.map(list).apply(Noise))


def test_rng_draws_the_same_in_a_lane_at_any_world_size():
    whole = read(its.lanes(lambda _: NOISE, 4))
    assert read(its.lanes(lambda _: NOISE, 4, rank=1, world_size=2)) == whole[1::2]


def test_a_repeat_goes_on_after_a_pass_that_a_random_drop_left_empty():
    draws = [x for (x,) in read(its.range(1).apply(Noise).repeat(60))]
    kept = its.range(1).apply(Noise).filter(lambda row: row[0] < 0.3).repeat(60)
    assert [x for (x,) in read(kept)] == [x for x in draws if x < 0.3]
    assert 5 < assert_exact(lambda: kept) < 40


class Rows(its.Stage):
    """One element of each input, in a list or dict like that of the inputs."""

    def __init__(self, upstream, scale=1, *, shift=0):
        super().__init__(upstream)
        self.scale, self.shift = scale, shift

    def read(self, n):
        named = isinstance(self.upstream, dict)
        inputs = self.upstream.values() if named else self.upstream
        columns = [[x * self.scale + self.shift for x in one.read(n)] for one in inputs]
        rows = zip(*columns, strict=False)
        return [dict(zip(self.upstream, row, strict=True)) if named else list(row) for row in rows]


def test_combine_hands_over_a_list_or_dict_and_the_other_arguments():
    listed = its.combine(Rows, [TEN, its.range(5, 7)], 10, shift=1)
    named = its.combine(Rows, {"b": TEN, "a": its.range(5, 7)})
    assert read(listed) == [[1, 51], [11, 61]]
    assert read(named) == [{"b": 0, "a": 5}, {"b": 1, "a": 6}]


@pytest.mark.parametrize("shape", [list, lambda inputs: dict(zip("ab", inputs, strict=True))])
def test_combine_saves_and_restores_each_input(shape):
    combined = its.combine(Rows, shape([TEN.shuffle(buffer=3).prefetch(2), TEN.repeat()]))
    assert assert_exact(lambda: combined) == 10
    assert assert_exact(lambda: its.lanes(lambda lane: combined.shard(lane, 2), 2)) == 10


@pytest.mark.parametrize(
    ("saved", "present", "message"),
    [
        ([TEN, TEN], [TEN], "inputs=2 and now has inputs=1"),
        ([TEN], [TEN, TEN], "inputs=1 and now has inputs=2"),
        ({"a": TEN}, {"a": TEN, "b": TEN}, r"now has inputs=\['a', 'b'\]"),
        ({"a": TEN, "b": TEN}, {"a": TEN, "c": TEN}, r"now has inputs=\['a', 'c'\]"),
        ([TEN, TEN], {"a": TEN, "b": TEN}, "inputs=2"),
        ({"a": TEN, "b": TEN}, {"a": TEN, "b": its.range(9)}, "input 'b' of stage 2, Rows"),
    ],
)
def test_combine_refuses_a_state_from_other_inputs(saved, present, message):
    with pytest.raises(its.MismatchError, match=message):
        restored(its.combine(Rows, present), state_after(its.combine(Rows, saved), 3))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [([], "at least one"), (TEN, "list or dict"), ({"a": [1]}, "input .a. must be a Pipeline")],
)
def test_combine_names_bad_inputs(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        its.combine(Rows, inputs)


def check_running_total(stage):
    pipeline = TEN.apply(stage)
    totals = [0, 1, 3, 6, 10, 15, 21, 28, 36, 45]
    assert read(pipeline) == totals
    assert read(pipeline.prefetch(2).skip(2).shard(1, 2)) == totals[3::2]
    assert assert_exact(lambda: pipeline.repeat(2).batch(3)) == 7
    check_resume(lambda: pipeline, fresh_process=False)


class RunningTotal(its.Stage):
    """Uses only the five basic methods, and does not call `super().__init__`."""

    def __init__(self, upstream):
        self.source, self.total = upstream, 0

    def read(self, n):
        totals = list(accumulate(self.source.read(n), initial=self.total))
        self.total = totals[-1]
        return totals[1:]

    def save(self):
        return self.total

    def restore(self, state):
        self.total = state


def test_a_stage_need_not_call_the_constructor_of_its_base():
    check_running_total(RunningTotal)


@pytest.mark.slow_except("attribute-node")
@pytest.mark.parametrize("name", ["node", "plan", "rng", "position", "context", "skip"])
@pytest.mark.parametrize(
    "form", ["attribute", "class attribute", "method", "property", "static method"]
)
def test_a_stage_may_use_common_names_for_its_own_purposes(name, form):
    members = {
        "class attribute": "mine",
        "method": lambda self: "mine",
        "property": property(lambda self: "mine"),
        "static method": staticmethod(lambda: "mine"),
    }

    class Own(RunningTotal):
        def __init__(self, upstream):
            super().__init__(upstream)
            if form == "attribute":
                setattr(self, name, "mine")

        def read(self, n):
            found = getattr(self, name)
            assert (found() if "method" in form else found) == "mine"
            return super().read(n)

    if form in members:
        setattr(Own, name, members[form])
    check_running_total(Own)
