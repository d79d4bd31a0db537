"""What the DataLoader's state holds, what it refuses, and how it meets a script's own epochs."""

import os
import pickle
import select
import signal
import subprocess
import sys

import pytest

import iterstate as its

from ....checkpoint.helpers import history
from ....support import ROOT, plain, take

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import ByWorker, Endless, Noisy, Stateful, StatefulStream  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:this DataLoader was saved after its loop was left")


def distributed(rank=0, world_size=2, seed=0, **options):
    sampler = data.DistributedSampler(range(12), world_size, rank, seed=seed)
    return DataLoader(range(12), 2, sampler=sampler, **options)


def state_after(loader, batches):
    with loader:
        take(loader, batches)
        return loader.state_dict()


def test_a_late_resume_reads_one_batch_and_its_state_is_small():
    class Counted:
        reads = 0

        def __len__(self):
            return 50_000

        def __getitem__(self, index):
            self.reads += 1
            return index

    def new():
        return DataLoader(rows := Counted(), 10, sampler=data.RandomSampler(rows), collate_fn=list)

    first, second = iter(loader := new()), new()
    take(first, 4000)
    second.load_state_dict(state := loader.state_dict())
    assert next(iter(second)) == next(first)
    assert second.dataset.reads == 10 and len(state["iterstate"]) < 20_000


def test_a_sampler_that_shares_a_generator_with_dropout_has_a_bounded_exact_state():
    def steps(batches, count):
        return [(next(batches).tolist(), torch.rand(()).item()) for _ in range(count)]

    first, second = (DataLoader(range(3), 3, sampler=Endless()) for _ in range(2))
    steps(batches := iter(first), 100)
    size = len(first.state_dict()["iterstate"])
    steps(batches, 200)
    state, generators = first.state_dict(), its.GlobalRNG().state_dict()
    expected = steps(batches, 20)
    second.load_state_dict(state), its.GlobalRNG().load_state_dict(generators)
    assert steps(iter(second), 20) == expected and len(state["iterstate"]) < 1.2 * size


def test_random_transforms_differ_for_a_repeated_index_and_not_with_the_workers():
    first = DataLoader(Noisy(), 2, sampler=[0] * 6)
    torch.manual_seed(1)
    whole = list(DataLoader(Noisy(), 2, sampler=[0] * 6))
    torch.manual_seed(1)
    assert len(set(torch.cat(whole)[:, 1:].ravel().tolist())) == 18
    with DataLoader(Noisy(), 2, sampler=[0] * 6, num_workers=2) as second:
        second.load_state_dict(state_after(first, 1))
        assert plain(list(second)) == plain(whole[1:])


def test_state_methods_are_used_in_place_of_a_replay():
    class Spy(Stateful):
        def load_state_dict(self, state):
            self.loaded = state
            super().load_state_dict(state)

    loader = DataLoader(range(7), None, sampler=Spy())
    loader.load_state_dict(state_after(DataLoader(range(7), None, sampler=Spy()), 4))
    assert list(loader) == [1]
    assert loader.sampler.loaded == {"count": 3}  # The last batch is made again, and compared.


def test_a_stream_is_replayed_from_its_last_snapshot():
    loader, other = (DataLoader(StatefulStream(), snapshot_every_n_steps=3) for _ in range(2))
    take(batches := iter(loader), 3)
    state, generators = loader.state_dict(), its.GlobalRNG().state_dict()
    rest = plain(list(batches))
    other.load_state_dict(state), its.GlobalRNG().load_state_dict(generators)
    assert plain(list(other)) == rest and len(rest) == 2


def test_what_would_give_another_stream_is_refused_by_name():
    stream, endless = {"dataset": ByWorker()}, {"dataset": range(3), "sampler": Endless()}
    for options in (stream, endless):
        with pytest.raises(its.MismatchError, match="num_workers=0 and now has 2"):
            state = state_after(DataLoader(**options), 5)
            DataLoader(**options, num_workers=2).load_state_dict(state)
    for other, words in [
        (distributed(world_size=3), "world size 2, and now at 3"),
        (distributed(seed=1), "seed was 0 and is now 1"),
        (DataLoader(range(12), 2, seed=0), "order was torch's"),
    ]:
        with pytest.raises(its.MismatchError, match=words):
            other.load_state_dict(state_after(distributed(), 1))
        assert other.position == 0


