"""Many ranks, as threads. tests/integrations runs real ones."""

import collections
import signal
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.checkpoint.loop import loop
from iterstate.store.storage import Folder

from ..support import flip, on_ranks, read, restored, state_after, take


def noisy(p, speed):
    p = p.prefetch(speed % 2).random_map(
        lambda x, rng: (x, int(rng.integers(99))), workers=speed % 3
    )
    return p.map(tuple)


def sharded(n, rank, world, speed=0, weights=None):
    return noisy(its.range(n).shuffle().shuffle(buffer=4).repeat(2).shard(rank, world), speed)


def laned(n, rank, world, speed=0, weights=(1, 1)):
    def lane(i):
        sources = {
            name: its.range(n * 12).shuffle().shard(i, 12).map(lambda x, name=name: (name, x))
            for name in "ab"
        }
        return its.mix(sources, weights=dict(zip("ab", weights, strict=True))).shuffle(buffer=3)

    return noisy(its.lanes(lane, 12, rank=rank, world_size=world), speed)


hops = st.lists(
    st.tuples(st.sampled_from([1, 2, 3, 4, 6, 12]), st.integers(0, 3), st.integers(0, 5)),
    min_size=1,
    max_size=4,
)


def run_hops(make, n, chain, reweigh=False):
    """The global stream, through a chain of world sizes. The last one runs to the end."""
    stream, state = [], None
    for hop, (world, steps, speed) in enumerate([*chain, (chain[0][0], 10**6, 0)]):
        weights, size = (1 + hop * reweigh, 1), (12 // world if speed % 2 else 1)
        ranks = [
            make(n, rank, world, speed, weights).batch(size, collate=list).prefetch(speed).iterate()
            for rank in range(world)
        ]
        for iterator in ranks if state else ():
            iterator.load_state_dict(state, allow={"mix"})
        columns = [[x for batch in take(iterator, steps) for x in batch] for iterator in ranks]
        stream += [c[i] for i in range(max(map(len, columns))) for c in columns if i < len(c)]
        state = its.merge_states([iterator.state_dict() for iterator in ranks])
    return stream


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 5)
@given(st.integers(0, 40), hops)
def test_shard_keeps_its_stream_through_any_chain_of_world_sizes(n, chain):
    assert run_hops(sharded, n, chain) == read(sharded(n, 0, 1))


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 5)
@given(st.integers(0, 4), hops)
@example(3, [(1, 1, 0), (2, 2, 0), (3, 1, 0), (12, 1, 0)])  # Each change falls inside a round.
def test_lanes_keep_their_stream_through_any_chain_of_world_sizes(n, chain):
    assert run_hops(laned, n, chain) == read(laned(n, 0, 1))


@pytest.mark.soak
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:restored although")
@settings(max_examples=settings().max_examples // 5)
@given(st.integers(1, 3), hops)
def test_lanes_with_a_changed_mix_give_each_element_once(n, chain):
    elements = [x for x, _ in run_hops(laned, n, chain, reweigh=True)]
    assert sorted(elements) == [(name, x) for name in "ab" for x in range(n * 12)]


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 5)
@given(st.lists(st.integers(0, 6), min_size=12, max_size=12), hops)
def test_lanes_that_end_give_each_element_once(lengths, chain):
    def make(_, rank, world, *__):
        return its.lanes(
            lambda i: its.range(10 * i, 10 * i + lengths[i]), 12, rank=rank, world_size=world
        )

    assert sorted(run_hops(make, 0, chain)) == [
        10 * i + k for i in range(12) for k in range(lengths[i])
    ]


def shard(rank, world):
    return its.range(30).shard(rank, world)


def lanes(rank, world, count=6):
    return its.lanes(lambda i: its.range(30).shard(i, count), count, rank=rank, world_size=world)


def merged(make, positions):
    return its.merge_states(
        state_after(make(rank, len(positions)), n) for rank, n in enumerate(positions)
    )


