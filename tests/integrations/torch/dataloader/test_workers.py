"""The DataLoader's workers: their deaths, their start, and data sets that depend on them."""

import os
import random
import signal
import subprocess
import sys

import pytest

import iterstate as its

from ....support import ROOT, take

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import Rows, in_new_process  # noqa: E402


def pretend_to_have_a_gpu():
    """Make torch start its thread that pins batches. Call it only in a process of its own."""
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    torch.Tensor.pin_memory = lambda self, *_: -self


@pytest.mark.slow
def test_pinning_leaves_no_descriptor_open_after_an_epoch():
    def read():
        pretend_to_have_a_gpu()
        loader, counts = DataLoader(range(4), 2, num_workers=2, pin_memory=True), []
        for _ in range(8):
            assert [batch.tolist() for batch in loader] == [[0, -1], [-2, -3]]
            counts.append(len(os.listdir("/dev/fd")))
        return counts

    counts = in_new_process(read)
    assert min(counts[4:]) <= max(counts[:2])


@pytest.mark.slow
@pytest.mark.parametrize("pins", [False, True])
def test_a_dead_worker_s_batch_is_made_again_but_not_forever(tmp_path, pins):
    def collate(rows):
        if rows == [4] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows[0]

    def read():
        if pins:
            pretend_to_have_a_gpu()
        else:
            with pytest.raises(its.WorkerError, match=r"3 times.*exit code 7"):
                list(DataLoader(range(2), num_workers=1, collate_fn=lambda _: os._exit(7)))
        return list(DataLoader(range(9), num_workers=2, collate_fn=collate, pin_memory=pins))

    assert in_new_process(read) == list(range(9)) and (tmp_path / "died").exists()


@pytest.mark.slow
@pytest.mark.soak
def test_lambdas_and_an_unguarded_script_work_where_fork_is_not_the_default(tmp_path):
    (script := tmp_path / "script.py").write_text("""if True:
        import dataclasses, multiprocessing
        from iterstate.integrations.torch import DataLoader
        multiprocessing.set_start_method("forkserver")
        @dataclasses.dataclass
        class Batch:
            rows: list
        batches = list(DataLoader(range(3), 2, num_workers=1, collate_fn=lambda rows: Batch(rows)))
        print(batches == [Batch([0, 1]), Batch([2])])
    """)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, script], env=environment) == b"True\n"


def test_a_data_set_that_asks_for_its_worker_refuses_another_count():
    class Asking(Rows):
        def __getitem__(self, index):
            return getattr(data.get_worker_info(), "id", -1)

    take(loader := DataLoader(data.Subset(Asking(), [0, 1, 2])), 2)
    other = DataLoader(data.Subset(Asking(), [0, 1, 2]), num_workers=2)
    with pytest.raises(its.MismatchError, match=r"get_worker_info\(\). Set num_workers=0"):
        other.load_state_dict(loader.state_dict())


@pytest.mark.slow
def test_persistent_workers_see_the_data_set_s_epoch():
    class WithEpoch(Rows):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    def read():
        with DataLoader(WithEpoch(), None, num_workers=1, persistent_workers=True) as loader:
            return [loader.dataset.set_epoch(epoch) or set(loader) for epoch in range(2)]

    assert in_new_process(read) == [{0}, {1}]


@pytest.mark.slow
def test_a_generator_that_persistent_workers_make_goes_on_in_the_next_epoch():
    class Lazy(Rows):
        rng = None

        def __getitem__(self, index):
            self.rng = self.rng or random.Random(0)
            return self.rng.random()

    def read(state=None):
        with DataLoader(Lazy(), None, num_workers=1, persistent_workers=True) as loader:
            list(loader) if state is None else loader.load_state_dict(state)
            return loader.state_dict(), list(loader)

    state, second_epoch = in_new_process(read)
    assert in_new_process(read, state)[1] == second_epoch