def test_a_replay_that_gives_other_data_is_refused():
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(os.urandom(64))

    loader = DataLoader(range(256), 8, sampler=Unseeded())
    with pytest.raises(its.MismatchError, match="gives other indices"):
        loader.load_state_dict(state_after(DataLoader(range(256), 8, sampler=Unseeded()), 2))
    loader = DataLoader(Unseeded(), 8)
    loader.load_state_dict(state_after(DataLoader(Unseeded(), 8), 2))
    with pytest.raises(its.MismatchError, match="other data when it is replayed"):
        list(loader)


def test_rank_0_s_state_of_a_distributed_sampler_suits_rank_1():
    loader = distributed(1)
    loader.load_state_dict(state_after(distributed(0), 1))
    assert plain(list(loader)) == plain(list(distributed(1))[1:])


def test_another_rank_s_state_of_a_stream_causes_a_warning(monkeypatch):
    state = state_after(DataLoader(StatefulStream()), 1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    with pytest.warns(UserWarning, match="rank 1 is loading a DataLoader's state from rank 0"):
        DataLoader(StatefulStream()).load_state_dict(state)


def test_a_refused_restore_leaves_a_running_loop_as_it_was():
    whole, loader = list(distributed()), distributed()
    next(batches := iter(loader))
    with pytest.raises(its.MismatchError):
        loader.load_state_dict(state_after(distributed(seed=1), 2))
    assert plain(list(batches)) == plain(whole[1:])


def test_the_command_line_shows_a_sampler_s_position(tmp_path):
    from iterstate.cli import show

    take(loader := distributed(), 2)
    its.Saver(tmp_path, {"data": loader}).save(1)
    assert "epoch 0, position 2" in "".join(show.run(str(tmp_path), None)[2])


def test_the_saver_s_loop_sets_the_sampler_s_epoch_and_resumes(tmp_path):
    seen, theirs, expected = [], distributed().sampler, []
    for until in range(1, 8):
        saver = its.Saver(tmp_path, {"data": (loader := distributed())})
        seen += [row for _, batch in saver.loop(loader, until=until) for row in batch.tolist()]
    for epoch in range(3):
        theirs.set_epoch(epoch)
        expected += theirs
    assert seen == expected[:14]


def test_a_loader_can_be_pickled():
    for loader in (distributed(), DataLoader(range(12), 2, True), DataLoader(range(12), 2, seed=0)):
        next(batches := iter(loader))
        assert plain(list(pickle.loads(pickle.dumps(loader)))) == plain(list(batches))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs pidfd_open")
def test_workers_outlive_a_signal_to_the_group_and_end_with_a_killed_trainer():
    code = """if True:
        import os, signal, subprocess, sys
        from iterstate.integrations.torch import DataLoader
        batches = iter(DataLoader(range(99), num_workers=2, collate_fn=lambda _: os.getpid()))
        pids = next(batches), next(batches)
        signal.signal(signal.SIGTERM, lambda *_: None)
        subprocess.run([sys.executable, "-c", "import os; os.killpg(0, 15)"])
        assert {next(batches) for _ in range(20)} == set(pids)
        print(*pids, flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as trainer:
        workers = [os.pidfd_open(int(pid)) for pid in trainer.stdout.readline().split()]
        trainer.send_signal(signal.SIGKILL)
    assert len(workers) == 2
    for worker in workers:
        assert select.select([worker], [], [], 60)[0]
        os.close(worker)


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("with_sampler", [False, True])
def test_a_checkpoint_records_that_changed_data_was_accepted(tmp_path, with_sampler):
    for size in 6, 8:
        loader = DataLoader(range(size), 2, sampler=range(size) if with_sampler else None)
        saver = its.Saver(tmp_path, {"data": loader})
        list(saver.loop(loader, until=size - 5, allow={"data"}))
    assert [(event["step"], event["kind"]) for event in history(tmp_path)] == [(1, "change")]