@pytest.mark.parametrize("make", [shard, lanes])
def test_a_state_of_another_rank_or_position_is_refused(make):
    with pytest.raises(its.MismatchError, match="state of another shard"):
        restored(make(0, 2), state_after(make(1, 2), 3))
    with pytest.raises(its.MismatchError, match="needs the states of all ranks"):
        restored(make(0, 1), state_after(make(0, 2), 3))
    with pytest.raises(its.MismatchError, match="ranks at different places"):
        restored(make(0, 3), merged(make, [2, 9]))
    with pytest.raises(its.MismatchError, match="stood apart"):
        restored(make(0, 3), its.merge_states([merged(make, [2, 2]), merged(make, [3, 3])]))
    assert next(restored(make(1, 2), merged(make, [2, 5]))) == 11


@pytest.mark.parametrize(
    "rest",
    [
        lambda p: p.shuffle(buffer=3),
        lambda p: p.filter(bool),
        lambda p: p.take(9),
        lambda p: p.enumerate(),
        lambda p: p.map(int, on_error="skip"),
        lambda p: p.batch(2).random_map(lambda x, _: x),
    ],
)
@pytest.mark.parametrize("make", [shard, lanes])
def test_other_pipelines_cannot_change_their_world_size(make, rest):
    with pytest.raises(its.MismatchError, match=r"its\.lanes"):
        restored(rest(make(0, 3)), merged(lambda *ranks: rest(make(*ranks)), [2, 2]))


def test_merged_states_that_do_not_belong_together_are_refused():
    with pytest.raises(its.MismatchError, match="differ before the shard"):
        restored(
            its.range(30).shuffle().shard(0, 1),
            merged(lambda r, w: its.range(30).shuffle(seed=r).shard(r, w), [1, 1]),
        )
    with pytest.raises(its.MismatchError, match="count=6"):
        restored(lanes(0, 1, 4), merged(lanes, [1, 1]))
    with pytest.raises(its.MismatchError, match="several ranks fit"):
        restored(its.range(5), merged(lambda *_: its.range(5), [1, 2]))
    with pytest.raises(its.MismatchError, match="different epochs"):
        restored(
            shard(0, 1), its.merge_states(shard(r, 2).iterate(r).state_dict() for r in range(2))
        )
    for bad in ([], state_after(shard(0, 1), 1)):
        with pytest.raises((TypeError, ValueError), match="merge_states"):
            its.merge_states(bad)
    with pytest.raises(TypeError, match="Iterator"):
        its.Gathered(shard(0, 1), None)


def test_equal_shards_take_equal_steps():
    def make(rank):
        return its.range(10).shuffle().shard(rank, 3, drop_remainder=True).batch(2)

    assert [len(list(restored(make(rank), state_after(make(rank), 1)))) for rank in range(3)] == [
        1,
        1,
        1,
    ]


@pytest.mark.slow
def test_gathered_gives_every_rank_the_joined_state():
    def save(group):
        iterator = iter(its.range(9).shuffle(buffer=2).skip(0).map(lambda x: x + group.rank))
        take(iterator, 2 + group.rank)
        return its.Gathered(iterator, group).state_dict(), list(iterator)

    def load(group):
        item = its.Gathered(
            iter(its.range(9).shuffle(buffer=2).skip(0).map(lambda x: x + group.rank)), group
        )
        item.load_state_dict(saves[0][0])
        return list(item)

    saves = on_ranks(2, save)
    assert saves[0][0] == saves[1][0]
    assert on_ranks(2, load) == [rest for _, rest in saves]
    alone = on_ranks(
        1,
        lambda g: its.Gathered(iter(shard(0, 2)), g).load_state_dict(merged(shard, [1, 1])),
        errors=True,
    )
    assert "cannot read all 2 shards" in str(alone[0])
    assert all("has no shard" in str(error) for error in on_ranks(3, load, errors=True))


def train(place, until, make=shard, extra=dict, **options):
    def job(group):
        data, model = iter(make(group.rank, group.world_size)), {"seen": []}
        items = {"data": data, "model": model, **extra()}
        saver = its.Saver(
            place[0], items, group=group, replicated=["model"], storage_options=place[1]
        )
        for _, x in saver.loop(data, until=until, **options):
            model["seen"] += group.all_gather(x)
        return model["seen"]

    return job


