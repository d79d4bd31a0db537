import json
import random
import types

import numpy as np
import pytest

import iterstate as its

from ....support import plain, take
from ...jobs import run, script

torch = pytest.importorskip("torch")

from iterstate.integrations.torch import DataLoader, Group  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:this DataLoader was saved after its loop was left")


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 26

    def __getitem__(self, i):
        noise = [random.random(), np.random.random(), torch.rand(()).item()] if i % 3 else [0.0] * 3
        return {"i": i, "noise": torch.tensor(noise)}


def twin(loader, *args, **options):
    other = DataLoader(*args, **options)
    other.load_state_dict(loader.state_dict())
    return other


def test_it_gives_what_torch_s_loader_gives():
    rows = torch.utils.data.TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))
    subset = torch.utils.data.Subset(rows, [3, 1, 4, 5, 9])
    for dataset in (rows, subset):
        for options in (
            {},
            {"batch_size": None},
            {"batch_size": 4, "drop_last": True},
            {"batch_size": 3, "collate_fn": len},
        ):
            ours, theirs = (
                DataLoader(dataset, **options),
                torch.utils.data.DataLoader(dataset, **options),
            )
            assert (len(ours), plain(list(ours))) == (len(theirs), plain(list(theirs)))


def test_our_own_order_follows_from_the_seed_and_the_epoch_alone(tmp_path):
    def new():
        return DataLoader(Augmented(), 4, True, seed=0)

    before, loader = plain(its.GlobalRNG().state_dict()), new()
    epochs = [list(loader) for _ in range(3)]
    assert plain(its.GlobalRNG().state_dict()) == before
    noise = {x for epoch in epochs for batch in epoch for x in batch["noise"].ravel().tolist()}
    assert len(noise) == 3 * 17 * 3 + 1
    take(batches := iter(loader := new()), 2)
    other = twin(loader, Augmented(), 4, True, seed=0)
    assert plain(list(loader)) == plain(epochs[1]) and batches
    assert plain([take(other, 3), list(other)]) == plain([epochs[0][2:5], epochs[1]])
    saver = its.Saver(tmp_path, {"data": (loader := new())})
    batches = [batch for until in (2, 7) for _, batch in saver.loop(loader, until=until)]
    assert plain(batches) == plain(epochs[0])


