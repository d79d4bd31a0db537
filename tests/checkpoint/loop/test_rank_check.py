"""Whether the ranks' sources divide the data among them."""

import random

import pytest

import iterstate as its

from ...support import on_ranks

DATA = its.range(40)


def run(folder, make, size=2, replicated=(), **options):
    def job(group):
        data = make(group.rank)
        data = iter(data) if isinstance(data, its.Pipeline) else data
        saver = its.Saver(folder, {"data": data}, group=group, replicated=replicated)
        return [x for _, x in saver.loop(data, **{"until": 2} | options)]

    return on_ranks(size, job, errors=True)


def shuffled(rank):
    return random.Random(rank).sample(range(40), 40)


def loader(rank, **options):
    torch = pytest.importorskip("torch")
    from iterstate.integrations.torch import DataLoader

    if "sampler" in options:
        options["sampler"] = torch.utils.data.DistributedSampler(range(40), 2, rank, seed=rank)
    elif "seed" in options:
        options["group"] = type("Group", (), {"rank": rank, "world_size": 2})()
    return DataLoader(range(40), 2, **options)


def lanes(make, rank):
    return its.lanes(make, 4, rank=rank, world_size=2)


OTHER_ORDERS = {
    "seed": lambda r: DATA.shuffle(seed=1337 + r).shard(r, 2),
    "buffer": lambda r: its.Loader(DATA.shuffle(buffer=9, seed=r).batch(2).shard(r, 2)),
    "one shuffles": lambda r: (DATA.shuffle() if r else DATA).shard(r, 2),
    "mix": lambda r: its.mix({"a": DATA, "b": its.range(50, 90)}, seed=r).repeat().shard(r, 2),
    "epoch": lambda r: DATA.shuffle().shard(r, 2).iterate(r),
    "list": lambda r: its.from_sequence(shuffled(r)).shard(r, 2),
    "lanes": lambda r: lanes(lambda i: DATA.shuffle(seed=r).shard(i, 4), r),
    "selection": lambda r: (
        DATA.random_map(lambda _, g: g.random(), seed=r).filter(round).shard(r, 2)
    ),
    "switch": lambda r: its.Switch({"a": DATA.shard(r, 2), "b": OTHER_ORDERS["seed"](r)}),
    "ledger": lambda r: its.Ledger(iter(OTHER_ORDERS["seed"](r))),
    "DataLoader": lambda r: loader(r, shuffle=True, seed=r),
    "DistributedSampler": lambda r: loader(r, sampler=True),
}
SAME_STREAM = {
    "lanes": lambda _: its.lanes(lambda i: DATA.shard(i, 8), 8).batch(2),
    "no shard": lambda _: its.Loader(DATA.shuffle()),
    "one shard": lambda _: DATA.shard(0, 2),
    "objects": lambda _: DATA.map(slice),
    "DataLoader": lambda r: loader(r),
    "foreign": lambda _: type("Foreign", (), FOREIGN)(),
}
FOREIGN = {"__iter__": lambda _: iter(range(9)), "state_dict": id, "load_state_dict": id}
SOUND = {
    "seed after": lambda r: DATA.shuffle().shard(r, 2).shuffle(seed=r),
    "augmentation": lambda r: DATA.random_map(lambda x, _: x, seed=r).batch(2).shard(r, 2),
    "speed": lambda r: DATA.map(abs, workers=r).prefetch(r).shard(r, 2),
    "own data": lambda r: its.range(r * 50, r * 50 + 40).shuffle(seed=r).shard(r, 2),
    "own sample": lambda r: DATA.shuffle(seed=r).take(20),
    "sampler": lambda r: DATA.shuffle(seed=r).repeat(),
    "own draws": lambda r: DATA.random_map(lambda _, g: g.random(), seed=r),
    "own records": lambda r: DATA.shuffle(seed=r).map(range(r * 50, r * 50 + 40).__getitem__),
    "a fold": lambda r: DATA.shard(0, 4).shard(r, 2),
    "one subset": lambda r: its.from_sequence(shuffled(0)[:30]).shard(r, 2),
    "own filter": lambda r: DATA.filter(lambda x: x % 2 == r),
    "equal at first": lambda r: its.Loader(DATA.map(lambda x: r * (x % 4))),
    "equal elements": lambda r: DATA.shard(r, 2).map(lambda _: 0),
    "twice": lambda r: its.concat(*(DATA.shuffle(seed=s).shard(r, 2) for s in (1, 2))),
    "lanes": lambda r: lanes(lambda i: DATA.shuffle().shard(i, 4).shuffle(seed=i), r),
    "DataLoader": lambda r: loader(r, shuffle=True, seed=5),
}


