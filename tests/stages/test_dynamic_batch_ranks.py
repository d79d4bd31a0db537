import pytest

import iterstate as its

from ..support import on_ranks, read, restored, state_after, take
from .test_dynamic_batch import clips, cost, ids, numbered, size_of

COUNT = 400


def plan(upstream=None, budget=30, multiple_of=8, **options):
    upstream = upstream or numbered(clips(COUNT)).shuffle()
    options |= {"multiple_of": multiple_of, "lookahead": 50, "collate": list}
    return upstream.dynamic_batch(size_of, budget, **options)


def mixup(batch, rng):
    return batch, rng.random()


def augmented(stream, rank, world_size):
    return stream.shard(rank, world_size).map(list, workers=1).random_map(mixup)


STREAMS = {
    "one pass": plan,
    "repeat after": lambda: plan().repeat(2),
    "repeat before": lambda: plan(numbered(clips(COUNT)).shuffle().repeat(2)),
    "mixup before": lambda: plan().random_map(lambda batch, rng: batch[:: rng.choice([1, -1])]),
}


def in_turn(by_rank):
    return [batch for step in zip(*by_rank, strict=True) for batch in step]


def through_states(make, phases, **options):
    """Run `(world size, steps)` phases, and return the batches of all ranks."""
    state, batches = None, []
    for world_size, steps in phases:
        pipelines = [make(rank, world_size) for rank in range(world_size)]
        ranks = [restored(p, state, **options) if state else p.iterate() for p in pipelines]
        batches += in_turn([take(rank, steps) for rank in ranks])
        state = its.merge_states([rank.state_dict() for rank in ranks])
        for rank in ranks:
            rank.close()
    return batches


@pytest.mark.parametrize("name", STREAMS)
def test_8_ranks_then_4_then_2_give_the_same_batches_and_draws(name):
    def make(rank, world_size):
        return augmented(STREAMS[name](), rank, world_size)

    assert through_states(make, [(8, 3), (4, 15), (2, None)]) == read(make(0, 1))


@pytest.mark.slow
def test_the_same_holds_through_a_saver_and_the_counted_steps_are_right(tmp_path):
    def job(group, until):
        loader = its.Loader(augmented(plan(), group.rank, group.world_size))
        saver = its.Saver(tmp_path, {"data": loader}, group=group)
        return [batch for _, batch in saver.loop(loader, until=until, epochs=2)]

    batches = []
    for world_size, until in [(8, 3), (4, 10), (2, None)]:
        batches += in_turn(on_ranks(world_size, lambda group, until=until: job(group, until)))
    whole = augmented(plan(), 0, 1)
    assert batches == [*whole.iterate(0), *whole.iterate(1)]
    assert len(batches) == sum(1 for epoch in range(2) for _ in plan().iterate(epoch))


@pytest.mark.parametrize("passes", [1, 2])
def test_more_ranks_inside_a_run_still_take_equal_steps(passes):
    def make(rank, world_size):
        return plan().repeat(passes).prefetch(2).shard(rank, world_size)

    batches = through_states(make, [(2, 3), (8, 2), (8, None)])
    assert ids(batches) == sorted([*range(COUNT)] * passes)


@pytest.mark.parametrize(("world_size", "multiple_of"), [(2, 8), (8, 8), (3, 6)])
def test_a_lower_budget_on_all_ranks_loses_nothing(world_size, multiple_of):
    old = [plan().shard(rank, 2) for rank in range(2)]
    state = its.merge_states([state_after(one, 5) for one in old])
    new = [plan(None, 20, multiple_of).shard(rank, world_size) for rank in range(world_size)]
    with pytest.warns(UserWarning, match="budget|multiple_of"):
        rest = in_turn([list(restored(one, state, allow={"stages"})) for one in new])
    assert ids([*read(plan(), 10), *rest]) == list(range(COUNT))
    assert max(map(cost, rest)) <= 20


