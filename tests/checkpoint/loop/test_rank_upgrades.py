"""Checkpoints of release 2, at step 3 on two ranks, whose programs the loop now refuses."""

import shutil

import pytest

import iterstate as its

from ...support import ROOT, on_ranks, read

DATA = its.range(40)


def lanes(**ranks):
    return its.lanes(lambda i: DATA.shard(i, 4), 4, **ranks)


def uneven(rank):
    return its.range(100 * rank, 100 * rank + 5 + 4 * rank)


def with_sampler(rank, seed):
    torch = pytest.importorskip("torch")
    from iterstate.integrations.torch import DataLoader

    sampler = torch.utils.data.DistributedSampler(range(40), 2, rank, seed=seed)
    return DataLoader(range(40), None, sampler=sampler)


REFUSED = {
    "sampler-seeds": lambda rank: with_sampler(rank, rank),
    "seeds": lambda rank: DATA.shuffle(seed=1337 + rank).shard(rank, 2),
    "lanes": lambda _: lanes(),
    "no-rank": lambda _: lanes(world_size=2),
    "no-shard": lambda _: DATA.shuffle(),
    "uneven": uneven,
    "only-seeds": lambda rank: DATA.shuffle(seed=rank),
    "unread-shards": lambda rank: DATA.shard(rank, 4),
}
MENDED = {
    "only-seeds": lambda rank: DATA.shuffle().shard(rank, 2),
    "seeds": lambda rank: DATA.shuffle(seed=1337).shard(rank, 2),
    "lanes": lambda rank: lanes(rank=rank, world_size=2),
    "no-rank": lambda rank: lanes(rank=rank, world_size=2),
    "no-shard": lambda rank: DATA.shuffle().shard(rank, 2),
    "sampler-seeds": lambda rank: with_sampler(rank, 0),
    "no-sampler": lambda rank: with_sampler(rank, 0),
}


def resume(folder, name, make, replicated=(), errors=False, **options):
    """Return all that each rank has trained on, before the checkpoint and after it."""
    if not (folder / name).exists():
        shutil.copytree(ROOT / "fixtures/format-2/upgrades/ranks" / name, folder / name)

    def job(group):
        data, seen = make(group.rank), []
        data = its.Loader(data) if isinstance(data, its.Pipeline) else data
        items = {"data": data, "seen": seen}
        saver = its.Saver(folder / name, items, group=group, replicated=replicated)
        for _, x in saver.loop(data, **options):
            seen.append(x)
        return seen

    return on_ranks(2, job, errors)


@pytest.mark.parametrize("name", REFUSED)
def test_the_old_program_is_refused_before_a_step(tmp_path, name):
    for error in resume(tmp_path, name, REFUSED[name], errors=True):
        assert isinstance(error, its.Error) and '"data"' in str(error)
    assert its.Saver(tmp_path / name, {}).steps() == [3]


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("name", MENDED)
def test_the_mended_program_goes_on_and_misses_no_record(tmp_path, name):
    one, other = resume(tmp_path, name, MENDED[name], allow={"stages"}, uneven="pad")
    one, other = ([x for x in own if x is not None] for own in (one, other))
    assert {*one, *other} == set(range(40))
    assert len({*one[3:], *other[3:]}) == len(one[3:] + other[3:])


@pytest.mark.parametrize("name", ["seeds", "no-rank", "sampler-seeds"])
def test_the_pass_starts_again_only_once_if_allow_stays(tmp_path, name):
    if name == "sampler-seeds":
        pytest.importorskip("torch")
    with pytest.warns(UserWarning, match="starts again"):
        resume(tmp_path, name, MENDED[name], allow={"stages"}, until=6)
    one, other = resume(tmp_path, name, MENDED[name], allow={"stages"})
    assert sorted(one[3:] + other[3:]) == list(range(40))


@pytest.mark.parametrize("name", ["lanes", "no-shard"])
def test_replicated_gives_the_old_stream(tmp_path, name):
    assert resume(tmp_path, name, REFUSED[name], ["data"]) == [read(REFUSED[name](0))] * 2


def test_drop_gives_the_old_stream_and_pad_the_rest(tmp_path):
    short, long = read(uneven(0)), read(uneven(1))
    assert resume(tmp_path / "a", "uneven", uneven, uneven="drop") == [short, long[:5]]
    assert resume(tmp_path / "b", "uneven", uneven, uneven="pad") == [short + [None] * 4, long]


def test_a_run_with_unread_shards_keeps_its_other_items(tmp_path):
    shutil.copytree(ROOT / "fixtures/format-2/upgrades/ranks/unread-shards", tmp_path / "run")

    def job(group):
        data, seen = its.Loader(DATA.shard(group.rank, 2)), []
        saver = its.Saver(tmp_path / "run", {"data": data, "seen": seen}, group=group)
        assert saver.restore(only=["seen"]) == 3 == len(seen)
        return [x for _, x in saver.loop(data)]

    assert sorted(x for own in on_ranks(2, job) for x in own) == list(range(40))
