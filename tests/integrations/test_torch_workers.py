"""The DataLoader's workers: their deaths, their start, and data sets that depend on them."""

import os
import signal
import subprocess
import sys

import pytest

import iterstate as its

from ..support import ROOT, take

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import Rows, in_new_process  # noqa: E402


@pytest.mark.slow
def test_a_dead_worker_s_batch_is_made_again_but_not_forever(tmp_path):
    def collate(rows):
        if rows == [4] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows[0]

    def read():
        with pytest.raises(its.WorkerError, match=r"3 times.*exit code 7"):
            list(DataLoader(range(2), num_workers=1, collate_fn=lambda _: os._exit(7)))
        return list(DataLoader(range(9), num_workers=2, collate_fn=collate))

    assert in_new_process(read) == list(range(9)) and (tmp_path / "died").exists()


@pytest.mark.slow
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