@pytest.mark.slow
@pytest.mark.parametrize("make", [shard, lanes])
def test_the_saver_goes_on_at_another_world_size(place, make):
    on_ranks(2, train(place, 4, make, every_steps=1))
    on_ranks(2, train(place, 5, make))
    on_ranks(1, train(place, 7, make))
    assert on_ranks(3, train(place, None, make, every_seconds=0)) == [list(range(30))] * 3


def test_per_rank_items_cannot_change_their_world_size(tmp_path):
    on_ranks(2, train((tmp_path / "a", None), 2, extra=lambda: {"rng": its.GlobalRNG()}))
    with pytest.warns(UserWarning, match='"rng" is left as it is'):
        on_ranks(1, train((tmp_path / "a", None), 3, extra=lambda: {"rng": its.GlobalRNG()}))
    for name, item, message in [
        ("b", dict, "replicated="),
        ("c", lambda: iter(its.range(3)), "its.lanes"),
    ]:
        job = train((tmp_path / name, None), 2, extra=lambda item=item: {"own": item()})
        on_ranks(2, job)
        assert all(message in str(error) for error in on_ranks(3, job, errors=True))
    own = {}
    its.Saver(tmp_path / "d", {"own": {"x": 1}}).save(1)
    on_ranks(
        2,
        lambda group: its.Saver(
            tmp_path / "d", {"own": own}, group=group, replicated=["own"]
        ).restore(),
    )
    assert own == {"x": 1}


def test_ranks_that_share_a_shard_resume_on_fewer_ranks(tmp_path):
    def make(rank, world):
        return shard(rank * 2 // world, 2).shuffle(buffer=3)

    first = on_ranks(4, train((tmp_path, None), 3, make))[0]
    assert set(on_ranks(2, train((tmp_path, None), None, make))[0]) == set(range(30))
    assert len(set(first)) == 6


def test_ranks_that_make_different_calls_get_an_error(tmp_path):
    on_ranks(2, train((tmp_path, None), 2))
    with pytest.raises(its.MismatchError, match="no rank reads shard 1 of 2"):
        its.Saver(tmp_path, {"data": iter(shard(0, 2)), "model": {}}).restore()
    for call in (
        lambda s, rank: s.save(5 + rank),
        lambda s, rank: s.save(5) if rank else s.restore(),
    ):
        results = on_ranks(
            2,
            lambda g, call=call: call(its.Saver(tmp_path / "b", {}, group=g), g.rank),
            errors=True,
        )
        assert all("must make the same calls" in str(error) for error in results)
    results = on_ranks(
        2, lambda g: its.Saver(tmp_path / "c", {f"{g.rank}": {}}, group=g).save(1), errors=True
    )
    assert all("differ in their items" in str(error) for error in results)
    results = on_ranks(
        2, lambda g: its.Saver(tmp_path / f"d{g.rank}", {}, group=g).save(1), errors=True
    )
    assert all("do not share the folder" in str(error) for error in results)


def test_a_failure_on_one_rank_is_a_failure_on_all(tmp_path):
    def job(group):
        item = {"x": 1}
        saver = its.Saver(tmp_path, {"item": item}, group=group)
        saver.save(1)
        item["x"] = object() if group.rank else 2
        with pytest.raises(its.UnstorableError):
            saver.save(2)
        return saver.restore(), item

    assert on_ranks(2, job) == [(1, {"x": 1})] * 2
    data = [its.range(5), its.range(6)]
    on_ranks(2, lambda g: its.Saver(tmp_path / "b", {"d": iter(data[0])}, group=g).save(1))
    results = on_ranks(
        2,
        lambda g: its.Saver(tmp_path / "b", {"d": iter(data[g.rank])}, group=g).restore(),
        errors=True,
    )
    assert [type(error) for error in results] == [its.MismatchError] * 2 and "on rank 1" in str(
        results[0]
    )


@pytest.mark.filterwarnings("ignore:Checkpoint 4 is damaged")
def test_all_fall_back_when_one_rank_s_part_is_damaged(tmp_path):
    on_ranks(3, train((tmp_path, None), 4, every_steps=2))
    flip(next(tmp_path.glob("*4-*/rank-2.0")))
    assert on_ranks(3, train((tmp_path, None), 3)) == [list(range(9))] * 3


def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, monkeypatch):
    held = {}
    monkeypatch.setattr(
        loop.Signals, "install", lambda self: held.setdefault(threading.current_thread(), self)
    )

    def job(group):
        data = iter(shard(group.rank, 3))
        for step, _ in its.Saver(tmp_path, {"data": data}, group=group).loop(data, every_steps=2):
            if (step, group.rank) == (5, 1):
                held[threading.current_thread()].received = signal.SIGTERM

    assert [error.code for error in on_ranks(3, job, errors=True)] == [143] * 3
    assert its.Saver(tmp_path, {}).steps() == [2, 4, 5]