def test_a_shard_that_does_not_divide_the_runs_is_refused():
    for stream in plan(multiple_of=1), plan().map(list).prefetch(1).repeat():
        with pytest.raises(ValueError, match=r"multiple_of=\d, which 3 shards cannot share"):
            stream.shard(0, 3)
    filled = in_turn([read(plan().shard(rank, 3, fill=[])) for rank in range(3)])
    assert ids(filled) == list(range(COUNT))
    in_turn([read(plan().shard(rank, 3, drop_remainder=True)) for rank in range(3)])


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda *share: plan().shard(*share).repeat(), "such as repeat, before the shard"),
        (lambda *share: plan(numbered(clips(COUNT)).shard(*share)), "comes after the shard"),
    ],
)
def test_a_new_world_size_names_the_stage_that_is_out_of_place(make, advice):
    with pytest.raises(its.MismatchError, match=advice):
        through_states(make, [(2, 3), (4, 1)])


@pytest.mark.parametrize("larger", [62, 120])
def test_the_loop_reports_the_remainder_of_a_shard_before_it(tmp_path, caplog, larger):
    def job(group):
        sizes = [30 if n % 2 and n < 2 * (larger - 60) * 2 else 15 for n in range(240)]
        batches = iter(plan(numbered(sizes).shard(group.rank, 2), multiple_of=1))
        return list(its.Saver(tmp_path, {"data": batches}, group=group).loop(batches))

    results = on_ranks(2, job, errors=True)
    if larger == 62:
        assert len(results[0]) == len(results[1]) and "of the others'" in caplog.text
    else:
        assert all("a rank ran out of data" in str(error) for error in results)


def test_lanes_with_workers_move_to_another_world_size():
    def lane(number):
        return plan(numbered(clips(COUNT)).shard(number, 4).shuffle().repeat(), multiple_of=1)

    def make(rank, world_size):
        return its.lanes(lane, 4, rank=rank, world_size=world_size, workers=1, executor="thread")

    assert through_states(make, [(4, 3), (2, 6)]) == read(its.lanes(lane, 4), 24)


def test_replay_origins_and_stats(tmp_path):
    def make():
        return plan().shard(1, 2).map(list)

    batches = iter(make())
    saver = its.Saver(tmp_path, {"data": batches}, keep=None)
    given = dict(saver.loop(batches, every_steps=4, until=12))
    assert "dynamic_batch" in str(batches.stats())
    for step in 2, 6:
        assert saver.replay(step, "data") == given[step]
        assert [one["record"] for one in saver.origins(step, "data")] == [n for n, _ in given[step]]


@pytest.mark.parametrize("names", ["abcd", "ac"])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.slow
def test_manifests_may_change_under_all_ranks(tmp_path, names, indexed):
    def make(names, rank):
        lines = its.read_lines([tmp_path / name for name in names], indexed=indexed)
        lines = lines.shuffle(buffer=None if indexed else 5)
        return lines.dynamic_batch(len, 12, lookahead=8, multiple_of=2, collate=list).shard(rank, 2)

    for name in "abcd":
        (tmp_path / name).write_text("".join(f"{name}{n}\n" for n in range(60)))
    first = in_turn([read(make("abc", rank), 3) for rank in range(2)])
    state = its.merge_states([state_after(make("abc", rank), 3) for rank in range(2)])
    with pytest.warns(UserWarning):
        ranks = [restored(make(names, rank), state, allow={"data"}) for rank in range(2)]
    lines = [line for batch in first + in_turn(map(list, ranks)) for line in batch]
    assert len(lines) == len(set(lines))
    assert {f"{name}{n}" for name in "ac" for n in range(60)} <= set(lines)


@pytest.mark.slow
def test_it_runs_in_a_worker_process_before_a_shard():
    def make(rank, world_size):
        return plan().prefetch(2, executor="process").shard(rank, world_size)

    assert ids(through_states(make, [(1, 3), (2, None)])) == list(range(COUNT))
