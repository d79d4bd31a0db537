import gc
import os
import weakref
from collections import Counter

import numpy as np
import pytest

import iterstate as its
from iterstate.engine.draws import Permutation

from ..support import assert_exact, on_ranks, plain, read, restored, state_after, take

P = its.range(10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: its.range(1.5), "stop must be an integer"),
        (lambda: its.range(0, 5, 0), "step"),
        (lambda: its.Pipeline([1]), "starts from a source"),
        (lambda: P.map(3), "fn must be a function"),
        (lambda: P.map(int, workers=-1), "workers must be at least 0"),
        (lambda: P.map(int, executor="gpu"), "executor must be"),
        (lambda: P.map(int, on_error="ignore"), "on_error must be"),
        (lambda: P.random_map(int, seed=None), "seed must be an integer"),
        (lambda: P.take(True), "n must be an integer"),
        (lambda: P.batch(0), "size must be at least 1"),
        (lambda: P.batch(2, pad=[0]), "pad must be"),
        (lambda: P.batch(2, pad=0, collate=list), "one of them"),
        (lambda: P.pack(2, pad=None), "pad must be"),
        (lambda: P.shard(2, 2), "index must be below count=2"),
        (lambda: P.filter(bool).map(int).shuffle(), "stage 2, filter.*Give a buffer"),
        (lambda: P.map(int, workers=1).shuffle(), "stage 2, map"),
        (lambda: P.repeat().shuffle(), "before the repeat"),
        (lambda: its.range(2**63).shuffle(), "fewer than"),
        (lambda: P.shuffle(save="replay"), "needs a buffer"),
        (lambda: P.bucket(len, [3, 3], [1, 1, 1]), "must rise"),
        (lambda: P.bucket(len, [3], [1]), "2 buckets"),
        (lambda: P.cache(key=1), "key must be"),
        (lambda: P.apply(int), "subclass of its.Stage"),
        (lambda: P.to_device(3), "device must be"),
        (lambda: its.zip(), "at least one"),
        (lambda: its.concat(P, [1]), "must be a Pipeline"),
        (lambda: its.mix([P]), "dict of pipelines"),
        (lambda: its.mix({}), "at least one"),
        (lambda: its.mix({"a": P}, weights=[1]), "dict by the names"),
        (lambda: its.mix({"a": P}, weights={"b": 1}), "names"),
        (lambda: its.mix({"a": P}, weights={"a": float("nan")}), "0 or more"),
        (lambda: its.mix({"a": P}, weights={"a": 0}), "above 0"),
        (lambda: its.lanes(lambda _: P, 4, world_size=3), "must divide"),
        (lambda: its.lanes(lambda _: [1], 4), "make_lane returns"),
        (lambda: len(P.repeat()), "endless"),
        (lambda: len(P.filter(bool)), "unknown length"),
        (lambda: P.take(0).element_spec(), "empty"),
        (lambda: read(P.interleave(range, cycle=1)), "flat_map"),
        (lambda: read(P.scan(max, 0)), r"\(carry, output\)"),
        (lambda: read(P.map(lambda xs: xs[1:], batch_size=4, on_error="skip")), "3 results for 4"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_repr_len_and_truth():
    pipeline = its.zip(P, P.take(0)).map(sum, workers=2).batch(4)
    assert repr(pipeline).startswith("zip(range(start=0, stop=10, step=1), range(")
    assert ".map(on_error='raise', fn=sum, workers=2, executor='thread').batch(size=4" in repr(
        pipeline
    )
    assert pipeline and len(pipeline) == 0
    assert len(P.repeat().take(25).batch(4)) == 7


def test_element_spec():
    element = {"x": np.zeros((2, 3), "f4"), "y": (1, "a"), "z": [1.0, 2.0]}
    spec = its.from_sequence([element]).element_spec()
    assert (spec["x"].dtype, spec["x"].shape) == (np.float32, (2, 3))
    assert repr(spec) == "{'x': float32[2, 3], 'y': (int64, str), 'z': list of float64[2]}"


def test_skipping_an_indexed_pipeline_is_free():
    calls = []
    pipeline = its.concat(P, its.range(7).shuffle().map(lambda x: calls.append(x) or x).repeat())
    assert len(read(pipeline.enumerate().skip(10**15), 2)) == len(calls) == 2


def test_a_full_shuffle_of_a_long_repeat_of_a_shuffle():
    base = its.range(7).shuffle().repeat(40)
    assert sorted(read(base.enumerate().shuffle())) == list(enumerate(read(base)))


def test_fetching_far_apart_from_a_long_shuffle():
    base = its.range(50_000).shuffle()
    assert [
        x for _, x in sorted(read(base.enumerate().shuffle().batch(999, collate=list).unbatch()))
    ] == read(base)


def test_repeating_nothing_ends_but_a_pass_may_be_empty_by_chance():
    assert (
        read(P.filter(lambda _: False).repeat())
        == read(P.shuffle().filter(lambda _: False).repeat())
        == []
    )
    assert read(P.shuffle().take(1).filter(lambda x: x == 3).repeat(), 5) == [3] * 5


def test_zip_computes_nothing_beyond_a_known_end():
    assert read(its.zip(P.map(lambda x: 1 / (3 - x)), P.take(2)).batch(5, collate=len)) == [2]


def test_map_skips_and_logs(caplog):
    for options in ({}, {"workers": 2}):
        assert read(its.range(3).map(lambda x: 2 // x, on_error="skip", **options)) == [2, 1]
    assert read(
        its.range(3).map(lambda xs: [2 // x for x in xs], batch_size=3, on_error="skip")
    ) == [2, 1]
    assert caplog.text.count("stage 2, map, skipped the element at position 0: ZeroDivision") == 3


def test_map_with_batch_size_gets_lists_even_from_single_reads():
    assert read(P.map(lambda xs: [len(xs)] * len(xs), batch_size=4)) == [4] * 8 + [2] * 2


@pytest.mark.parametrize("buffer", [1, 2, 70, 300])
def test_a_replayed_buffer_has_the_same_order_and_a_small_state(buffer):
    def make(save="replay"):
        return its.range(1500).map(lambda x: str(x) * 9).shuffle(buffer=buffer, save=save)

    assert read(make()) == read(make("contents"))
    assert_exact(make, every=37)
    assert len(state_after(make(), 900)["iterstate"]) < 600


@pytest.mark.parametrize("buffer", [2, 3])
def test_a_replay_keeps_an_element_that_came_just_before_a_mark(buffer):
    assert_exact(lambda: its.range(400).shuffle(buffer=buffer, save="replay"), window=5)


def test_a_replayed_buffer_takes_elements_that_cannot_be_stored():
    assert_exact(lambda: P.map(lambda x: slice(x)).shuffle(buffer=4, save="replay"))


def test_a_replay_reads_no_further_back_than_the_oldest_element():
    def make(calls):
        return (
            its.range(10**5)
            .filter(lambda x: calls.append(x) or True)
            .shuffle(buffer=100, save="replay")
        )

    calls = []
    restored(make(calls), state_after(make([]), 50_000))
    assert 100 < len(calls) < 1500


def test_a_buffer_frees_what_has_left_it():
    alive = weakref.WeakSet()

    class Element:
        def __init__(self, _):
            alive.add(self)

    iterator = iter(its.range(10**4).map(Element).shuffle(buffer=500).prefetch(4))
    old = iterator.state_dict(), next(iterator), iterator._snapshot()
    iterator.skip(5000)
    assert len(alive) < 1600
    del old
    gc.collect()
    assert len(alive) < 520


def test_a_flat_map_that_now_gives_less_is_refused():
    state = state_after(P.flat_map(lambda x: [x] * 5), 4)
    with pytest.raises(its.MismatchError, match="deterministic"):
        next(restored(P.flat_map(lambda x: [x]), state))


def tagged(name, n=1000):
    return its.range(n).map(lambda i: (name, i))


def mixed(**weights):
    return its.mix({name: tagged(name) for name in weights}, weights=weights)


def test_mix_follows_its_weights_and_its_stop():
    assert 660 < Counter(name for name, _ in read(mixed(a=0.7, b=0.3, c=0), 1000))["a"] < 740
    assert read(mixed(a=0.7, b=0.3)) == read(mixed(b=3, a=7))
    assert len(mixed(a=1, b=9, c=0)) == len(read(mixed(a=1, b=9, c=0))) == 2000
    first = read(its.mix({"a": tagged("a", 5), "b": tagged("b")}, stop="first"))
    assert ("a", 4) in first and len(first) < 30


def test_a_mix_is_exact_after_one_of_its_sources_has_ended():
    assert_exact(lambda: its.mix({"a": tagged("a", 2), "b": tagged("b", 20), "c": tagged("c", 20)}))


def test_case_18_a_changed_mix_goes_on_from_each_source():
    iterator = iter(mixed(a=1, b=1))
    seen = take(iterator, 20)
    with pytest.raises(its.MismatchError, match='weights=.*allow={"mix"}'):
        restored(mixed(a=2, b=1), iterator.state_dict(), allow={"data"})
    for weights in ({"a": 2, "b": 1}, {"a": 1, "c": 1}, {"c": 1}, {"a": 1, "b": 1, "c": 1}):
        with pytest.warns(UserWarning, match="weights="):
            iterator = restored(mixed(**weights), iterator.state_dict(), allow={"mix"})
        seen += take(iterator, 20)
    seen += iterator
    for name in "abc":
        assert [i for source, i in seen if source == name] == list(range(1000))


@pytest.mark.parametrize(
    "rereads", [lambda p: p.shuffle(buffer=4, save="replay"), lambda p: p.cache()]
)
def test_allow_is_refused_where_the_past_is_read_again(rereads):
    with pytest.raises(its.MismatchError, match="read it again"):
        restored(rereads(mixed(a=2, b=1)), state_after(rereads(mixed(a=1, b=1)), 9), allow={"mix"})
    with pytest.raises(its.MismatchError, match="read it again"):
        restored(rereads(its.range(11)), state_after(rereads(P), 2), allow={"data"})


def test_a_full_shuffle_of_data_that_grew_gives_each_element_once():
    head, state = read(P.shuffle(), 4), state_after(P.shuffle(), 4)
    with pytest.warns(UserWarning, match="stop=10 and now has stop=25"):
        iterator = restored(its.range(25).shuffle(), state, allow={"data"})
    head += take(iterator, 9)
    assert sorted(head + list(restored(its.range(25).shuffle(), iterator.state_dict()))) == list(
        range(25)
    )
    with pytest.raises(its.MismatchError, match="order is lost"):
        restored(its.range(9).shuffle(), state, allow={"data"})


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


def test_a_users_stage():
    closed = Numbered.closed
    assert read(P.apply(Numbered, start=5)) == list(enumerate(range(10), 5))
    assert Numbered.closed == closed + 1
    assert_exact(lambda: P.apply(Numbered, 5).prefetch(2))
    with pytest.raises(its.MismatchError, match="stage 2, Numbered, was saved with start=5"):
        restored(P.apply(Numbered, 6), state_after(P.apply(Numbered, 5), 1))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"read": lambda self, n: [0] * (n + 1)}, "returned 2 elements"),
        ({"read": lambda self, n: None}, "must return a list"),
        ({}, "needs a read"),
    ],
)
def test_a_users_stage_that_breaks_the_rules(methods, message):
    with pytest.raises(Exception, match=message):
        read(P.apply(type("Wrong", (its.Stage,), methods)))


ROWS = its.from_sequence(
    [{"x": np.full((2, 2), i, "f4"), "n": i, "s": np.array(["a"])} for i in range(8)]
)


def test_to_a_torch_device():
    torch = pytest.importorskip("torch")
    row = read(ROWS.to_device("cpu").shuffle().to_device(torch.device("meta")))[0]
    assert row["x"].is_meta and type(row["n"]) is int and isinstance(row["s"], np.ndarray)
    assert_exact(lambda: ROWS.to_device("cpu").shuffle(buffer=3).prefetch(1))
    rest = list(restored(ROWS.to_device("cpu"), state_after(ROWS, 7)))
    assert plain(rest[0]["x"]) == plain(torch.full((2, 2), 7.0))
    with pytest.raises(ValueError, match="not a torch device"):
        ROWS.to_device("nowhere")


def test_to_two_jax_devices():
    jax = pytest.importorskip("jax")
    second, split = jax.devices()[1], jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    assert read(ROWS.to_device(second))[0]["x"].devices() == {second}
    pipeline = ROWS.to_device(split).shuffle(buffer=3)
    assert_exact(lambda: pipeline)
    assert {row["x"].sharding for row in restored(pipeline, state_after(pipeline, 3))} == {split}


def test_growth_that_is_not_at_the_end_of_a_full_shuffle_is_refused():
    with pytest.raises(its.MismatchError, match="order is lost"):
        restored(
            its.range(11).repeat(2).shuffle(), state_after(P.repeat(2).shuffle(), 3), allow={"data"}
        )


def test_a_new_source_in_a_mix_leaves_later_draws_alone():
    def make(**more):
        return its.mix({"a": its.range(1), **more}).interleave(lambda _: P.shuffle(), cycle=1)

    with pytest.warns(UserWarning, match="weights"):
        rest = take(restored(make(b=P.shuffle()), state_after(make(), 5), allow={"mix"}), 5)
    assert rest == read(make())[5:]


def test_an_endless_supply_of_empty_inputs_is_an_error():
    with pytest.raises(its.DataError, match="in a row empty"):
        read(P.repeat().interleave(lambda _: P.take(0), cycle=2))


def test_a_generator_as_the_carry_of_a_scan():
    pipeline = P.scan(lambda rng, _: (rng, rng.random()), np.random.default_rng(0))
    assert read(pipeline) == read(pipeline) == np.random.default_rng(0).random(10).tolist()


def test_a_large_buffer_gives_one_order_in_blocks_and_one_at_a_time():
    shuffled = its.range(9000).shuffle(buffer=1500)
    whole, blocks = read(shuffled), shuffled.batch(100).prefetch(3)
    rest = restored(blocks, state_after(blocks, 20))
    assert [x for batch in rest for x in batch.tolist()] == whole[2000:]


@pytest.mark.parametrize("name", ["on_error", "max_record_bytes", "weights", "size"])
def test_every_setting_of_a_users_stage_is_compared(name):
    def make(value):
        methods = {
            "read": lambda self, n: self.upstream.read(n),
            "settings": lambda _: {name: value},
        }
        return P.apply(type("mix", (its.Stage,), methods))

    with pytest.raises(its.MismatchError, match=f"{name}='raise' and now has {name}='skip'"):
        restored(make("skip"), state_after(make("raise"), 1), allow={"mix"})


def test_a_shard_inside_an_interleave_warns_that_later_draws_are_alike():
    def opened(shard):
        return its.range(2).interleave(lambda _: P.shard(*shard), cycle=1)

    with pytest.warns(UserWarning, match="random_map, draws alike on all ranks.*Shard before"):
        read(opened((0, 2)).random_map(lambda x, rng: rng.random()))
    assert read(opened((0, 2))) == [0, 2, 4, 6, 8] * 2
    assert len(read(opened((0, 1)).shuffle(buffer=3))) == 20


def test_a_file_that_would_be_open_twice_is_warned_of(tmp_path):
    for name in "abcd":
        (tmp_path / name).write_text(f"{name}1\n{name}2\n")
    files = its.files(tmp_path / "*").shuffle()

    def lanes(count):
        lane = lambda i: files.repeat().shard(i, count).interleave(its.read_lines, cycle=2)  # noqa: E731
        return its.lanes(lane, count)

    for doubled in (files.repeat().interleave(its.read_lines, cycle=5), lanes(3)):
        with pytest.warns(UserWarning, match="open twice.*Repeat after the interleave"):
            read(doubled, 8)
    for right in (files.interleave(its.read_lines, cycle=5).repeat(), lanes(2)):
        assert len(set(read(right, 8))) == 8


def repeating(length, index):
    return its.from_sequence(list(range(length))).shuffle().repeat().shard(index, 2)


def test_shards_in_different_passes_refuse_new_data():
    states = [state_after(repeating(4, index), count) for index, count in enumerate([1, 3])]
    for state in (states[0], its.merge_states(states)):
        with pytest.raises(its.MismatchError, match="would overlap"):
            restored(repeating(5, 0), state, allow={"data"})
    state = state_after(its.lanes(lambda i: repeating(4, i), 2), 5)
    with pytest.raises(its.MismatchError, match="would overlap"):
        restored(its.lanes(lambda i: repeating(5, i), 2), state, allow={"data"})


@pytest.mark.parametrize("counts", [(1, 2), (0, 1), (3, 3)])
@pytest.mark.filterwarnings("ignore:restored although")
def test_shards_in_one_pass_divide_the_new_data(counts):
    state = its.merge_states([state_after(repeating(4, i), n) for i, n in enumerate(counts)])
    shards = [
        read(repeating(4, i), n) + take(restored(repeating(5, i), state, allow={"data"}), 20)
        for i, n in enumerate(counts)
    ]
    stream = [x for pair in zip(*shards, strict=False) for x in pair][4 * (counts[0] > 2) :]
    assert [sorted(stream[at : at + 5]) for at in range(0, 35, 5)] == [list(range(5))] * 7


def test_shards_that_stand_apart_refuse_a_file_added_between_them(tmp_path):
    for name in "abdefg":
        (tmp_path / name).touch()
    states = [state_after(its.files(tmp_path / "*").shard(i, 2), 1 + i) for i in range(2)]
    (tmp_path / "c").touch()
    with pytest.raises(its.MismatchError, match="would overlap"):
        restored(its.files(tmp_path / "*").shard(0, 2), its.merge_states(states), allow={"data"})


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_function_that_fails_only_on_a_whole_list_raises(on_error):
    def one_at_a_time(items):
        (item,) = items
        return [item]

    with pytest.raises(ValueError, match="too many values"):
        read(P.map(one_at_a_time, batch_size=4, on_error=on_error))


def test_scan_copies_its_carry_only_after_a_snapshot():
    carries = []

    def grow(carry, x):
        carries.append(carry)
        carry.append(x)
        return carry, x

    pipeline = its.range(100).scan(grow, []).filter(lambda x: x % 25 == 24)
    assert read(pipeline) == [24, 49, 74, 99]
    assert len(set(map(id, carries))) == 4
    assert_exact(lambda: pipeline)


def test_a_shuffle_of_a_shuffle_permutes_only_what_it_needs(monkeypatch):
    looked_up, original = [], Permutation.__getitem__
    inner = its.range(10**6).shuffle(reshuffle=False)
    expected = set(read(inner.take(900_000).batch(900_000))[0].tolist())

    def counting(self, positions):
        looked_up.append(len(positions) if self.length == 10**6 else 0)
        return original(self, positions)

    monkeypatch.setattr(Permutation, "__getitem__", counting)
    assert len(set(read(inner.take(900_000).shuffle(), 1000)) & expected) == 1000
    assert sum(looked_up) < 20_000


@pytest.mark.parametrize("position", [0, 70])
def test_finished_inputs_hold_no_file_open(tmp_path, position):
    for i in range(40):
        (tmp_path / f"{i}").write_text("1\n2\n3\n")
    pipeline = its.concat(*(its.read_jsonl(tmp_path / f"{i}").take(2) for i in range(40)))
    state, before = state_after(pipeline, position), len(os.listdir("/dev/fd"))
    with restored(pipeline, state) as iterator:
        take(iterator, 75 - position)
        assert len(os.listdir("/dev/fd")) <= before + 1


@pytest.mark.parametrize("counts", [(1, 2), (1, 3)])
@pytest.mark.filterwarnings("ignore:restored although")
def test_a_saver_compares_the_passes_of_all_shards(tmp_path, counts):
    def job(group):
        old, new = (iter(repeating(length, group.rank)) for length in (4, 5))
        take(old, counts[group.rank])
        its.Saver(tmp_path, {"data": old}, group=group).save(1)
        return its.Saver(tmp_path, {"data": new}, group=group).restore(allow={"data"})

    results = on_ranks(2, job, errors=True)
    assert list(map(type, results)) == [int if counts == (1, 2) else its.MismatchError] * 2