@pytest.mark.parametrize("make", OTHER_ORDERS.values(), ids=OTHER_ORDERS)
def test_shards_of_different_orders_are_refused(tmp_path, make):
    for error in run(tmp_path, make):
        assert isinstance(error, its.MismatchError) and "in different orders" in str(error)


def test_files_in_another_order_are_refused(tmp_path):
    for name in ("a0", "a1", "b0", "b1"):
        (tmp_path / name).write_text(f"{name}\n" * 4)

    def lines(rank, names):
        return its.read_lines([tmp_path / name for name in names]).shard(rank, 2)

    errors = run(tmp_path / "x", lambda r: lines(r, ["a0", "a1"][:: 1 - 2 * r]))
    assert all("different orders" in str(error) for error in errors)


def test_the_error_names_the_setting(tmp_path):
    (error, _) = run(tmp_path, OTHER_ORDERS["seed"])
    assert "rank 0 has shuffle(" in str(error) and "seed=1338" in str(error)


@pytest.mark.parametrize("make", SAME_STREAM.values(), ids=SAME_STREAM)
def test_ranks_that_all_read_the_same_are_refused(tmp_path, make):
    for error in run(tmp_path, make):
        assert isinstance(error, its.MismatchError) and 'replicated=["data"]' in str(error)


def test_replicated_says_that_they_are_meant_to(tmp_path):
    assert run(tmp_path, lambda _: DATA, replicated=["data"]) == [[0, 1]] * 2


@pytest.mark.slow_except("seed after")
@pytest.mark.parametrize("make", SOUND.values(), ids=SOUND)
def test_sound_pipelines_pass_at_the_start_and_at_a_rerun(tmp_path, make):
    for until in (2, 4):
        assert [len(found) for found in run(tmp_path, make, until=until)] == [2, 2]


@pytest.mark.parametrize("wrap", [iter, its.Loader])
def test_looking_past_an_equal_first_element_costs_none(tmp_path, wrap):
    found = run(tmp_path, lambda r: wrap(its.range(4).map(lambda x: x * (1 + r))), until=4)
    assert found == [[0, 1, 2, 3], [0, 2, 4, 6]]


def test_shards_within_shards_may_each_have_their_own_order(tmp_path):
    found = run(tmp_path, lambda r: DATA.shard(r // 2, 2).shuffle(seed=r // 2).shard(r % 2, 2), 4)
    assert len({x for own in found for x in own}) == 8


def random_split(rank):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(rank)
    return torch.utils.data.random_split(range(40), [30, 10], generator)[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda r: DATA.shard(r, 4), "only 2 of the 4 shards"),
        (lambda r: DATA.shard(r, 2).interleave(its.range, cycle=2).shard(r, 2), "not both"),
        (lambda r: its.from_sequence(shuffled(r)[:30]).shard(r, 2), "own selection"),
        (lambda r: its.from_sequence(random_split(r)).shard(r, 2), "own selection"),
        (lambda r: DATA.shuffle(seed=r).batch(2), "only by their seeds"),
        (lambda r: DATA.shuffle().random_map(lambda x, _: x, seed=r), "only by their seeds"),
    ],
)
def test_records_that_come_never_or_on_every_rank_are_refused(tmp_path, make, message):
    for error in run(tmp_path, make):
        assert isinstance(error, its.MismatchError) and message in str(error)


def test_a_run_that_had_only_seeds_goes_on_once_it_is_sharded(tmp_path):
    def save(group):
        data = iter(DATA.shuffle(seed=group.rank))
        next(data), its.Saver(tmp_path, {"data": data}, group=group).save(1)

    on_ranks(2, save)
    with pytest.warns(UserWarning, match="starts again"):
        found = run(tmp_path, lambda r: DATA.shuffle().shard(r, 2), until=None, allow={"stages"})
    assert sorted(found[0] + found[1]) == list(range(40))