def test_memory_is_not_pinned_for_mps(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    with pytest.warns(UserWarning, match="cannot pin memory for MPS"):
        assert next(iter(DataLoader([1, 2], 2, pin_memory=True))).tolist() == [1, 2]


@pytest.mark.slow
def test_workers_load_and_collate_and_change_nothing():
    import os

    def collate(samples):
        return torch.utils.data.default_collate(samples), os.getpid()

    inline = DataLoader(Augmented(), 4, True, collate_fn=collate, seed=0)
    take(inline, 2)
    with twin(
        inline, Augmented(), 4, True, None, None, 2, collate, prefetch_factor=4, seed=0
    ) as workers:
        expected = twin(inline, Augmented(), 4, True, collate_fn=collate, seed=0)
        for _ in range(2):
            batches, pids = zip(*workers, strict=True)
            assert plain(list(batches)) == plain([batch for batch, _ in expected])
            assert os.getpid() not in pids


@pytest.mark.slow
def test_workers_see_changes_to_the_data_set_between_epochs():
    rows = [0]
    with DataLoader(rows, None, num_workers=1, seed=0) as loader:
        assert [list(loader) for rows[0] in range(3)] == [[0], [1], [2]]
        rows.append(1)
        with pytest.raises(its.DataError, match="now has 2"):
            list(loader)


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_global_batches_are_the_same_at_another_world_size(drop_last):
    def loaders(world):
        groups = [types.SimpleNamespace(rank=rank, world_size=world) for rank in range(world)]
        return [
            DataLoader(Augmented(), 6 // world, True, drop_last=drop_last, group=g) for g in groups
        ]

    def joined(ranks, n=None):
        steps = zip(*(take(loader, n) for loader in ranks), strict=True)
        return [
            sorted(
                row
                for batch in step
                for row in zip(batch["i"].tolist(), batch["noise"].tolist(), strict=True)
            )
            for step in steps
        ]

    first, second = loaders(1), loaders(2)
    head = joined(first, 2)
    for loader in second:
        loader.load_state_dict(its.merge_states([loader.state_dict() for loader in first]))
    assert head + joined(second) == joined(loaders(1))
    if not drop_last:
        with pytest.warns(UserWarning, match="leaves out 2 of 26"):
            assert joined(loaders(3)) == joined(loaders(1))[:-1]


def test_a_group_s_loader_that_a_trainer_has_made_again_refuses_another_world_size():
    def remade(world_size):
        group = types.SimpleNamespace(rank=0, world_size=world_size)
        batches = DataLoader(range(12), 2, True, group=group).batch_sampler
        return DataLoader(range(12), batch_sampler=batches, group=group)

    with pytest.raises(its.MismatchError, match="world size 2, and now at 3"):
        remade(3).load_state_dict(remade(2).state_dict())


def test_what_it_cannot_honour_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="needs num_workers > 0"):
        DataLoader([1], persistent_workers=True)
    with pytest.raises(TypeError, match="typo"):
        DataLoader([1], typo=1)
    with pytest.raises(ValueError, match="excludes a sampler"):
        DataLoader([1], sampler=[0], group=Group())
    with pytest.raises(TypeError, match="from_iterable"):
        DataLoader(iter([]))
    assert Group().all_gather(5) == [5]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        Group()


@pytest.mark.slow
@pytest.mark.soak
def test_states_resume_inside_dcp_and_accelerate_and_dcp_inside_the_saver(tmp_path):
    pytest.importorskip("accelerate")
    code = """
        import accelerate, itertools, torch, torch.distributed.checkpoint as dcp
        from iterstate.integrations.torch import Group
        accelerator, folder = accelerate.Accelerator(cpu=True), sys.argv[1]
        group = Group()
        rows = its.range(40).shard(group.rank, 2).shuffle(buffer=5)
        a, b = (its.Gathered(item, group) for item in (iter(rows), its.Loader(rows)))
        model = {"w": torch.zeros(2)}
        external = its.External(
            lambda path: dcp.save(model, checkpoint_id=path),
            lambda path: dcp.load(model, checkpoint_id=path),
        )
        saver = its.Saver(folder + "/its", {"model": external}, group=group)
        accelerator.register_for_checkpointing(b)
        if saver.restore():
            dcp.load({"data": a}, checkpoint_id=folder + "/dcp")
            accelerator.load_state(folder + "/accelerate")
        else:
            for item in (a, b):
                list(itertools.islice(item, 3 + group.rank))
            model["w"] += 5
            saver.save(1, wait=False)
            saver.wait()
            dcp.save({"data": a}, checkpoint_id=folder + "/dcp")
            accelerator.save_state(folder + "/accelerate")
        found = group.all_gather([list(a), list(b), model["w"].tolist()])
        if group.rank == 0:
            print(json.dumps(found))
        torch.distributed.destroy_process_group()
    """
    saved, loaded = (
        json.loads(run(script(tmp_path, code), tmp_path, ranks=2)[0][-1]) for _ in range(2)
    )
    assert loaded == saved and [len(rank[0]) for rank in loaded] == [17, 16]


def test_a_data_set_that_draws_for_whole_batches_resumes_exactly():
    class Whole:
        def __init__(self):
            self.sizes = []

        def __len__(self):
            return 12

        def __getitems__(self, indices):
            self.sizes.append(len(indices))
            return {"index": list(indices), "noise": torch.rand(len(indices)).tolist()}

    rows = Whole()
    first, *rest = DataLoader(rows, 4, collate_fn=dict, seed=0)
    assert [batch["index"] for batch in rest] == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert rows.sizes == [4, 4, 4]
    loader, other = (DataLoader(Whole(), 4, collate_fn=dict, seed=0) for _ in range(2))
    assert next(iter(loader)) == first
    other.load_state_dict(loader.state_dict())
    assert list(other) == rest


def test_our_own_order_reads_a_pandas_series_by_position():
    series = pytest.importorskip("pandas").Series(list("abc"), index=[2, 0, 1])
    assert list(DataLoader(series, 3, seed=0)) == [["a", "b", "c"]]


def test_a_restore_over_other_data_of_the_same_length_is_refused():
    rows = torch.arange(10)
    loader = DataLoader(torch.utils.data.TensorDataset(rows), 2)
    take(loader, 1)
    assert twin(loader, torch.utils.data.TensorDataset(rows.clone()), 2).position == 1
    with pytest.raises(its.MismatchError, match="other items"):
        twin(loader, torch.utils.data.TensorDataset(rows.flip(0)), 2)


def test_from_iterable_sets_the_epoch_of_a_torch_loader_s_sampler():
    sampler = torch.utils.data.DistributedSampler(range(20), 1, 0)
    theirs = torch.utils.data.DataLoader(range(20), None, sampler=sampler)
    loader = its.Loader(its.from_iterable(lambda: theirs))
    for epoch in range(3):
        order = torch.randperm(20, generator=torch.Generator().manual_seed(epoch))
        assert list(loader) == order.tolist()