@pytest.mark.parametrize("wrap", [iter, its.Loader])
def test_all_ranks_stop_when_one_runs_out_of_data(tmp_path, caplog, wrap):
    def job(group):
        data = wrap(its.range(10).shard(group.rank, 3))
        limits = {} if wrap is iter else {"epochs": 2}
        return [
            x for _, x in its.Saver(tmp_path, {"data": data}, group=group).loop(data, **limits)
        ], data

    results = on_ranks(3, job)
    assert [seen for seen, _ in results] == [
        [r, r + 3, r + 6] * (1 if wrap is iter else 2) for r in range(3)
    ]
    assert "after step 3, so the loop drops 1 of" in caplog.text
    assert wrap is not iter or list(results[0][1]) == [9]


@pytest.mark.slow
@pytest.mark.soak
def test_requests_of_a_rank_do_not_grow_with_256_ranks(tmp_path, monkeypatch):
    counts = collections.Counter()
    for name in ("names", "sizes", "get", "put", "publish", "remove", "remove_folder"):
        real = getattr(Folder, name)

        def counted(*args, real=real, **kwargs):
            counts[threading.current_thread()] += 1
            return real(*args, **kwargs)

        monkeypatch.setattr(Folder, name, counted)

    def job(group):
        data = iter(its.range(10**6).shuffle().shard(group.rank, group.world_size))
        saver = its.Saver(
            tmp_path / str(group.world_size),
            {"data": data, "model": {}},
            group=group,
            replicated=["model"],
        )
        next(data)
        saver.save(1)
        wanted = next(data)
        assert (saver.restore(), next(data)) == (1, wanted)
        return counts[threading.current_thread()]

    few, many = on_ranks(2, job), on_ranks(256, job)
    assert many == few[:1] + few[1:] * 255


@pytest.mark.parametrize("wrap", [dict, its.Ref, "object"])
def test_replicated_arrays_land_on_the_devices_of_those_that_they_replace(tmp_path, wrap):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    class Holder:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return self.value

        def load_state_dict(self, state):
            self.value = state

    def make(rank, fill):
        device = jax.devices()[rank]
        with jax.default_device(device):
            uncommitted = jax.numpy.full(2, fill)
        tree = {
            "jax": [jax.device_put(np.full(2, fill), device), uncommitted],
            "key": jax.device_put(jax.random.key(fill), device),
            "torch": torch.full((2,), fill, device=["cpu", "meta"][rank]),
        }
        return (Holder if wrap == "object" else wrap)(tree)

    def job(group):
        options = {"group": group, "replicated": ["model"]}
        its.Saver(tmp_path, {"model": make(group.rank, 7)}, **options).save(1)
        its.Saver(tmp_path, {"model": (item := make(group.rank, 0))}, **options).restore()
        return getattr(item, "value", item)

    for rank, tree in enumerate(on_ranks(2, job)):
        assert [array.tolist() for array in tree["jax"]] == [[7, 7]] * 2
        assert jax.random.key_data(tree["key"]).tolist() == [0, 7]
        assert [a.devices() for a in [*tree["jax"], tree["key"]]] == [{jax.devices()[rank]}] * 3
        assert tree["torch"].device.type == ["cpu", "meta"][rank]
